"""How planning, a job's start and the store grow with the corpus.

The audio is a stand-in: every item is one short file. One shard is really extracted. The other tars and the
index get real records that point to no arrays, because ten million arrays would take hours.

example: python benchmarks/scale.py 100000 1000000 10000000
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
import yaml
from harness import run_featshard
from msgspec import structs

from featshard.cache.history import load_history
from featshard.format import metadata
from featshard.format.index import INDEX_FILE, Header, IndexWriter
from featshard.format.manifest import MANIFEST_FILE, Manifest
from featshard.format.tar import FORMAT_VERSION, Entry, Table, Tar, record_bytes, tar_path
from featshard.items import input_key
from featshard.util.files import digest

CONFIG = {"check_audio": False, "sources": {"it": "items.jsonl"}, "features": {"fbank": "fbank"}}
OPEN = """
import json, random, sys, time, featshard.store
def resident(): return int(open("/proc/self/statm").read().split()[1]) * 4096 / 1e6
before, started = resident(), time.perf_counter()
store = featshard.open(sys.argv[1])
opened = time.perf_counter()
for number in random.choices(range(len(store)), k=10_000):
    assert store[f"speaker{number // 100}-{number:09d}"]["duration"] == 1
print(json.dumps([opened - started, (time.perf_counter() - opened) * 100, resident() - before]))
"""


def write_source(folder: Path, items: int) -> None:
    soundfile.write(folder / "one.flac", np.random.default_rng(0).normal(0, 0.1, 16_000), 16_000)
    with (folder / "items.jsonl").open("w") as file:
        for number in range(items):
            speaker, text = (
                f"speaker{number // 100}",
                f"the ferry left the harbour before the fog lifted {number}",
            )
            row = f'"id": "{speaker}-{number:09d}", "audio": "one.flac", "speaker": "{speaker}"'
            file.write(f'{{{row}, "text": "{text}"}}\n')


def write_tars(store: Path) -> None:
    manifest, real = Manifest(store / MANIFEST_FILE), Tar(tar_path(store / "fbank", 0)).summary.digests
    for shard in manifest.shards()[1:]:
        items = manifest.items(shard.number)
        entries = [Entry(item.id, input_key(item, "audio"), 0, 1.0, (100, 80), []) for item in items]
        table = Table(entries, [], None, [hash(item.id) % 2**64 for item in items])
        digests = structs.replace(real, values=digest(real.recipe, shard.audio), metadata=shard.metadata)
        tar_path(store / "fbank", shard.number).write_bytes(record_bytes(table, digests)[0])


def write_index(store: Path) -> None:
    manifest = Manifest(store / MANIFEST_FILE)
    shards = manifest.shards()
    feature = {"dtype": "float32", "shape": [None, 80], "hop": 160, "sample_rate": 16_000, "encoding": "npy"}
    dataset = {
        "format_version": FORMAT_VERSION,
        "columns": {},
        "features": {"fbank": feature | {"pad_value": 0}},
    }
    with (store / INDEX_FILE).open("wb") as file:
        writer = IndexWriter(file, 1, store)
        for shard in shards:
            items = manifest.items(shard.number)
            writer.add_shard(
                (metadata.encode(i, 1.0, {}), [Entry(i.id, 0, 0, 1.0, (100, 80), [])]) for i in items
            )
        identities = {"fbank": ["0" * 16] * len(shards)}
        writer.finish(Header(dataset, [s.number for s in shards], [s.items for s in shards], identities))
    (store / "dataset.yaml").write_text(yaml.safe_dump(dataset))


def python(code: str, folder: Path, *arguments: str) -> str:
    return subprocess.check_output([sys.executable, "-c", code, *arguments], cwd=folder, text=True).strip()


def measure(items: int, folder: Path) -> None:
    write_source(folder, items)
    print(f"{items:,} items in {-(-items // 1000):,} shards")

    def run(step: str, *arguments: str, config: dict = CONFIG) -> None:
        cost = run_featshard(config, folder, *arguments)
        print(f"  {step:24} {cost.seconds:6.1f} s {cost.peak_mb:5.0f} MB", flush=True)

    run("dry run, fresh folder", "-n")
    run("manifest and one shard", "--only", "it/fbank/0")
    run("dry run, started store", "-n")
    (timing,) = load_history(folder / "results").timings["it/fbank"].values()
    print(f"  {'a job, to its first item':24} {timing.startup:6.2f} s")
    write_tars(folder / "results/it")
    run("dry run, all tars made", "-n")
    run("dry run, feature renamed", "-n", config=CONFIG | {"features": {"renamed": "fbank"}})
    started = time.perf_counter()
    write_index(folder / "results/it")
    print(f"  {'writing the index':24} {time.perf_counter() - started:6.1f} s")
    seconds, microseconds, megabytes = json.loads(python(OPEN, folder, "results/it"))
    print(
        f"  {'opening the store':24} {seconds:6.3f} s {megabytes:5.1f} MB, {microseconds:.0f} us per id",
        flush=True,
    )


if __name__ == "__main__":
    for count in sys.argv[1:] or sys.exit(__doc__):
        with TemporaryDirectory() as top:
            measure(int(count), Path(top))
