"""`segments: {at: FEATURE}` and `segments: {by: vad}`."""

import itertools
import shutil

import numpy as np
import pytest
import soundfile
from helpers import RATE, speech

import featshard
from featshard.errors import FeatshardError
from featshard.runs import direct
from featshard.sources.segments.grouping import Span, joined, padded

CODE = """
class Times:
    '''The text has each word with its times, as in `one@0.5-0.9`.'''
    reads, gives = "text", "marks"
    def __call__(self, texts):
        words = [[w.replace("@", "-").split("-") for w in text.split() if "@" in w] for text in texts]
        return [[{"start": float(a), "end": float(b), "label": w} for w, a, b in own] for own in words]
"""
TEXT = "One@0.5-1 two.@1.1-1.5 Three@1.6-2 four@2.2-3 @3-4.5 five@4.5-5.95"


def chapter(project, text=TEXT, wave=None, **cut):
    project.add(1).rows[0]["text"] = text
    soundfile.write(project.audio(0), speech(6) if wave is None else wave, RATE)
    (project.folder / "mine.py").write_text(CODE)
    project.config["features"] = {"times": "mine:Times", "audio": "audio"}
    project.config["sources"]["lines"] = {"from": "train", "segments": {"at": "times", **cut}}
    return project


def build(project, source="lines"):
    direct.build(project.settings())
    return featshard.open(project.folder / "results" / source)


def spans(store):
    return [(round(store.locate(i["id"]).start, 3), round(i["duration"], 3), i["text"]) for i in store]


def test_pieces_keep_their_words_and_their_samples(project):
    store, wave = build(chapter(project, max=2)), speech(6)
    assert spans(store) == [(0.4, 1.15, "One two."), (1.55, 1.55, "Three four"), (4.4, 1.6, "five")]
    assert store[0]["id"] == "u0-0000400-0001550" and store[0]["speaker"] == "s0"
    np.testing.assert_array_equal(store[1]["audio"], wave[int(1.55 * RATE) : int(3.1 * RATE)])
    assert "(28%) is left out" in project.forecast()

    project.config["sources"]["lines"]["segments"] = {"at": "times", "pause": 0, "pad": 0}
    assert [text for _, _, text in spans(build(project))] == ["One", "two.", "Three", "four", "five"]


def test_a_segment_is_cut_from_its_own_start_and_its_pieces_stay_with_their_recording(project):
    chapter(project, "One@0.5-1 two@2.5-3", pad=0).rows[0] |= {"start": 2.0, "duration": 3.5}
    project.config["sources"]["same"] = {"from": "lines", "where": {"recording": "audio/0"}}
    assert spans(build(project, "same")) == [(2.5, 0.5, "One"), (4.5, 0.5, "two")]


def test_a_mark_over_max_is_split_at_its_quietest_point(project):
    wave = np.random.default_rng(0).normal(0, 0.1, 6 * RATE)
    wave[int(3.7 * RATE) : int(3.85 * RATE)] = 0
    chapter(project, "long@0.2-5.8", wave, max=4.5, pad=0)
    (_, first, text), (second, length, _) = spans(build(project))
    assert 3.7 < second < 3.85 and (0.2 + first, second + length) == pytest.approx((second, 5.8)) and not text
    assert "its label is in no piece's text" in project.forecast()


def test_stored_audio_is_cut_where_the_original_is_gone_or_was_transformed(project):
    cut = chapter(project).config["sources"].pop("lines")["segments"]
    project.config["sources"]["train"] = {"path": "train.jsonl", "speeds": [1.0, 0.9]}
    parent = project.build()
    project.config["sources"] = {"lines": {"path": str(project.store_path), "segments": cut}}
    first = build(project)
    np.testing.assert_array_equal(
        first[2]["audio"], parent["u0-0.9"]["audio"][int(0.4 * RATE) : int(3.1 * RATE)]
    )
    waves = [item["audio"] for item in first]
    shutil.rmtree(project.folder / "audio")
    for item, wave in zip(build(project), waves, strict=True):
        np.testing.assert_array_equal(item["audio"], wave)


def test_transformed_audio_that_is_not_stored_cannot_be_cut(project):
    chapter(project).config["sources"]["train"] = {"path": "train.jsonl", "trim": 30, "features": ["times"]}
    with pytest.raises(FeatshardError, match=r"mixed or transformed.*Store it with the `audio` extractor"):
        build(project)


def test_by_vad_is_a_vad_feature_and_a_cut_at_its_marks(project):
    pytest.importorskip("onnxruntime")
    project.add(2)
    soundfile.write(project.audio(0), np.concatenate([speech(5), np.zeros(4 * RATE), speech(2, 1)]), RATE)
    soundfile.write(project.audio(1), np.zeros(RATE), RATE)
    project.config["sources"] = {"train": {"path": "train.jsonl", "segments": {"by": "vad", "max": 3}}}
    project.config["only"] = "train"
    store = project.build()
    found = spans(store)
    assert store.features == ("fbank",) and max(length for _, length, _ in found) <= 3
    assert not any(start < 8.5 and start + length > 5.5 for start, length, _ in found)
    assert 5 < sum(length for _, length, _ in found) < 7.6
    plan = project.forecast()
    assert "of audio (" in plan and "leaves out 1 item with no marks" in plan and "1 job" not in plan

    del project.config["only"]
    project.config["features"]["speech"] = {"extractor": "vad", "max": 3}
    project.config["sources"] = {
        "whole": {"path": "train.jsonl", "features": ["speech"]},
        "lines": {"from": "whole", "segments": {"at": "speech", "max": 3}, "features": ["fbank"]},
    }
    assert spans(build(project)) == found


@pytest.mark.parametrize("seed", range(20))
def test_any_marks_are_kept_once_in_order_and_within_the_limits(seed):
    random = np.random.default_rng(seed)
    most, pause, pad = (int(random.integers(*span)) for span in ((500, 5000), (1, 800), (0, 400)))
    times = np.cumsum(np.c_[random.choice([0, 30, 200, 900], 200), random.integers(1, 500, 200)]).tolist()
    marks = [Span(start, end, f"w{start}") for start, end in zip(times[::2], times[1::2], strict=True)]
    pieces = list(padded(list(joined(marks, pause, most)), pad, most, times[-1] + 7))
    assert " ".join(piece.label for piece in pieces).split() == [mark.label for mark in marks]
    assert all(before.end <= after.start for before, after in itertools.pairwise(pieces))
    assert pieces[0].start >= 0 and pieces[-1].end <= times[-1] + 7
    for piece in pieces:
        own = [mark for mark in marks if mark.label in piece.label.split()]
        assert 0 <= own[0].start - piece.start <= pad and 0 <= piece.end - own[-1].end <= pad
        assert piece.end - piece.start <= most
        assert all(after.start - before.end < pause for before, after in itertools.pairwise(own))
