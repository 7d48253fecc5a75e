import math

import numpy as np
import pytest
from helpers import Project

import featshard
from featshard.format import statistics

CODE = """
import numpy as np

class Voiced:
    sample_rate, frame_shift = 16_000, 0.01

    def __call__(self, waves):
        return [np.where(wave[::160] > 0, 100 + 50 * wave[::160], 0) for wave in waves]

class Gappy(Voiced):
    allow_nan = True

    def __call__(self, waves):
        return [np.stack([np.where(f0 > 0, f0, np.nan), f0], axis=1) for f0 in super().__call__(waves)]
"""


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """A few short items, and more long ones."""
    projects = [Project(tmp_path_factory.mktemp("statistics")).add(*size) for size in [(3, 0.3), (9, 1.1)]]
    for project in projects:
        (project.folder / "voiced.py").write_text(CODE)
        project.config["features"] |= {
            "f0": {"extractor": "voiced:Voiced"},
            "gappy": {"extractor": "voiced:Gappy"},
        }
    return [project.build() for project in projects]


def assert_statistics(found, frames):
    np.testing.assert_allclose(found[0], np.nanmean(frames, 0, np.float64), rtol=1e-5)
    np.testing.assert_allclose(found[1], np.nanvar(frames, 0, np.float64), rtol=1e-4)


def test_a_value_can_be_left_out_such_as_the_zero_of_unvoiced_frames(stores, monkeypatch):
    monkeypatch.setattr(statistics, "_BYTES_AT_ONCE", 2000)
    store = stores[1]
    f0, gappy = (np.concatenate([item[name] for item in store]) for name in ("f0", "gappy"))
    assert 0.2 < np.mean(f0 == 0) < 0.8
    assert_statistics(store.statistics("f0"), f0)
    assert_statistics(store.statistics("f0", ignore=0), f0[f0 > 0])
    assert_statistics(store.statistics("gappy", ignore=math.nan), gappy)
    with pytest.raises(ValueError, match=r"ignore=math\.nan"):
        store.statistics("gappy")


@pytest.mark.parametrize("weights", [None, [3, 1], [0, 1]])
def test_a_loader_gives_the_statistics_of_the_frames_that_it_hands_out(stores, weights):
    # With [3, 1], an epoch has the first store three times and a third of the second: so it is repeated.
    repeats = [1, 1] if weights is None else [weights[0] * 3, weights[1]]
    batches = featshard.loader(stores, ["fbank", "f0"], max_items=4, weights=weights)
    items = [item for store, times in zip(stores, repeats, strict=True) for item in [*store] * times]
    assert_statistics(batches.statistics("fbank"), np.concatenate([item["fbank"] for item in items]))
    f0 = np.concatenate([item["f0"] for item in items])
    assert_statistics(batches.statistics("f0", ignore=0), f0[f0 > 0])
    drawn = [number for batch in batches for number in batch["store_index"].tolist()]
    assert drawn.count(0) / len(drawn) == repeats[0] * len(stores[0]) / len(items)
    with pytest.raises(ValueError, match="does not read 'gappy'"):
        batches.statistics("gappy")
