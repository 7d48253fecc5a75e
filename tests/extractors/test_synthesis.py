"""`mel`, `pitch`, `energy`, `speaker` and `torchaudio`, beyond what the conformance suite asks of all."""

import re
from collections import Counter

import numpy as np
import pytest
import references
import soundfile
import soxr
import yaml
from helpers import ROOT, loaded, relative_error, speech
from hypothesis import given, settings
from hypothesis import strategies as st
from references import MELS
from tiny_models import SPEAKERS

from featshard import FeatshardError, audio
from featshard.errors import ItemError
from featshard.extractors import prosody

METHODS = ("pyin", "autocorrelation")
GRIDS = {
    "hifigan": ({"extractor": "mel"}, 128),  # with the sample in the middle of frame 0
    "vocos": ({"extractor": "mel", "preset": "vocos"}, 0),
    "fbank": ({"extractor": "fbank"}, 80),
    "snipped": ({"extractor": "fbank", "snip_edges": True}, 200),
}


def tone(hertz, rate, harmonics=(1, 0.6, 0.3, 0.2)):
    """`hertz` has the pitch at each sample."""
    phase = 2 * np.pi * np.cumsum(hertz) / rate
    return (sum(size * np.sin(n * phase) for n, size in enumerate(harmonics, 1)) / 4).astype(np.float32)


@pytest.mark.parametrize("preset", MELS)
def test_a_mel_has_its_references_frames_at_every_length_with_and_without_the_kernel(preset):
    extractor, tape = loaded(extractor="mel", preset=preset).extractor, speech(1, 5)[6000:]
    assert extractor.kernel, "the kernel was not built"
    for length in range(extractor.input.min_samples, 1400):
        assert extractor.num_frames(length) == (length // 256 + (preset == "vocos"))
    waves = [tape[:length] for length in (256, 385, 511, 512, 513, 767, 768, 1023, 1024, 1025, 10_000)]
    waves.append(np.zeros(3000, np.float32))
    for _ in ("kernel", "NumPy"):
        for wave, array in zip(waves, extractor(waves), strict=True):
            assert relative_error(array, MELS[preset](wave)) < 1e-4
        extractor.kernel = None


def test_an_empty_band_holds_no_more_rounding_than_torchaudios():
    import torch
    from torchaudio.transforms import MelSpectrogram

    wave = soxr.resample(speech(2), 16_000, 24_000)
    in_float64 = MelSpectrogram(24_000, 1024, hop_length=256, n_mels=100, power=1).double()
    exact = in_float64(torch.tensor(wave).double()).clip(min=1e-7).log().T.numpy()
    (found,) = loaded(extractor="mel", preset="vocos").extractor([wave])
    assert relative_error(found[:, :85], exact[:, :85]) < 1e-4  # up to 7.6 kHz
    assert relative_error(found, exact) < 2 * relative_error(references.vocos_mel(wave), exact)


@settings(max_examples=25)
@given(st.data())
def test_each_value_of_a_mel_can_be_set(data):
    import librosa

    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    rate, size, power = draw(16_000, 44_100), draw(400, 512, 1023, 2048), draw(1, 2)
    hop, window, center = draw(80, 125, 400), draw(size, 320), draw(True, False)
    filters = {"bins": draw(20, 40), "low_freq": draw(0, 1200), "high_freq": draw(7600, 0)}
    scale, norm, log10 = draw("slaney", "htk"), draw("slaney", "none"), draw(True, False)
    keys = {"sample_rate": rate, "n_fft": size, "hop_length": hop, "win_length": window, "center": center}
    keys |= {"power": power, "mel_scale": scale, "norm": norm, "log10": log10, "floor": 1e-3, "epsilon": 0}
    wave = speech(0.5)
    expected = librosa.feature.melspectrogram(
        y=wave if center else np.pad(wave, (size - hop) // 2, "reflect"),
        **{"sr": rate, "n_fft": size, "hop_length": hop, "win_length": window, "center": center},
        **{"n_mels": filters["bins"], "fmin": filters["low_freq"], "fmax": filters["high_freq"] or None},
        **{"power": power, "htk": scale == "htk", "norm": None if norm == "none" else norm},
        pad_mode="reflect",
    ).T.clip(min=1e-3)
    (found,) = loaded(extractor="mel", **keys, **filters).extractor([wave])
    assert relative_error(found, np.log10(expected) if log10 else np.log(expected)) < 1e-4


def test_a_preset_is_only_its_values(project):
    project.add(2).config["features"] = {"mel": {"extractor": "mel", "preset": "bigvgan"}}
    project.build()
    project.config["features"]["mel"] = {
        "extractor": "mel",
        "sample_rate": 24_000,
        "bins": 100,
        "high_freq": 0,
    }
    assert project.plan() == {}


@pytest.mark.parametrize("method", METHODS)
def test_pitch_is_within_a_hundredth_on_known_tones_and_zero_without_a_voice(method):
    extractor, rate = loaded(extractor="pitch", method=method, like={"extractor": "mel"}).extractor, 22_050
    for hertz in (55, 82.4, 110, 146.8, 201.3, 333, 523.3, 987):
        for harmonics in [(1,), (0.3, 1, 0.5, 0.4)]:
            (found,) = extractor([tone(np.full(rate // 3, hertz), rate, harmonics)])
            np.testing.assert_allclose(found[3:-3], hertz, rtol=0.01)
    noise = np.random.default_rng(0).normal(0, 0.1, rate).astype(np.float32)
    for wave in (noise, 0 * noise):
        assert not extractor([wave])[0].any()


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("method", METHODS)
def test_pitch_and_energy_lie_on_the_frames_of_their_feature(grid, method):
    like, centre = GRIDS[grid]
    pitch = loaded(extractor="pitch", like=like, method=method).extractor
    energy = loaded(extractor="energy", like=like).extractor
    frames, clock = loaded(**like).extractor, pitch.output.clock
    glide = 150 * 2 ** (np.arange(clock.sample_rate) / clock.sample_rate)  # 0.35 % in half a frame
    wave = tone(glide, clock.sample_rate)
    (found,) = pitch([wave])
    assert len(found) == len(frames([wave])[0])
    errors = found[4:-4] / glide[centre + clock.hop * np.arange(4, len(found) - 4)] - 1
    assert np.abs(errors).max() < 0.01 and abs(errors.mean()) < 0.001

    click = np.zeros(clock.sample_rate, np.float32)
    click[centre + 20 * clock.hop] = 1
    (found,) = energy([click])
    assert found.argmax() == 20 and found[19] == pytest.approx(found[21])


def test_the_documented_class_on_pitch_runs(project):
    page = (ROOT / "docs/extractors.md").read_text()
    code, features = re.search(r"```python\n(# voicing\.py\n.*?)```\s*```yaml\n(.*?)```", page, re.S).groups()
    (project.folder / "voicing.py").write_text(code)
    project.add(1).config |= yaml.safe_load(features)
    item = project.build()[0]
    assert project.open().features == ("mel", "voicing_log", "voicing_share")
    assert item["voicing_log"].shape == item["mel"].shape[:1]
    assert 0 < item["voicing_share"] == pytest.approx(np.isfinite(item["voicing_log"]).mean())


@pytest.mark.parametrize("method", METHODS)
def test_pitch_is_the_same_in_blocks(monkeypatch, method):
    extractor, wave = (
        loaded(extractor="pitch", method=method, like={"extractor": "fbank"}).extractor,
        speech(5 if method == "pyin" else 15),
    )
    (whole,) = extractor([wave])
    monkeypatch.setattr(prosody, "_PITCH_BLOCK", 170)
    np.testing.assert_allclose(extractor([wave])[0], whole, rtol=1e-5)
    assert 0.3 < (whole > 0).mean() < 0.9


@pytest.mark.parametrize("method", METHODS)
def test_pitch_of_real_speech_is_the_spacing_of_its_harmonics(shared_data, method):
    """The cepstrum's peak is the second opinion, in frames where it stands out."""
    extractor = loaded(extractor="pitch", method=method, like={"extractor": "fbank"}).extractor
    for path in sorted(shared_data.glob("speech/*.flac"))[:3]:
        wave, rate = soundfile.read(path, dtype="float32", frames=64_000)
        (found,) = extractor([wave])
        spectra = references.gan_spectrum(wave, 800, 160)
        cepstra = np.fft.irfft(np.log(spectra + 1e-4), 3200)[:, 160:1000]  # 64 to 400 Hz
        is_clear = cepstra.max(1) > 5.5 * cepstra.std(1)
        theirs, ours = 4 * rate / (160 + cepstra.argmax(1)[is_clear]), found[: len(is_clear)][is_clear]
        assert is_clear.sum() > 30 and (np.abs(ours / theirs - 1) < 0.05).mean() > 0.9
        assert not found[: len(spectra)][spectra.sum(1) < np.percentile(spectra.sum(1), 5)].any()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_no_stored_pitch_lies_outside_its_range(project, method, dtype):
    low, high = 100.02, 299.9  # float16 would round both outwards
    soundfile.write(project.add(1).audio(0), tone(np.geomspace(90, 330, 48_000), 16_000), 16_000)
    keys = {"low_freq": low, "high_freq": high, "method": method, "dtype": dtype}
    project.config["features"]["f0"] = {"extractor": "pitch", "like": "fbank"} | keys
    found = project.build()[0]["f0"].astype(float)
    assert low <= found[found > 0].min() < 1.01 * low and 0.99 * high < found.max() <= high


def test_autocorrelation_errs_no_more_than_pyin_on_speech_whose_pitch_is_known(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from known_pitch import CONDITIONS, Errors, spoken_again

    known, random = list(spoken_again([speech(2, 1), speech(2, 2)], seed=0)), np.random.default_rng(0)
    waves = [change(wave, random).astype(np.float32) for change in CONDITIONS.values() for wave, _ in known]
    truth = np.concatenate([hertz[80::160] for _, hertz in known] * len(CONDITIONS))
    extractors = (loaded(extractor="pitch", like={"extractor": "fbank"}, method=m).extractor for m in METHODS)
    theirs, ours = (Errors.of(np.concatenate(extractor(waves)), truth) for extractor in extractors)
    assert ours.gross <= theirs.gross and ours.gross + ours.missed < 0.05
    assert ours.invented <= theirs.invented and ours.cents < 15


def test_a_second_voice_keeps_its_own_octave():
    extractor = loaded(extractor="pitch", like={"extractor": "fbank"}, method="autocorrelation").extractor
    turns = np.repeat([90, 90, 90, 290, 90, 90, 90, 620], 4800)
    errors = extractor([tone(turns, 16_000)])[0] / turns[80::160] - 1
    assert np.abs(errors.reshape(8, 30)[:, 4:-4]).max() < 0.01


@pytest.mark.parametrize("grid", GRIDS)
def test_a_whistling_consonant_is_no_voice(shared_data, grid):
    extractor = loaded(extractor="pitch", like=GRIDS[grid][0], method="autocorrelation").extractor
    wave, rate = soundfile.read(shared_data / "speech/austen-0920.flac", dtype="float32")
    (found,) = extractor([soxr.resample(wave, rate, extractor.input.sample_rate)])
    assert found.max() < 2 * 104 and (found > 0).mean() > 0.6


def test_the_features_of_a_synthesis_store_share_one_decoding_and_one_clock(project, tiny, monkeypatch):
    decoded, load = Counter(), audio.load
    monkeypatch.setattr(audio, "load", lambda item, root: decoded.update([item.id]) or load(item, root))
    project.add(3).config["features"] = {
        "mel": {"extractor": "mel", "preset": "hifigan"},
        "f0": {"extractor": "pitch", "like": "mel"},
        "energy": {"extractor": "energy", "like": "mel"},
        "voice": {"extractor": "speaker", "model": tiny("wavlm-sv")},
        "lfcc": {"extractor": "torchaudio", "transform": "LFCC", "n_lfcc": 20},
        "states": {"extractor": "ssl", "model": tiny("hubert"), "store": False},
        "slow": {"extractor": "energy", "like": "states"},
    }
    store = project.build()
    assert decoded == {"u0": 1, "u1": 1, "u2": 1}
    for number, item in enumerate(store):
        wave = soxr.resample(soundfile.read(project.audio(number), dtype="float32")[0], 16_000, 22_050)
        assert item["f0"].shape == item["energy"].shape == item["mel"].shape[:1] == (len(wave) // 256,)
        assert len(item["slow"]) == (round(item["duration"] * 16_000) - 80) // 320

    project.config["features"]["mel"]["bins"] = 40
    assert set(project.plan()) == {"mel/0"}
    project.config["features"]["mel"]["hop_length"] = 128
    assert set(project.plan()) == {"mel/0", "f0/0", "energy/0"}


@pytest.mark.parametrize("name", SPEAKERS)
def test_a_speaker_vector_takes_the_shortest_input_that_its_model_does(name, tiny):
    extractor = loaded(extractor="speaker", model=tiny(name)).extractor
    wave = speech(1)[3000:][: extractor.input.min_samples]
    found, other = extractor([wave, speech(1, 1)])
    assert relative_error(found, references.x_vector(tiny(name), wave)) < 1e-3
    assert relative_error(found, other) > 0.05, "a model that gives one vector proves nothing"
    with pytest.raises(ItemError, match="too short"):
        extractor.check(wave[:-1])
    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert np.isnan(references.x_vector(tiny(name), wave[:-320])).all()


def test_a_long_item_needs_windows_for_its_speaker_vector(tiny):
    folder, wave = tiny("wavlm-sv"), speech(5)
    with pytest.raises(ItemError, match="window_seconds"):
        loaded(extractor="speaker", model=folder).extractor.check(np.zeros(121 * 16_000, np.float32))
    (found,) = loaded(extractor="speaker", model=folder, window_seconds=3).extractor([wave])
    halves = [references.x_vector(folder, half) for half in np.split(wave, 2)]
    assert relative_error(found, np.mean(halves, 0)) < 1e-4


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Spectrogram", {"n_fft": 512, "hop_length": 100, "center": False, "power": 1}),
        ("Spectrogram", {"n_fft": 255, "pad": 30, "pad_mode": "constant", "normalized": True}),
        ("MelSpectrogram", {"sample_rate": 8000, "n_mels": 40, "mel_scale": "slaney"}),
        ("MFCC", {"n_mfcc": 13, "melkwargs": {"n_fft": 400, "hop_length": 160, "n_mels": 23}}),
        ("SpectralCentroid", {"sample_rate": 16_000}),
        ("Preemphasis", {"coeff": 0.9}),
        ("Deemphasis", {}),
        ("MuLawEncoding", {"quantization_channels": 128}),
        ("PitchShift", {"sample_rate": 16_000, "n_steps": 12}),
        ("Vad", {"sample_rate": 16_000}),
        ("Loudness", {"sample_rate": 16_000}),
    ],
)
def test_a_transform_gives_what_torchaudio_gives(name, options):
    extractor = loaded(extractor="torchaudio", transform=name, **options).extractor
    waves = [speech(1.013), speech(0.7, 1) / 30, speech(1, 2)[4000:][: extractor.input.min_samples]]
    for wave, array in zip(waves, extractor(waves), strict=True):
        expected = references.transformed(name, wave[None], **options)
        np.testing.assert_allclose(array, expected[..., 0] if expected.ndim else expected, rtol=1e-5)
        assert extractor.num_frames(len(wave)) in ([None] if name in ("Vad", "Loudness") else [len(array)])


def test_transforms_of_other_features(project):
    import torch
    from torchaudio import functional, transforms

    def of(upstream, name, **options):
        return {"extractor": "torchaudio", "from": upstream, "transform": name, **options}

    project.add(2).config["features"] = {
        "power": of(None, "Spectrogram", window_fn="hamming"),
        "mel": of("power", "MelScale", n_mels=20, store=False),
        "db": of("mel", "AmplitudeToDB", top_db="6e1"),
        "deltas": of("db", "ComputeDeltas"),
        "normal": of("db", "SlidingWindowCmn", cmn_window=10, min_cmn_window=5),
    }
    item, wave = project.build()["u1"], torch.tensor(soundfile.read(project.audio(1), dtype="float32")[0])
    mel = transforms.MelSpectrogram(n_mels=20, window_fn=torch.hamming_window)(wave)
    decibels = transforms.AmplitudeToDB(top_db=60)(mel)
    assert relative_error(item["db"], decibels.T.numpy()) < 1e-5
    assert relative_error(item["deltas"], functional.compute_deltas(decibels).T.numpy()) < 1e-4
    assert relative_error(item["normal"], functional.sliding_window_cmn(decibels.T, 10, 5).numpy()) < 1e-4


def test_mfcc_with_deltas_is_huberts_first_feature():
    wave = speech(2)
    keys = {"extractor": "mfcc", "snip_edges": True, "high_freq": 0}
    (found,), (once,) = (loaded(**keys, deltas=orders).extractor([wave]) for orders in (True, 1))
    for columns in (slice(0, 13), slice(13, 26), slice(26, 39)):
        assert relative_error(found[:, columns], references.hubert_mfcc(wave)[:, columns]) < 1e-4
    np.testing.assert_array_equal(once, found[:, :26])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"extractor": "mel", "preset": "hifi"}, "hifigan"),
        ({"extractor": "mel", "n_fft": 128}, "must be at most `n_fft`"),
        ({"extractor": "mel", "sample_rate": 8000}, "between 0 and 4000"),
        ({"extractor": "pitch"}, "like"),
        ({"extractor": "pitch", "like": {"extractor": "audio"}}, "from 1 ms to 1 s"),
        ({"extractor": "pitch", "like": {"extractor": "mel"}, "low_freq": 900}, "an octave"),
        ({"extractor": "speaker", "model": "hubert"}, "no x-vector model"),
        ({"extractor": "torchaudio", "transform": "MelSpectogram"}, "Did you mean 'MelSpectrogram'"),
        ({"extractor": "torchaudio", "transform": "LFCC", "n_lfc": 3}, "Did you mean 'n_lfcc'"),
        ({"extractor": "torchaudio", "transform": "MFCC", "n_mfcc": 999}, "MFCC refuses these keys"),
        ({"extractor": "torchaudio", "transform": "MFCC", "n_mfcc": "many"}, "MFCC refuses these keys"),
        ({"extractor": "torchaudio", "transform": "Spectrogram", "power": None}, "complex numbers"),
        ({"extractor": "torchaudio", "transform": "Spectrogram", "window_fn": "os.system"}, "`window_fn` is"),
        ({"extractor": "torchaudio", "transform": "ComputeDeltas"}, "needs `from`"),
    ],
)
def test_a_fault_is_named(keys, message, tiny):
    with pytest.raises(FeatshardError, match=message):
        loaded(**keys | ({"model": tiny(keys["model"])} if "model" in keys else {}))
