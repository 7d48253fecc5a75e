"""One suite for every extractor: equal to its reference alone, whatever its batch, at any length."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytest
import references
import soundfile
import yaml
from helpers import loaded, relative_error, speech, use_form
from tiny_models import CODECS, SPEAKERS, SPEECH, TEXT

from featshard.errors import ItemError
from featshard.extractors.base import Example


@dataclass
class Case:
    settings: dict
    reference: Any  # (model folder, input) -> array
    shape: list
    frame_shift: float | None
    tolerance: float = 1e-3
    model: str | None = None
    rate: int = 16_000
    dtype: str = "float32"


def spectral(extractor, reference, width):
    return Case({"extractor": extractor}, lambda _, wave: reference(wave), [None, width], 0.01, 1e-4)


CASES = {
    "fbank": spectral("fbank", lambda wave: references.lhotse_feature("Fbank", wave), 80),
    "mfcc": spectral("mfcc", lambda wave: references.lhotse_feature("Mfcc", wave), 13),
    "spectrogram": spectral("spectrogram", lambda wave: references.lhotse_feature("Spectrogram", wave), 257),
    "whisper_mel": spectral("whisper_mel", references.whisper_mel, 80),
    "audio": Case({"extractor": "audio"}, lambda _, wave: wave, [None], 1 / 16_000, 0),
}
for name, bins, rate in [("hifigan", 80, 22_050), ("bigvgan", 100, 24_000), ("vocos", 100, 24_000)]:
    reference = references.MELS[name]
    CASES[name] = Case(
        {"extractor": "mel", "preset": name},
        lambda _, wave, reference=reference: reference(wave),
        [None, bins],
        256 / rate,
        1e-4,
        rate=rate,
    )
for name, reference, tolerance in [
    ("energy", lambda _, wave: np.linalg.norm(references.gan_spectrum(wave), axis=1), 1e-4),
    ("pitch", lambda _, wave: references.pyin(wave), 1e-2),  # the reference has steps of 1.5 %
]:
    like = {"extractor": name, "like": {"extractor": "mel"}}
    CASES[name] = Case(like, reference, [None], 256 / 22_050, tolerance, rate=22_050)
CASES["autocorrelation"] = replace(
    CASES["pitch"],
    settings=CASES["pitch"].settings | {"method": "autocorrelation"},
    reference=lambda _, wave: references.praat_pitch(wave),
)
CASES["lfcc"] = Case(
    {"extractor": "torchaudio", "transform": "LFCC", "n_lfcc": 20},
    lambda _, wave: references.transformed("LFCC", wave, n_lfcc=20),
    [None, 20],
    0.0125,
    1e-4,
)
for name in SPEAKERS:
    CASES[name] = Case({"extractor": "speaker"}, references.x_vector, [12], None, model=name)
for name in SPEECH:
    CASES[name] = Case(
        {"extractor": "ssl", "layers": "all"},
        lambda folder, wave: references.speech_states(folder, wave)[0],
        [None, 4, 32],
        0.02,
        model=name,
    )
for name, codebooks, hop, rate in zip(
    CODECS, (2, 2, 4, 4), (320, 320, 320, 1920), (24, 24, 16, 24), strict=True
):
    rate *= 1000
    CASES[name] = Case(
        {"extractor": "codec"}, references.tokens, [None, codebooks], hop / rate, 0, name, rate, "int32"
    )
for name in TEXT:
    CASES[name] = Case(
        {"extractor": "text"},
        lambda folder, text: references.text_states(folder, text)[:, -1],
        [None, 32],
        None,
        model=name,
    )
FROM_AUDIO = [name for name in CASES if name not in TEXT + SPEAKERS]
TEXTS = ["a", "the ferry left the harbour before the fog had lifted", "seven green bottles", "it is 5"]
CPU_ALONE = ["audio", "pitch", "autocorrelation", "energy"]
OWN_GPU_CODE = [name for name in CASES if name not in [*CPU_ALONE, "lfcc", *SPEAKERS]]
RUNS = [(name, "cpu") for name in CASES] + [(name, "gpu-code-on-cpu") for name in OWN_GPU_CODE]
RUNS += [pytest.param(name, "cuda", marks=pytest.mark.cuda) for name in CASES if name not in CPU_ALONE]


def settings_of(case, tiny):
    return case.settings | ({"model": tiny(case.model)} if case.model else {})


def engine_for(case, tiny, device="cpu"):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if device == "gpu-code-on-cpu":
            use_form(monkeypatch, "plain")
        engine = loaded("cuda" if device == "cuda" else "cpu", **settings_of(case, tiny))
    extractor = engine.extractor
    if case.model and case.model not in SPEAKERS:
        assert extractor.runner.backend.name == ("cpu" if device == "cpu" else "plain")
    elif device == "gpu-code-on-cpu":
        getattr(extractor, "power", extractor).use_torch("cpu")
    return engine


def assert_matches(found, expected, case):
    if case.dtype == "int32":
        assert found.shape == expected.shape
        assert (found != expected).mean() <= 0.002  # near ties
    elif case.settings.get("method") == "autocorrelation":  # Praat has its own rules for weak voicing
        assert found.shape == expected.shape
        is_near = np.abs(found - expected) <= case.tolerance * expected
        assert len(found) < 20 or is_near.mean() > 0.85
    else:
        assert relative_error(found, expected) <= case.tolerance


@pytest.mark.parametrize(("name", "device"), RUNS)
def test_each_item_of_a_batch_equals_the_reference_alone(name, device, tiny):
    case = CASES[name]
    engine = engine_for(case, tiny, device)
    # Loud beside quiet, an offset, and lengths on and off the frame grid.
    waves = [speech(3.0, 1), speech(2.29506, 2) / 1000, speech(2.4, 3) + 0.05, speech(2.01006, 4)]
    sources = TEXTS if name in TEXT else waves
    inputs = [engine.prepare(Example(text=text)) for text in TEXTS] if name in TEXT else waves
    arrays = engine.extractor(inputs)
    for source, array in zip(sources, arrays, strict=True):
        assert_matches(array, case.reference(case.model and tiny(case.model), source), case)
    if case.dtype == "int32":
        assert len(np.unique(arrays[0][:, 0])) > 3, "a model that gives one token proves nothing"


@pytest.mark.parametrize("name", FROM_AUDIO)
def test_frame_counts_from_the_shortest_input(name, tiny):
    case = CASES[name]
    extractor = engine_for(case, tiny).extractor
    shortest, hop = extractor.input.min_samples, extractor.output.clock.hop
    with pytest.raises(ItemError, match="too short"):
        extractor.check(np.zeros(shortest - 1, np.float32))
    extra = {0, 1, hop // 2 - 1, hop // 2, hop - 1, hop, hop + 1, 5 * hop + 7} - {-1}
    waves = [speech(1, seed)[: shortest + more] for seed, more in enumerate(sorted(extra))]
    for wave, array in zip(waves, extractor(waves), strict=True):
        assert len(array) == extractor.num_frames(len(wave)) > 0
        assert len(array) == len(case.reference(case.model and tiny(case.model), wave))
        assert np.isfinite(array).all()


@pytest.mark.parametrize(
    "name",
    [
        "fbank",
        "mfcc",
        "spectrogram",
        "whisper_mel",
        "audio",
        "hifigan",
        "vocos",
        "energy",
        "autocorrelation",
        "lfcc",
        "wav2vec2",
        "wavlm",
        "whisper",
        "encodec",
        "dac",
        "mimi",
    ],
)
def test_several_minutes(name, tiny):
    case = CASES[name]
    extractor, wave = engine_for(case, tiny).extractor, speech(125.013 * case.rate / 16_000)
    extractor.check(wave)
    (array,) = extractor([wave])
    assert len(array) == extractor.num_frames(len(wave))
    assert_matches(array, case.reference(case.model and tiny(case.model), wave), case)


@pytest.mark.parametrize("name", CASES)
def test_the_store_describes_and_reproduces_the_feature(name, tiny, project):
    case = CASES[name]
    project.add(3).config["features"] = {"it": settings_of(case, tiny)}
    if like := case.settings.get("like"):
        project.config["features"] = {
            "it": case.settings | {"like": "other"},
            "other": like | {"store": False},
        }
    store = project.build()
    entry = yaml.safe_load((store.path / "dataset.yaml").read_text())["features"]["it"]
    assert (entry["dtype"], entry["shape"], entry["frame_shift"]) == (
        case.dtype,
        case.shape,
        case.frame_shift,
    )
    assert entry["extractor"] == case.settings["extractor"]
    assert bool(entry["model"] and entry["model"]["revision"]) == bool(case.model)
    compute = store.extractor("it")
    for number, item in enumerate(store):
        assert item["it"].dtype == case.dtype
        assert list(item["it"].shape[1:]) == case.shape[1:]
        again = compute(item["text"]) if name in TEXT else compute(*soundfile.read(project.audio(number)))
        assert_matches(again, item["it"], case)


@pytest.mark.parametrize(("like", "rate", "hop"), [("hifigan", 22_050, 256), ("wav2vec2", 16_000, 320)])
def test_marks_and_durations_hold_at_any_length_and_are_reproduced(like, rate, hop, tiny, project):
    lengths, files = (0.03, 1.00006, 2.4, 125.013), project.folder / "ctm"
    files.mkdir()
    for number, seconds in enumerate(lengths):
        lines = [f"u{number} 1 {n / 10} 0.07 p{n}" for n in range(max(1, int(10 * seconds)))]
        (files / f"{number}.ctm").write_text("\n".join(lines))
        project.add(1, seconds)
    project.config["features"] = {
        "other": settings_of(CASES[like], tiny),
        "phones": {"extractor": "marks", "path": "ctm"},
        "it": {"extractor": "durations", "from": "phones", "like": "other"},
    }
    store = project.build()
    entry = store.info["features"]["it"]
    assert (entry["dtype"], entry["shape"], entry["frame_shift"]) == ("int32", [None], None)
    for number, item in enumerate(store):
        assert item["it"].sum() == len(item["other"])
        starts = np.array([mark["start"] for mark in item["phones"]])
        np.testing.assert_array_equal(starts, np.arange(max(1, int(10 * lengths[number]))) / 10)
        np.testing.assert_allclose(item["it"].cumsum() - item["it"], starts * rate / hop, atol=0.75)
        for name in ("phones", "it"):
            again = store.extractor(name)(
                *soundfile.read(project.audio(number)), marks=files / f"{number}.ctm"
            )
            assert list(again) == list(item[name])
