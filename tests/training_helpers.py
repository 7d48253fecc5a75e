"""A store with every kind of feature, and a way to run a script on two ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

SMALL_STORE = Path(__file__).parent / "fixtures/loader-v1/train"  # 40 items of unlike lengths


def assert_same(found, expected):
    """Compare items or batches."""
    for one, other in zip(found, expected, strict=True):
        assert list(one) == list(other)
        for name in one:
            np.testing.assert_array_equal(one[name], other[name], strict=True)


def torchrun(script, folder, *arguments):
    """Return what each rank wrote to RANK.json."""
    (folder / "ranks.py").write_text(script)
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *options,
            "--local-addr=127.0.0.1",
            "ranks.py",
            *arguments,
        ],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


EXTRACTORS = """
import numpy as np

class Tokens:
    sample_rate, frame_shift, pad_value = 24_000, 1 / 75, 40_001

    def __call__(self, waves):
        counts = [-(-len(wave) // 320) for wave in waves]
        return [(40_000 - np.arange(2 * count).reshape(count, 2) - count) for count in counts]

class Vector:
    sample_rate = 16_000

    def __call__(self, waves):
        return [np.abs(wave[1000:1192]) for wave in waves]

class Energy(Vector):
    def __call__(self, waves):
        return [np.abs(wave).mean() for wave in waves]

class Letters:
    reads = "text"

    def __call__(self, texts):
        return [np.array(list(text.encode())) for text in texts]
"""
ODD_IDS = ["../../out", "/absolute/x", "a/b", "it's $(x) {0..1}", "é" * 150, ".", "50%", "take-1.5"]


def varied_store(project):
    """Build a store with every kind of shape, with awkward ids, and with metadata of changing types."""
    project.add(16)
    ids = [f"a.u{number}" for number in range(8)] + ODD_IDS
    for number, (row, item_id) in enumerate(zip(project.rows, ids, strict=True)):
        row |= {"id": item_id, "text": row["text"].title(), "speaker": 7 if number == 6 else "007"}
        if number < 6:
            del row["speaker"]
        row["score"] = 2 if number < 6 else 2.5
    (project.folder / "mine.py").write_text(EXTRACTORS)
    project.config["shard_size"] = 10
    project.config["features"] = {
        "fbank": {"extractor": "fbank", "dtype": "float16"},
        "snipped": {"extractor": "fbank", "snip_edges": True},
        "audio": {"extractor": "audio"},
        "tokens": {"extractor": "mine:Tokens", "dtype": "uint16"},
        "vector": {"extractor": "mine:Vector"},
        "energy": {"extractor": "mine:Energy"},
        "letters": {"extractor": "mine:Letters", "dtype": "uint8"},
    }
    return project.build()
