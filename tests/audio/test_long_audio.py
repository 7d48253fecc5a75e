"""Long items pass through memory in blocks, and come out as they would have in one piece."""

import tracemalloc

import numpy as np
import pytest
import soundfile
from corpora import converted
from helpers import RATE, speech
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from featshard import audio
from featshard.audio import long
from featshard.errors import FeatshardError, ItemError
from featshard.items import Item, Origin

pytestmark = pytest.mark.slow
STEREO = np.stack([speech(3.01, 1), speech(3.01, 2)], axis=1)
FEATURES = {
    "fbank": {"extractor": "fbank"},
    "half": {"extractor": "fbank", "dtype": "float16", "snip_edges": True, "sample_rate": 22_050},
    "mfcc": {"extractor": "mfcc", "use_energy": True, "deltas": 2},
    "noisy": {"extractor": "fbank", "dither": 1e-4},
    "spectrum": {"extractor": "spectrogram", "frame_shift": 0.025},
    "whisper": {"extractor": "whisper_mel"},
    "wave": {"extractor": "audio"},
    "mel": {"extractor": "mel"},
    "energy": {"extractor": "energy", "like": "mel"},
}


def in_small_blocks(patch, block=7001):
    patch.setattr(long, "LONG", 1000)
    patch.setattr(long, "BLOCK", block)


@pytest.mark.parametrize("source", [{}, {"channel": "all"}, {"trim": 20, "speeds": [0.9, 1.0]}], ids=str)
def test_blocks_give_the_same_store(project, monkeypatch, source):
    soundfile.write(project.folder / "a.flac", STEREO, 24_000)
    converted(project.folder / "a.flac", project.folder / "b.mp3")
    project.rows = [
        {"id": "whole", "audio": "a.flac"},
        {"id": "part", "audio": "a.flac", "start": 0.31, "duration": 1.5},
        {"id": "lossy", "audio": "b.mp3", "start": 0.2},
    ]
    project.config |= {"features": FEATURES, "sources": {"train": {"path": "train.jsonl", **source}}}
    expected = [dict(item) for item in project.build()]
    in_small_blocks(monkeypatch)
    project.config["output"] = "in_blocks"
    for found, whole in zip(project.build(), expected, strict=True):
        assert found["duration"] == whole["duration"]
        for name in FEATURES:
            assert_allclose(found[name], whole[name], rtol=1e-5, atol=1e-4, err_msg=name)
        assert_array_equal(found["fbank"], whole["fbank"])


@pytest.fixture(scope="module")
def stereo(tmp_path_factory):
    soundfile.write(path := tmp_path_factory.mktemp("long") / "a.wav", STEREO[:RATE], RATE)
    return str(path)


@settings(max_examples=25)
@given(st.integers(300, 20_000), st.floats(0, 0.8), st.sampled_from([8000, RATE, 44_100]), st.booleans())
def test_samples_do_not_depend_on_where_blocks_end(stereo, block, start, rate, trim):
    item = Item("x", stereo, start=start, origin=Origin(trim=10.0) if trim else None)
    whole = audio.load(item, "")
    with pytest.MonkeyPatch.context() as patch:
        in_small_blocks(patch, block)
        found = audio.load(item, "")
        assert found.is_long
        assert_array_equal(found.at(rate), whole.at(rate))
        assert (found.levels(), found.checksum()) == (whole.levels(), whole.checksum())


def test_a_long_item_costs_its_output_and_a_few_blocks(project, monkeypatch):
    soundfile.write(project.folder / "a.wav", np.resize(STEREO, (120 * 48_000, 2)), 48_000)
    project.add(1).build()  # what is imported and cached on the way does not count
    project.rows = [{"id": "long", "audio": "a.wav"}]
    in_small_blocks(monkeypatch, 1 << 16)
    tracemalloc.start()
    store = project.build()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert store[0]["fbank"].shape == (12_000, 80)
    assert peak < store[0]["fbank"].nbytes + 2.5e6  # its samples are 46 MB


def test_faults_and_warnings_far_into_a_long_item(project, monkeypatch):
    in_small_blocks(monkeypatch)
    opposed = np.stack([STEREO[:, 0], -STEREO[:, 0]], axis=1)
    soundfile.write(project.folder / "opposed.wav", opposed, RATE)
    (warning,) = audio.load(Item("x", "opposed.wav"), str(project.folder)).warnings
    assert "cancel each other" in warning
    soundfile.write(project.folder / "nan.wav", np.append(STEREO[:, 0], np.nan), RATE, "FLOAT")
    with pytest.raises(ItemError, match="NaN"):
        audio.load(Item("x", "nan.wav"), str(project.folder))
    soundfile.write(cut := project.folder / "cut.flac", STEREO, RATE)
    cut.write_bytes(cut.read_bytes()[:-5000])
    project.rows = [{"id": "cut", "audio": "cut.flac"}]
    with pytest.raises(FeatshardError, match=r"item 'cut'.*truncated"):
        project.build()
