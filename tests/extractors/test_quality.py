"""`quality` beside DNSMOS's own code."""

import numpy as np
import pytest
from helpers import RATE, speech
from raw_references import as_long, computed, mos, real, sentences

from featshard.extractors.raw import quality

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("raw")]  # they share the loaded models


def test_each_window_is_the_makers_and_none_is_skipped(monkeypatch):
    monkeypatch.setattr(quality, "_WINDOWS_AT_ONCE", 6)
    wave = speech(18.5)
    wave[-3 * RATE :] += np.random.default_rng(0).normal(0, 0.05, 3 * RATE).astype(np.float32)
    scores = real("quality").extractor.window_scores(as_long(wave))
    assert len(scores) == 9
    for second in (1, 6, 8):  # their script loses the last two to rounding
        assert scores[second] == pytest.approx(mos(wave[second * RATE :][: quality.WINDOW]), abs=1e-4)


def test_noise_lowers_the_score():
    wave = np.resize(sentences()[0][0], quality.WINDOW)
    noise = np.random.default_rng(0).normal(0, wave.std() / 2, len(wave)).astype(np.float32)
    clean, noisy = computed(real("quality"), wave, wave + noise)
    assert 1 < noisy[""] < clean[""] - 0.5 < 5


def test_float16_that_overflows_is_computed_again(monkeypatch, caplog):
    extractor, wave = real("quality", precision="float16").extractor, speech(9.5)
    monkeypatch.setattr(extractor._model, "_basis", extractor._model._basis * np.inf)
    assert extractor([wave])[0] == computed(real("quality"), wave)[0][""]
    assert "overflowed" in caplog.text
