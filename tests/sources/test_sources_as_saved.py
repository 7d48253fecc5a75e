"""Manifests as people save them, bad input, and property tests of the parsers."""

import csv
import functools
import gzip
import io
import json
import math
import re

import pytest
from corpora import Corpus, write
from helpers import contents
from hypothesis import example, given
from hypothesis import strategies as st

from featshard.errors import FeatshardError
from featshard.items import Item
from featshard.sources.parsing import records, text
from featshard.sources.report import Report

CLEAN = (
    'id,audio,text,start,duration,lang\n007,a.wav,"Café, “yes”",0.5,1.25,fr\n1e5,b.wav,NA,1200.125,2,null\n'
)
ITEMS = [
    Item("007", "a.wav", "Café, “yes”", start=0.5, duration=1.25, extra={"lang": "fr"}),
    Item("1e5", "b.wav", "NA", start=1200.125, duration=2, extra={"lang": "null"}),
]
HEADER, BODY = CLEAN.split("\n", 1)
ENCODINGS = {
    "bom": lambda content: content.encode("utf-8-sig"),
    "crlf": lambda content: content.replace("\n", "\r\n").encode(),
    "cr": lambda content: content.replace("\n", "\r").encode(),
    "utf-16": lambda content: content.encode("utf-16"),
    "utf-16 with no bom": lambda content: content.encode("utf-16-be"),
    "windows-1252": lambda content: content.encode("cp1252"),
    "gzip": lambda content: gzip.compress(content.encode()),
}
TABLES = {
    "semicolons": HEADER.replace(",", ";")
    + "\n007;a.wav;Café, “yes”;0,5;1,25;fr\n1e5;b.wav;NA;1.200,125;2;null",
    "tabs": HEADER.replace(",", "\t")
    + "\n007\ta.wav\tCafé, “yes”\t0.5\t1.25\tfr\n1e5\tb.wav\tNA\t0:20:00.125\t2\tnull",
    "title": f"sep=,\nAudio\nMy corpus,,,\n\n{CLEAN}",
    "blank rows": CLEAN.replace("\n", "\n\n,,,,,\n"),
    "header case": f"{HEADER.title()}\n{BODY}",
    "spaces after commas": re.sub(",(?! )", ", ", CLEAN),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "joined files": CLEAN.replace("\n1e5", f"\n\ufeff{HEADER}\n1e5"),
    "other names": f"utt_id,wav_path,transcript,offset,Duration (s),lang\n{BODY}",
}
ROWS = [
    {"id": item.id, "audio": item.audio, "text": item.text, "start": item.start, "duration": item.duration}
    | item.extra
    for item in ITEMS
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize("saved", ENCODINGS)
@pytest.mark.parametrize(
    "content", [CLEAN, JSONL, json.dumps(ROWS, ensure_ascii=False, indent=1)], ids=["csv", "jsonl", "json"]
)
def test_encodings(tmp_path, saved, content):
    corpus = Corpus(write(tmp_path / "manifest", ENCODINGS[saved](content)))
    assert corpus.items == ITEMS
    assert len(corpus.reader.notes) == (saved == "windows-1252")


@pytest.mark.parametrize("saved", TABLES)
def test_tables(tmp_path, saved):
    assert Corpus(write(tmp_path / "a.csv", TABLES[saved])).items == ITEMS


def test_a_spreadsheet_gives_the_same_store(project):
    project.add(2, 1).rows = [{"id": "007", "audio": "audio/0.flac", "text": "é", "duration": 0.5}]
    project.build()
    clean = contents(project.store_path / "fbank")
    write(
        project.folder / "a.csv",
        "Takes\r\nID;Audio;Text;Duration\r\n007;audio/0.flac;é;0,5\r\n".encode("cp1252"),
    )
    project.config |= {"output": "other", "sources": {"train": "a.csv"}}
    project.build()
    assert contents(project.store_path / "fbank") == clean


def test_columns_choose_and_set_aside(tmp_path):
    path = write(tmp_path / "a.csv", "name,clip,text,norm,duration\na,a.wav,1 A,one a,1500\n")
    corpus = Corpus(path, columns={"id": "name", "audio": "clip", "text": "norm", "duration": None})
    assert corpus.items == [
        Item("a", "a.wav", "one a", extra={"original_text": "1 A", "original_duration": "1500"})
    ]
    with pytest.raises(FeatshardError, match="Did you mean 'norm'"):
        Corpus(path, columns={"audio": "clip", "text": "nrom"})
    with pytest.raises(FeatshardError, match="Write `audio: clip`"):
        Corpus(path, columns={"clip": "audio"})


PLAIN = '{"id": "a", "audio": "a.wav"}\n'
BAD = {
    "line 2: `start` is '1,234', which could be 1.234 or 1234": 'id,audio,start\na,a.wav,"1,234"',
    "line 2: it has 4 cells where the header has 3": "id,audio,text\na,a.wav,yes, sir",
    "line 2: its quotes do not pair up": 'id,audio,text\na,a.wav,"yes\nb,b.wav,no"\n',
    "line 3: its quotes do not pair up": 'id,audio,text\na,a.wav,\nb,b.wav,"no\n',
    "line 1: both `path` and `file` could be `audio`": "id,path,file\na,b,c",
    "line 1: the column `text` is there twice": "audio,text,text\na,b,c",
    "line 2: `end` is 3, but `start` and `duration` give 2": "audio,start,duration,end\na,1,1,3",
    "line 2: `duration` is 160000, over the limit": "audio,duration\na,160000",
    "no header names an `audio` column": "a,a.wav,hello",
    "line 2: the file is not all in cp1252, which gives 'ïðèâåò'": "audio,text\na,привет".encode("cp1251"),
    "line 3: the file is not all in utf-8": "audio,text\na,é\n".encode() + b"b,\xe9",
    "line 2: `stop` is '16.000'": "ID;wav;start;stop\na;a.wav;0;16.000",
    "line 2: `id` is missing": PLAIN + '{"audio": "b.wav"}',
    "line 2: `start` is nan": PLAIN + '{"id": "b", "audio": "b.wav", "start": NaN}',
    "line 2: `id` is 100000.0; it must be text": PLAIN + '{"id": 1e5, "audio": "b.wav"}',
    "line 2: this is not valid JSON": PLAIN + '{"id": "\\ud800", "audio": "b.wav"}',
    "line 2: this is not one whole JSON object": PLAIN + '{"id": "b", "aud',
    "line 2: it nests deeper than 32": PLAIN + "[" * 100_000,
    "line 1: it nests deeper than 32": "[" * 100_000,
    "line 1: `x` nests deeper than 32": '{"id": "a", "audio": "a", "x": ' + "[" * 40 + "]" * 40 + "}",
    "line 2 is longer than 1,048,576": PLAIN + "x" * (2 << 20),
    "an item is longer than 1,048,576": '[{"id": "' + "x" * (2 << 20) + '"}]',
    "line 3: this is not valid JSON .*premature EOF": "[\n" + PLAIN,
    "line 2: this is not valid JSON .lexical error": '[\n{"id": "\\ud800", "audio": "b.wav"}]',
    "line 1: this is not valid JSON": '[{"id": ' + "9" * 5000 + "}]",
    "line 3: this is not valid JSON .lexical error": "[\n" + PLAIN[:-1] + ",\n{'id': 'é'}]",
    "line 1: an item is longer than": '[{"id": [' + "1," * (1 << 20) + "1]}]",
    "line 9002: the file is not all in utf-8": ("audio,text\n" + "a.wav,é\n" * 9000).encode() + b"b,\xe9\n",
    "is truncated or corrupt": gzip.compress(PLAIN.encode() * 99)[:-9],
    "is not a text file": b"PK\3\4" + bytes(100),
    "is empty": "\n",
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(tmp_path, message):
    with pytest.raises(FeatshardError, match=f"manifest.*{message}"):
        Corpus(write(tmp_path / "manifest", BAD[message]))


def test_problems_are_shown_together(project):
    project.rows = [{"id": f"u{n}", "audio": "a.wav", "start": -1} for n in range(25)]
    with pytest.raises(FeatshardError, match=r"(?s)25 problems.*line 1:.*line 20:.*and 5 more"):
        project.build()


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers") / "manifest"


words = st.text(st.sampled_from("ab 7,;\t|\"'\\\né語{}[]"), max_size=12)


@given(
    st.lists(words.map(str.strip), min_size=1, max_size=5),
    st.sampled_from(",;|\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_is_read_back(scratch, texts, delimiter, quoting):
    rows = [(f"{number:03d}", f"{number}.wav", words, "s") for number, words in enumerate(texts)]
    csv.writer(out := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(
        [("id", "audio", "text", "speaker"), *rows]
    )
    assert Corpus(write(scratch, out.getvalue())).rows("id", "audio", "text", "speaker") == rows


values = st.recursive(
    words | st.integers(-9, 2**40) | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=4,
)


@given(
    st.lists(st.dictionaries(words, values, max_size=3), max_size=4),
    st.sampled_from([None, 1]),
    st.booleans(),
    st.integers(1, 30),
)
def test_json_is_streamed_wherever_its_blocks_end(scratch, objects, indent, keyed, block):
    objects = [{"id": str(number)} | found for number, found in enumerate(objects)]
    content = json.dumps(
        {found["id"]: found for found in objects} if keyed and objects else objects, indent=indent
    )
    blocks = text.blocks
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "blocks", lambda path, report: blocks(path, report, block))
        found = list(records.read(write(scratch, content), Report()))
    assert [record for _, record in found] == objects
    assert all("{" in content.split("\n")[line - 1] for line, _ in found)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff")), st.integers(1, 40))
@example("Café, yes\0\n" * 2, 40)
@example("語", 2)
def test_utf8_is_utf8_wherever_its_blocks_end(scratch, content, block):
    found = text.blocks(write(scratch, f"text{content}"), report := Report(), 3 + block)
    assert "".join(found) == f"text{content}" and not report.notes


SAMPLES = [
    CLEAN,
    TABLES["tabs"],
    JSONL,
    '{"id": "m", "sources": [{"audio": "a.wav", "offset": 1, "gain": 2}]}',
    '{"a": {"wav": {"file": "{root}/a.wav", "start": 1, "stop": 9}, "length": 1}}',
    '[{"transcript": "a", "files": [{"fname": "a.wav", "duration": 1}]}]',
    '{"id": "m", "tracks": [{"type": "MonoCut", "offset": 1, "cut": '
    '{"id": "c", "start": 0, "duration": 1, "channel": 0, '
    '"recording": {"id": "r", "sampling_rate": 8, "num_samples": 8, "duration": 1, '
    '"sources": [{"type": "file", "channels": [0], "source": "a.wav"}]}}}]}',
]


@pytest.mark.parametrize("sample", SAMPLES, ids=range(len(SAMPLES)))
@given(st.data())
def test_a_damaged_manifest_gives_items_or_a_message(scratch, sample, data):
    tokens = re.findall(r'"[^"]*"|[\w.]+|.|\n', sample)
    junk = st.sampled_from(
        ["", "null", "[]", "{}", "-1", "1e999", "NaN", "true", '""', '"', "\0", "\n", ",", "[1]"]
    )
    for _ in range(data.draw(st.integers(1, 2))):
        tokens[data.draw(st.integers(0, len(tokens) - 1))] = data.draw(junk)
    try:
        items = Corpus(write(scratch, "".join(tokens))).items
    except FeatshardError as error:
        assert str(scratch) in str(error)
    else:
        assert all(item.id and item.audio and 0 <= item.start < 1e8 for item in items)


@given(st.integers(1, 30))
def test_json_as_python_writes_it_and_people_edit_it(scratch, block):
    content = (
        '[{"a": "NaN,] \\"", "b": NaN, "c": [-Infinity, 1e400],\n"d": 123456789012345678901234567890},\n\xa0]'
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "blocks", functools.partial(text.blocks, size=block))
        found = list(records.read(write(scratch, content * 2), Report()))
    row = {"a": 'NaN,] "', "b": math.nan, "c": ["-Infinity", math.inf], "d": 123456789012345678901234567890}
    assert repr(found) == repr([(1, row), (3, row)])


@pytest.mark.parametrize("packed", [bytes, gzip.compress])
def test_the_first_accent_may_come_late(tmp_path, packed):
    content = "id,audio,text\r\n" + "".join(f"{n},{n}.wav,tea\r\n" for n in range(9000)) + "x,x.wav,café\r\n"
    corpus = Corpus(write(tmp_path / "a.csv", packed(content.encode("cp1252"))))
    assert (
        len(corpus.items) == 9001 and corpus.items[-1].text == "café" and "'café'" in corpus.reader.notes[0]
    )


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "content", ["no", "a\t" + "今天天气很好，我们去公园散步。" * 200], ids=["short", "Chinese"]
)
def test_utf16_with_no_bom(tmp_path, content, encoding):
    assert text.document(write(tmp_path / "a.txt", content.encode(encoding)), Report()) == content
