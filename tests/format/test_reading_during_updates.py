"""A store reads whole between any two changes that a run makes on disk: all that a kill can leave."""

import os
import pickle
import shutil

import pytest

import featshard
from featshard import FeatshardError
from featshard.publishing import retention

pytestmark = pytest.mark.slow


def everything(store):
    return [(item["id"], item["text"], [item[name].tobytes() for name in store.features]) for item in store]


def change_a_setting(project):
    project.config["features"]["fbank"]["bins"] = 12


def edit_transcripts(project):
    for row in project.rows:
        row["text"] += "!"


def drop_a_shard_and_an_item(project):
    del project.rows[:3]


def reshard(project):
    project.config["shard_size"] = 3


def swap_features(project):
    features = project.config["features"]
    features["fbank"], features["other"] = features["other"], features["fbank"]


def refuse_links(*_):
    raise PermissionError


@pytest.fixture
def small(project, monkeypatch):
    monkeypatch.setattr("featshard.format.reader.MAX_OPEN_TARS", 0)  # each read must find its tar again
    project.add(5, seconds=0.1)  # equal sizes: another item would fit the old offsets exactly
    project.config["shard_size"] = 2
    project.config["features"] = {
        "fbank": {"extractor": "fbank", "bins": 8},
        "other": {"extractor": "fbank", "bins": 8, "use_power": False},
    }
    return project


@pytest.mark.parametrize(
    ("edit", "has_links"),
    [
        (change_a_setting, True),
        (change_a_setting, False),
        (edit_transcripts, True),
        (drop_a_shard_and_an_item, True),
        (reshard, True),
        (swap_features, True),
    ],
)
def test_old_and_new_readers_get_a_whole_store_at_each_step(small, monkeypatch, edit, has_links):
    opened_before = small.build()
    old, seen_by_old, seen_by_new = everything(opened_before), [], []

    def watched(function):
        def call(*arguments, **options):
            seen_by_old.append(everything(opened_before))
            seen_by_new.append(everything(small.open()))
            return function(*arguments, **options)

        return call

    edit(small)
    if not has_links:
        monkeypatch.setattr(os, "link", refuse_links)
    monkeypatch.setattr(retention, "remove", lambda paths: None)  # what follows publishing is tested below
    with monkeypatch.context() as patches:
        for name in ("rename", "replace", "link", "unlink", "rmdir"):
            patches.setattr(os, name, watched(getattr(os, name)))
        small.build()
    new = everything(small.open())
    assert len(seen_by_old) > 10 and all(seen == old for seen in [*seen_by_old, everything(opened_before)])
    switch = seen_by_new.index(new)
    assert seen_by_new == [old] * switch + [new] * (len(seen_by_new) - switch)


def test_an_old_reader_says_to_open_again_once_the_kept_tars_are_gone(small, tmp_path_factory):
    old = everything(small.build())
    (link := tmp_path_factory.mktemp("elsewhere") / "link").symlink_to(small.store_path)
    store = featshard.open(link)
    change_a_setting(small)
    small.build()
    assert everything(store) == old

    first, second, _ = (small.folder / "results/.featshard/kept").glob("*/*.tar")
    shutil.copy(second, first)  # a name is no proof
    with pytest.raises(FeatshardError, match=r"has changed.*open it again"):
        everything(store)
    shutil.rmtree(first.parent)
    for read in (lambda: store["u1"]["fbank"], lambda: store.read("u1", "fbank", 0.02, 0.02)):
        with pytest.raises(FeatshardError, match=r"fbank/000000\.tar has changed.*open it again"):
            read()
    with pytest.raises(FeatshardError, match="updated after it was opened"):
        pickle.loads(pickle.dumps(store))
