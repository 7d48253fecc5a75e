"""`vad` beside Silero's own code."""

import itertools
import tracemalloc

import numpy as np
import pytest
import soundfile
from helpers import RATE
from hypothesis import given
from hypothesis import strategies as st
from raw_references import as_long, computed, real, recording, silero, spans, speech_marks

from featshard import FeatshardError
from featshard.audio.long import LongSamples
from featshard.extractors.raw import streaming, vad

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("recorded", [False, True])
def test_probabilities_and_marks_are_sileros(recorded, request):
    import torch

    wave = recording([0, 9, 17])[0][:-77]
    if recorded:
        path = request.getfixturevalue("shared_data") / "speech" / "1088-134315-0000.flac"
        wave = soundfile.read(path, dtype="float32")[0]
    expected = silero()[1].audio_forward(torch.from_numpy(wave), RATE)[0].numpy()
    marks = speech_marks(wave)
    assert len(marks) >= 2
    for found in computed(real("vad", probabilities=True), wave, as_long(wave)):
        np.testing.assert_allclose(found["probabilities"], expected, atol=1e-4)
        assert spans(found[""]) == marks


@given(
    st.lists(st.tuples(st.sampled_from([0.0, 0.2, 0.4, 0.6, 1.0]), st.integers(1, 12)), min_size=1),
    st.sampled_from([0.1, 0.5, 0.7]),
    st.tuples(*[st.sampled_from([0, 32, 100, 250])] * 3),
    st.integers(0, 511),
)
def test_any_probabilities_give_sileros_spans(runs, threshold, milliseconds, short):
    probabilities = np.repeat(*map(np.array, zip(*runs, strict=True)))
    speech, silence, pad = milliseconds
    count = len(probabilities) * 512 - short
    expected = silero()[0].utils_vad.get_speech_timestamps_from_probs(
        probabilities, RATE, threshold, speech, np.inf, silence, pad, audio_length_samples=count
    )
    settings = vad.VadSettings(
        threshold=threshold, min_speech=speech / 1000, min_silence=silence / 1000, pad=pad / 1000
    )
    assert vad.speech_spans(probabilities, count, settings) == [
        (one["start"], one["end"]) for one in expected
    ]


@given(st.integers(0, 9999), st.integers(1, 400_000), st.integers(4000, 100_000), st.booleans())
def test_split_pieces_fit_and_leave_nothing_out(start, length, most, flat):
    power = np.random.default_rng(start).random(-(-(start + length) // 512)) * (not flat)
    pieces = list(vad.split((start, start + length), power, most))
    assert (pieces[0][0], pieces[-1][1]) == (start, start + length)
    assert all(one[1] == following[0] for one, following in itertools.pairwise(pieces))
    assert all(min(length, most // 4, RATE) <= end - first <= most for first, end in pieces)


def test_long_speech_is_split_at_its_quietest_point():
    wave, _ = recording([0, 1, 2], pause=0)
    wave += np.random.default_rng(0).normal(0, 0.003, len(wave)).astype(np.float32)
    wave[round(4.5 * RATE) : round(4.6 * RATE)] = 0
    first, second = computed(real("vad", min_silence=2, max=8), wave)[0][""]
    assert 4.5 < first["end"] == second["start"] < 4.6


@given(st.integers(1, 50), st.lists(st.tuples(st.integers(0, 110), st.integers(0, 60))))
def test_spans_are_read_whatever_the_blocks(block, wanted):
    wave, wanted = np.arange(100, dtype=np.float32), [(start, start + size) for start, size in sorted(wanted)]
    found = streaming.read_spans(as_long(wave, block), wanted)
    assert [span.tolist() for span in found] == [wave[start:end].tolist() for start, end in wanted]


def test_long_audio_is_never_whole_in_memory():
    engine, block = real("vad", probabilities=True), recording([0, 1])[0]
    wave = LongSamples((40 * len(block),), lambda: (block.copy() for _ in range(40)))
    tracemalloc.start()
    marks = computed(engine, wave)[0][""]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(marks) >= 80
    assert peak < 4 * len(wave) / 4


def test_silence_and_one_sample_have_no_marks():
    found = computed(real("vad", probabilities=True), np.zeros(RATE, np.float32), np.ones(1, np.float32))
    assert [one[""] for one in found] == [[], []]


def test_the_store_has_marks_and_probabilities(project):
    project.add(2).config["features"] = {"speech": {"extractor": "vad", "probabilities": True}}
    soundfile.write(project.audio(1), recording([3, 4])[0], RATE)
    wave, store = soundfile.read(project.audio(1), dtype="float32")[0], project.build()
    assert spans(store["u1"]["speech"]) == speech_marks(wave)
    assert store["u1"]["speech_probabilities"].shape == (-(-len(wave) // 512),)
    assert store.extractor("speech")(wave, RATE) == store["u1"]["speech"]
    assert project.plan() == {}


@pytest.mark.parametrize(
    ("change", "message"),
    [({"module": "absent_package"}, "Install featshard's `vad` extra"), ({"digest": "0"}, "other weights")],
)
def test_missing_or_other_weights_are_refused(change, message):
    with pytest.raises(FeatshardError, match=message):
        vad.WEIGHTS._replace(**change).path()
