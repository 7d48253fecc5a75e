"""Each corpus format, laid out as its makers lay it out."""

import io
import json
import os
import tarfile
import unicodedata

import numpy as np
import pytest
import soundfile
from corpora import Corpus, record, write
from helpers import EXAMPLE, RATE, speech
from numpy.testing import assert_array_equal

from featshard.errors import FeatshardError
from featshard.sources import formats


def jsonl(*rows) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_librispeech():
    corpus = Corpus(EXAMPLE)
    assert (corpus.reader.format, len(corpus.items)) == ("librispeech", 24)
    assert corpus.rows("id", "speaker", "audio")[8] == ("2-10-0000", "2", "2/10/2-10-0000.flac")


def test_mls(tmp_path):
    wave = record(tmp_path / "dev/audio/10/21/10_21_000001.flac")
    write(tmp_path / "dev/transcripts.txt", "10_21_000001\tguten tag\n")
    for path in (tmp_path, tmp_path / "dev"):
        assert Corpus(path).rows() == [("10_21_000001", "guten tag", "10")]
        assert_array_equal(Corpus(path).waves()[0], wave)


def test_libritts(tmp_path):
    for name in ("19_198_000000_000001", "19_198_000000_000002"):
        record(tmp_path / f"19/198/{name}.wav")
    write(tmp_path / "19/198/19_198_000000_000001.normalized.txt", "Chapter one.")
    write(tmp_path / "19/198/19_198_000000_000001.original.txt", "Chapter 1.")
    corpus = Corpus(tmp_path)
    assert corpus.rows("text", "speaker", "extra") == [
        ("Chapter one.", "19", {"original_text": "Chapter 1."})
    ]
    assert "000002.wav" in corpus.reader.left_out.shown[0]


def test_ljspeech_keeps_its_unbalanced_quotes(tmp_path):
    record(tmp_path / "wavs/LJ1.wav"), record(tmp_path / "wavs/LJ2.wav")
    write(tmp_path / "metadata.csv", 'LJ1|"In 1813, he|"In eighteen thirteen, he\nLJ2|left."|left."\n')
    for path in (tmp_path, tmp_path / "metadata.csv"):
        corpus = Corpus(path)
        assert corpus.rows("id", "text") == [("LJ1", '"In 1813, he'), ("LJ2", 'left."')]
        assert corpus.items[0].extra == {"normalized_text": '"In eighteen thirteen, he'}
        assert len(corpus.waves()[1]) == RATE


def test_audiofolder(tmp_path):
    waves = [
        record(tmp_path / name, seed=n)
        for n, name in enumerate(["test/a.wav", "train/x/a.wav", "train/b.wav"])
    ]
    write(tmp_path / "test/metadata.jsonl", jsonl({"file_name": "a.wav", "transcription": "one"}))
    write(tmp_path / "train/metadata.csv", "file_name,transcription\nx/a.wav,two\n")
    corpus = Corpus(tmp_path)
    assert corpus.rows("id", "text") == [("test/a", "one"), ("train/x/a", "two")]
    assert_array_equal(corpus.waves(), waves[:2])
    assert corpus.reader.left_out.shown == [f"{tmp_path}/train/b.wav: no metadata file lists it"]


def test_loose_audio_passes_over_hidden_files_and_loops(tmp_path):
    for name in ("a.WAV", "b.wav", "b.flac", "sub/a.flac", ".cache/c.wav", "._a.wav"):
        record(tmp_path / name, 0.1)
    write(tmp_path / "a.txt", "one\r\ntwo\r\n")
    (tmp_path / "sub/up").symlink_to(tmp_path)
    (tmp_path / "itself").symlink_to("itself")
    corpus = Corpus(tmp_path)
    assert corpus.rows("id", "text") == [("a", "one two"), ("b.flac", ""), ("b.wav", ""), ("sub/a", "")]
    assert corpus.reader.notes == ["3 of 4 audio files have no .txt, so their text is empty"]


def test_a_name_that_is_not_unicode_is_named(tmp_path):
    record(tmp_path / "a.wav", 0.1)
    write(tmp_path / os.fsdecode(b"caf\xe9.wav"), "")
    with pytest.raises(FeatshardError, match="is not UTF-8; rename it"):
        Corpus(tmp_path)


@pytest.mark.parametrize(("on_disk", "typed"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_either_normal_form_finds_the_file(project, on_disk, typed):
    record(project.folder / unicodedata.normalize(on_disk, "Zoë") / unicodedata.normalize(typed, "é.wav"))
    project.rows = [{"audio": unicodedata.normalize(typed, "Zoë\\é.wav")}]
    assert project.build()[0]["duration"] == 1
    assert project.plan() == {}
    assert Corpus(project.folder, format="folder").rows("id") == [("Zoë/é",)]


def test_common_voice(tmp_path):
    record(tmp_path / "clips/cv_1.wav"), record(tmp_path / "clips/cv_2.wav")
    header = "client_id\tpath\tsentence_id\tsentence\tup_votes\n"
    write(tmp_path / "dev.tsv", header + 'abc\tcv_1.wav\t9f\t"Go, he said\t2\nabd\tcv_2.wav\t9e\t"No."\t3\n')
    corpus = Corpus(tmp_path / "dev.tsv")
    assert corpus.rows() == [("cv_1", '"Go, he said', "abc"), ("cv_2", '"No."', "abd")]
    assert len(corpus.waves()[0]) == RATE
    with pytest.raises(FeatshardError, match=r"Give one as the source: dev\.tsv"):
        Corpus(tmp_path)


def test_kaldi_joins_unsorted_files(tmp_path):
    wave, data = record(tmp_path / "wav/my take.wav", 2), tmp_path / "data/train"
    write(data / "wav.scp", "rec wav/my take.wav\nspare wav/spare.wav\n")
    write(data / "segments", "007 rec 0.25 1.0\nb rec 1.5 -1\n")
    write(data / "text", "b\nlost words\n007 NA  null\n")
    write(data / "utt2spk", "b s2\n007 s1\n")
    corpus = Corpus(data)
    assert corpus.rows() == [("007", "NA  null", "s1"), ("b", "", "s2")]
    assert_array_equal(np.concatenate(corpus.waves()), np.r_[wave[4000:16_000], wave[24_000:]])
    assert [line.split(": ")[1] for line in corpus.reader.left_out.shown] == [
        "'spare' is not in segments",
        "'lost' is not in segments",
    ]
    write(data / "text", "")
    assert Corpus(data).reader.notes == [f"{data}/text lacks some utterances; their `text` is empty"]
    write(data / "segments", "a gone 0 1\nb rec 2 1\nc rec\n")
    with pytest.raises(FeatshardError, match=r"(?s)3 problems.*line 1: the recording 'gone'.*line 2.*line 3"):
        Corpus(data)


def test_commands_run_only_with_leave_and_once_for_all_segments(project):
    folder = project.add(1, 2).folder
    write(folder / "data/wav.scp", "rec echo >> runs; cat audio/0.flac |\n")
    write(folder / "data/segments", "a rec 0 1\nb rec 1 1.5\n")
    project.config["sources"]["train"] = source = {"path": "data"}
    with pytest.raises(FeatshardError, match="allow_commands: true"):
        project.build()
    source["allow_commands"] = True
    assert project.plan() and not (folder / "runs").exists()
    assert [item["duration"] for item in project.build()] == [1, 0.5]
    assert (folder / "runs").read_text() == "\n"
    assert project.plan() == {}
    record(project.audio(0), 3)
    assert project.plan() == {"fbank/0": "compare"}
    write(folder / "data/wav.scp", "rec ls no-such-file | cat |\n")
    with pytest.raises(FeatshardError, match=r"ended with status 2.*no-such-file"):
        project.build()


def test_nemo_ids_are_stable_and_unique(tmp_path):
    wave = record(tmp_path / "x/a.wav", 2)
    rows = [
        {"audio_filepath": "x/a.wav", "offset": 0.5, "duration": 1, "text": "one"},
        {"audio_filepath": "x/a.wav", "offset": 0.5, "duration": 1.5, "text": "two"},
        {"audio_filepath": "y/a.wav", "offset": None, "duration": 1, "text": "three"},
    ]
    ids = ["x/a-0000500-0001500", "x/a-0000500-0002000", "y/a"]
    path = tmp_path / "manifests/train.json"
    assert [item.id for item in Corpus(write(path, jsonl(*rows[::-1]))).items] == ids[::-1]
    found = [item.id for item in Corpus(write(path, jsonl(*rows * 3000))).items]
    assert found == ids + [f"{name}~{count}" for count in range(2, 3001) for name in ids]
    assert_array_equal(Corpus(path, limit=1).waves()[0], wave[8000:24_000])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.csv",
            "ID,duration,wav,start,stop,spk_id,wrd\na,2,$data_root/a.wav,4000,9000,7,hi\nb,1.9,$data_root/a.wav,0,0,7,\n",
        ),
        (
            "a.json",
            json.dumps(
                {
                    "a": {
                        "wav": {"file": "{data_root}/a.wav", "start": 4000, "stop": 9000},
                        "words": "hi",
                        "spk_id": "7",
                    },
                    "b": {"wav": "{data_root}/a.wav", "length": 1.9, "spk_id": 7},
                },
                indent=2,
            ),
        ),
    ],
)
def test_speechbrain(tmp_path, name, content):
    wave = record(tmp_path / "corpus/a.wav", 2)
    corpus = Corpus(write(tmp_path / name, content), root=str(tmp_path / "corpus"))
    assert corpus.rows() == [("a", "hi", "7"), ("b", "", "7")]
    assert_array_equal(np.concatenate(corpus.waves()), np.r_[wave[4000:9000], wave])
    assert Corpus(tmp_path / name, root=corpus.reader.root, max_duration=0.5).rows("id") == [("a",)]


def test_seconds_are_not_taken_for_samples(tmp_path):
    path = write(tmp_path / "a.csv", "id,wav,start,stop\na,a.wav,0.5,1.5\n")
    with pytest.raises(FeatshardError, match="set `format: csv`"):
        Corpus(path)
    assert Corpus(path, format="csv").rows("start", "duration") == [(0.5, 1)]


def test_jasper(tmp_path):
    record(tmp_path / "wav/a.wav"), record(tmp_path / "wav/a-0.9.wav", 1.11)
    files = [
        {"fname": "wav/a-0.9.wav", "speed": 0.9, "duration": 1.11},
        {"fname": "wav/a.wav", "duration": 1},
    ]
    entry = {"transcript": "hi", "files": files, "original_duration": 1, "original_num_samples": RATE}
    corpus = Corpus(write(tmp_path / "train.json", json.dumps([entry])))
    assert corpus.rows("id", "text", "extra") == [("a-0.9", "hi", None), ("a", "hi", None)]
    assert list(map(len, corpus.waves())) == [17_760, RATE]
    files[1]["duration"] = 5
    with pytest.raises(FeatshardError, match=r"manifest says 5\.000 s, but the audio ends at 1\.000 s"):
        Corpus(write(tmp_path / "train.json", json.dumps([entry]))).waves()


@pytest.mark.parametrize("kind", ["jasper", "webdataset"])
def test_an_export_is_a_source(project, kind):
    project.add(2).rows[1]["id"] = "../a.b $(c)"
    project.config |= {
        "sources": {"train": {"path": "train.jsonl", "speeds": [0.9, 1]}},
        "features": {"audio": "audio"},
    }
    store = project.build()
    project.command("export", project.store_path, "out", "--format", kind)
    corpus = Corpus(project.folder / "out")
    assert corpus.rows("id", "text") == [(item["id"], item["text"]) for item in store]
    assert_array_equal(np.concatenate(corpus.waves()), np.concatenate([item["audio"] for item in store]))


def flac(seed: int) -> bytes:
    soundfile.write(data := io.BytesIO(), speech(0.5, seed), RATE, format="FLAC")
    return data.getvalue()


def test_tars_are_read_in_place(project):
    emilia = {
        "id": "EN_1",
        "wav": "EN/mp3/EN_1.mp3",
        "text": "one",
        "duration": 0.49,
        "speaker": "S",
        "dnsmos": 3.1,
    }
    members = {
        "k.json": json.dumps(emilia).encode(),
        "k.flac": flac(0),
        "b.x.flac": flac(1),
        "b.txt": b"two\n",
        "c.txt": b"",
    }
    (project.folder / "tars").mkdir()
    path = project.folder / "tars/0.tar"
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    corpus = Corpus(path)
    assert corpus.rows() == [("EN_1", "one", "S"), ("b.x", "two", "")]
    assert corpus.reader.left_out.shown == [f"{path}:c has no audio"]
    project.config |= {"sources": {"train": "tars"}, "features": {"audio": "audio"}}
    store = project.build()
    assert_array_equal([item["audio"] for item in store], [speech(0.5, 0), speech(0.5, 1)])
    assert store[0]["dnsmos"] == 3.1
    assert_array_equal(Corpus(project.store_path / "audio").waves(), corpus.waves())
    for size in (1024, 3000):  # between two files, and within one
        with pytest.raises(FeatshardError, match="truncated"):
            Corpus(write(project.folder / "cut.tar", path.read_bytes()[:size]))


def test_filters_limit_and_channel(tmp_path):
    for number in range(6):
        soundfile.write(tmp_path / f"{number}.wav", np.tile([0.25, 0.5], (1600 * (number + 1), 1)), RATE)
    corpus = Corpus(tmp_path, min_duration=0.2, max_duration=0.4, channel=1)
    assert corpus.rows("id") == [("1",), ("2",), ("3",)]
    assert corpus.reader.filtered == {"shorter than `min_duration`": 1, "longer than `max_duration`": 2}
    assert set(corpus.waves()[0]) == {0.5}
    assert Corpus(tmp_path, min_duration=0.2, limit=1, speeds=(0.9, 1.0)).rows("id") == [("1-0.9",), ("1",)]


def test_shuffle_spreads_speakers_and_keeps_recordings_together(tmp_path):
    rows = [{"id": str(n), "audio": f"{n // 4}.wav", "speaker": str(n // 100)} for n in range(2000)]
    path = write(tmp_path / "a.jsonl", jsonl(*rows))
    order = [int(item.id) for item in Corpus(path, shuffle=7).items]
    assert sorted(order) == list(range(2000))
    assert order == [first + step for first in order[::4] for step in range(4)]
    assert np.mean([len({n // 100 for n in order[at : at + 100]}) for at in range(0, 2000, 100)]) > 13
    assert order == [int(item.id) for item in Corpus(path, shuffle=7).items]
    assert order != [int(item.id) for item in Corpus(path, shuffle=8).items]
    assert {int(item.id) for item in Corpus(path, shuffle=7, limit=50).items} == set(range(50))


def test_a_new_shuffle_gives_new_shards(project):
    project.add(12, 0.1).build()
    project.config["sources"]["train"] = {"path": "train.jsonl", "shuffle": 0}
    expected = [item.id for item in Corpus(project.folder / "train.jsonl", shuffle=0).items]
    assert [item["id"] for item in project.build()] == expected != [row["id"] for row in project.rows]
    assert project.plan() == {}


def test_ids_and_paths_stay_text_through_snakemake(project):
    name = "$(touch hit) `touch hit` {x} 'q\""
    record(project.folder / name / f"{name}.wav"), record(project.folder / "short.wav", 0.1)
    rows = [{"id": f"../../{name}", "audio": f"{name}.wav"}, {"id": "b", "audio": "../short.wav"}]
    write(project.folder / name / "m.jsonl", jsonl(*rows))
    project.config["sources"]["train"] = {"path": f"{name}/m.jsonl", "min_duration": 0.5, "speeds": [1, 1.25]}
    assert "leaves out 1 item shorter than `min_duration`" in project.run().text
    assert [(item["id"], item["duration"]) for item in project.open()] == [
        (f"../../{name}", 1),
        (f"../../{name}-1.25", 0.8),
    ]
    assert not list(project.folder.rglob("hit"))
    with tarfile.open(project.store_path / "fbank/000000.tar") as tar:
        assert not any("/" in member for member in tar.getnames())


def test_a_new_format_is_one_file(tmp_path, monkeypatch):
    code = """
from featshard.items import Item
from featshard.sources.formats import Format

def read(path, source, report):
    return str(path.parent), iter([(Item(path.read_text(), "a.wav"), str(path), 1)])

FORMAT = Format("mine", 5, lambda preview: preview.path.suffix == ".mine", read, ("own",), has_columns=False)
"""
    write(tmp_path / "plugin/mine.py", code)
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path / "plugin")])
    monkeypatch.setattr(formats, "all_formats", formats.all_formats.__wrapped__)
    assert Corpus(write(tmp_path / "a.mine", "x")).rows("id") == [("x",)]
    assert Corpus(write(tmp_path / "a.txt", "y"), format="own").reader.format == "mine"
    with pytest.raises(FeatshardError, match="is read as mine, which has no columns"):
        Corpus(tmp_path / "a.mine", columns={"text": "a"})
