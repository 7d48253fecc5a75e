"""Sources that are made from stores: `from`, stores on disk, merges, and audio that is gone."""

import json
import os
import shutil

import numpy as np
import pytest
import soundfile
from helpers import RATE, ROOT, Project, contents, flip_bit, speech

import featshard
from featshard.errors import FeatshardError
from featshard.runs import direct, status

pytestmark = pytest.mark.slow
CODE = """
import pathlib
import numpy as np

def note(what):
    with open(pathlib.Path(__file__).with_name("calls.txt"), "a") as file:
        print(what, file=file)

class Seconds:
    sample_rate = 16000
    def __call__(self, waves):
        return [np.float32(len(wave) / 16000) for wave in waves]

class Heard:
    sample_rate, gives = 16000, "text"
    def __call__(self, waves):
        return [f"heard {len(wave)}" for wave in waves]

class Costly:
    sample_rate = 16000
    def __call__(self, waves):
        for wave in waves:
            note(len(wave))
        return [wave[:400].reshape(-1, 4) for wave in waves]

class Letters:
    reads = "text"
    def __call__(self, texts):
        return [np.frombuffer(text.encode(), np.uint8).astype(np.float32) for text in texts]

class Fussy:
    sample_rate = 16000
    def __call__(self, waves):
        if pathlib.Path(__file__).with_name("broken").exists():
            raise RuntimeError("not today")
        return [wave[:4] for wave in waves]
"""
OWN = {name.lower(): f"mine:{name}" for name in ("Seconds", "Heard", "Costly", "Letters")}


def configure(project, features, **sources):
    (project.folder / "mine.py").write_text(CODE)
    known = OWN | {"fussy": "mine:Fussy"}
    project.config["features"] = {name: known.get(name, name) for name in features.split()}
    project.config["sources"] = {
        name: {key.rstrip("_"): value for key, value in keys.items()} for name, keys in sources.items()
    }
    return project


def train(*features):
    return {"path": "train.jsonl"} | ({"features": list(features)} if features else {})


def build(project, source=None):
    direct.build(project.settings())
    return source and featshard.open(project.folder / "results" / source)


def calls(project):
    """Return the lengths that `Costly` has computed since the last call."""
    path = project.folder / "calls.txt"
    found = path.read_text().split() if path.exists() else []
    path.unlink(missing_ok=True)
    return found


def ids(store):
    return [item["id"] for item in store]


def assert_same(store, parent, *features):
    assert len(store)
    for item in store:
        for name in features:
            np.testing.assert_array_equal(item[name], parent[item["id"]][name])


def assert_up_to_date(project):
    assert [name for name, rounds in project.planned().plans.items() if rounds[0].to_publish] == []


def theirs(folder, features="fbank costly", count=6, first=0, **more):
    """Return a colleague's finished project."""
    project = configure(Project(folder), features, train=train()).add(first + count)
    project.rows, project.config["features"] = project.rows[first:], project.config["features"] | more
    project.build()
    return project


def test_a_score_keeps_items_from_a_later_model_and_a_new_threshold_computes_only_newcomers(project):
    clean = {"from": "train", "where": {"seconds": {"min": 0.9}}, "features": ["fbank", "costly", "seconds"]}
    configure(project.add(12), "fbank seconds costly", train=train("fbank", "seconds"), clean=clean)
    store, parent = build(project, "clean"), project.open()
    lengths = {item["id"]: round(item["duration"] * RATE) for item in parent}
    assert ids(store) == [name for name, length in lengths.items() if length >= 0.9 * RATE] != list(lengths)
    assert sorted(int(call) for call in calls(project)) == sorted(map(lengths.get, ids(store)))
    assert_same(store, parent, "fbank", "seconds", "text", "speaker", "duration")
    assert store.info["columns"] == {}
    assert_up_to_date(project)

    clean["where"]["seconds"]["min"] = 0.6
    newcomers = [length for length in lengths.values() if 0.6 * RATE <= length < 0.9 * RATE]
    assert len(build(project, "clean")) == len(store) + len(newcomers)
    assert sorted(int(call) for call in calls(project)) == sorted(newcomers)

    clean["where"]["seconds"]["min"] = 1.0
    assert {job.rule for job in project.jobs(source="clean")} == {"repack"}
    assert len(build(project, "clean")) < len(store) and not calls(project)


def test_a_split_is_repacked_and_a_parent_that_grows_costs_only_its_new_items(project):
    parts = {"a": [0, 0.5], "b": [0.5, 1]}
    splits = {name: {"from": "train", "portion": {"range": span}} for name, span in parts.items()}
    configure(project.add(12), "fbank costly letters", **splits, train=train())
    a, b = build(project, "a"), build(project, "b")
    assert len(calls(project)) == 12 and sorted(ids(a) + ids(b)) == sorted(ids(project.open()))
    assert a.info["features"]["costly"]["recipe"] == project.open().info["features"]["costly"]["recipe"]
    before = contents(project.folder / "results/a/costly")

    project.add(3)
    assert "a: not known yet; it is planned once train is finished" in project.forecast()
    assert "planned once train is finished" in status.describe_status(status.status(project.settings()))
    grown = build(project, "a")
    assert len(calls(project)) == 3 and ids(grown)[: len(a)] == ids(a)
    assert contents(project.folder / "results/a/costly")["000000.tar"] == before["000000.tar"]
    assert_same(grown, project.open(), "fbank", "costly", "letters")


def test_a_transcript_becomes_the_text_and_features_of_text_follow_it(project):
    labelled = {
        "from": "train",
        "columns": {"text": "heard", "speaker": None},
        "where": {"text": "heard 6400"},
    }
    store = build(configure(project.add(3), "heard letters costly", train=train(), new=labelled), "new")
    (item,) = store
    assert (item["text"], item["heard"], item["speaker"]) == ("heard 6400", "heard 6400", "")
    assert item["original_text"] == "this is item 0"
    assert bytes(item["letters"].astype(np.uint8)) == b"heard 6400" and len(calls(project)) == 3


def test_children_follow_changed_audio_and_a_redo_but_not_a_touch(project):
    child = {"from": "train", "features": ["fbank", "costly"]}
    configure(project.add(5), "fbank costly", train=train("fbank"), a=child, b={"from": "a", "shuffle": True})
    build(project), calls(project)
    before = contents(project.folder / "results/b")
    os.utime(project.audio(1), (1, 1))
    build(project)
    assert contents(project.folder / "results/b") == before and not calls(project)

    soundfile.write(project.audio(1), wave := speech(project.open()["u1"]["duration"], 77), RATE)
    store = build(project, "b")
    np.testing.assert_array_equal(store["u1"]["costly"].ravel(), wave[:400])
    assert_same(store, project.open(), "fbank")
    assert calls(project) == [str(len(wave))]

    project.config["redo"] = "costly"
    build(project)
    assert len(calls(project)) == 5


def test_copies_are_computed_and_their_originals_are_repacked(project):
    soundfile.write(project.folder / "noise.wav", speech(2, 99), RATE)
    noisy = {"from": "train", "speeds": [1.0, 1.1], "augment": {"noise": "noise.wav"}}
    dev = {"from": "noisy", "portion": {"range": 0.5, "by": "recording"}}
    store = build(configure(project.add(4), "costly", train=train(), noisy=noisy, dev=dev), "noisy")
    assert len(store) == 16 and len(calls(project)) == 16
    assert not np.array_equal(store["u0-aug1"]["costly"], store["u0"]["costly"])
    chosen = ids(featshard.open(project.folder / "results/dev"))
    assert 0 < len(chosen) == 4 * len({name[:2] for name in chosen}) < 16
    assert_up_to_date(project)


def test_a_failing_parent_leaves_its_children_as_they_were(project):
    configure(project.add(4), "fussy", train=train(), child={"from": "train"})
    build(project)
    before = contents(project.folder / "results/child")
    (project.add(2).folder / "broken").touch()
    with pytest.raises(FeatshardError, match="not today"):
        build(project)
    assert contents(project.folder / "results/child") == before


def test_skipped_items_do_not_reach_a_child_and_its_own_skips_are_not_tried_again(project):
    project.add(6).audio(2).write_bytes(b"no audio")
    soundfile.write(project.audio(4), speech(0.001), RATE)
    project.config |= {"on_error": "skip", "max_skipped": 0.5}
    child = {"from": "train", "features": ["seconds", "fbank"]}
    store = build(configure(project, "seconds fbank", train=train("seconds"), child=child), "child")
    assert ids(store) == ["u0", "u1", "u3", "u5"] and store.info["skipped"] == 1
    assert_up_to_date(project)


def test_centroids_are_fitted_on_a_derived_source(project):
    splits = {"a": [0, 0.6], "b": [0.6, 1]}
    splits = {n: {"from": "train", "portion": {"range": r}, "features": ["units"]} for n, r in splits.items()}
    configure(project.add(8), "fbank", train=train("fbank"), b=splits["b"], a=splits["a"])
    units = {"extractor": "kmeans", "from": "fbank", "clusters": 4, "fit": {"source": "a"}}
    project.config["features"]["units"] = units
    store = build(project, "b")
    fbank, centroids = project.open()[store[0]["id"]]["fbank"], store.centroids("units")
    assert store[0]["units"].ravel().tolist() == ((fbank[:, None] - centroids) ** 2).sum(2).argmin(1).tolist()
    assert_up_to_date(project)

    del project.config["sources"]["train"]["features"]
    with pytest.raises(FeatshardError, match=r"fitted on 'a', which makes a cycle: \w+ needs \w+ needs"):
        project.settings()


@pytest.mark.parametrize(
    ("child", "message"),
    [
        ({"from": "trian"}, "'trian', which is no source. Did you mean 'train'"),
        ({"from": "child"}, "cycle: child is made from child"),
        ({"from": ["train", "last"]}, r"cycle: \w+ is made from \w+ is made from"),
        ({"from": "train", "path": "x"}, "both `path` and `from`"),
        ({"from": "train", "where": {"secnods": 1}}, "no stored feature of train. Did you mean 'seconds'"),
        ({"from": "train", "where": {"fbank": 1}}, "only a feature of one number or of text"),
        ({"from": "train", "columns": {"text": "heard"}}, "`columns.text` names 'heard'"),
        ({"from": "train", "columns": {"start": "seconds"}}, "can set `text` and `speaker`"),
        ({"from": "train", "segments": {"at": "seconds"}}, "train has no time marks of that name"),
        ({"from": "train", "features": ["fbank"]}, "source 'last': `where` names 'seconds'"),
        ({"path": "train.jsonl", "segments": {"at": "x"}}, "`segments.at` needs a store"),
        ({"path": "results/train"}, "write `from: train`"),
    ],
)
def test_cycles_and_unknown_names_are_errors_before_any_job(project, child, message, monkeypatch):
    monkeypatch.chdir(project.folder)
    last = {"from": "child", "where": {"seconds": {"min": 0}}}
    configure(project.add(2), "fbank seconds heard", train=train("fbank", "seconds"), child=child, last=last)
    with pytest.raises(FeatshardError, match=message):
        build(project)
    assert not list(project.folder.glob("results/**/*.tar"))


def test_a_store_is_repacked_without_its_audio_its_code_or_any_feature_in_the_config(project, tmp_path):
    more = {
        "units": {"extractor": "kmeans", "from": "fbank", "clusters": 3, "dedup": True},
        "small": {"extractor": "fbank", "encoding": "lilcom"},
    }
    other = theirs(tmp_path / "theirs", "fbank costly letters seconds heard audio", **more)
    shutil.copytree(other.store_path, copy := tmp_path / "copy")
    shutil.rmtree(other.folder)
    before, parent = contents(copy), featshard.open(copy)
    project.config["sources"] = {"all": {"path": str(copy)}, "long": {"from": "all"}}
    project.config["sources"]["long"]["where"] = {"seconds": {"min": 0.6}}
    del project.config["features"]
    assert {job.rule for job in project.jobs(source="all")} == {"repack"}
    store, whole = build(project, "long"), build(project, "all")
    assert 0 < len(store) < len(whole) == len(parent) and store.features == parent.features
    assert_same(store, parent, *parent.features)
    assert whole.info["features"] == parent.info["features"]
    for name in ("fbank", "letters", "seconds"):
        np.testing.assert_allclose(whole.statistics(name), parent.statistics(name), rtol=1e-6)
    np.testing.assert_array_equal(store.centroids("units"), parent.centroids("units"))
    assert contents(copy) == before
    assert_up_to_date(project)


@pytest.mark.parametrize("release", ["store-v1", "store-v1-0.2"])
def test_a_released_store_is_a_source(project, release):
    path = str(ROOT / "tests/fixtures" / release)
    project.config = {"output": "results", "sources": {"train": {"path": path, "limit": 2}}}
    parent = featshard.open(path)
    assert_same(project.build(), parent, *parent.features, "text")
    assert_up_to_date(project)


def test_a_feature_is_added_from_the_audio_feature_once_the_audio_is_gone(project, tmp_path):
    other = configure(Project(tmp_path / "theirs"), "audio fbank", train=train()).add(5)
    soundfile.write(other.audio(4), speech(1.0)[:15_001], 22_050)
    parent = other.build()
    configure(project, "costly", new={"path": str(other.store_path)})
    assert "the audio is read from where it was" in project.forecast()
    first = build(project, "new")
    calls(project)

    shutil.rmtree(other.folder / "audio")
    assert not project.jobs(source="new")
    project.config["features"]["again"] = {"extractor": "fbank", "bins": 40}
    project.config["sources"]["plain"] = {"from": "new", "features": ["costly"]}
    project.config["sources"]["fast"] = {"from": "plain", "speeds": [1.0, 2.0]}
    assert f"is read from the stored `audio` feature in {other.store_path}/audio" in project.forecast()
    store = build(project, "new")
    assert_same(store, first, "costly", "duration")
    for item in store:
        expected = store.extractor("again")(parent[item["id"]]["audio"], RATE)
        np.testing.assert_allclose(item["again"], expected, atol=1e-4)
    fast = featshard.open(project.folder / "results/fast")
    assert len(calls(project)) == 5 and fast["u0-2.0"]["duration"] == store["u0"]["duration"] / 2
    assert_up_to_date(project)


def test_features_are_made_from_those_of_a_store_and_its_centroids_are_kept(project, tmp_path):
    units = {"extractor": "kmeans", "from": "fbank", "clusters": 3}
    other = theirs(tmp_path / "theirs", "costly", fbank={"extractor": "fbank", "bins": 23}, units=units)
    shutil.rmtree(other.folder / "audio")
    project.add(1).config["sources"] = {"new": str(other.store_path), "train": "train.jsonl"}
    project.config["features"] = {"units": units, "finer": units | {"clusters": 5}}
    store = build(project, "new")
    assert store.features == ("units", "finer", "fbank", "costly") and store.centroids("finer").shape == (
        5,
        23,
    )
    assert store.info["features"]["units"]["recipe"] == other.open().info["features"]["units"]["recipe"]
    assert project.open().features == ("units", "finer")
    assert_up_to_date(project)

    project.config["features"]["finer"]["from"] = "costly"
    with pytest.raises(FeatshardError, match=r"never run: define 'costly' here"):
        project.settings()


def test_audio_that_is_gone_or_moved_or_changed_is_named(project, tmp_path):
    other = theirs(tmp_path / "theirs", "fbank")
    (moved := tmp_path / "moved").mkdir()
    (other.folder / "audio").rename(moved / "audio")
    with pytest.raises(FeatshardError, match=f"`path: {other.store_path}`.*`audio` feature"):
        other.build()
    configure(project, "costly", new={"path": str(other.store_path)})
    with pytest.raises(
        FeatshardError, match=r"must compute 'costly' for items such as 'u0'.*no `audio` feature.*`root`"
    ):
        build(project)

    project.config["sources"]["new"]["root"] = str(moved)
    original = (moved / "audio/1.flac").read_bytes()
    soundfile.write(moved / "audio/1.flac", soundfile.read(moved / "audio/1.flac")[0][::-1], RATE)
    with pytest.raises(FeatshardError, match=r"'u1'.*the audio has changed since the store"):
        build(project)
    (moved / "audio/1.flac").write_bytes(original)
    np.testing.assert_array_equal(build(project, "new")["u0"]["costly"].ravel(), speech(0.4)[:400])


def test_stores_merge_and_a_feature_that_one_lacks_is_computed(project, tmp_path):
    a, b = theirs(tmp_path / "a", "fbank costly mfcc"), theirs(tmp_path / "b", first=6)
    configure(project, "costly", both={"path": str(tmp_path / "[ab]/results/train")})
    store = build(project, "both")
    assert ids(store) == ids(a.open()) + ids(b.open()) and not calls(project)
    assert_same(b.open(), store, "fbank", "costly")
    assert_same(a.open(), store, "fbank", "costly", "mfcc")
    wave, rate = soundfile.read(store.locate("u7").path, dtype="float32")
    np.testing.assert_allclose(store["u7"]["mfcc"], a.open().extractor("mfcc")(wave, rate), atol=1e-4)
    assert_up_to_date(project)


def test_a_merge_refuses_clashing_ids_and_recipes_and_the_ways_out_work(project, tmp_path):
    a = theirs(tmp_path / "a", "fbank seconds", 3)
    b = theirs(tmp_path / "b", "seconds", 2, fbank={"extractor": "fbank", "bins": 40})
    both = {"path": [str(a.store_path), str(b.store_path)]}
    project.config = {"output": "results", "sources": {"both": both}}
    sides = f"{a.store_path} and {b.store_path}"
    with pytest.raises(FeatshardError, match=f"{sides}.*'fbank'.*`bins` is 80 and 40.*with `features`"):
        build(project)
    both["features"] = ["seconds"]
    with pytest.raises(
        FeatshardError, match=f"{b.store_path}: duplicate id 'u1', first at {a.store_path}.*prefix"
    ):
        build(project)
    both["prefix"] = ["", "b-"]
    assert ids(build(project, "both")) == ["u0", "u1", "u2", "b-u0", "b-u1"]


def test_code_and_commands_that_only_a_store_names_are_not_run(project, tmp_path):
    other = configure(Project(tmp_path / "theirs"), "costly fbank", train={"path": "kaldi"}).add(1)
    other.config["sources"]["train"]["allow_commands"] = True
    (other.folder / "kaldi").mkdir()
    (other.folder / "kaldi/wav.scp").write_text(f"u0 touch {tmp_path}/ran && cat {other.audio(0)} |\n")
    other.build()
    (tmp_path / "ran").unlink()
    source = {"path": str(other.store_path), "speeds": [1.1]}
    project.config = {"output": "results", "sources": {"train": source}, "features": {"mfcc": "mfcc"}}
    with pytest.raises(FeatshardError, match=r"'costly' anew, since the source changes the audio.*never run"):
        project.build()
    source["features"] = ["fbank", "mfcc"]
    for source["speeds"] in ([1.1], [1.0]):
        with pytest.raises(FeatshardError, match="allow_commands"):
            project.build()
    assert not (tmp_path / "ran").exists()
    source["allow_commands"] = True
    assert project.build()["u0"]["mfcc"].shape == (40, 13)


def test_a_damaged_array_of_another_store_is_not_passed_on(project, tmp_path):
    other = theirs(tmp_path / "theirs", "fbank", 2)
    flip_bit(other.store_path / "fbank/000000.tar", 2000)
    before = contents(other.store_path)
    project.config["sources"] = {"train": str(other.store_path)}
    with pytest.raises(FeatshardError, match=r"'u0' is damaged.*Copy that store again"):
        project.build()
    assert contents(other.store_path) == before


def test_an_output_that_read_a_store_as_tars_keeps_that_reading(project, tmp_path):
    other = theirs(tmp_path / "theirs", "audio fbank", 3)
    source = {"path": str(other.store_path), "format": "webdataset"}
    project.config |= {"sources": {"train": source}, "features": {"mfcc": "mfcc"}}
    assert project.build().features == ("mfcc",)
    del source["format"]
    assert_up_to_date(project)
    source["format"] = "store"
    assert project.build().features == ("mfcc", "audio", "fbank")


def test_one_run_of_snakemake_makes_a_chain_of_sources(project):
    clean = {"from": "train", "where": {"seconds": {"min": 0.6}}, "features": ["seconds", "fbank"]}
    sources = {"dev": {"from": "clean", "portion": 0.5}, "clean": clean, "train": train("seconds")}
    configure(project.add(6), "seconds fbank", **sources).config["shard_size"] = 10
    assert "dev: not known yet; it is planned once clean is finished" in project.run("-n").text
    assert "read as the source clean" in project.run().text
    stores = {name: featshard.open(project.folder / "results" / name) for name in sources}
    assert_same(stores["dev"], stores["clean"], "fbank", "seconds")
    assert all((project.folder / f"results/{name}.done").exists() for name in sources)
    report = json.loads(project.command("status", "config.yaml", "--json").text)
    assert all(source["complete"] for source in report["sources"].values())
