"""A tar is reread in runs of items, and its sums come from those bytes."""

import io
import tarfile

import numpy as np
import pytest
from helpers import contents

from featshard.format import moments, reread, sums_kernel
from featshard.format.tar import BLOCK, Entry, header
from featshard.runs import direct

# Frames of 4 KB: most items are summed together with their neighbours, and some alone.
UNEVEN = """
import zlib
import numpy as np

class Uneven:
    sample_rate = 16_000

    def __call__(self, waves):
        randoms = [np.random.default_rng(zlib.crc32(wave.tobytes())) for wave in waves]
        return [one.normal(3, 2, (one.choice([0, 1, 2, 3, 5] * 4 + [150]), 1024)) for one in randoms]
"""


def test_runs_are_the_same_whenever_they_are_taken():
    random = np.random.default_rng(0)
    for _ in range(200):
        ends = np.cumsum(
            random.choice([2048, 1 << 18, 1 << 19, 5 << 20], random.integers(40), p=[0.7] + [0.1] * 3)
        )
        entries = [Entry("", 0, 0, 1.0, (), [], end=end) for end in ends.tolist()]
        taken = []
        for count in sorted(random.integers(len(entries) + 1, size=4)):
            taken += reread.runs(entries[:count], taken[-1].stop if taken else 0, may_grow=True)
        taken += reread.runs(entries, taken[-1].stop if taken else 0)
        assert taken == list(reread.runs(entries))
        assert [place for run in taken for place in run] == list(range(len(entries)))


def test_members_are_those_that_tarfile_reads_or_none():
    random = np.random.default_rng(0)
    for _ in range(1500):
        names = [
            str(random.choice(["a", "é", "z" * 47])) * int(random.integers(1, 4)) + end
            for end in (".npy", ".json")
        ]
        sizes = random.choice([0, 1, BLOCK, 700], 2).tolist()
        data = bytearray().join(
            header(name, n) + bytes(n + -n % BLOCK) for name, n in zip(names, sizes, strict=True)
        )
        if is_damaged := random.random() < 0.7:
            data[random.integers(BLOCK)] ^= 1 << int(random.integers(8))
        if (members := reread.members_of(bytes(data))) or not is_damaged:
            with tarfile.open(fileobj=io.BytesIO(data), encoding="utf-8") as archive:
                assert members == [(one.name, one.offset_data, one.size) for one in archive]
            assert [name for name, _, _ in members] == names


@pytest.mark.parametrize("is_compiled", [True, False])
def test_sums_do_not_depend_on_how_items_are_grouped(monkeypatch, is_compiled):
    def result(groups):
        accumulator = moments.Accumulator()
        for sums in (one for group in groups for one in moments.sums_of(group, varies=True)):
            accumulator.add(sums)
        return accumulator.result()

    if not is_compiled:
        monkeypatch.setattr(sums_kernel, "_library", lambda: None)
    random = np.random.default_rng(0)
    for _ in range(100):
        frame, dtype = [(), (1,), (13,), (2, 40)][random.integers(4)], random.choice(["float16", "float32"])
        arrays = [random.normal(9, 99, (random.integers(70), *frame)).astype(dtype) for _ in range(60)]
        cut = random.integers(len(arrays))
        assert result([arrays[:cut], arrays[cut:]]) == result([array] for array in arrays)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_sums_are_those_of_the_stored_arrays_in_any_batches(project, dtype):
    project.add(150, seconds=0.05).config["shard_size"] = 100
    (project.folder / "uneven.py").write_text(UNEVEN)
    tars = []
    for threads, batch_seconds in [(1, 0.05), (3, 0.4), (2, 100)]:
        project.config["output"] = f"results-{threads}"
        project.config["features"] = {
            "x": {"extractor": "uneven:Uneven", "dtype": dtype, "batch_seconds": batch_seconds}
        }
        direct.build(project.settings(), threads)
        tars.append(contents(project.store_path / "x"))
    assert tars[0] == tars[1] == tars[2]
    frames = np.concatenate([item["x"] for item in project.open()]).astype(np.float64)
    np.testing.assert_allclose(project.open().statistics("x"), [frames.mean(0), frames.var(0)], rtol=1e-5)
