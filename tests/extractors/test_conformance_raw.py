"""The conformance suite for extractors that give text, marks or a score, with their makers' weights."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pytest
import raw_references as references
import soundfile
from helpers import RATE, fetched, use_form
from raw_references import CTC, WHISPER, computed, real, sentences, spans

from featshard.errors import ItemError

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("raw")]  # they share the loaded models


class Case(NamedTuple):
    settings: dict
    reference: Any  # (wave, text) -> what the feature gives
    parts: tuple = ()


CASES = {
    "vad": Case({"extractor": "vad"}, lambda wave, _: references.speech_marks(wave)),
    "quality": Case({"extractor": "quality"}, lambda wave, _: references.mos(wave)),
    "whisper": Case(
        {"extractor": "transcribe"}, lambda wave, _: references.whisper_text(wave), ("language", "score")
    ),
    "ctc": Case(
        {"extractor": "transcribe", "model": CTC},
        lambda wave, _: references.ctc_text(wave),
        ("language", "score"),
    ),
    "align": Case({"extractor": "align"}, references.word_times, ("score",)),
}
RUNS = [(name, "cpu") for name in CASES] + [(name, "gpu-code-on-cpu") for name in ("whisper", "quality")]
RUNS += [pytest.param(name, "cuda", marks=pytest.mark.cuda) for name in CASES if name != "vad"]


def engine_for(name, device="cpu"):
    settings = CASES[name].settings.copy()
    if device != "gpu-code-on-cpu":
        return real(settings.pop("extractor"), *[device] * (device != "cpu"), **settings)
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_form(monkeypatch, "plain")
        engine = real.__wrapped__(**settings)
    if name == "whisper":
        engine.extractor._search._decoder._on_cpu = False
    else:
        engine.extractor._model._at_once = 4
    return engine


def assert_matches(found, expected):
    if isinstance(found, str):
        assert found == expected != ""
    else:
        assert np.size(expected)
        np.testing.assert_allclose(spans(found) if isinstance(found, list) else found, expected, atol=1e-4)


@functools.cache
def items_of(name):
    """Loud beside quiet, with an offset, and texts that end at different steps."""
    (first, second), texts = zip(*(sentences()[number] for number in (6, 12)), strict=True)
    waves = [first[:-33] + np.float32(0.02), second / 10]
    return waves, texts, list(map(CASES[name].reference, waves, texts))


@pytest.mark.parametrize(("name", "device"), RUNS)
def test_each_item_of_a_batch_equals_the_reference_alone(name, device):
    waves, texts, expected = items_of(name)
    for found, wanted in zip(computed(engine_for(name, device), *waves, texts=texts), expected, strict=True):
        assert_matches(found[""], wanted)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["tf32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", ["quality", "whisper", "ctc", "align"])
def test_other_precisions_stay_close(name, precision):
    wave, text = sentences()[12]
    (exact,) = computed(engine_for(name), wave, texts=[text])
    (found,) = computed(real(device="cuda", precision=precision, **CASES[name].settings), wave, texts=[text])
    part = "score" if CASES[name].parts else ""
    assert found[part] == pytest.approx(exact[part], abs=0.3)


@pytest.mark.parametrize("name", CASES)
def test_the_shortest_input(name):
    engine = engine_for(name)
    wave = sentences()[0][0][8000:][: engine.extractor.input.min_samples]
    (found,) = computed(engine, wave, texts=["A"])
    assert all(np.isfinite(value) for value in found.values() if isinstance(value, np.ndarray))
    with pytest.raises(ItemError, match="too short"):
        computed(engine, wave[1:])


def test_the_store_describes_and_reproduces_the_features(project):
    wave, text = sentences()[12]
    soundfile.write(project.add(1).audio(0), wave, RATE)
    project.rows[0]["text"] = text
    project.config["features"] = features = {name: case.settings.copy() for name, case in CASES.items()}
    for name, model in {"whisper": WHISPER, "ctc": CTC, "align": CTC}.items():
        features[name]["model"] = fetched(model) and model
    store = project.build()
    for name, case in CASES.items():
        (expected,) = computed(engine_for(name), wave, texts=[text])
        for part in ("", *case.parts):
            assert store[0][f"{name}_{part}".rstrip("_")] == expected[part]
    assert (store[0]["quality"].shape, store[0]["align_score"].dtype) == ((), np.float32)
    assert store.extractor("whisper_language")(wave, RATE) == "en"
    assert store.extractor("align")(wave, RATE, text=text) == store[0]["align"]
    assert project.plan() == {}
