"""Ordinary slips cost no finished work, and never leave a store wrong or unreadable."""

import itertools
import os
import re
import shutil
import subprocess
import time

import numpy as np
import pytest
import soundfile
from finished import build_and_die, computed, expected_array, logged, read_whole
from helpers import RATE, assert_tidy, contents, flip_bit, speech

import featshard
from featshard import FeatshardError
from featshard.inspection.verify import verify
from featshard.publishing import retention
from featshard.runs import direct, status
from featshard.runs.prune import prune

ITEMS = 60


@pytest.fixture
def done(project):
    project.add(ITEMS, seconds=0.1).config |= {"shard_size": 20}
    project.config["features"] = {"mine": logged(project), "fbank": {"extractor": "fbank"}}
    project.before = read_whole(project.build())
    assert len(computed(project)) == ITEMS
    return project


def public(project):
    return {name: data for name, data in contents(project.store_path).items() if "/." not in name}


def kept(project):
    return retention.kept_files(project.folder / "results")


def as_folder(project, path="audio"):
    project.rows, project.config["sources"]["train"] = None, {"path": path}


def test_a_new_feature_that_refuses_every_item_leaves_the_store_untouched(done):
    before = public(done)
    done.config["on_error"] = "skip"
    done.config["features"]["typo"] = {"extractor": "spectrogram", "scale": 32768, "dtype": "float16"}
    with pytest.raises(FeatshardError, match=r"(?s)60 of 60 items were skipped.*Correct the feature 'typo'"):
        done.build()
    assert {name: data for name, data in public(done).items() if not name.startswith("typo/")} == before
    del done.config["features"]["typo"]
    assert read_whole(done.build()) == done.before
    assert computed(done) == []


def test_unmounted_audio_and_a_new_feature_leave_the_store_untouched(done):
    done.config |= {"on_error": "skip", "check_audio": False}
    done.config["features"]["more"] = logged(done, 2)
    (away := done.folder / "away").mkdir()
    for number in range(10, ITEMS):
        done.audio(number).rename(away / f"{number}.flac")
    with pytest.raises(FeatshardError, match="50 of 60 items were skipped"):
        done.build()
    assert read_whole(done.store_path) == done.before
    for path in away.iterdir():
        path.rename(done.folder / "audio" / path.name)
    assert len(done.build()) == ITEMS
    assert len(calls := computed(done)) == len(set(calls)) == ITEMS


def test_a_failed_update_leaves_the_old_store_whole(done):
    for row in done.rows:
        row["text"] += " again"
    done.add(1).audio(ITEMS).write_bytes(b"no audio")
    with pytest.raises(FeatshardError, match="'u60'"):
        done.build()
    assert read_whole(done.store_path) == done.before
    assert not any(finding.damage for finding in verify(done.store_path))
    done.rows.pop()
    assert all(item["text"].endswith(" again") for item in done.build())
    assert computed(done) == []
    assert kept(done) == []  # the store has all their arrays


def twin(project, name, seed):
    """Write a corpus whose names, sizes and times do not depend on the seed."""
    (project.folder / name).mkdir()
    for number in range(ITEMS):
        soundfile.write(path := project.folder / name / f"{number}.wav", speech(0.1, seed + number), RATE)
        os.utime(path, (10**9, 10**9))


@pytest.mark.parametrize(("check_audio", "through"), [(True, "run"), (False, "build")])
def test_a_twin_corpus_is_noticed(project, check_audio, through):
    twin(project, "clean", 0)
    twin(project, "both", 100)
    project.config |= {"shard_size": 30, "check_audio": check_audio, "features": {"mine": logged(project)}}
    as_folder(project, "clean")
    project.build()
    computed(project)
    as_folder(project, "both")
    assert set(project.plan().values()) == {"compare"}
    getattr(project, through)()
    assert len(computed(project)) == ITEMS
    for item in project.open():
        np.testing.assert_array_equal(
            item["mine"], expected_array(project.folder / f"both/{item['id']}.wav", 1)
        )
    assert project.plan() == {}
    as_folder(project, "clean")
    np.testing.assert_array_equal(
        project.build()["7"]["mine"], expected_array(project.folder / "clean/7.wav", 1)
    )
    assert computed(project) == []


@pytest.mark.parametrize("slip", ["unmounted", "limit"])
def test_the_plan_counts_items_that_leave_and_undoing_the_slip_computes_nothing(project, slip):
    project.add(ITEMS, seconds=0.1).config |= {"shard_size": 20, "features": {"mine": logged(project)}}
    as_folder(project)
    source = project.config["sources"]["train"]
    source["shuffle"] = 1
    before = read_whole(project.build())
    computed(project)
    shutil.copytree(project.folder / "audio", project.folder / "saved")
    if slip == "limit":
        source["limit"] = 10
    else:
        for number in range(10, ITEMS):
            project.audio(number).unlink()
    plan = project.forecast()
    assert "leaving the store: 50 items and 50 arrays" in plan
    assert "kept for 14 days" in plan
    assert len(project.build()) == 10
    assert "held for reuse: 3 replaced tars" in project.forecast()

    source.pop("limit", None)
    shutil.copytree(project.folder / "saved", project.folder / "audio", dirs_exist_ok=True)
    assert int(re.search(r"(\d+) arrays reused", project.forecast())[1]) >= 50
    assert set(project.plan().values()) == {"repack"}
    assert read_whole(project.build()) == before
    assert computed(project) == []
    assert_tidy(project)


def test_reverting_a_setting_computes_nothing(done):
    done.config["features"]["mine"]["tag"] = 11
    assert "leaving the store: 0 items and 60 arrays" in done.forecast()
    done.build()
    assert len(computed(done)) == ITEMS
    done.config["features"]["mine"]["tag"] = 1
    assert set(done.plan().values()) == {"repack"}
    assert "60 arrays reused, about 1" in done.forecast()  # a user's feature shows its size in its tars
    assert read_whole(done.build()) == done.before
    assert computed(done) == []


def copy_with_cp(project):
    subprocess.run(["cp", "-r", "audio", "copy"], cwd=project.folder, check=True)
    return "copy"


def copy_through_tar(project):
    subprocess.run("mkdir copy && tar -cC audio . | tar -xC copy", shell=True, cwd=project.folder, check=True)
    return "copy"


def drop_nanoseconds(project):
    for path in (project.folder / "audio").iterdir():
        os.utime(path, (seconds := int(path.stat().st_mtime) - 1, seconds))
    return "audio"


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("copy", [copy_with_cp, copy_through_tar, drop_nanoseconds])
def test_a_copied_corpus_runs_no_extractor(done, copy, absolute):
    folder = copy(done)
    for row in done.rows:
        name = row["audio"].replace("audio", folder)
        row["audio"] = str(done.folder / name) if absolute else name
    assert set(done.plan().values()) == {"compare"}
    assert read_whole(done.build()) == done.before
    assert computed(done) == []
    assert done.plan() == {}
    assert_tidy(done)


def test_a_touched_corpus_is_compared_by_snakemake_and_no_tar_is_written(done):
    drop_nanoseconds(done)
    result = done.run()
    assert result.written == set()
    assert result.jobs["compare"] == 3
    assert computed(done) == []
    assert "Nothing to be done" in done.run().text


def test_a_path_that_moves_a_folder_up_runs_no_extractor(project):
    project.add(ITEMS, seconds=0.1).config |= {"shard_size": 20, "features": {"mine": logged(project)}}
    (project.folder / "corpus").mkdir()
    (project.folder / "audio").rename(project.folder / "corpus/audio")
    as_folder(project, "corpus/audio")
    before = [item["mine"].tobytes() for item in project.build()]
    computed(project)
    as_folder(project, "corpus")
    assert "extract" not in project.plan().values()
    assert [item["mine"].tobytes() for item in project.build()] == before
    assert computed(project) == []


def rename(mapping, old, new):
    mapping[new] = mapping.pop(old)


REPACKS = {
    "feature": lambda config: rename(config["features"], "mine", "renamed"),
    "swap": lambda config: config.update(
        features=dict(zip(["fbank", "mine"], config["features"].values(), strict=True))
    ),
    "source": lambda config: rename(config["sources"], "train", "all"),
    "shard_size": lambda config: config.update(shard_size=7),
    "shuffle": lambda config: config["sources"].update(train={"path": "train.jsonl", "shuffle": 3}),
    "float16": lambda config: config["features"]["mine"].update(dtype="float16"),
}


@pytest.mark.parametrize("change", REPACKS)
def test_a_change_of_name_order_or_type_is_repacked_to_what_a_fresh_run_gives(done, change):
    REPACKS[change](done.config)
    assert set(done.plan().values()) == {"repack"}
    direct.build(done.settings())
    assert computed(done) == []
    (source,) = done.config["sources"]
    done.config["output"] = "fresh"
    direct.build(done.settings())
    assert read_whole(done.folder / "results" / source) == read_whole(done.folder / "fresh" / source)


def test_float16_never_stands_in_for_float32(project):
    project.add(4).config["features"] = {"mine": logged(project, dtype="float16")}
    project.build()
    del project.config["features"]["mine"]["dtype"]
    assert project.plan() == {"mine/0": "extract"}


def test_comments_in_a_users_code_change_nothing_and_code_does(done):
    path = done.folder / "logged.py"
    path.write_text(
        '"""Logs."""\n# a comment\n' + path.read_text().replace("self.tag = tag", "self.tag = (tag)  # !")
    )
    assert done.plan() == {}
    path.write_text(path.read_text().replace(":15", ":14"))
    assert done.plan() == {f"mine/{shard}": "extract" for shard in range(3)}


@pytest.mark.parametrize("name", ["manifest.sqlite", "dataset.yaml", "validation.json"])
def test_a_flipped_bit_in_a_stores_own_file_is_named_and_repaired(done, name):
    sound, path = contents(done.store_path), done.store_path / name
    for offset in np.random.default_rng(0).integers(len(sound[name]), size=8).tolist():
        flip_bit(path, offset)
        assert any(name in (finding.damage or "") for finding in verify(done.store_path)), offset
        done.build()
        assert contents(done.store_path) == sound, offset
        flip_bit(path, offset)  # with no `verify` before it
        done.build()
        assert contents(done.store_path) == sound, offset
    assert computed(done) == []


def test_verify_names_a_missing_feature_and_goes_on(done):
    copy = shutil.copytree(done.store_path, done.folder / "copy", ignore=shutil.ignore_patterns("mine"))
    flip_bit(copy / "fbank/000002.tar", 2000)
    text = done.command("verify", copy, ok=False).text
    assert "the feature 'mine'" in text
    assert "000002.tar" in text
    assert "read-only" not in text


@pytest.mark.parametrize("url", ["s3://bucket/out", "gs://bucket", "https://example.org/out"])
def test_a_url_as_the_output_is_refused_with_the_way_there(url):
    with pytest.raises(FeatshardError, match=r"(?s)`output`.*copy"):
        featshard.config.parse({"output": url, "sources": {"a": "a"}, "features": {"f": "fbank"}})


def test_a_finished_feature_is_published_while_another_waits(project):
    project.add(8).config["features"]["mine"] = logged(project)
    project.config["only"] = "train/fbank"
    assert list(project.build().features) == ["fbank"]
    assert computed(project) == []
    project.config["features"]["fbank"]["bins"] = 40
    project.config["only"] = "mine"
    store = project.build()
    assert (list(store.features), store[0]["fbank"].shape[1]) == (["fbank", "mine"], 80)
    del project.config["only"]
    assert project.build()[0]["fbank"].shape[1] == 40
    assert len(computed(project)) == 8


def test_kept_tars_go_after_their_days_or_on_request(done):
    done.config["features"] = {"mine": logged(done, 2)}
    done.build()
    assert len(kept(done)) == 3
    old = time.time() - 15 * 24 * 3600
    os.utime(kept(done)[0], (old, old))
    done.build()
    assert len(kept(done)) == 2

    before = contents(done.folder / "results")
    assert "Would free 5 files" in done.command("prune", "config.yaml", "-n").text
    assert contents(done.folder / "results") == before
    assert "Freed 5 files" in done.command("prune", "config.yaml").text
    assert_tidy(done)
    assert sorted(path.name for path in done.store_path.glob("*/")) == ["mine"]
    assert prune(done.settings(), dry=False) == "Nothing to prune."
    assert len(read_whole(done.store_path)) == ITEMS

    done.config |= {"keep_days": 0, "features": {"mine": logged(done, 3)}}
    assert "are deleted (`keep_days: 0`)" in done.forecast()
    done.build()
    assert_tidy(done)


def test_prune_spares_a_feature_that_the_store_still_lists(done):
    del done.config["features"]["fbank"]
    assert "its store still lists it" in prune(done.settings(), dry=False)
    assert read_whole(done.store_path) == done.before


def test_the_check_of_the_disk_counts_what_is_held(project, small_disk):
    project.add(12, seconds=1).config["output"] = str(small_disk.path)
    project.build()
    project.config["features"]["fbank"]["bins"] = 79
    project.build()
    project.config["features"]["fbank"]["bins"] = 78
    assert "the disk is too small" in (plan := project.forecast())
    assert "with `featshard prune`" in plan


def test_a_kill_at_any_step_of_an_update_leaves_the_old_store_or_the_new(project, tmp_path_factory):
    project.add(6, seconds=0.1).config |= {"shard_size": 2}
    project.config["features"] = {"a": logged(project, 1), "b": logged(project, 2)}
    old, output = read_whole(project.build()), project.folder / "results"
    saved = shutil.copytree(output, tmp_path_factory.mktemp("saved") / "results")
    project.rows[0]["text"] = "edited"
    del project.rows[4:]
    project.config["features"]["b"]["tag"] = 3
    new, seen = read_whole(project.build()), []
    for step in itertools.count():
        shutil.rmtree(output)
        shutil.copytree(saved, output)
        opened_before = featshard.open(project.store_path)
        was_killed = build_and_die(project, step)
        seen.append([old, new].index(read_whole(project.store_path)))
        assert not any(finding.damage for finding in verify(project.store_path)), step
        if was_killed and not seen[-1]:
            assert read_whole(opened_before) == old
        assert read_whole(project.build()) == new
        if not was_killed:
            break
    assert seen == sorted(seen)
    assert min(seen.count(0), seen.count(1)) > 10


@pytest.mark.parametrize("items", [8, 40])
def test_the_plan_for_an_added_path_says_what_the_run_does(project, items):
    project.add(items + 2, seconds=0.1).config["features"] = {"mine": logged(project)}
    (project.folder / "b").mkdir()
    for number in (items, items + 1):
        project.audio(number).rename(project.folder / f"b/{number}.flac")
    as_folder(project)
    project.build()
    computed(project)
    as_folder(project, ["audio", "b"])
    plan = project.forecast()
    project.build()
    assert len(computed(project)) == 2
    if items == 8:
        assert "2 arrays to compute, 8 arrays reused, about" in plan
        assert not re.search("leaving the store: .* [1-9].* arrays", plan)
    else:  # it would have to decode them all
        assert "reused if the audio is the same" in plan or "not known yet" in plan
        assert not re.search(r"leaving the store: .* \d+ arrays", plan)


def test_a_mixture_with_another_offset_keeps_the_features_of_its_sources(project):
    first, second = project.add(2).rows
    project.rows.append(
        {"id": "mix", "sources": [first | {"offset": 0.0}, moved := second | {"offset": 0.2}]}
    )
    project.config["features"]["fbank"]["source_feats"] = True
    before = project.build()["mix"]
    moved["offset"] = 0.4
    assert project.plan()["source_feats/0"] == "repack"
    assert project.build()["mix"]["duration"] == pytest.approx(before["duration"] + 0.2)
    project.config["output"] = "fresh"
    assert read_whole(project.build()) == read_whole(project.folder / "results/train")


def test_the_plan_cannot_be_misread_as_counts(project):
    project.add(1, seconds=0.1).config["features"] = {"fbank": {"extractor": "fbank", "bins": 4}}
    assert "1 CPU job for 1 shard (shard #0: new), 1 array to compute, about 2 kB" in project.forecast()
    project.build()
    project.add(1, seconds=0.1)
    plan = project.forecast()
    assert "2 items, 0.2 s, 1 shard" in plan
    assert "(shard #0: items changed), 1 array to compute, 1 array reused" in plan
    said = plan + status.describe_status(status.status(project.settings()))
    assert not re.search(r"(?<![#\d.,-])0(\.0+)? (x real|kB|bytes|items|arrays|s\b)|shards_per_job", said), (
        said
    )
