"""`featshard push`, to a real S3 server, to a folder, and to a file system that writes files in place."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from unittest import mock

import fsspec
import numpy as np
import pytest
from helpers import contents, flip_bit
from s3_server import s3_options
from training_helpers import assert_same

import featshard
from featshard import FeatshardError
from featshard.cli import main
from featshard.export import push as pushing
from featshard.export.destination import LocalDestination, RemoteDestination
from featshard.export.push import push
from featshard.inspection.verify import verify

pytestmark = pytest.mark.xdist_group("urls")
OWN_FILES = ["validation.json", "manifest.sqlite", "dataset.yaml", "index.bin"]


class Place:
    def __init__(self, url):
        self.url = url
        self.client, self.root = fsspec.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)

    def contents(self):
        return {
            name[len(self.root) + 1 :]: self.client.cat_file(name) for name in self.client.find(self.root)
        }

    def write(self, name, data):
        self.client.makedirs(f"{self.root}/{name}".rpartition("/")[0], exist_ok=True)
        self.client.pipe_file(f"{self.root}/{name}", data)


@pytest.fixture(params=["s3", "folder", "memory"])
def place(request, tmp_path):
    if request.param == "s3":
        with s3_options():
            yield Place(f"s3://bucket/{tmp_path.name}/train")
    else:
        yield Place(f"memory:/{tmp_path}" if request.param == "memory" else str(tmp_path / "it's a $copy"))


@pytest.fixture
def sent(monkeypatch):
    """The names that were sent. `sent.after` is called after each."""

    class Sent(list):
        after = staticmethod(lambda: None)

    names = Sent()
    monkeypatch.setattr(pushing, "_SENDING_THREADS", 1)
    for kind in (LocalDestination, RemoteDestination):

        def put(self, name, file, put=kind.put):
            put(self, name, file)
            names.append(name)
            names.after()

        monkeypatch.setattr(kind, "put", put)
    return names


def swap(project, *pairs):
    for first, second in pairs:
        one, other = project.rows[first], project.rows[second]
        one["audio"], other["audio"] = other["audio"], one["audio"]


def test_only_what_changed_is_sent_and_what_left_the_store_is_deleted(project, place, sent):
    project.config["features"]["audio"] = {"extractor": "audio"}
    store = project.add(8).build()
    assert push(store.path, place.url, dry_run=True).startswith("Would send 8 files") and not place.contents()
    assert push(store.path, place.url).startswith("Sent 8 files") and sent[-4:] == OWN_FILES
    assert place.contents() == contents(store.path)
    assert_same(featshard.open(place.url), store)

    sent.clear()
    assert "is up to date: 8 files" in push(store.path, place.url) and sent == []
    theirs = {"README.md": b"mine", "wds/000000.tar": bytes(9000)}
    for name, data in theirs.items():
        place.write(name, data)
    del project.config["features"]["audio"]
    swap(project, (4, 5))
    store = project.add(2).build()
    assert "Deleted 2 files" in push(store.path, place.url)
    assert sent == ["fbank/000002.tar", "fbank/000001.tar", *OWN_FILES]
    shutil.rmtree(store.path / "audio")  # a run keeps it until `featshard prune`
    assert place.contents() == contents(store.path) | theirs


def test_no_reader_gets_a_wrong_value_at_any_moment_of_a_push(project, place, sent):
    def snapshot(store):
        return {item["id"]: item["fbank"] for item in store}

    old = project.add(8, seconds=0.5).build()  # equal sizes: another item would fit the old offsets exactly
    versions, readers, refusals = {old.info["digest"]: snapshot(old)}, [], []
    push(old.path, place.url)
    swap(project, (0, 1), (5, 6))
    new = project.build()
    versions[new.info["digest"]] = snapshot(new)

    def read_everything():
        readers.append(featshard.open(place.url))
        for store in readers:
            for name in ("u0", "u1", "u5"):
                expected = versions[store.info["digest"]][name]
                for span, frames in [((), slice(None)), ((0.1, 0.1), slice(10, 20))]:
                    try:
                        np.testing.assert_array_equal(store.read(name, "fbank", *span), expected[frames])
                    except FeatshardError as error:
                        refusals.append(str(error))

    read_everything()
    sent.after = read_everything
    push(new.path, place.url)
    assert refusals and all("open it again" in text for text in refusals)
    assert_same(readers[-1], new)


def test_a_reader_of_the_old_index_does_not_take_paths_from_the_new_manifest(project, tmp_path, sent):
    push(project.add(4).build().path, url := f"memory:/{tmp_path}")
    before = featshard.open(url)
    assert featshard.open(url).locate("u0").path == str(project.audio(0))
    swap(project, (0, 1))
    push(project.build().path, url)
    with pytest.raises(FeatshardError, match=r"manifest\.sqlite has changed"):
        before.locate("u0")


@pytest.mark.parametrize("swapped", [(0, 1), (12, 13)], ids=["sent already", "still to send"])
def test_a_run_may_update_the_store_meanwhile(project, place, sent, swapped):
    store = project.add(16).build()
    before = contents(store.path)

    def update():
        sent.after = lambda: None
        swap(project, swapped)
        project.build()

    sent.after = update
    push(store.path, place.url)
    assert contents(store.path) != before
    assert place.contents() == (before if swapped == (0, 1) else contents(store.path))
    assert sent == [f"fbank/00000{number}.tar" for number in range(4)] + OWN_FILES


KILLED = """
import os, shutil, signal, sys
from featshard.cli import main
from featshard.export import destination, push

die = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
push._SENDING_THREADS = 1
for kind in (destination.LocalDestination, destination.RemoteDestination):
    def put(self, name, file, put=kind.put):
        if name == "fbank/000002.tar":
            shutil.copyfileobj = die  # in a folder, the copy is then under way
            if isinstance(self, destination.RemoteDestination):
                die()
        put(self, name, file)
    kind.put = put
main()
"""


@pytest.mark.parametrize("place", ["s3", "folder"], indirect=True)
def test_a_killed_push_goes_on_where_it_stopped(project, place, sent, capsys):
    store = project.add(16).build()
    command = ["push", str(store.path), place.url]
    assert subprocess.run([sys.executable, "-c", KILLED, *command]).returncode == -signal.SIGKILL
    with pytest.raises(FeatshardError, match="not a finished store"):
        featshard.open(place.url)
    with suppress(SystemExit):
        main(command)
    assert capsys.readouterr().out.startswith("Sent 6 files")
    assert sent == ["fbank/000002.tar", "fbank/000003.tar", *OWN_FILES]
    assert place.contents() == contents(store.path)


def test_damage_at_the_destination_is_mended(project, place, sent):
    store = project.add(12).build()
    push(store.path, place.url)
    files = contents(store.path)
    place.write("fbank/000000.tar", files["fbank/000000.tar"][:3000])
    place.write("fbank/000001.tar", b"")
    for name in ("fbank/000002.tar", "index.bin"):
        place.write(name, files[name][:700] + b"?" + files[name][701:])
    sent.clear()
    push(store.path, place.url)
    assert sent == ["fbank/000000.tar", "fbank/000001.tar"]
    push(store.path, place.url, verify=True)
    assert sent[2:] == ["fbank/000002.tar", "index.bin"] and place.contents() == files


@pytest.mark.parametrize("name", ["fbank/000001.tar", "manifest.sqlite", "index.bin"])
def test_a_damaged_store_is_not_published(project, tmp_path, name):
    flip_bit(project.add(8).build().path / name, 700)
    with pytest.raises(FeatshardError, match=f"(?s){name}.* is damaged"):
        push(project.store_path, str(tmp_path / "copy"))
    assert {name, "index.bin"}.isdisjoint(contents(tmp_path / "copy"))


@pytest.mark.parametrize("name", ["fbank/000000.tar", "validation.json"])
def test_another_programs_files_are_replaced_only_on_request(project, tmp_path, name):
    store, place = project.add(4).build(), Place(str(tmp_path / "copy"))
    place.write(name, b"theirs")
    with pytest.raises(FeatshardError, match=f"{name} exists, and is no part of a featshard store"):
        push(store.path, place.url)
    assert place.contents() == {name: b"theirs"}
    push(store.path, place.url, overwrite=True)
    assert [finding.damage for finding in verify(tmp_path / "copy")] == [None] * 2


def test_places_that_cannot_take_a_store_are_explained(project):
    store = project.add(4).build()
    for url, message in [
        (str(store.path / "fbank"), "lies inside it"),
        (str(project.audio(0)), "is a file"),
        ("http://127.0.0.1:1/train", "plain HTTP"),  # nothing is sent
        ("nothing://train", "Protocol not known"),
    ]:
        with pytest.raises(FeatshardError, match=message):
            push(store.path, url)
    refused = pytest.raises(FeatshardError, match=r"may not be listed.*credentials")
    with s3_options(), mock.patch.dict(os.environ, AWS_SECRET_ACCESS_KEY="wrong"), refused:
        push(store.path, "s3://bucket/refused")


def test_centroids_go_along_and_a_feature_whose_tars_are_absent_is_named(project, tmp_path):
    project.config["features"]["units"] = {"extractor": "kmeans", "from": "fbank", "clusters": 3}
    store = project.add(4).build()
    shutil.rmtree(store.path / "fbank")
    url = f"memory:/{tmp_path}"
    assert "fbank is left out" in push(store.path, url)
    np.testing.assert_array_equal(featshard.open(url).centroids("units"), store.centroids("units"))
