"""A redo goes on until it is whole, and the arrays that it replaced never come back."""

import itertools
import re
import shlex
import shutil

import pytest
from finished import build_and_die

import featshard
from featshard import FeatshardError
from featshard.runs import direct

# No recipe covers `epoch`, as none covers the version of a library.
CODE = """
import pathlib
HERE = pathlib.Path(__file__).parent

class Dated:
    sample_rate = 16000

    def __call__(self, waves):
        if (HERE / "broken").exists() and any(len(wave) == 1760 for wave in waves):
            raise RuntimeError("broken")
        with (HERE / "calls").open("a") as file:
            file.write("x" * len(waves))
        return [[float((HERE / "epoch").read_text())] for wave in waves]

class Copy:
    def __call__(self, arrays):
        return arrays
"""
DATED, COPY = {"extractor": "dated:Dated"}, {"extractor": "dated:Copy", "from": "x"}


@pytest.fixture
def project(project):
    """Six items in three shards. The last shard fails while the file `broken` exists."""
    project.add(5, seconds=0.1).add(1, seconds=0.11)
    (project.folder / "dated.py").write_text(CODE)
    (project.folder / "epoch").write_text("1")
    project.config |= {"shard_size": 2, "features": {"x": {**DATED}}}
    project.source = project.config["sources"]["train"] = {"path": "train.jsonl"}
    project.build()
    return project


def redo(project, what="x", fails=False):
    (project.folder / "epoch").write_text("2")
    (project.folder / "calls").write_text("")
    project.config["redo"] = what
    if fails:
        (project.folder / "broken").touch()
        with pytest.raises(FeatshardError, match="broken"):
            project.build()
        (project.folder / "broken").unlink()
    else:
        direct.build(project.settings())
    del project.config["redo"]


def epochs(project, name="x"):
    return [int(item[name][0]) for item in project.build()]


def calls(project):
    return len((project.folder / "calls").read_text())


def rename(mapping, old, new):
    mapping[new] = mapping.pop(old)


def test_a_plain_run_finishes_a_redo_that_failed(project):
    redo(project, fails=True)
    assert [int(item["x"][0]) for item in project.open()] == [1] * 6
    assert "(shard #2: a redo was asked for), 2 arrays to compute" in project.forecast()
    assert "leaving the store: 0 items and 6 arrays" in project.forecast()
    assert (epochs(project), calls(project), project.plan()) == ([2] * 6, 6, {})


@pytest.mark.slow
def test_a_failed_run_says_how_to_publish_the_rest_and_to_go_on_with_a_redo(project):
    project.config |= {"output": "first", "shard_size": 6}
    project.config["features"] |= {"fbank": "fbank", "mfcc": "mfcc", "wave": "audio"}
    (project.folder / "broken").touch()
    *_, advice, _, command = project.run("--cores", "2", "--redo", "x", ok=False).text.splitlines()
    assert "without `--redo` does what is left" in advice
    project.command(*shlex.split(command)[1:])
    assert list(project.open().features) == ["fbank", "mfcc", "wave"]


def test_a_redo_outlasts_a_kill_at_any_step(project, tmp_path_factory):
    output = project.folder / "results"
    saved = shutil.copytree(output, tmp_path_factory.mktemp("saved") / "results")
    (project.folder / "epoch").write_text("2")
    for step in itertools.count(0, 3):
        shutil.rmtree(output)
        shutil.copytree(saved, output)
        (project.folder / "calls").write_text("")
        project.config["redo"] = "x"
        was_killed = build_and_die(project, step)
        del project.config["redo"]
        has_begun = calls(project)
        assert epochs(project) in ([[2] * 6] if has_begun else [[1] * 6, [2] * 6])
        if not was_killed:
            break


@pytest.mark.parametrize("limited", ["before", "with it"])
def test_items_beyond_a_limit_are_redone_when_they_come_back(project, limited):
    project.source["limit"] = 3
    if limited == "before":
        project.build()
    redo(project)
    del project.source["limit"]
    assert (epochs(project), calls(project)) == ([2] * 6, 6)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("then", ["another shard_size", "the old name"])
def test_a_rename_hides_no_array_from_a_redo(project, then, fails):
    rename(project.config["features"], "x", "y")
    redo(project, "y", fails)
    if then == "the old name":
        rename(project.config["features"], "y", "x")
    else:
        project.config["shard_size"] = 4
    assert epochs(project, *project.config["features"]) == [2] * 6
    assert project.plan() == {}


def test_a_source_that_gets_its_old_name_back_is_redone_too(project):
    rename(project.config["sources"], "train", "all")
    redo(project)
    rename(project.config["sources"], "all", "train")
    assert (epochs(project), calls(project)) == ([2] * 6, 6)


@pytest.mark.parametrize("stored", [{"dtype": "float16"}, {"encoding": "lilcom", "tick_power": -3}])
@pytest.mark.parametrize("redone_as_other", [False, True])
def test_arrays_of_another_type_do_not_come_back(project, stored, redone_as_other):
    forms = [{**DATED}, DATED | stored][:: -1 if redone_as_other else 1]
    for form in (forms[1], forms[0]):
        project.config["features"]["x"] = form
        project.build()
    redo(project)
    project.config["features"]["x"] = forms[1]
    assert epochs(project) == [2] * 6


@pytest.mark.parametrize(("what", "expected"), [("x", [2] * 6), ("train/x/1", [1, 1, 2, 2, 1, 1])])
def test_a_feature_that_was_made_from_it_and_is_put_back_follows(project, what, expected):
    project.config["features"]["y"] = COPY
    project.build()
    del project.config["features"]["y"]
    project.build()
    redo(project, what)
    project.config["features"]["y"] = COPY
    assert epochs(project, "y") == epochs(project) == expected


def test_another_source_keeps_its_tars_but_lends_no_old_array(project):
    project.config["sources"]["dev"] = "train.jsonl"
    project.build()
    redo(project, "train/x", fails=True)
    assert (epochs(project), calls(project)) == ([2] * 6, 6)
    assert [int(item["x"][0]) for item in featshard.open(project.folder / "results/dev")] == [1] * 6
    project.source["shuffle"] = 1
    assert (epochs(project), calls(project)) == ([2] * 6, 6)


def test_the_redo_of_a_new_source_takes_nothing_after_a_failure(project):
    rename(project.config["sources"], "train", "dev")
    direct.build(project.settings())
    shutil.rmtree(project.store_path)
    project.config["sources"]["train"] = "train.jsonl"
    redo(project, "train/x", fails=True)
    assert epochs(project) == [2] * 6


def test_a_redo_that_gives_the_same_bytes_serves_the_jobs_after_it(project):
    project.config["features"]["units"] = {"extractor": "kmeans", "from": "y", "clusters": 2}
    project.config["features"]["y"] = {"extractor": "logged:Logged"}
    (project.folder / "logged.py").write_text(
        CODE.replace("Dated", "Logged").replace(
            '[float((HERE / "epoch").read_text())]', "wave[:8].reshape(4, 2)"
        )
    )
    project.build()
    redo(project, "y,units")
    assert calls(project) == 6


@pytest.mark.parametrize("what", ["x", "train/x"])
@pytest.mark.parametrize("fails", [False, True])
def test_a_source_that_is_made_from_the_store_follows(project, what, fails):
    project.config["sources"]["part"] = {"from": "train", "where": {"speaker": ["s1", "s2"]}}
    project.build()
    redo(project, what, fails)
    project.config["shard_size"] = 3
    assert (epochs(project), calls(project)) == ([2] * 6, 6)
    assert [int(item["x"][0]) for item in featshard.open(project.folder / "results/part")] == [2] * 4


def test_the_redo_of_a_copy_points_to_the_original_and_leaves_that_alone(project):
    project.config["sources"]["part"] = {"from": "train", "where": {"speaker": ["s1", "s2"]}}
    project.build()
    project.config["redo"] = "part/x"
    assert re.search(r"copies 'x' from .*/train, .* Redo the feature there", project.forecast())
    redo(project, "part/x")
    project.config["shard_size"] = 3
    assert (epochs(project), calls(project)) == ([1] * 6, 0)
