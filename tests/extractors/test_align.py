"""`align`: its search beside torchaudio's, spelling, scores, long audio, and other CTC models."""

import string
import tracemalloc
from unittest.mock import patch

import numpy as np
import pytest
import soundfile
from helpers import RATE, fetched, loaded, speech
from hypothesis import given
from hypothesis import strategies as st
from raw_references import CTC, as_long, computed, ctc_text, engine_of, real, recording, sentences, spans

from featshard.extractors.raw import align, ctc, recogniser
from featshard.extractors.raw.recogniser import Utterance, Window

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("raw")]  # they share the loaded models


def torchaudios(log_probs, tokens):
    import torch
    from torchaudio.functional import forced_align

    return forced_align(torch.from_numpy(log_probs)[None], torch.from_numpy(tokens)[None])[0][0].numpy()


def labels(path, tokens):
    return np.where(path % 2, np.append(tokens, 0)[path // 2], 0)


def spoken(count, seed, letters=30):
    """Return tokens, the frame of each, and logits that are about as sure as a real model's."""
    random = np.random.default_rng(seed)
    tokens, frames = random.integers(1, letters, count), np.cumsum(random.integers(2, 6, count))
    logits = random.normal(0, 1, (frames[-1] + 5, letters)).astype(np.float32)
    logits[:, 0] += 10
    logits[frames, tokens] += 20
    return tokens, frames, ctc.log_softmax(logits)


@given(st.lists(st.integers(1, 3), min_size=1, max_size=20), st.integers(0, 40), st.integers(1, 70))
def test_the_path_is_torchaudios(tokens, spare, block):
    tokens = np.array(tokens)
    logits = np.random.default_rng(block).normal(0, 3, (ctc.frames_needed(tokens)[0] + spare, 4))
    log_probs = ctc.log_softmax(logits.astype(np.float32))
    with patch.object(ctc, "_BLOCK", block):
        path = ctc.best_path(log_probs, tokens, 0)
    np.testing.assert_array_equal(labels(path, tokens), torchaudios(log_probs, tokens))


@pytest.mark.parametrize(
    "text", ["right", "lacks a passage", "has an unspoken passage", "wrong", "barely fits"]
)
def test_a_band_follows_a_long_text_to_its_end(text, monkeypatch):
    monkeypatch.setattr(ctc, "_BLOCK", 32)
    monkeypatch.setattr(ctc, "_BAND", 512)
    tokens, _, log_probs = spoken(1000, 0)
    other = spoken(len(log_probs) * 9 // 10, 1)[0]
    tokens = {
        "right": tokens,
        "lacks a passage": np.delete(tokens, slice(300, 380)),
        "has an unspoken passage": np.insert(tokens, 300, other[:40]),
        "wrong": other[:1000],
        "barely fits": other,
    }[text]
    path = ctc.best_path(log_probs, tokens, 0)
    assert set(path[path % 2 == 1] // 2) == set(range(len(tokens))) and set(np.diff(path)) <= {0, 1, 2}
    if text not in ("wrong", "barely fits"):
        np.testing.assert_array_equal(labels(path, tokens), torchaudios(log_probs, tokens))


def test_a_long_text_takes_no_table_of_frames_by_tokens():
    tokens, frames, log_probs = spoken(10_000, 0)
    tracemalloc.start()
    path = ctc.best_path(log_probs, tokens, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(path[frames], 2 * np.arange(len(tokens)) + 1)
    assert peak < 30e6  # a byte for each frame and state would be 700 MB


@pytest.fixture(scope="module")
def aligned():
    """Align any text with "The baker opens his shop at five in the morning", for one pass of the model."""
    extractor, wave = real("align").extractor, sentences()[6][0]
    logits = extractor.run([Window(0, 0, wave)])[0][0]
    return lambda text: extractor.finish(Utterance(wave, text, []), [(0, logits)])


def test_case_punctuation_digits_and_accents_keep_the_times(aligned):
    plain, text = aligned(sentences()[6][1]), "“The bäker opens his shop — at 5, in-the Morning!”"
    found, times = aligned(text), spans(plain[""])
    assert [mark["label"] for mark in found[""]] == text.split()
    expected = [*times[:5], (times[4][1],) * 2, *times[5:7], (times[7][0], times[8][1]), times[9]]
    np.testing.assert_allclose(spans(found[""]), expected, atol=0.05)
    assert found["score"] > -1.5


def test_the_score_tells_a_wrong_text(aligned):
    text = sentences()[6][1]
    assert aligned(text)["score"] > -1
    for wrong in (sentences()[1][1], text[: len(text) // 2], "Пекарь открывает лавку", "12 cats", ""):
        assert aligned(wrong)["score"] < -2, wrong


@given(st.text(max_size=40) | st.text("a 1'-.é—中", max_size=300))
def test_any_text_gives_a_mark_for_each_word_in_order(aligned, text):
    found = aligned(text)
    assert [mark["label"] for mark in found[""]] == text.split()
    times = [0, *np.ravel(spans(found[""])), len(sentences()[6][0]) / RATE]
    assert times == sorted(times) and recogniser.LOWEST_SCORE <= found["score"] <= 0


def test_a_text_that_cannot_fit_has_the_lowest_score_and_a_warning():
    (found,) = computed(real("align"), speech(0.2), texts=[sentences()[6][1]])
    assert (found["score"], found["warnings"]) == (recogniser.LOWEST_SCORE, [align.TOO_MANY_WORDS])


def test_long_audio_is_aligned_across_its_windows(monkeypatch):
    monkeypatch.setattr(recogniser, "_WHOLE_SECONDS", 5)
    monkeypatch.setattr(recogniser, "_WINDOW_SECONDS", 5)
    (wave, truth), texts = recording([9, 12, 6], 0.6), [sentences()[number][1] for number in (9, 12, 6)]
    marks = iter(computed(real("align"), as_long(wave), texts=[" ".join(texts)])[0][""])
    for text, (start, end) in zip(texts, truth, strict=True):
        words = [next(marks) for _ in text.split()]
        assert (words[0]["start"], words[-1]["end"]) == pytest.approx((start, end), abs=0.6)


def test_the_text_may_be_another_features(project):
    soundfile.write(project.add(1).audio(0), sentences()[12][0], RATE)
    project.config["features"] = {
        "times": {"extractor": "align", "model": fetched(CTC) and CTC, "from": "words"},
        "words": {"extractor": "transcribe", "model": CTC},
    }
    item = project.build()[0]
    assert [mark["label"] for mark in item["times"]] == item["words"].split() != []


def parakeet(folder):
    """Save a tiny CTC model of a family that runs through transformers, with its kind of tokenizer."""
    import tiny_generic
    import tokenizers
    import transformers as tf

    kind, config, front_end = tiny_generic.MODELS["parakeet"]()
    tiny_generic.save(kind, config, front_end, folder)
    pieces = ["<unk>", "▁", *string.ascii_lowercase, "▁a", "▁t", "he", "▁the", "<pad>"]
    merges = [("▁", "a"), ("▁", "t"), ("h", "e"), ("▁t", "he")]
    own = tokenizers.Tokenizer(tokenizers.models.BPE({one: n for n, one in enumerate(pieces)}, merges))
    own.pre_tokenizer, own.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    tokenizer = tf.ParakeetTokenizer(tokenizer_object=own, unk_token="<unk>", pad_token="<pad>")
    tf.ParakeetProcessor(front_end, tokenizer).save_pretrained(folder)
    return folder


def test_a_model_with_word_pieces_and_other_frames(tmp_path):
    folder, wave = parakeet(tmp_path), sentences()[6][0]
    assert computed(engine_of(folder, extractor="transcribe"), wave)[0][""] == ctc_text(wave, folder) != ""
    engine = engine_of(folder, extractor="align")
    assert engine.extractor._spelt(["The", "HÉ,", "42"])[0].tolist() == [31, 1, 30, -1]
    times = np.ravel(spans(computed(engine, wave, texts=["The baker opens at 5."])[0][""]))
    assert len(times) == 10 and times[:-1] / 0.08 == pytest.approx(np.round(times[:-1] / 0.08))


def test_an_item_that_only_ssl_refuses_is_its_error_alone(project, monkeypatch):
    from featshard.extractors.neural import windows

    monkeypatch.setattr(windows, "MAX_WHOLE_SECONDS", 0.5)
    monkeypatch.setattr(recogniser, "_WHOLE_SECONDS", 0.3)
    model = {"model": fetched(CTC) and CTC}
    project.add(1, 0.4).add(1, 0.6)
    project.config |= {"on_error": "skip", "max_skipped": 0.5}
    project.config["features"] = {
        "last": {"extractor": "ssl"} | model,
        "times": {"extractor": "align"} | model,
    }
    store = project.build()
    assert [item["id"] for item in store] == ["u0"]
    assert "set `window_seconds`" in (store.path / "validation.json").read_text()
    expected = loaded(extractor="ssl", **model).extractor([speech(0.4)])[0]
    np.testing.assert_allclose(store[0]["last"], expected, atol=1e-4)
    project.config["features"]["last"]["window_seconds"] = 30
    assert len(project.build()) == 2
