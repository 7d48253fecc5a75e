"""Each parser of time marks against its format's rules, its tools' habits, and a peer's parser."""

import html
import io
import json
import math
import random
import re

import pytest
from browser import page_after_loading
from hypothesis import given, settings
from hypothesis import strategies as st

from featshard.timemarks import PARSERS, textgrid


def parsed(suffix, content, recording=""):
    found = PARSERS[suffix](content, recording)
    assert found.problems == []
    return found


def rows(found, *names):
    names = names or ("start", "end", "text")
    return [tuple(getattr(interval, name) for name in names) for interval in found.intervals]


def clock(seconds, mark):
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02d}:{minutes % 60:02d}:{milliseconds // 1000:02d}{mark}{milliseconds % 1000:03d}"


def srt(*cues):
    """A cue is its text, which lasts a second, or its start, end and text."""
    timed = [(n, n + 1, cue) if isinstance(cue, str) else cue for n, cue in enumerate(cues)]
    return "".join(
        f"{n}\n{clock(a, ',')} --> {clock(b, ',')}\n{c}\n\n" for n, (a, b, c) in enumerate(timed, 1)
    )


def vtt(*cues):
    return "WEBVTT\nKind: captions\n\n" + re.sub(r"(?m)^\d+\n(.{8}),(.{16}),", r"\1.\2.", srt(*cues))


CAPTIONS = {
    "[SPEAKER_00]: The kettle boiled.": ("The kettle boiled.", "SPEAKER_00"),
    "[Ann Lee]: Yes": ("Yes", "Ann Lee"),
    "[SPEAKER_01] Yes": ("Yes", "SPEAKER_01"),
    "(speaker 0) Yes": ("Yes", "speaker 0"),
    "Speaker 2: Yes": ("Yes", "Speaker 2"),
    "SPEAKER_00: YES": ("YES", "SPEAKER_00"),
    "DR. LEE:\nYes, sir": ("Yes, sir", "DR. LEE"),
    "&gt;&gt; ANN: YES": ("YES", "ANN"),
    "<i>ANN: Yes</i>": ("Yes", "ANN"),
    "<v.loud Ann  Lee>Yes,\nsir</v>": ("Yes, sir", "Ann Lee"),
    "<v Ann>Ann: Yes": ("Yes", "Ann"),
    "<v Ann>A well-known fact - no less": ("A well-known fact - no less", "Ann"),
    "<v Ann>- Yes": ("Yes", "Ann"),
    "<v Ann>Tea?</v><v Bob>Yes</v>": ("Tea? Yes", ""),
    "- Tea?\n-Yes": ("Tea? Yes", ""),
    "ANN: Tea? >> Yes": ("Tea? Yes", ""),
    '{\\an8}<font color="#fff">a</font> <blink>b</blink> <s>c</s><br/>d\\Ne {i}f{/i}': ("a b c d e f", ""),
    "a<00:00:00.500><c.red> b</c>&nbsp;&lrm;c": ("a b c", ""),
    "<ruby>漢<rt>かん</rt>字<rt>じ</ruby>を": ("漢字を", ""),
    "[door slams] Who is it? (sighs) ♪ la la ♪": ("Who is it? la la", ""),
    "Yes [SPEAKER_TURN]": ("Yes", ""),
    "2 < 3 and 5 > 4, AT&T, this&not that, &lt;i&gt;": ("2 < 3 and 5 > 4, AT&T, this&not that, <i>", ""),
    "-5 degrees at 10:30": ("-5 degrees at 10:30", ""),
    "Remember: the UN (a body) is [ __ ] big": ("Remember: the UN (a body) is [ __ ] big", ""),
    "THE POINT IS: NO": ("THE POINT IS: NO", ""),
    "NOTE the time\n1984": ("NOTE the time 1984", ""),
}


@pytest.mark.parametrize("write", [srt, vtt])
@pytest.mark.parametrize("caption", CAPTIONS)
def test_text_is_only_what_was_said(caption, write):
    found = parsed(f".{write.__name__}", write("One.", caption, "Three."))
    assert rows(found, "text", "speaker") == [("One.", ""), CAPTIONS[caption], ("Three.", "")]


def test_a_name_before_a_colon_is_a_label_where_the_file_has_that_habit():
    zoom = parsed(".vtt", vtt("Ann Lee: Note: tea", "bob-2's iPhone: Yes"))
    assert rows(zoom, "speaker", "text") == [("Ann Lee", "Note: tea"), ("bob-2's iPhone", "Yes")]
    turns = parsed(".srt", srt("Ann: a", "b", "Ann: c", "d", "Ann: e", "Warning: hot"))
    assert rows(turns, "speaker", "text")[4:] == [("Ann", "e"), ("", "Warning: hot")]
    assert "'Warning:' is taken as said" in turns.warnings["labels"]


def test_a_cue_that_only_describes_a_sound_is_counted():
    found = parsed(".srt", srt("[Music]", "(Applause)", "♪♪", "- [laughs]\n- Stop."))
    assert rows(found) == [(3, 4, "Stop.")] and found.left_out.total() == 3
    assert "'[laughs]'" in found.warnings["sounds"]


phrases = st.lists(st.sampled_from(["no", "yes", "so"]), min_size=1, max_size=3).map(" ".join)


@given(st.lists(st.tuples(phrases, st.booleans()), min_size=2, max_size=6), st.sampled_from([srt, vtt]))
def test_youtubes_scrolling_captions_give_each_word_once_at_its_time(lines, write):
    cues, expected, before, now = [], [], " ", 0
    for line, is_after_a_pause in lines:
        before, now = (" ", now + 5) if is_after_a_pause else (before, now)
        timed = line.replace(" ", "<00:00:01.000><c> ", 1) + "</c>" * (" " in line) if write is vtt else line
        cues += [(now, now + 1.99, f"{before}\n{timed}"), (now + 1.99, now + 2, f"{line}\n ")]
        expected.append((now, round(now + 1.99, 3), line))
        before, now = line, now + 2
    content = write(*cues)
    for saved in (content, content.replace("\n \n", "\n\n")):  # editors strip the lone spaces
        assert rows(parsed(f".{write.__name__}", saved)) == expected


@pytest.mark.parametrize(
    ("cues", "texts"),
    [
        (["a b", "a b\nc d", "a b\nc d\ne", "c d\ne\nf"], ["a b", "c d", "e", "f"]),  # television's roll-up
        (["a", "a\nno", "no\nno", "no\nno", "no\nb"], ["a", "no", "no", "no", "b"]),
        (["a", "a b", "a b c", "d"], ["a", "b", "c", "d"]),  # growing
        (["No.", "No.", "No.\nI won't.", "Fine."], ["No.", "No.", "No. I won't.", "Fine."]),
        (["Thank you very much."] * 3, ["Thank you very much."] * 3),
        ([(0, 1, "a"), (0, 1, "a"), (1, 2, "b")], ["a", "b"]),
    ],
)
def test_what_is_shown_again_goes_and_what_is_said_again_stays(cues, texts):
    assert [text for (text,) in rows(parsed(".srt", srt(*cues)), "text")] == texts


def test_a_sentence_whose_words_are_highlighted_in_turn_is_one_interval():
    once = ["[SPEAKER_00]: <u>Go</u> on", "[SPEAKER_00]: Go on", "[SPEAKER_00]: Go <u>on</u>"]
    assert rows(parsed(".srt", srt(*once, *once))) == [(0, 3, "Go on"), (3, 6, "Go on")]


def test_lines_that_linger_end_where_the_next_starts_but_people_may_overlap():
    times = [(0, 4), (2, 6), (4, 8)]
    lingering = parsed(".srt", srt(*((*span, f"w{span[0]}") for span in times)))
    assert rows(lingering, "start", "end") == [(0, 2), (2, 4), (4, 8)] and lingering.warnings
    assert (
        rows(parsed(".vtt", vtt(*((*span, f"<v {span[0]}>hi") for span in times))), "start", "end") == times
    )


def test_an_srt_with_blank_lines_doubled_or_lost():
    content = srt("a\nb", "7", "c")
    for saved in (content.replace("\n", "\n\n"), content.replace("\n\n", "\n")):
        assert rows(parsed(".srt", saved)) == [(0, 1, "a b"), (1, 2, "7"), (2, 3, "c")]


def test_stm_has_only_words_in_its_text():
    lines = {
        "<M> i've { um / uh / @ } as { @ / so } far": ("i've um as far", "M"),
        "<O,en,F> { a b / { c / d } } (uh) and/or": ("a b uh and/or", "O,en,F"),
        "<o,f0,male> <sil> the(2) <unk> {NOISE} (t-0.00-1.00-F0_M-S1)": ("the <unk> {NOISE}", "o,f0,male"),
        "<unk> 7": ("<unk> 7", None),
    }
    found = parsed(".stm", "".join(f"t 1 ann 0 1 {line}\n" for line in lines))
    assert [(text, extra and extra["label"]) for text, extra in rows(found, "text", "extra")] == [
        *lines.values()
    ]


def test_names_with_spaces_and_numbers():
    rttm = "SPEAKER take 2 1 0.5 2 <NA> <NA> Speaker 1 <NA> <NA>\nSPEAKER a 1 0 1 <NA> <NA> 7 0.9\n"
    assert rows(parsed(".rttm", rttm), "recording", "start", "end", "speaker") == [
        ("take 2", 0.5, 2.5, "Speaker 1"),
        ("a", 0, 1, "7"),
    ]
    assert rows(parsed(".stm", "take 2 1 0 0.5 2.5 yes", "take 2")) == [(0.5, 2.5, "yes")]
    assert rows(parsed(".stm", "take 1 2 0.5 2.5 7 dwarfs")) == [(0.5, 2.5, "7 dwarfs")]


def test_a_ctm_keeps_its_silences_and_the_first_alternative():
    lines = ["0 0.5 sil", "* * <ALT_BEGIN>", "0.5 0.3 um 0.9", "* * <ALT>", "0.5 0.3 uh", "* * <ALT_END>"]
    found = parsed(".ctm", ";; words\n" + "".join(f"t A {line}\n" for line in [*lines, "0.8 0.2 so"]))
    assert rows(found, "end", "text", "extra") == [
        (0.5, "", None),
        (0.8, "um", {"score": 0.9}),
        (1, "so", None),
    ]


SEGMENT = {"start": 0.5, "end": 2.0, "text": " Hi there."}
DOCUMENTS = {
    "Whisper": {"text": "all", "segments": [SEGMENT | {"id": 0, "seek": 0, "words": [{"word": "Hi"}]}]},
    "no speaker": {
        "segments": [SEGMENT | {"speaker": None}, {"start": 2, "end": 3, "text": " [BLANK_AUDIO]"}]
    },
    "whisper.cpp": {
        "transcription": [
            {
                "timestamps": {"from": "00:00:00,500", "to": "00:00:02,000"},
                "offsets": {"from": 500, "to": 2000},
                "text": "[_BEG_] Hi there.[_TT_100]",
                "speaker": "?",
            }
        ]
    },
    "transformers": {"text": "all", "chunks": [{"timestamp": [0.5, 2.0], "text": "<|0.50|> Hi there."}]},
    "SegLST": [{"start_time": "0.5", "end_time": "0:00:02.0", "words": "Hi there."}],
    "words": {"segments": [{"start": 0.5, "duration": 1.5, "words": [{"word": " Hi"}, {"word": "there."}]}]},
}


@pytest.mark.parametrize("tool", DOCUMENTS)
def test_json(tool):
    found = parsed(".json", json.dumps(DOCUMENTS[tool]))
    assert rows(found, "start", "end", "text", "speaker") == [(0.5, 2, "Hi there.", "")]


def grid(**tiers):
    head = f'File type = "ooTextFile"\nObject class = "TextGrid"\n\n0\n1\n<exists>\n{len(tiers)}\n'
    return head + "".join(f'"IntervalTier" "{name}" 0 1 1\n0 1 "{text}"\n' for name, text in tiers.items())


@pytest.mark.parametrize(
    ("tiers", "chosen"),
    [
        (["sentence", "ort", "words"], [("sentence", "")]),
        (["ann", "bob", "translation"], [("ann", "ann"), ("bob", "bob")]),
        (["ann_words", "ann_phones", "bob - words"], [("ann_words", "ann"), ("bob - words", "bob")]),
        (["POS", "KAN-MAU", "ORT-MAU"], [("ORT-MAU", "")]),
    ],
)
def test_each_speakers_words_come_from_one_tier(tiers, chosen):
    textgrid.choose_tiers(found := parsed(".textgrid", grid(**dict.fromkeys(tiers, "hi"))), None)
    assert rows(found, "tier", "speaker") == chosen and "segments.tier" in found.warnings["tiers"]


TWO, TURN = srt("a", "b"), "SPEAKER t 1 0 1 <NA> <NA> ann <NA> <NA>"
MISFITS = [
    (".srt", TWO.replace("01,000 -->", "01,000 ->"), 6),
    (".srt", TWO.replace("01,000 -->", "01:000 -->"), 6),
    (".srt", TWO.replace("02,000", "75,000"), 6),
    (".srt", TWO.replace("00:02,000", "61:02,000"), 6),
    (".srt", TWO.replace("02,000", "01,1000"), 6),
    (".srt", TWO.replace("2\n00:00:01", "2 00:00:01"), 5),
    (".srt", TWO.replace("00:00:01,000 --> 00:00:02,000\n", ""), 5),
    (".srt", TWO.replace("00:00:00,000 --> 00:00:01,000\n", ""), 1),
    (".srt", TWO + "3\n00:00:0", 9),
    (".vtt", vtt("a") + "words with no times\n", 7),
    (".rttm", f"{TURN}\nSPEAKR t 1 0 1 <NA> <NA> ann", 2),
    (".rttm", f"{TURN} {TURN}", 1),
    (".rttm", "SPEAKER t 0.5 2.0 <NA> <NA> ann <NA> <NA>", 1),
    (".rttm", "SPEAKER t 1 0 2 3 <NA> <NA> ann <NA> <NA>", 1),
    (".rttm", "SPEAKER t 1 3 -1 <NA> <NA> ann", 1),
    (".rttm", "SPEAKER t 1 0 nan <NA> <NA> ann", 1),
    (".stm", ";;\nt ann 0.5 2.5 7 dwarfs", 2),
    (".stm", "t 1 Ann Lee 0.5 2.5 yes", 1),
    (".stm", "t 1 ann 2.5 0.5 yes", 1),
    (".stm", "take 2 1 0 0.5 2.5 yes", 1),
    (".ctm", "t 1 0.5 0.2 new york", 1),
    (".ctm", "t 0.5 0.2 yes 0.9", 1),
    (".textgrid", grid(a="x") + '1 2 "one more than its size"\n', 10),
    (".textgrid", grid(a='say "hi" now'), 9),
    (".textgrid", grid(a="x").replace('0 1 "x"', '0,5 1 "x"'), 9),
    (".textgrid", grid(a="x")[:-2], 9),
    (".textgrid", "ooBinaryFile\bTextGrid", 1),
    (".json", '{"segments": [\n{"start": 0,]}', 2),
    (".json", '{"segments": [{"start": 0, "text": "a"}]}', 0),
]


@pytest.mark.parametrize(("suffix", "content", "line"), MISFITS, ids=range(len(MISFITS)))
def test_a_line_that_does_not_fit_is_refused_by_its_number(suffix, content, line):
    assert [number for number, _ in PARSERS[suffix](content, "t").problems] == [line]


@settings(max_examples=200)
@given(st.data())
def test_a_damaged_file_gives_intervals_or_problems(data):
    samples = [*(pair[:2] for pair in MISFITS), *((".json", json.dumps(one)) for one in DOCUMENTS.values())]
    suffix, content = data.draw(st.sampled_from([*samples, (".vtt", vtt(*CAPTIONS))]))
    tokens = re.findall(r"[\w.]+|.|\n", content)
    junk = st.sampled_from(["", "\n", " ", "null", "[]", "-1", "1e999", '"', "\0", "<v >", "²", "9" * 5000])
    tokens[data.draw(st.integers(0, len(tokens) - 1))] = data.draw(junk)
    found = PARSERS[suffix]("".join(tokens), "")
    assert all(math.isfinite(one.start) and one.text == one.text.strip() for one in found.intervals)
    assert all(line <= len(tokens) and cause for line, cause in found.problems)


sentences = st.lists(st.sampled_from(["Good", "café,", "7", "it's", "語", '"so"']), min_size=1, max_size=4)
spans = st.lists(st.tuples(st.integers(0, 10**6), st.integers(1, 9999), sentences), min_size=1, max_size=5)


def in_turn(drawn):
    """Return intervals one after the other. Each starts with a word of its own."""
    now, found = 0, []
    for number, (pause, length, words) in enumerate(drawn):
        found.append(
            ((now + pause) / 1000, (now := now + pause + length) / 1000, " ".join([f"w{number}", *words]))
        )
    return found


@given(spans, st.sampled_from(["srt", "vtt"]))
def test_subtitles_agree_with_pysubs2_and_webvtt(drawn, kind):
    pysubs2, webvtt = pytest.importorskip("pysubs2"), pytest.importorskip("webvtt")
    written = pysubs2.SSAFile()
    for start, end, text in in_turn(drawn):
        styled = r"{\i1}" + text.replace(" ", r"{\i0}\N{\b1}", 1)
        written.append(pysubs2.SSAEvent(round(start * 1000), round(end * 1000), styled))
    found = rows(parsed(f".{kind}", content := written.to_string(kind)))
    assert found == in_turn(drawn)
    theirs = pysubs2.SSAFile.from_string(content)
    assert found == [(cue.start / 1000, cue.end / 1000, " ".join(cue.plaintext.split())) for cue in theirs]
    assert [(clock(start, "."), clock(end, "."), text) for start, end, text in found] == [
        (cue.start, cue.end, " ".join(cue.text.split()))
        for cue in webvtt.from_buffer(io.StringIO(content), kind)
    ]


TRACKS = """<!doctype html><meta charset="utf-8"><body><script>
const cuesOf = file => new Promise(resolve => {
    const video = document.body.appendChild(document.createElement("video"));
    const track = video.appendChild(document.createElement("track"));
    track.src = URL.createObjectURL(new Blob([file]));
    track.onload = () => resolve([...track.track.cues].map(cue => {
        const words = cue.getCueAsHTML();
        words.querySelectorAll("rt").forEach(ruby => ruby.remove());
        return [cue.startTime, cue.endTime, words.textContent, words.querySelector("[title]")?.title ?? ""];
    }));
    track.track.mode = "hidden";
});
Promise.all(FILES.map(cuesOf)).then(all => document.body.textContent = JSON.stringify(all));
</script>"""


def any_webvtt(draw):
    """Return a file of the parts that WebVTT's specification allows."""
    pick, notes = draw.choice, ["NOTE a remark", "NOTE\nof two\nlines", "NOTE\t12", "NOTE"]
    words = [
        "7",
        "café",
        "語",
        "a&amp;b",
        "&lt;i&gt;",
        "Tea&trade;",
        "caf&#233;",
        "x&nbsp;y",
        "NOTE",
        "3 > 2",
        "9:30",
    ]
    tags = ["{}", "<i>{}</i>", "<c.yellow.bg_blue>{}</c>", "<lang en-GB>{}</lang>", "<b.loud><u>{}</u></b>"]
    tags += [
        "<ruby>{}<rt>spelled</rt></ruby>",
        "<ruby>{}<rt>spelled</ruby>",
        "<new>{}</new>",
        "<00:00:01.500>{}",
    ]
    blocks = [pick(["WEBVTT", "WEBVTT - 1 title", "WEBVTT\nKind: captions\nLanguage: en"])]
    blocks += draw.sample(
        ["STYLE\n::cue {\n  color: red;\n}", "REGION\nid:left\nlines:3", *notes], draw.randrange(3)
    )
    now = pick([0, 3590, 360_000])
    for number in range(draw.randrange(1, 6)):
        start, now = now + draw.randrange(3000) / 1000, now + 4 + draw.randrange(3000) / 1000
        times = [clock(time, ".").removeprefix(pick(["00:", ""])) for time in (start, now)]
        settings = pick(["", " align:left size:35%", "\tposition:10%,line-left line:-1", " region:left"])
        said = [pick(tags).format(word) for word in draw.sample(words, draw.randrange(4))]
        lines = [
            *pick([[], [str(number)], ["crédit 1"], ["1:00 take"]]),
            pick([" --> ", "\t-->\t", "  --> "]).join(times) + settings,
            pick(["", "<v Ann>", "<v.first.loud Ann Lee>", "<v R&amp;D>"]) + f"w{number}",
        ]
        blocks.append("\n".join(lines) + "".join(pick([" ", "\n"]) + word for word in said))
        blocks += draw.sample(notes, draw.randrange(2))
    return "".join(block + pick(["\n\n", "\n\n\n"]) for block in blocks).rstrip("\n") + pick(["", "\n"])


@pytest.mark.slow
def test_webvtt_agrees_with_a_browser(tmp_path):
    files = [any_webvtt(random.Random(seed)) for seed in range(200)]
    (tmp_path / "tracks.html").write_text(TRACKS.replace("FILES", json.dumps(files).replace("<", "\\u003c")))
    shown = re.search(r"<body>(.*)</body>", page_after_loading(tmp_path / "tracks.html"), re.S)[1]
    for content, cues in zip(files, json.loads(html.unescape(shown)), strict=True):
        assert rows(parsed(".vtt", content), "start", "end", "text", "speaker") == [
            (round(start, 3), round(end, 3), " ".join(text.split()), voice)
            for start, end, text, voice in cues
        ], content


@given(spans)
def test_whispers_json_agrees_with_pysubs2(drawn):
    segments = [
        {"id": number, "seek": 0, "start": start, "end": end, "text": f" {text}", "tokens": [50364, 7]}
        for number, (start, end, text) in enumerate(in_turn(drawn))
    ]
    result = {"text": "".join(one["text"] for one in segments), "segments": segments, "language": "en"}
    theirs = pytest.importorskip("pysubs2").load_from_whisper(result)
    assert rows(parsed(".json", json.dumps(result))) == [
        (cue.start / 1000, cue.end / 1000, cue.plaintext) for cue in theirs
    ]


@given(spans, st.sampled_from(["stm", "rttm", "ctm"]))
def test_nists_formats_agree_with_meeteval(drawn, kind):
    peer = getattr(pytest.importorskip("meeteval.io"), kind.upper())
    lines = {
        "stm": "rec\tA  s{0} {1} {2} {4}",
        "rttm": "SPEAKER rec 1 {1} {3:.3f} <NA> <NA> s{0} <NA> <NA>",
        "ctm": "rec A {1} {3:.3f} w{0} 0.5",
    }
    content = "".join(
        lines[kind].format(number, start, end, end - start, text) + "\n"
        for number, (start, end, text) in enumerate(in_turn(drawn))
    )
    assert rows(parsed(f".{kind}", content), "recording", "start", "end", "text", "speaker") == [
        (
            row["session_id"],
            float(row["start_time"]),
            float(row["end_time"]),
            row.get("words", ""),
            row.get("speaker") or "",
        )
        for row in peer.parse(content).to_seglst()
    ]


@settings(max_examples=20)
@given(spans, st.sampled_from(["text file", "short text file", "chronological text file"]))
def test_a_textgrid_is_read_as_praat_holds_it_silences_included(tmp_path_factory, drawn, form):
    call = pytest.importorskip("parselmouth.praat").call
    intervals = in_turn(drawn)
    praats = call("Create TextGrid", 0, intervals[-1][1] + 1, "bell ann", "bell")
    call(praats, "Insert point", 1, 0.5, "ding")
    for time in sorted({time for interval in intervals for time in interval[:2]} - {0}):
        call(praats, "Insert boundary", 2, time)
    for start, _, text in intervals:
        call(praats, "Set interval text", 2, call(praats, "Get interval at time", 2, start), f"{text} ! 1")
    call("Text writing preferences", "UTF-8")
    call(praats, f"Save as {form}", str(path := tmp_path_factory.mktemp("praat") / "a.TextGrid"))
    assert rows(parsed(".textgrid", path.read_text(encoding="utf-8"))) == [
        tuple(
            call(praats, f"Get {what} of interval", 2, number) for what in ("start time", "end time", "label")
        )
        for number in range(1, call(praats, "Get number of intervals", 2) + 1)
    ]


@given(
    st.lists(st.text("aZé語7-'.,!?&%/ ", min_size=1).map(lambda text: f"So {text}"), min_size=1, max_size=3)
)
def test_plain_words_come_through_any_label_unchanged(lines):
    for label in ("", "[Ann]: ", "<v Ann>", "ANN: ", "- "):
        found = parsed(".srt", srt(label + "\n".join(lines)))
        assert rows(found, "text") == [(" ".join(" ".join(lines).split()),)]
