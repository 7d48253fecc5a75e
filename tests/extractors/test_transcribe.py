"""`transcribe`: silence, loops, long audio, languages, and the pass that it shares."""

import numpy as np
import pytest
import soundfile
from helpers import RATE, fetched, loaded
from hypothesis import given
from hypothesis import strategies as st
from raw_references import CTC, WHISPER, as_long, computed, real, recording, sentences, whisper_text

from featshard import FeatshardError
from featshard.extractors.neural.runner import Runner
from featshard.extractors.raw import recogniser, streaming, transcribe

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("raw")]  # they share the loaded models


@pytest.mark.parametrize("settings", [{}, {"model": CTC}])
def test_silence_noise_and_a_tone_give_no_text(settings):
    noise = np.random.default_rng(0).normal(0, 0.1, 3 * RATE).astype(np.float32)
    tone = np.sin(np.arange(3 * RATE, dtype=np.float32) * 2 * np.pi * 200 / RATE) / 3
    for found in computed(real("transcribe", **settings), noise * 0, noise, noise / 1000, tone):
        assert (found[""], found["language"], found["score"]) == ("", "", recogniser.LOWEST_SCORE)


def test_faint_speech_is_not_taken_for_silence():
    assert "morning" in computed(real("transcribe"), sentences()[12][0] / 300)[0][""]


def test_a_given_language_and_no_check_for_silence_give_the_stock_text():
    engine, waves = real("transcribe", language="German", skip_silence=False), [np.zeros(RATE, np.float32)]
    (found,) = computed(engine, *waves)
    assert (found[""], found["language"]) == (whisper_text(waves[0], language="de"), "de")
    assert found[""]


def test_recorded_speech_gives_the_stock_text(shared_data):
    waves = [
        soundfile.read(path, dtype="float32")[0] for path in sorted(shared_data.glob("speech/austen-09*"))
    ]
    for wave, found in zip(waves, computed(real("transcribe"), *waves), strict=True):
        assert (found[""], found["language"], found["warnings"]) == (whisper_text(wave), "en", [])
        assert -1 < found["score"] < 0


def test_nothing_past_30_seconds_is_dropped():
    wave = np.concatenate([recording([6])[0], np.zeros(70 * RATE, np.float32), recording([12])[0]])
    text = computed(real("transcribe"), as_long(wave))[0][""].lower()
    assert text.startswith("the") and "shop" in text and "good morning" in text


@given(st.integers(1, 3000), st.integers(1, 700), st.integers(0, 99))
def test_pieces_fit_and_leave_nothing_out(length, block, seed):
    wave = np.random.default_rng(seed).normal(size=length).astype(np.float32)
    starts, pieces = zip(*streaming.quiet_pieces(as_long(wave, block), 300, 100), strict=True)
    np.testing.assert_array_equal(np.concatenate(pieces), wave)
    assert list(starts) == np.cumsum([0, *map(len, pieces[:-1])]).tolist()
    assert all(min(50, length) <= len(piece) <= 300 for piece in pieces)


def test_a_loop_is_cut_and_counted(project, shared_data):
    stutter = np.tile(soundfile.read(shared_data / "speech/austen-0880.flac")[0][3000:7000], 12)
    soundfile.write(project.add(1).audio(0), stutter, RATE)
    words = {"extractor": "transcribe", "model": fetched(WHISPER) and WHISPER, "language": "en"}
    project.config["features"] = {"words": words | {"skip_silence": False}}
    store = project.build()
    assert 0 < len(store[0]["words"].split()) < 8 and store[0]["words_score"] == recogniser.LOWEST_SCORE
    assert (store.path / "validation.json").read_text().count(transcribe.LOOPED) == 1


def test_longer_audio_that_loops_is_tried_again_in_halves(monkeypatch):
    engine = real("transcribe")
    search, calls = engine.extractor._search, []

    def fails_first(states, seconds):
        calls.append(found := search(states, seconds))
        found[0].ended &= len(calls) > 1
        return found

    monkeypatch.setattr(engine.extractor, "_search", fails_first)
    (found,) = computed(engine, recording([6, 12])[0])
    assert list(map(len, calls)) == [1, 2] and found["warnings"] == [transcribe.RETRIED]
    assert "shop" in found[""] and "Good morning" in found[""] and found["score"] > -1


@given(
    st.lists(st.integers(0, 99), unique=True, min_size=1, max_size=20), st.integers(0, 19), st.integers(1, 30)
)
def test_a_loop_needs_four_repeats_and_more_tokens_than_anybody_says(tokens, start, repeats):
    from featshard.extractors.raw.whisper_search import without_loop

    before, phrase = tokens[: start % len(tokens)], tokens[start % len(tokens) :]
    is_loop = repeats >= 4 and repeats * len(phrase) >= 25
    assert without_loop(before + phrase * repeats, 25) == (tokens if is_loop else None)


def test_a_language_or_a_model_that_does_not_fit_is_named(tiny):
    with pytest.raises(FeatshardError, match=r"`language` is 'englsh', which this model lacks.*'english'"):
        real("transcribe", language="englsh")
    for extractor in ("transcribe", "align"):
        with pytest.raises(FeatshardError, match="has no CTC head"):
            loaded(extractor=extractor, model=tiny("hubert"))


@pytest.mark.parametrize("model", [WHISPER, CTC])
def test_features_of_one_model_share_its_pass(model, project, monkeypatch):
    wave, text = sentences()[12]
    soundfile.write(project.add(1).audio(0), wave, RATE)
    project.rows[0]["text"], states = text, {"extractor": "ssl", "model": str(fetched(model)), "layers": [2]}
    project.config["features"] = {
        "l2": states,
        "words": {"extractor": "transcribe", "model": states["model"]},
    }
    if model == CTC:
        project.config["features"]["times"] = {"extractor": "align", "model": states["model"]}
    passes, start = [], Runner.start
    monkeypatch.setattr(Runner, "start", lambda self, waves: passes.append(len(waves)) or start(self, waves))
    item = project.build()[0]
    assert passes == [1] and "morning" in item["words"].lower()
    np.testing.assert_allclose(item["l2"], loaded(**states).extractor([wave])[0], atol=1e-4)
