"""`portion`, and `where` with `not` and `in_file`."""

import itertools
import json
import shutil
import zipfile

import pyarrow as pa
import pytest
import yaml
from corpora import Corpus, counted_extractions, encoded, record, write
from helpers import speech
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from featshard.errors import FeatshardError

ROWS = [
    {"id": f"u{n}", "audio": f"talks/{n // 4}.wav", "start": n % 4, "speaker": f"s{n % 23}", "book": n % 37}
    for n in range(400)
]


def manifest(path, rows=ROWS):
    return write(path, "".join(json.dumps(row) + "\n" for row in rows))


def ids(path, **settings):
    return [item.id for item in Corpus(path, **settings).items]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return manifest(tmp_path_factory.mktemp("portions") / "all.jsonl")


@settings(max_examples=15)
@given(
    st.sets(st.floats(0.01, 0.99), max_size=3),
    st.sampled_from(["id", "speaker", "recording", "book"]),
    st.integers(0, 9),
    st.randoms(),
)
def test_ranges_part_a_corpus_with_no_leak_and_growth_moves_no_item(whole, cuts, by, seed, random):
    some = random.sample(ROWS, 30)
    smaller, groups, found = manifest(whole.with_name("some.jsonl"), some), [], []
    for span in itertools.pairwise([0, *sorted(cuts), 1]):
        portion = {"range": span, "by": by, "seed": seed}
        found += (kept := ids(whole, portion=portion))
        groups += {row["audio" if by == "recording" else by] for row in ROWS if row["id"] in kept}
        assert ids(smaller, portion=portion) == [row["id"] for row in some if row["id"] in kept]
    assert sorted(found) == sorted(row["id"] for row in ROWS) and len(groups) == len(set(groups))


def test_a_portion_has_its_share_and_stays_what_it_is(whole):
    corpus = Corpus(whole, portion=0.1)
    kept = [item.id for item in corpus.items]
    assert kept == ids(whole, portion={"range": [0, 0.1]}) != ids(whole, portion={"range": 0.1, "seed": 1})
    assert 25 <= len(kept) <= 55 and corpus.reader.filtered == {"outside `portion`": 400 - len(kept)}
    assert kept[:4] == ["u12", "u26", "u39", "u42"]  # users' splits depend on the hash
    assert ids(whole, portion=0.1, limit=2) == kept[:2]


def test_a_value_counts_alike_in_any_format(whole):
    table = write(
        whole.with_name("a.csv"), "id,audio,book\n" + "".join(f"u{n},a,{n % 37}\n" for n in range(400))
    )
    assert ids(table, portion=(half := {"range": 0.5, "by": "book"})) == ids(whole, portion=half)


def test_a_copy_goes_with_its_original(whole):
    ends = ["", "-0.9", "-aug1", "-1.1-aug12", "_sp0.9"]
    rows = [row | {"id": row["id"] + end} for row in ROWS for end in ends]
    copies, half = manifest(whole.with_name("copies.jsonl"), rows), ids(whole, portion=0.5)
    assert ids(copies, portion=0.5) == [name + end for name in half for end in ends]
    assert ids(whole, portion=0.5, speeds=[1, 0.9]) == [name + end for name in half for end in ends[:2]]
    assert ids(copies, where={"id": ["u1", "u2-0.9"]}) == [*(f"u1{end}" for end in ends), "u2-0.9"]
    assert len(ids(copies, where={"id": {"not": "u1"}})) == len(rows) - len(ends)


def test_a_recording_stays_in_its_portion_wherever_the_corpus_lies(tmp_path):
    for number in range(12):
        record(tmp_path / f"a/{number}/audio.wav", 0.2, number)
    record(tmp_path / "b/more.wav", 0.2)
    half = {"segments": {"by": "time", "max": 0.1}, "portion": {"range": 0.5, "by": "recording"}}
    corpus = Corpus(tmp_path / "a", **half)
    kept = [item.id for item in corpus.items]
    assert 0 < len(kept) == 2 * len({item.audio for item in corpus.items}) < 24
    assert all(item.extra is None for item in corpus.items)
    shutil.copytree(tmp_path / "a", tmp_path / "moved")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for path in (tmp_path / "a").glob("*/*"):
            archive.write(path, path.relative_to(tmp_path / "a"))
    for path in (tmp_path / "moved", tmp_path / "a.zip", tmp_path / "[ab]"):
        assert [name for name in ids(path, **half) if "more" not in name] == kept
    for name in ("3/audio", "3/audio.wav"):
        assert ids(tmp_path / "a", where={"recording": name}) == ["3/audio"]


def test_each_row_of_a_table_is_a_recording(tmp_path):
    clips = [{"bytes": encoded(speech(0.2, n)), "path": f"{n}.flac"} for n in range(12)]
    parquet.write_table(pa.table({"audio": clips}), path := tmp_path / "a.parquet")
    pieces = ids(path, segments={"by": "time", "max": 0.1}, portion={"range": 0.5, "by": "recording"})
    assert [name.partition("-")[0] for name in pieces] == [
        name for name in ids(path, portion=0.5) for _ in "12"
    ]


def test_a_users_column_called_recording_wins(whole):
    own = manifest(whole.with_name("own.jsonl"), [row | {"recording": row["book"]} for row in ROWS])
    corpus = Corpus(own, portion={"range": 0.5, "by": "recording"})
    assert [item.id for item in corpus.items] == ids(whole, portion={"range": 0.5, "by": "book"})
    assert set(corpus.items[0].extra) == {"book", "recording"}


def test_not_and_in_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write(tmp_path / "a.csv", "id,audio,spk,snr\na,a,ann,1\nb,b,bob,5\nc,c,,9\né,d,007,\n")
    write(tmp_path / "keep.txt", "a\r\n\r\n  e\u0301 \r\na\r\n".encode("utf-16"))
    write(tmp_path / "spk.txt", "007\nbob")
    for where, kept in {
        "speaker: {not: [ann, bob]}": "cé",
        "speaker: {not: null}": "abé",
        "snr: {min: 2, not: 5}": "c",
        "snr: {not: {max: 5}}": "cé",
        "id: {in_file: keep.txt}": "aé",
        "id: {not: {in_file: keep.txt}}": "bc",
        "{id: {not: b}, spk: {in_file: spk.txt}}": "é",
    }.items():
        corpus = Corpus(path, where=yaml.safe_load(where))
        assert "".join(item.id for item in corpus.items) == kept and not corpus.reader.notes, where
    write(tmp_path / "spk.txt", "ann\nBob\n")
    (note,) = Corpus(path, where={"speaker": {"not": {"in_file": "spk.txt"}}}).reader.notes
    assert "no item has 1 value that spk.txt lists, such as 'Bob' on line 2" in note


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("portion: 10", "`source.portion` is 10: expected `float` <= 1"),
        ("portion: {range: [0.5, 0.5]}", "`range` must rise"),
        ("portion: {range: [90, 100]}", "from 0 to at most 1"),
        ("portion: {by: speaker}", "portion.range` is missing"),
        ("portion: {range: 0.5, by: bok}", "no item has. Did you mean 'book'"),
        ("where: {id: {in_file: gone.txt}}", "gone.txt, which is not a file"),
        ("where: {id: {not: {in_file: [a]}}}", "`where.id.not.in_file` must be the path"),
        ("where: {id: {no_t: a}}", "the other keys are `not` and `in_file`"),
        ("where: {bok: {not: 1}}", "no item has. Did you mean 'book'"),
    ],
)
def test_faults_are_named(whole, given, message):
    with pytest.raises(FeatshardError, match=message):
        Corpus(whole, **yaml.safe_load(given))


def test_items_with_no_value_stay_together_with_a_warning(whole):
    path = manifest(whole.with_name("gaps.jsonl"), [*ROWS[:9], *(row | {"speaker": ""} for row in ROWS[9:])])
    corpus = Corpus(path, portion={"range": 0.5, "by": "speaker"})
    assert sum(not item.speaker for item in corpus.items) in (0, 391)
    assert "items such as 'u9' have no `speaker`" in corpus.reader.notes[0]


def test_a_wider_choice_computes_only_what_comes_in(project, monkeypatch):
    project.add(12, 0.2)
    write(project.folder / "drop.txt", "u0\n")  # beside the config
    source = {"path": "train.jsonl", "where": {"id": {"not": {"in_file": "drop.txt"}}}}
    project.config["sources"]["train"] = source | {"portion": {"range": 0.5, "by": "recording"}}
    first = {item["id"] for item in project.build()}
    assert "recording" not in project.open()[0] and "outside `portion`" in project.forecast()
    computed = counted_extractions(monkeypatch)
    project.config["sources"]["train"] = source
    assert len(project.build()) == 11 and set(computed) == {f"u{n}" for n in range(1, 12)} - first
