"""Parquet and Arrow, as `datasets` and pyarrow write them."""

import datetime
import io
import shutil
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from corpora import Corpus, bytes_read, counted_extractions, encoded, record, write
from helpers import RATE, speech
from numpy.testing import assert_array_equal
from pyarrow import feather, parquet

from featshard import audio
from featshard.audio import tables
from featshard.errors import FeatshardError, ItemError

WAVES = [speech(0.3 + number / 20, number) for number in range(12)]
CLIPS = [{"bytes": encoded(wave), "path": f"u{number}.flac"} for number, wave in enumerate(WAVES)]
ROWS = [(f"u{number}", f"this is item {number}", str(number % 3)) for number in range(12)]


@pytest.fixture(scope="module")
def datasets():
    return pytest.importorskip("datasets")


@pytest.fixture(scope="module")
def dataset(datasets):
    columns = {
        "audio": CLIPS,
        "sentence": [row[1] for row in ROWS],
        "speaker_id": [number % 3 for number in range(12)],
        "language": [number % 2 for number in range(12)],
        "dnsmos": np.linspace(2.0, 4.2, 12, dtype=np.float32),
    }
    made = datasets.Dataset.from_dict(columns).cast_column("audio", datasets.Audio(decode=False))
    return made.cast_column("language", datasets.ClassLabel(names=["en", "de"]))


def table(path, group=5, /, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table(columns or {"audio": CLIPS}), path, row_group_size=group)
    return path


def assert_is_the_dataset(corpus):
    assert corpus.rows() == ROWS
    assert [item.extra["language"] for item in corpus.items] == ["en", "de"] * 6
    for found, wave in zip(corpus.waves(), WAVES, strict=True):
        assert_array_equal(found, wave)


def test_a_download(dataset, tmp_path):
    write(tmp_path / "README.md", "---\nlicense: mit\n---\n")
    for number in range(2):
        part = dataset.shard(2, number, contiguous=True)
        part.to_parquet(tmp_path / f"data/train-{number:05d}-of-00002.parquet", batch_size=4)
    for path in (tmp_path, tmp_path / "data/train-*.parquet"):
        assert_is_the_dataset(corpus := Corpus(path))
        assert not corpus.reader.notes
    dataset.select([3]).to_parquet(tmp_path / "data/test-00000-of-00001.parquet")
    assert "has the splits test, train, and all are read" in Corpus(tmp_path).reader.notes[0]
    assert len(Corpus(tmp_path, where={"split": "test"}).items) == 1


def test_saved_folders_and_the_cache(datasets, dataset, tmp_path):
    dataset.save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"x": 1})  # leaves cache-*.arrow
    assert_is_the_dataset(corpus := Corpus(tmp_path / "saved"))
    assert not corpus.reader.notes
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk(tmp_path / "both")
    assert_is_the_dataset(Corpus(tmp_path / "both/train"))
    assert [item.extra["split"] for item in Corpus(tmp_path / "both").items] == ["test"] + ["train"] * 12
    dataset.to_parquet(tmp_path / "a.parquet")
    datasets.Dataset.from_parquet(str(tmp_path / "a.parquet"), cache_dir=str(tmp_path / "cache"))
    assert_is_the_dataset(Corpus(tmp_path / "cache"))


def test_paths_in_place_of_bytes(datasets, tmp_path):
    waves = [record(tmp_path / f"clips/{number}.wav", 0.2, number) for number in range(3)]
    paths = datasets.Dataset.from_dict({"audio": ["clips/0.wav", str(tmp_path / "clips/1.wav")]})
    parquet.write_table(paths.cast_column("audio", datasets.Audio()).data.table, tmp_path / "a.parquet")
    table(tmp_path / "b.parquet", path=["clips/0.wav", "clips/1.wav"], text=["a", "b"])
    held = {"bytes": encoded(waves[1]), "path": None}
    table(tmp_path / "c.parquet", audio=[{"bytes": None, "path": "clips/0.wav"}, held])
    for name in "abc":
        assert_array_equal(Corpus(tmp_path / f"{name}.parquet").waves(), waves[:2])


def test_other_ways_to_hold_audio(tmp_path):
    arrays = [{"array": wave.astype(float), "sampling_rate": RATE} for wave in WAVES[:2]]
    ways = {
        "samples": {"audio": arrays},
        "bare": {"wav": [clip["bytes"] for clip in CLIPS[:2]]},
        "named": {"speech": CLIPS[:2], "states": [b"x", b"y"]},
    }
    for name, columns in ways.items():
        corpus = Corpus(table(tmp_path / f"{name}.parquet", **columns))
        assert_array_equal(np.concatenate(corpus.waves()), np.concatenate(WAVES[:2]))
    assert corpus.reader.report.unread_columns == ["states"]
    assert Corpus(tmp_path / "bare.parquet").rows("id") == [("bare-000000",), ("bare-000001",)]
    alike = table(tmp_path / "a.parquet", audio=[clip | {"path": "audio.flac"} for clip in CLIPS])
    assert Corpus(alike).rows("id")[:2] == [("a-000000",), ("a-000001",)]
    table(tmp_path / "two.parquet", noisy=CLIPS[:1], clean=CLIPS[1:2])
    with pytest.raises(FeatshardError, match=r"choose with `columns: {audio: noisy}`"):
        Corpus(tmp_path / "two.parquet")
    assert_array_equal(Corpus(tmp_path / "two.parquet", columns={"audio": "clean"}).waves()[0], WAVES[1])


def test_a_webdataset_that_the_hub_converted(tmp_path):
    documents = [{"text": "Hello.", "speaker": "ann", "dnsmos": 3.5, "duration": 0.3}, None]
    path = table(tmp_path / "a.parquet", mp3=CLIPS[:2], json=documents, __key__=["k", "l"])
    assert Corpus(path).rows() == [("k", "Hello.", "ann"), ("l", "", "")]
    assert len(Corpus(path, where={"dnsmos": {"min": 3}}).items) == 1


def test_other_types_are_carried_as_json_would_hold_them(tmp_path):
    columns = {
        "speaker": [7.0, None],
        "day": [datetime.date(2020, 1, 2)] * 2,
        "mos": pa.array([3.1] * 2, "f4"),
    }
    corpus = Corpus(table(tmp_path / "a.parquet", audio=CLIPS[:2], **columns))
    assert corpus.rows("speaker", "extra") == [(who, {"day": "2020-01-02", "mos": 3.1}) for who in ("7", "")]


def test_times_beside_a_clip_only_say_where_it_came_from(project):
    times = {"begin_time": [100.0], "end_time": [100.3], "duration": [0.3], "channel": ["News"]}
    path = table(project.folder / "a.parquet", audio=CLIPS[:1], **times)
    assert_array_equal(Corpus(path).waves()[0], WAVES[0])
    path = table(project.folder / "a.parquet", audio=CLIPS[:1], start=[0.1], end=[0.2])
    project.config["sources"]["train"] = "a.parquet"
    assert "set `columns: {start: start, end: end}`" in project.forecast()
    cut = Corpus(path, columns={"start": "start", "end": "end"})
    assert_array_equal(cut.waves()[0], WAVES[0][1600:3200])


def test_planning_reads_no_audio(project):
    noise = np.random.default_rng(0)
    clips = [{"bytes": noise.bytes(200_000), "path": f"{number}.wav"} for number in range(50)]
    path = table(project.folder / "a.parquet", 10, audio=clips, text=["words"] * 50)
    project.config["sources"]["train"] = "a.parquet"
    project.forecast()
    before = bytes_read()
    assert "50 have text" in project.forecast()
    assert bytes_read() - before < path.stat().st_size / 20


@pytest.mark.parametrize("shuffle", [False, 3])
def test_a_job_reads_each_row_group_once(project, monkeypatch, shuffle):
    table(project.folder / "a.parquet", 3)
    project.config |= {"shard_size": 6, "sources": {"train": {"path": "a.parquet", "shuffle": shuffle}}}
    project.config["features"]["wave"] = "audio"
    groups, batches = Counter(), tables._TableFile.batches
    monkeypatch.setattr(
        tables._TableFile, "batches", lambda *given: groups.update([given[2]]) or batches(*given)
    )
    store = project.build()
    assert groups == dict.fromkeys(range(4), 1)
    for number, wave in enumerate(WAVES):
        assert_array_equal(store[f"u{number}"]["wave"], wave)


def test_threads_spread_over_many_groups_read_each_once(tmp_path, monkeypatch):
    corpus = Corpus(table(tmp_path / "a.parquet", 2))
    groups, batches = Counter(), tables._TableFile.batches
    monkeypatch.setattr(
        tables._TableFile, "batches", lambda *given: groups.update([given[2]]) or batches(*given)
    )
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda item: audio.load(item, str(tmp_path)), corpus.items[::2] + corpus.items[1::2]))
    assert groups == dict.fromkeys(range(6), 1)


def test_a_large_row_group_is_read_in_batches_and_in_any_order(tmp_path, monkeypatch):
    for name in ("BATCH_BYTES", "_KEPT_UNREAD", "_KEPT_READ"):
        monkeypatch.setattr(tables, name, 20_000)
    corpus = Corpus(table(tmp_path / "a.parquet", 100))
    for number in [*range(12), *np.random.default_rng(0).permutation(12)]:
        assert_array_equal(audio.load(corpus.items[number], str(tmp_path)).samples, WAVES[number])


def test_a_table_in_a_zip(dataset, tmp_path):
    dataset.to_parquet(data := io.BytesIO())
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("set/data/train.parquet", data.getvalue())
    assert_is_the_dataset(Corpus(tmp_path / "a.zip"))


def test_moved_rewritten_and_grown_tables_compute_only_new_audio(project, monkeypatch):
    table(project.folder / "here/a.parquet", audio=CLIPS[:10])
    project.config["sources"]["train"] = "here"
    project.build()
    computed = counted_extractions(monkeypatch)
    shutil.copytree(project.folder / "here", project.folder / "there")
    project.config["sources"]["train"] = "there"
    project.build()
    assert project.plan() == {} and computed == []
    other = {"bytes": encoded(WAVES[0][::-1]), "path": "u0.flac"}
    table(project.folder / "there/a.parquet", 4, audio=[CLIPS[10], other, *CLIPS[1:10]])
    assert len(project.build()) == 11
    assert sorted(computed) == ["u0", "u10"]


def test_where(dataset, project):
    dataset.to_parquet(project.folder / "a.parquet")
    where = {"dnsmos": {"min": 3.0, "max": 4.0}, "language": ["en", "fr"]}
    project.config["sources"]["train"] = {"path": "a.parquet", "where": where}
    assert [item["id"] for item in project.build()] == ["u6", "u8", "u10"]
    assert "leaves out 6 items outside `where.dnsmos`" in project.forecast()
    assert "leaves out 3 items outside `where.language`" in project.forecast()


def test_bad_tables_are_named(tmp_path):
    whole = table(tmp_path / "a.parquet").read_bytes()
    for content, message in {
        whole[:-100]: "is truncated",
        b"": "is truncated",
        b"version https://git-lfs.github.com/spec/v1\n": "git lfs pull",
    }.items():
        with pytest.raises(FeatshardError, match=f"b.parquet.*{message}"):
            Corpus(write(tmp_path / "b.parquet", content))
    with pytest.raises(FeatshardError, match="no column with one clip or path a row; it has text"):
        Corpus(table(tmp_path / "c.parquet", text=["a"]))
    corpus = Corpus(table(tmp_path / "d.parquet", audio=[None, CLIPS[0]]))
    with pytest.raises(ItemError, match="its row holds no audio"):
        corpus.waves()
    corpus = Corpus(write(tmp_path / "e.parquet", whole[:4] + bytes(200) + whole[204:]))
    with pytest.raises(ItemError, match="its table is damaged"):
        corpus.waves()


def test_an_audiofolder_with_parquet_metadata(tmp_path):
    soundfile.write(tmp_path / "a.wav", WAVES[0], RATE)
    table(tmp_path / "metadata.parquet", file_name=["a.wav"], transcription=["hello"])
    assert Corpus(tmp_path).rows() == [("a", "hello", "")]


def test_a_folder_that_was_saved_twice_is_what_was_saved_last(datasets, dataset, tmp_path):
    def assert_is_read_as_datasets_reads_it(folder):
        last = datasets.load_from_disk(folder)
        texts = list((last["train"] if isinstance(last, dict) else last)["sentence"])
        corpus = Corpus(folder)
        assert [item.text for item in corpus.items] == texts
        assert "left from an earlier `save_to_disk`" in corpus.reader.left_out.lines()

    dataset.save_to_disk(tmp_path / "one", num_shards=3)
    dataset.select(range(5)).save_to_disk(tmp_path / "one", num_shards=2)
    assert_is_read_as_datasets_reads_it(tmp_path / "one")
    assert "left from an earlier" in Corpus(tmp_path / "one/*.arrow").reader.notes[0]
    datasets.DatasetDict(train=dataset, test=dataset).save_to_disk(tmp_path / "both")
    datasets.DatasetDict(train=dataset.select([1])).save_to_disk(tmp_path / "both")
    assert_is_read_as_datasets_reads_it(tmp_path / "both")
    (tmp_path / "one/data-00001-of-00002.arrow").unlink()
    with pytest.raises(FeatshardError, match=r"00001-of-00002\.arrow is missing"):
        Corpus(tmp_path / "one")


def test_numbered_tables_that_are_no_whole_series_draw_a_warning(tmp_path):
    table(tmp_path / "train-00000-of-00002.parquet", audio=CLIPS[:1])
    assert "has 1 of the 2 files train-*-of-00002" in Corpus(tmp_path).reader.notes[0]
    table(tmp_path / "train-00001-of-00002.parquet", audio=CLIPS[1:2])
    assert not Corpus(tmp_path).reader.notes
    table(tmp_path / "train-00000-of-00001.parquet", audio=CLIPS[2:3])
    assert "left from another version" in Corpus(tmp_path).reader.notes[0]


PCM = [(wave * 32768).astype(np.int16) for wave in WAVES[:2]]
SAMPLE_LISTS = {
    "floats": {"audio": [wave.tolist() for wave in WAVES[:2]], "sampling_rate": [RATE] * 2},
    "int16": {"speech": PCM, "sr": [float(RATE)] * 2},
    "large": {"wav": pa.array(WAVES[:2], pa.large_list(pa.float32())), "sample_rate": [RATE] * 2},
    "channels": {"audio": [[wave.tolist()] * 2 for wave in WAVES[:2]], "sampling_rate": [RATE] * 2},
    "record": {"audio": [{"waveform": wave, "sample_rate": RATE} for wave in WAVES[:2]]},
    "lost paths": {"file": ["/gone/0.wav", "/gone/1.wav"], "speech": WAVES[:2], "sr": [RATE] * 2},
}


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
@pytest.mark.parametrize("name", SAMPLE_LISTS)
def test_lists_of_samples_beside_their_rate(tmp_path, name, suffix):
    write_table = parquet.write_table if suffix == "parquet" else feather.write_feather
    write_table(pa.table(SAMPLE_LISTS[name]), tmp_path / f"a.{suffix}")
    corpus = Corpus(tmp_path)
    assert_array_equal(np.concatenate(corpus.waves()), np.concatenate(WAVES[:2]))
    assert audio.load(corpus.items[1], corpus.reader.root).rate == RATE


def test_lists_of_samples_need_a_rate_and_a_scale(tmp_path):
    with pytest.raises(FeatshardError, match="`audio` holds samples, but no column has their rate"):
        Corpus(table(tmp_path / "a.parquet", audio=WAVES[:1]))
    path = table(tmp_path / "b.parquet", clean=WAVES[:2], clean_sr=[8000, None], sr=[RATE] * 2)
    first, second = Corpus(path, columns={"audio": "clean"}).items
    assert audio.load(first, str(tmp_path)).rate == 8000
    with pytest.raises(ItemError, match="its sample rate is None"):
        audio.load(second, str(tmp_path))
    with pytest.raises(ItemError, match="write them as floats"):
        Corpus(table(tmp_path / "c.parquet", audio=[[1, 2]], sr=[RATE])).waves()
    record(tmp_path / "x.wav")
    assert Corpus(table(tmp_path / "d.parquet", file=["x.wav"], speech=WAVES[:1])).rows("audio") == [
        ("x.wav",)
    ]
