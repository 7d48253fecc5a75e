"""Long recordings: time marks, even pieces, GigaSpeech's JSON, and `shard_hours`."""

import itertools
import json

import numpy as np
import pytest
import soundfile
from corpora import Corpus, converted, record, write
from helpers import RATE, speech
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from featshard.errors import FeatshardError
from featshard.manifest.assign import Assigner

SIDECAR = {"by": "sidecar"}
GRID = """File type = "ooTextFile"
Object class = "TextGrid"

xmin = 0
xmax = 5
tiers? <exists>
size = 3
item []:
"""


def tier(number, name, *intervals):
    head = f'    item [{number}]:\n        class = "IntervalTier"\n        name = "{name}"\n'
    head += f"        xmin = 0\n        xmax = 5\n        intervals: size = {len(intervals)}\n"
    return head + "".join(
        f'\tintervals [{n}]:\n\t\txmin = {a}\n\t\txmax = {b}\n\t\ttext = "{c}"\n'
        for n, (a, b, c) in enumerate(intervals, 1)
    )


FIRST, SECOND = 'Good "morning", café.', "It is 7"
LONG_GRID = (
    GRID
    + tier(1, "ann", (0, 0.5, ""), (0.5, 1.75, FIRST.replace('"', '""')), (1.75, 5, ""))
    + tier(2, "bob", (0, 2, " "), (2, 4.5, SECOND), (4.5, 5, ""))
    + tier(3, "phones", (0.5, 0.6, "g"))
)
SHORT_GRID = 'File type = "ooTextFile"\nObject class = "TextGrid"\n\n0\n5\n<exists>\n3\n' + "".join(
    line.partition("= ")[2] + "\n" for line in LONG_GRID.removeprefix(GRID).splitlines() if "= " in line
)
WHISPER = [
    {"id": 0, "start": 0.5, "end": 1.75, "text": f" {FIRST}"},
    {"start": 2, "end": 4.5, "text": SECOND},
]
MARKS = {
    "srt": (
        '1\n00:00:00,500 --> 00:00:01,750\n<i>Good "morning",</i>\ncafé.\n\n'
        "2\n00:00:02,000 --> 00:00:04,500\nIt is\n7\n",
        "text",
    ),
    "en.vtt": (
        "WEBVTT\n\nNOTE by a tool\n\nfirst\n00:00.500 --> 00:01.750 align:start\n"
        "<v ann>Good &quot;morning&quot;, café.\n\nNOTE again\n\n"
        "00:02.000 --> 00:04.500\n<v bob>It is 7</v>\n",
        "both",
    ),
    "rttm": (
        "SPKR-INFO talk 1 <NA> <NA> <NA> unknown ann <NA>\nSPEAKER talk 1 2.0 2.5 <NA> <NA> bob <NA> <NA>\n"
        "SPEAKER talk 1 0.50 1.25 <NA> <NA> ann <NA> <NA>\n",
        "speaker",
    ),
    "stm": (
        f";; a comment\ntalk 1 ann 0.5 1.75 <o,f0,female> {FIRST}\ntalk 1 bob 2 4.5 {SECOND}\n"
        "talk 1 gap 4.5 5 <o,,unknown> ignore_time_segment_in_scoring\n",
        "both",
    ),
    "TextGrid": (LONG_GRID, "both"),
    "textgrid": (SHORT_GRID, "both"),
    "json": (json.dumps({"text": "all of it", "segments": WHISPER}), "text"),
}


@pytest.mark.parametrize("saved", ["utf-8", "utf-16"])
@pytest.mark.parametrize("suffix", MARKS)
def test_time_marks(tmp_path, suffix, saved):
    wave, (content, has) = record(tmp_path / "talk.flac", 5), MARKS[suffix]
    write(tmp_path / f"talk.{suffix}", content.replace("\n", "\r\n").encode(saved))
    corpus = Corpus(tmp_path, segments=SIDECAR)
    texts = ("", "") if has == "speaker" else (FIRST, SECOND)
    speakers = ("", "") if has == "text" else ("ann", "bob")
    ids = ("talk-0000500-0001750", "talk-0002000-0004500")
    assert corpus.rows() == list(zip(ids, texts, speakers, strict=True))
    assert_array_equal(corpus.waves()[0], wave[8000:28_000])
    assert_array_equal(corpus.waves()[1], wave[32_000:72_000])
    assert not corpus.reader.report.unread_files
    assert "set `segments: {by: sidecar}`" in " ".join(Corpus(tmp_path).reader.notes)


def test_libri_light_with_a_bound(tmp_path):
    wave = record(tmp_path / "100/book/one.flac", 5)
    about = {"speaker": "100", "snr": 9.5, "book_meta": {"id": "7"}, "voice_activity": [[0, 1], [1.5, 4.5]]}
    write(tmp_path / "100/book/one.json", json.dumps(about))
    corpus = Corpus(tmp_path, segments=SIDECAR | {"max": 2})
    assert corpus.rows("start", "duration", "speaker") == [(0, 1, "100"), (1.5, 1.5, "100"), (3, 1.5, "100")]
    assert corpus.items[0].extra == {"snr": 9.5, "book": "7"}
    assert_array_equal(np.concatenate(corpus.waves()[1:]), wave[24_000:72_000])


def test_what_does_not_fit_is_named(tmp_path):
    record(tmp_path / "talk.flac", 3)
    record(tmp_path / "bare.flac", 1)
    write(tmp_path / "lost.srt", MARKS["srt"][0])
    write(tmp_path / "talk.srt", MARKS["srt"][0] + "\n3\n00:00:09,000 --> 00:00:10,000\nlate\n")
    corpus = Corpus(tmp_path, segments=SIDECAR | {"max": 1.1})
    assert corpus.rows("start", "duration", "text") == [(0.5, 0.625, ""), (1.125, 0.625, ""), (2, 1, SECOND)]
    notes, left_out = " ".join(corpus.reader.notes), corpus.reader.left_out.lines()
    assert "1 segment was longer than `segments.max`" in notes and "1 segment was past the end" in notes
    assert "lost.srt was not read. No audio has that name" in notes
    assert "bare.flac: no file has its time marks" in left_out and "line 12: the mark at 9 s" in left_out
    write(tmp_path / "talk.srt", "1\n00:00:02,000 --> 00:00:01,000\na\n\n2\n00:00:02 --> soon\nb\n")
    with pytest.raises(FeatshardError, match=r"(?s)line 6: its times must be.*line 2: it ends at 1 s"):
        Corpus(tmp_path, segments=SIDECAR)


def test_marks_in_another_folder_or_in_one_file(tmp_path):
    sides = np.stack([speech(2, 1), speech(2, 2)], axis=1)
    (tmp_path / "sph").mkdir()
    soundfile.write(tmp_path / "sph/call.sph", sides, RATE, format="NIST")
    record(tmp_path / "sph/talk.wav", 2)
    write(tmp_path / "stm/call.stm", "call A ann 0 1 hello\ncall B bob 0 1 yes\n")
    write(tmp_path / "all.rttm", "SPEAKER talk 1 0 1 <NA> <NA> cy\nSPEAKER gone 1 0 1 <NA> <NA> di\n")
    corpus = Corpus(tmp_path, segments=SIDECAR)
    assert corpus.rows("speaker", "channel") == [("ann", 0), ("bob", 1), ("cy", None)]
    assert_array_equal(corpus.waves()[1], sides[:RATE, 1])
    assert "the recording 'gone' has no audio" in corpus.reader.left_out.lines()
    assert len(Corpus(tmp_path / "sph", segments=SIDECAR | {"path": "../stm"}).items) == 2


def test_the_keys_of_segments_are_checked(tmp_path):
    for segments, message in (({"by": "srt"}, "Choose from: sidecar, time"), ({"max": 3}, "by` is missing")):
        with pytest.raises(FeatshardError, match=message):
            Corpus(tmp_path, segments=segments)


def test_a_tier_can_be_chosen(tmp_path):
    record(tmp_path / "talk.flac", 5)
    write(tmp_path / "talk.TextGrid", LONG_GRID)
    assert Corpus(tmp_path, segments=SIDECAR | {"tier": "phones"}).rows("text", "speaker") == [("g", "")]
    with pytest.raises(FeatshardError, match=r"no tier 'phone'\. Did you mean 'phones'"):
        Corpus(tmp_path, segments=SIDECAR | {"tier": "phone"})
    write(tmp_path / "talk.TextGrid", LONG_GRID[:-60])
    with pytest.raises(FeatshardError, match=r"talk\.TextGrid, line 49: it is truncated"):
        Corpus(tmp_path, segments=SIDECAR)


@settings(max_examples=20)
@given(st.integers(1, 40_000), st.floats(0.1, 3), st.sampled_from([8000, 22_050, 44_100]))
def test_even_pieces_join_with_no_sample_lost(tmp_path_factory, count, most, rate):
    soundfile.write(path := tmp_path_factory.mktemp("even") / "a.wav", wave := speech(2.5)[:count], rate)
    pieces = Corpus(path, segments={"by": "time", "max": most}).waves()
    assert_array_equal(np.concatenate(pieces), wave)
    assert max(map(len, pieces)) <= min(most * rate, min(map(len, pieces)) + 1)


@pytest.mark.parametrize("name", ["a.mp3", "a.opus", "a.m4a", "a.webm"])
def test_even_pieces_of_lossy_audio_are_all_of_it(tmp_path, name):
    record(tmp_path / "x.wav", 3.3)
    path = converted(tmp_path / "x.wav", tmp_path / name)
    (whole,), pieces = Corpus(path).waves(), Corpus(path, segments={"by": "time", "max": 1}).waves()
    joined = np.concatenate(pieces)
    assert len(pieces) == 4 and len(joined) >= 0.999 * 3.3 * (
        48_000 if name in ("a.opus", "a.webm") else RATE
    )
    assert_array_equal(joined, whole[: len(joined)])


def test_gigaspeech(tmp_path):
    wave = record(tmp_path / "audio/podcast/P1.flac", 3)
    segments = [
        {"sid": f"P1_S{n}", "speaker": "N/A", "begin_time": n, "end_time": n + 0.5, "text_raw": "Hi,"}
        | {"text_tn": "HI <COMMA>", "subsets": ["{XL}", "{XS}"][: n + 1]}
        for n in range(2)
    ]
    recording = {"title": "A talk", "path": "audio/podcast/P1.flac", "duration": 3, "aid": "P1"}
    document = json.dumps({"dataset": "GigaSpeech", "audios": [recording | {"segments": segments}]}, indent=2)
    path = write(tmp_path / "GigaSpeech.json", document)
    for given_path in (tmp_path, path):
        corpus = Corpus(given_path, where={"subsets": "{XS}"})
        assert corpus.rows() == [("P1_S1", "HI <COMMA>", "")]
        assert_array_equal(corpus.waves()[0], wave[RATE:24_000])
    assert corpus.reader.report.unread_columns == ["title", "duration"]
    with pytest.raises(FeatshardError, match=r"GigaSpeech\.json is truncated"):
        Corpus(write(path, document[:-30]))


def test_shard_hours_bounds_a_shard_and_growth_moves_no_item(project):
    project.add(7, 1).config["shard_hours"] = 2.5 / 3600
    project.build()
    before = project.tars()
    assert len(before) == 4
    project.add(2, 1).build()
    assert before.items() < project.tars().items() and len(project.tars()) == 5


@given(st.lists(st.floats(0, 5000), min_size=1, max_size=40), st.integers(1, 6), st.integers(1, 40))
def test_a_shard_ends_at_its_size_or_its_hours(seconds, size, chunk):
    assigner, shards = Assigner(size, (), 1.0), []
    for first in range(0, len(seconds), chunk):
        part = seconds[first : first + chunk]
        hashes = np.arange(first, first + len(part), dtype=np.uint64)
        shards += assigner.assign(hashes, lambda places, part=part: [part[n] for n in places]).tolist()
    pairs = zip(shards, seconds, strict=True)
    groups = [[s for _, s in found] for _, found in itertools.groupby(pairs, lambda pair: pair[0])]
    assert sorted(set(shards)) == list(range(len(groups)))
    assert all(len(group) <= size and (sum(group) <= 3600.001 or len(group) == 1) for group in groups)
    assert all(len(a) == size or sum(a) + b[0] > 3600 for a, b in itertools.pairwise(groups))


@pytest.mark.parametrize("file", ["team call.{}", "all.{}"])
@pytest.mark.parametrize(
    ("suffix", "line", "said"),
    [
        ("rttm", "SPEAKER team call 1 0.500 2.000 <NA> <NA> ann <NA> <NA>", ""),
        ("stm", "team call 1 ann 0.5 2.5 7 dwarfs", "7 dwarfs"),
        ("ctm", "team call 1 0.5 2.0 7 0.9 lex ann\nteam call 1 2.5 0.2 <eps>", "7"),
    ],
)
def test_a_recording_with_a_space_in_its_name(tmp_path, file, suffix, line, said):
    record(tmp_path / "team call.wav", 3)
    write(tmp_path / file.format(suffix), line)
    corpus = Corpus(tmp_path, segments=SIDECAR)
    assert corpus.rows("start", "duration", "text", "speaker") == [(0.5, 2, said, "ann")]


def test_json_that_has_no_time_marks_is_named_and_an_open_end_is_the_audios(tmp_path):
    record(tmp_path / "a.wav", 3)
    record(tmp_path / "b.wav", 3)
    write(tmp_path / "a.wav.json", '{"results": {"channels": []}}')
    write(tmp_path / "b.json", '{"chunks": [{"timestamp": [1, null], "text": " and so"}]}')
    corpus = Corpus(tmp_path, segments=SIDECAR)
    assert "a.wav: a.wav.json has no time marks in a form" in corpus.reader.left_out.lines()
    assert corpus.rows("start", "duration", "text") == [(1, 2, "and so")]
    assert "past the end" not in " ".join(corpus.reader.notes)
