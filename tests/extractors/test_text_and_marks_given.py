"""Text and time marks on their way into a store, and into other features."""

import re

import numpy as np
import pytest
import soundfile
from helpers import RATE, speech

from featshard import FeatshardError

CODE = """
import numpy as np

class Hear:
    sample_rate, frame_shift = 16000, 0.01
    returns = {"words": {"gives": "text"}, "times": {"gives": "marks"}, "score": {"frame_shift": None}}

    def __call__(self, waves):
        return [
            {
                "words": f"é {len(wave)}",
                "times": [{"start": np.float32(0), "end": len(wave) / 16000, "label": "é"}],
                "score": 0.5,
            }
            for wave in waves
        ]

class Join:
    reads, gives = ["speaker"], "text"

    def __call__(self, words, times, fbanks, speakers):
        return [
            f"{word}|{marks[0]['end']}|{fbank.shape}|{speaker}"
            for word, marks, fbank, speaker in zip(words, times, fbanks, speakers)
        ]

class Bad:
    reads = "text"

    def __init__(self, gives, value):
        self.gives, self.value = gives, value

    def __call__(self, texts):
        return [self.value for _ in texts]
"""


def use(project, **features):
    (project.folder / "kinds.py").write_text(CODE)
    project.add(5).config["features"] = features
    return project


@pytest.mark.parametrize("store_inputs", [True, False])
def test_one_class_gives_each_kind_and_another_reads_them_all(project, store_inputs):
    store = use(
        project,
        fbank={"extractor": "fbank"},
        heard={"extractor": "kinds:Hear", "dtype": "float16", "store": store_inputs},
        joined={"extractor": "kinds:Join", "from": ["heard_words", "heard_times", "fbank"]},
    ).build()
    for number, item in enumerate(store):
        wave = soundfile.read(project.audio(number), dtype="float32")[0]
        assert item["joined"] == f"é {len(wave)}|{len(wave) / RATE}|{item['fbank'].shape}|{item['speaker']}"
    assert store.extractor("joined")(wave, RATE, speaker=item["speaker"]) == item["joined"]
    if store_inputs:
        marks = [{"start": 0.0, "end": len(wave) / RATE, "label": "é"}]
        assert store.extractor("heard_times")(wave, RATE) == item["heard_times"] == marks
        assert item["heard_score"].dtype == np.float16
    assert project.plan() == {}
    project.config["shard_size"], before = 3, [item["joined"] for item in store]
    assert [item["joined"] for item in project.build()] == before


def mark(end):
    return [{"start": 0, "end": end, "label": ""}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gives": "marks", "value": mark(400)}, "'u0'.*ends after the item, which lasts 0.400 s"),
        ({"gives": "marks", "value": "words"}, "'u0'.*which is no list"),
        ({"gives": "text", "value": 3}, "'u0'.*Give a str"),
        ({"gives": "txt", "value": "a"}, 'set `gives = "text"`'),
        ({"gives": "text", "value": "a", "dtype": "float16"}, "only arrays take `dtype`"),
        ({"gives": "text", "value": "a", "encoding": "torch"}, "only arrays take `dtype` or `encoding`"),
    ],
)
def test_what_does_not_fit_its_kind_is_refused(project, settings, message):
    with pytest.raises(FeatshardError, match=re.compile(message, re.S)):
        use(project, bad={"extractor": "kinds:Bad", **settings}).build()


def test_stored_marks_are_refused_once_their_item_is_far_shorter(project):
    use(project, times={"extractor": "kinds:Bad", "gives": "marks", "value": mark(1.35)}).build()
    soundfile.write(project.audio(1), speech(0.1), RATE)
    with pytest.raises(FeatshardError, match=r"'u1'.*ends after the item"):
        project.build()


def test_units_are_not_made_from_text(project):
    np.save(project.folder / "centroids.npy", np.eye(3, dtype=np.float32))
    for own in ({"clusters": 2}, {"centroids": "centroids.npy"}):
        units = {"extractor": "kmeans", "from": "heard_words", **own}
        with pytest.raises(FeatshardError, match="`from` must name a feature with frames"):
            use(project, heard={"extractor": "kinds:Hear"}, units=units).build()
