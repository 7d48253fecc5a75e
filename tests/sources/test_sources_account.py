"""Nothing is misread in silence: what a source says of itself, and inputs that other tools get wrong."""

import gzip
import json
import os
import re

import pytest
import yaml
from corpora import Corpus, converted, record, write
from helpers import RATE, relative_error
from numpy.testing import assert_array_equal

from featshard import audio
from featshard.cli.init import write_config
from featshard.errors import FeatshardError, ItemError
from featshard.inspection import summary
from featshard.items import Item
from featshard.sources.parsing import delimited, ids


def plan_of(project, path, **settings):
    project.config["sources"]["train"] = {"path": str(path), **settings}
    return project.forecast()


def advised(message: str) -> dict:
    """Return the first setting that a message advises."""
    return yaml.safe_load(re.search(r"`((columns|format|encoding|segments): [^`]+)`", message)[1])


def test_init_the_plan_and_the_store_give_one_account(project):
    project.add(2, 1)
    rows = "wav,sentence,spk,mood\naudio/0.flac,Hi there.,ann,glad\naudio/1.flac,,,\n"
    path = write(project.folder / "a.csv", rows)
    account = [
        "read as csv: audio from wav, text from sentence, speaker from spk",
        "of 2 items, 1 has text and 1 a speaker",
        "carried columns: mood",
        "left unread: nothing",
        "first item: id 'audio/0', audio 'audio/0.flac', text 'Hi there.', speaker 'ann'",
    ]
    planned = plan_of(project, path)
    initial = write_config(path, project.folder / "new.yaml", "asr", None, False)
    for said in (planned, initial, summary.of_store(project.build(), with_source=True)):
        assert all(line in said for line in account) and "warning" not in said


def test_init_takes_several_paths_and_an_encoding(project):
    record(project.folder / "a.wav")
    parts = [
        write(
            project.folder / f"train-0000{n}-of-00002.csv", f"id,audio,text\n{n},a.wav,Dzień".encode("cp1250")
        )
        for n in range(2)
    ]
    said = write_config(parts[0], new := project.folder / "new.yaml", "asr", None, False, "cp1250", parts[1:])
    assert "2 items" in said and "'Dzień'" in said
    sources = yaml.safe_load(new.read_text())["sources"]
    assert sources == {"train": {"path": list(map(str, parts)), "encoding": "cp1250"}}


PAIRS = """begin_time,end_time
start_time,stop_time
start_sec,end_sec
onset,offset
start,finish
start,length
Start Time (s),End Time (s)
startTime,endTime
seg_start,seg_end
tmin,tmax
from,to""".splitlines()


@pytest.mark.parametrize("pair", PAIRS)
def test_a_pair_of_times_is_taken_whole_or_named(project, pair):
    wave = record(project.folder / "a.flac", 7)
    path = write(project.folder / "a.csv", f"path,{pair}\na.flac,4.0,{2.5 if 'length' in pair else 6.5}\n")
    said = plan_of(project, path)
    settings = advised(said) if "warning" in said else {}
    assert_array_equal(Corpus(path, **settings).waves()[0], wave[4 * RATE : 104_000])
    assert "warning" not in plan_of(project, path, **settings)
    assert not settings or pair != "begin_time,end_time"


LEFT_OVER = {
    "path,start_ms,end_ms\na.flac,100,900": "columns `start_ms`, `end_ms` look like timing",
    "path,start,end_ms\na.flac,0.1,900": "column `end_ms` looks like timing",
    "path,start_sample,num_len\na.flac,100,900": "write them in seconds, as `start` and `duration`",
    "path,normalized_text\na.flac,hello": "column `normalized_text` looks like the text",
    "path,label\na.flac,It is a fine day.": "column `label` looks like the text",
    "path,talker\na.flac,ann": "column `talker` looks like the speaker",
    "path,clean\na.flac,b.flac": "column `clean` looks like audio",
    "path,text\na.flac,0": "looks like numbers",
    "path,text\na.flac,a.txt": "looks like names of files",
    "path,text\na.flac,p225": "looks like ids or speakers",
    "path,speaker\na.flac,It is a fine day.": "the speaker looks like text",
    '{"audio": "a.flac", "parts": [{"start": 0, "end": 1}]}': "column `parts` holds `start`",
    "path\na.flac\na.flac": "1 item had the id of an earlier one",
    "path,duration\na.flac,1.0": "`duration` cuts 1 of the 1 file looked at short",
    "file_name,duration\na.flac,6.9": "set `columns: {duration: null}`",
    "ID,duration,wav\na,1.0,a.flac": "'a' has 1 s, and its file 7.1 s",
}


@pytest.mark.parametrize("content", LEFT_OVER)
def test_what_looks_misread_draws_a_warning(project, content):
    record(project.folder / "a.flac", 7.1)
    assert LEFT_OVER[content] in plan_of(project, write(project.folder / "a.csv", content))


def test_a_file_longer_than_its_row_describes_is_whole_and_warned_of(project):
    record(project.folder / "a.flac", 7.1)
    plan_of(project, write(project.folder / "a.csv", "ID,duration,wav\na,1.0,a.flac\n"))
    store = project.build()
    assert store[0]["duration"] == 7.1
    assert "the manifest says 1.000 s, but the audio lasts 7.100 s" in summary.of_store(store)


def test_an_audiofolders_duration_only_describes(tmp_path):
    waves = [record(tmp_path / f"{seconds}.wav", seconds) for seconds in (3.4, 3.6, 2)]
    write(tmp_path / "metadata.csv", "file_name,duration\n3.4.wav,3\n3.6.wav,4\n2.wav,2.0\n")
    for path in (tmp_path, tmp_path / "metadata.csv"):
        corpus = Corpus(path)
        assert list(map(len, corpus.waves())) == list(map(len, waves))
        assert corpus.items[2] == Item("2", "2.wav", duration=2)  # as stores hold it


def test_a_folder_counts_what_it_passes_over(project):
    folder = project.folder / "corpus"
    record(folder / "a.wav")
    converted(folder / "a.wav", folder / "b.mp4")
    for name in ("a.txt", "b.txt", "c.txt", "d.txt", "e.jpg", "f.raw", "README.txt"):
        write(folder / name, f"the words of {name}")
    said = plan_of(project, folder)
    assert "of 2 items, 2 have text" in said
    assert "left unread: 3 .txt files, 1 .jpg file, 1 .raw file" in said
    assert re.search(r"2 \.txt files, such as \S+/c\.txt, were not read", said)
    assert "f.raw was not read" in said and "e.jpg" not in said
    assert "left unread: all that follows `limit`" in plan_of(project, folder, limit=1)


def test_lab_files(tmp_path):
    record(tmp_path / "a.wav")
    record(tmp_path / "b.wav")
    write(tmp_path / "a.lab", "GOOD MORNING\n")
    write(tmp_path / "b.lab", "0 5000000 good\n5000000 9000000 night\n")
    assert Corpus(tmp_path).rows("text") == [("GOOD MORNING",), ("good night",)]


@pytest.mark.parametrize("options", [["-q:a", "4"], ["-b:a", "64k"]])
def test_the_codec_chooses_the_decoder(tmp_path, options):
    wave = record(tmp_path / "x.flac", 7.1)
    path = converted(tmp_path / "x.flac", tmp_path / "v.wav", "-c:a", "libmp3lame", *options)
    (found,) = Corpus(path).waves()
    assert len(wave) <= len(found) < len(wave) + 0.15 * RATE
    assert min(relative_error(found[delay:][: len(wave)], wave) for delay in (0, 1105)) < 0.2


@pytest.mark.parametrize("name", ["v.webm", "v.m4a"])
def test_a_gap_in_the_time_stamps_keeps_later_speech_in_place(tmp_path, name):
    wave = record(tmp_path / "x.flac", 14)
    path = converted(tmp_path / "x.flac", tmp_path / name, "-af", "aselect='not(between(t,4,6))'")
    sound = audio.load(Item("x", str(path), start=10, duration=2), "")
    found = sound.at(RATE)
    assert min(relative_error(found, wave[10 * RATE + lag :][: 2 * RATE]) for lag in range(-160, 160)) < 0.4
    assert re.match(r"its time stamps have 1 gap, the first at 4\.\d\d s", sound.warnings[0])


def test_a_legacy_encoding_is_shown_and_can_be_named(tmp_path):
    path = write(tmp_path / "a.csv", "audio,text\na.wav,Kraków\nb.wav,Dzień dobry\n".encode("cp1250"))
    (note,) = Corpus(path).reader.notes
    assert "'Kraków', 'Dzieñ'" in note
    corpus = Corpus(path, **advised(note))
    assert corpus.rows("text") == [("Kraków",), ("Dzień dobry",)] and not corpus.reader.notes
    path = write(tmp_path / "a.csv", "audio,text\na.wav,今天天气很好\n".encode("gbk"))
    with pytest.raises(FeatshardError, match=r"line 2.*`encoding"):
        Corpus(path)
    assert Corpus(path, encoding="gbk").rows("text") == [("今天天气很好",)]


SPEECHBRAIN = {
    "a.csv": (
        "ID,duration,mix_wav,mix_wav_format,s1_wav\nu,2.0,$data_root/a.wav,wav,$data_root/b.wav\n",
        0,
        2,
    ),
    "seconds.json": ({"wav": "{data_root}/a.wav", "start": 0.5, "stop": 1.5}, 0.5, 1.5),
    "whole.json": ({"wav": "a.wav", "start": 1, "end": 2, "duration": 1}, 1, 2),
    "nested.json": ({"wav": {"file": "a.wav", "start": 0.5, "stop": 1.5}}, 0.5, 1.5),
    "samples.json": ({"wav": "a.wav", "length": 32_000}, 0, 2),
    "wave.json": ({"wave": "{data_root}/a.wav", "length": 2.0}, 0, 2),
    "seconds.csv": ("ID,duration,wav,start,stop\nu,1.0,$data_root/a.wav,0.5,1.5\n", 0.5, 1.5),
}


@pytest.mark.parametrize("name", SPEECHBRAIN)
def test_speechbrain_is_read_or_its_refusal_gives_advice_that_works(tmp_path, name):
    wave, (content, start, end) = record(tmp_path / "a.wav", 2), SPEECHBRAIN[name]
    path = write(tmp_path / name, content if isinstance(content, str) else json.dumps({"u": content}))
    try:
        corpus = Corpus(path)
    except FeatshardError as error:
        corpus = Corpus(path, **advised(str(error)))
    assert corpus.rows("id") == [("u",)]
    assert_array_equal(corpus.waves()[0], wave[round(start * RATE) : round(end * RATE)])


def test_a_pipe_is_refused(project):
    os.mkfifo(pipe := project.folder / "audio/a.wav")
    with pytest.raises(ItemError, match="is a pipe or a device"):
        audio.load(Item("a", str(pipe)), "")
    project.rows = [{"id": "a", "audio": "audio/a.wav"}]
    for path, message in (("train.jsonl", "item 'a'.*"), ("audio", "item 'a'.*"), (pipe, "a.wav ")):
        project.config["sources"]["train"] = str(path)
        with pytest.raises(FeatshardError, match=f"{message}is a pipe or a device"):
            project.build()


ENDLESS = {
    "blank lines": ("audio\n", "\n", "over 1,048,576 blank lines"),
    "spaces": ("[", " ", "over 1,048,576 blank lines or spaces"),
    "empty rows": ("audio,text\n", ",\n", "over 1,000 rows in a row are empty"),
    "repeats": ("audio\n", "a.wav\nb.wav\n", "repeated over 1,000 times"),
    "repeated ids": ("", '{"id": "a", "audio": "a.wav"}\n', "most ids there repeat"),
    "an open quote": ('audio,text\na.wav,"', "and so on\n", "repeated over 1,000 times"),
    "long rows": ("id,audio,text\n", f"a,a.wav,{'ha' * 20_000}\n", "inflates to over 200 times"),
}


@pytest.mark.parametrize("kind", ENDLESS)
@pytest.mark.slow
def test_an_endless_manifest_is_refused_early(project, monkeypatch, kind):
    monkeypatch.setattr(ids, "MAX_REPEATS", 1000)
    monkeypatch.setattr(delimited, "MAX_EMPTY_ROWS", 1000)
    start, line, message = ENDLESS[kind]
    block = gzip.compress(line.encode() * ((1 << 20) // len(line)))
    path = write(project.folder / "a.gz", gzip.compress(start.encode()) + block * 4000)
    with pytest.raises(FeatshardError, match=rf"(?s)a\.gz.*{message}"):
        plan_of(project, path)


def test_a_channel_of_another_kind_can_be_set_aside(tmp_path):
    path = write(tmp_path / "a.csv", "audio,channel\na.wav,Daily News\n")
    with pytest.raises(FeatshardError, match="line 2: `channel` is 'Daily News'") as refusal:
        Corpus(path)
    assert Corpus(path, **advised(str(refusal.value))).items[0].extra == {"original_channel": "Daily News"}


def test_where_takes_values_lists_and_ranges(tmp_path):
    rows = "id,audio,lang,snr,ok,spk,duration\na,a,no,3,True,007,1\nb,b,en,10.5,False,7,2\nc,c,de,,True,8,3\n"
    path = write(tmp_path / "a.csv", rows)
    for where, kept in {
        "lang: no": "a",
        "lang: [en, de]": "bc",
        "snr: {min: 3, max: 10}": "a",
        "snr: 10.5": "b",
        "snr: null": "c",
        "{ok: true, duration: {min: 2}}": "c",
        "speaker: '007'": "a",
        "spk: 8": "c",
    }.items():
        corpus = Corpus(path, where=yaml.safe_load(where))
        assert "".join(item.id for item in corpus.items) == kept, where
        assert corpus.reader.filtered.total() == 3 - len(kept)
    odd = write(tmp_path / "b.csv", "audio,lang,snr\na,EN,5\nb,en,n/a\nc,de,5\nd,,5\n")
    assert list(Corpus(odd, where={"lang": "en", "snr": {"min": 1}}).reader.filtered) == [
        "whose `lang` is only spelled otherwise than in `where`",
        "whose `snr` is no number, as `where` needs",
        "outside `where.lang`",
        "with no `lang` for `where`",
    ]
    with pytest.raises(FeatshardError, match="Did you mean 'lang'"):
        Corpus(path, where={"lnag": "en"})
    with pytest.raises(FeatshardError, match="a range has `min`, `max` or both"):
        Corpus(path, where={"snr": {"above": 3}})


@pytest.mark.parametrize("names", ["from_sec,to_sec,text", "anfang,ende,text", "a,b,said"])
def test_rows_that_share_their_audio_draw_a_warning_whose_advice_works(project, names):
    wave = record(project.folder / "a.flac", 3)
    path = write(project.folder / "a.csv", f"id,path,{names}\nx,a.flac,0,1.5,yes\ny,a.flac,1.5,3,no\n")
    said = plan_of(project, path)
    assert "the items 'x' and 'y' have the same audio, 'a.flac', and different" in said
    assert_array_equal(Corpus(path, **advised(said)).waves()[1], wave[24_000:])
    for settings in (advised(said), {"columns": {"start": None}}):
        assert "warning" not in plan_of(project, path, **settings)


def test_copies_of_one_row_and_the_channels_of_one_file_share_no_audio(project):
    record(project.folder / "a.flac")
    path = write(
        project.folder / "a.csv", "id,path,channel,text\nx,a.flac,0,yes\ny,a.flac,1,no\nz,a.flac,0,yes\n"
    )
    assert "same audio" not in plan_of(project, path, speeds=[0.9, 1.0])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (
            "wav.scp",
            "u a.wav\nv a.wav b.wav\n",
            "line 2: .* names several files, perhaps one for each channel",
        ),
        ("wav.scp", "u sox a.wav -t wav -\n", "line 1: .* end it with `|`"),
        ("a.csv", "id,audio\nu,a.wav;b.wav\n", "line 2: .* names several files"),
        ("a.jsonl", '{"audio": ["a.wav", "b.wav"]}', "line 1: .* a file for each channel"),
    ],
)
def test_several_files_in_place_of_one_are_named(tmp_path, name, content, cause):
    with pytest.raises(FeatshardError, match=cause.replace("|", r"\|")):
        Corpus(write(tmp_path / name, content))


def test_a_path_that_only_looks_like_several(tmp_path):
    record(tmp_path / "a.wav copy.wav")
    assert Corpus(write(tmp_path / "wav.scp", "u a.wav copy.wav\n")).rows("audio") == [("a.wav copy.wav",)]


def test_a_column_that_a_store_carries_stays_beside_the_text(project):
    project.add(1).rows = None
    write(project.folder / "a.csv", "id,audio,txt\nu,audio/0.flac,hello\n")
    project.config["sources"]["train"] = {"path": "a.csv", "columns": {"text": None}}  # as 0.1 read it
    assert project.build()["u"]["txt"] == "hello"
    project.config["sources"]["train"] = "a.csv"
    item = project.build()["u"]
    assert (item["text"], item["txt"]) == ("hello", "hello") and project.plan() == {}
    project.config["output"] = "new"
    assert "txt" not in project.build()["u"] and project.plan() == {}
