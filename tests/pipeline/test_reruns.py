"""Each change costs only the work that it touches. These run real Snakemake on a finished store."""

import os
import random
import shutil

import numpy as np
import pytest
import soundfile
from helpers import RATE, Project, assert_tidy, contents, loaded, speech

from featshard import FeatshardError

# Each call is logged, so the tests see what was computed, and not only what was written.
COUNTING = """
import pathlib

class Counting:
    sample_rate = 16000

    def __init__(self, reads):
        self.reads = reads

    def __call__(self, inputs):
        with pathlib.Path(__file__).with_name("calls").open("a") as file:
            file.write(f"{self.reads}\\n" * len(inputs))
        return [list(value.encode()) if self.reads == "text" else value[:8] for value in inputs]
"""


@pytest.fixture
def done(project):
    (project.folder / "counting.py").write_text(COUNTING)
    project.add(10).config["features"] = {
        "sound": {"extractor": "counting:Counting", "reads": "audio"},
        "words": {"extractor": "counting:Counting", "reads": "text", "dtype": "uint8"},
    }
    project.build()
    computed(project)
    return project


def computed(project):
    """Return the inputs that extractors have seen since the last call, as (audio, text)."""
    path = project.folder / "calls"
    calls = path.read_text().split() if path.exists() else []
    path.unlink(missing_ok=True)
    return calls.count("audio"), calls.count("text")


def rerun(project, *arguments):
    """Run, and return the tars that changed. They must be the planned ones."""
    before, planned = project.tars(), project.plan()
    result = project.run(*arguments)
    changed = {name for name, identity in project.tars().items() if before.get(name) != identity}
    assert changed or "extract" not in result.jobs
    assert arguments or changed == set(planned)
    assert_tidy(project, replaced=True)
    return changed


def test_a_deleted_and_a_truncated_tar_are_redone_alone(done):
    sound = contents(done.store_path)
    (done.store_path / "sound/000000.tar").unlink()
    os.truncate(done.store_path / "words/000002.tar", 3000)
    states = done.status()["features"]
    assert (states["sound"]["waiting"], states["sound"]["done"]) == ([0], [1, 2])
    assert rerun(done) == {"sound/0", "words/2"}
    assert computed(done) == (4, 2)
    assert contents(done.store_path) == sound


def test_a_new_feature_and_a_new_source_run_alone_as_the_dry_run_says(done):
    done.config["features"]["fbank"] = {"extractor": "fbank", "shards_per_job": 2}
    done.config["sources"]["dev"] = {"path": "train.jsonl", "limit": 2}
    before = contents(done.folder / "results")
    planned = done.run("-n")
    assert contents(done.folder / "results") == before
    result = done.run()
    assert result.jobs == planned.jobs
    assert result.jobs == {"store": 2, "extract": 3, "repack": 1, "validate": 2, "index": 2, "all": 1}
    assert result.written == {f"train/fbank/{n}" for n in range(3)} | {
        "dev/sound/0",
        "dev/words/0",
        "dev/fbank/0",
    }
    assert computed(done) == (0, 0)  # the new source's items are the old one's too


def test_new_settings_redo_one_feature_and_never_mix_with_the_old(project):
    project.add(10).config["features"]["other"] = {"extractor": "mfcc"}
    project.build()
    old = contents(project.store_path)
    project.config["features"]["fbank"]["bins"] = 40
    project.run("--only", "fbank/0-1")
    assert {name: data for name, data in contents(project.store_path).items() if ".next-" not in name} == old
    assert {item["fbank"].shape[1] for item in project.open()} == {80}

    assert project.plan() == {"fbank/2": "extract"}
    assert project.run().written == {"train/fbank/2"}
    assert {item["fbank"].shape[1] for item in project.open()} == {40}
    assert contents(project.store_path)["other/000000.tar"] == old["other/000000.tar"]
    assert_tidy(project, replaced=True)


def test_a_changed_model_redoes_its_feature_and_a_moved_one_does_not(project, tiny):
    import tiny_models

    shutil.copytree(tiny("hubert"), project.folder / "model")
    project.add(2).config["features"]["states"] = {"extractor": "ssl", "model": "model"}
    before = project.build()[0]["states"]
    (project.folder / "model").rename(project.folder / "moved")
    project.config["features"]["states"]["model"] = "moved"
    assert project.plan() == {}
    tiny_models.save("hubert", project.folder / "moved", seed=1)
    assert project.plan() == {"states/0": "extract"}
    assert not np.allclose(project.build()[0]["states"], before)


def test_items_are_appended_inserted_and_removed(done):
    done.add(3)
    done.rows.insert(0, done.rows.pop())
    done.rows.remove(next(row for row in done.rows if row["id"] == "u5"))
    assert done.plan() == {
        f"{feature}/{shard}": action
        for feature in ("sound", "words")
        for shard, action in {1: "repack", 2: "extract", 3: "extract"}.items()
    }
    rerun(done)
    assert computed(done) == (3, 3)
    assert [item["id"] for item in done.open()] == [f"u{n}" for n in (0, 1, 2, 3, 4, 6, 7, 12, 8, 9, 10, 11)]


def test_a_fixed_transcript_runs_no_audio_model(done):
    done.rows[5]["text"] = "fixed"
    assert done.plan() == {"sound/1": "repack", "words/1": "extract"}
    rerun(done)
    assert computed(done) == (0, 1)
    assert (done.open()["u5"]["text"], bytes(done.open()["u5"]["words"])) == ("fixed", b"fixed")


def test_replaced_audio_is_noticed_unless_the_look_is_turned_off(done):
    soundfile.write(done.audio(9), speech(2, 99), RATE)
    done.config["check_audio"] = False
    assert done.plan() == {}
    done.config["check_audio"] = True
    assert rerun(done) == {"sound/2", "words/2"}
    assert computed(done) == (1, 0)
    assert done.open()["u9"]["duration"] == 2
    np.testing.assert_array_equal(done.open()["u9"]["sound"], speech(2, 99)[:8])


def test_changes_that_alter_no_value_run_no_extraction(done, tmp_path_factory):
    done.run()
    shutil.rmtree(done.folder / ".snakemake")
    # The whole project moves, and a plain copy gives its output new file times.
    moved = Project(tmp_path_factory.mktemp("moved"))
    shutil.copytree(done.folder, moved.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("results"))
    shutil.copytree(done.store_path, moved.folder / "results/train", copy_function=shutil.copyfile)
    moved.rows, moved.config = done.rows, done.config | {"shards_per_job": 3}
    moved.config["features"]["sound"] |= {"batch_seconds": 5, "device": "cpu", "dtype": "float32"}
    assert rerun(moved, "--cores", "1", "--set-resources", "extract:mem_mb=123") == set()
    assert computed(moved) == (0, 0)
    assert "Nothing to be done" in moved.run().text


def test_a_lost_manifest_is_rebuilt_from_the_tars(done):
    del done.rows[0]
    done.build()
    (done.store_path / "manifest.sqlite").unlink()
    assert done.plan() == {}


def test_only_and_redo_select_sources_features_and_shards(done):
    assert rerun(done, "--redo", "train/sound/1", "--redo", "words/2") == {"sound/1", "words/2"}
    assert computed(done) == (4, 2)
    assert done.run("-n", "--forceall", "--only", "words").jobs["extract"] == 3
    for wrong, message in {"suond": "Did you mean 'sound'", "train/sound/9": "matches no shard"}.items():
        done.config["only"] = wrong
        with pytest.raises(FeatshardError, match=message):
            done.plan()


def test_files_stay_few_however_often_it_runs(project):
    project.add(24, seconds=0.1).config |= {"shard_size": 2, "shards_per_job": 6}
    for _ in range(4):
        project.run("--forceall")
    assert_tidy(project)
    assert len(project.files()) == 12 + 5 + 2 + 3


@pytest.mark.parametrize("seed", range(4))
def test_after_any_edits_the_store_is_right_and_items_keep_their_shards(project, seed):
    choose, fbank, shard_of = random.Random(seed), loaded(extractor="fbank").extractor, {}
    project.add(9, seconds=0.1)
    for step in range(12):
        store = project.build()
        assert sorted(item["id"] for item in store) == sorted(row["id"] for row in project.rows)
        for row in project.rows:
            wave = soundfile.read(project.folder / row["audio"], dtype="float32")[0]
            np.testing.assert_array_equal(store[row["id"]]["fbank"], fbank([wave])[0])
            assert store[row["id"]]["text"] == row["text"]
        now = shards_by_id(project)
        assert all(now[key] == shard for key, shard in shard_of.items() if key in now)
        assert max(list(now.values()).count(shard) for shard in now.values()) <= 4
        assert (project.plan(), len(now)) == ({}, len(store))
        shard_of, row = now, choose.choice(project.rows)
        match choose.randrange(5):
            case 0:
                project.add(choose.randint(1, 5), seconds=0.1)
            case 1:
                first = choose.randrange(1, len(project.rows) + 1)
                del project.rows[first : first + 5]
            case 2:
                row["text"] = f"step {step}"
            case 3:
                soundfile.write(project.folder / row["audio"], speech(0.2, 100 + step), RATE)
            case 4:
                choose.shuffle(project.rows)


def shards_by_id(project):
    from featshard.format.tar import Tar

    tars = project.store_path.glob("fbank/*.tar")
    return {entry.id: int(path.stem) for path in tars for entry in Tar(path).table().entries}


def test_the_plan_warns_before_shards_leave(done):
    done.config["sources"]["train"] = {"path": "train.jsonl", "limit": 4}
    assert "no longer has 6 of its items, and with them 2 shards (#1-2)" in done.forecast()
    done.build()
    assert set(done.tars()) == {"sound/0", "words/0"}


def test_a_store_neither_overwrites_a_source_nor_becomes_one(project):
    project.add(3).rows = None
    project.config |= {"output": ".", "sources": {"audio": "audio"}}
    with pytest.raises(FeatshardError, match="where a store would be written"):
        project.plan()
    project.config |= {"output": "audio/results", "sources": {"train": "audio"}, "features": {"wav": "audio"}}
    assert len(project.build()) == 3
    assert project.plan() == {}
