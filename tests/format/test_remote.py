"""Stores behind URLs: on a real S3 server, and over plain HTTP. The local store is the reference."""

import json
import pickle
import shutil
import socket
import threading
import traceback
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import Project, flip_bit
from http_server import serving
from hypothesis import given
from hypothesis import strategies as st
from s3_server import s3_options
from training_helpers import SMALL_STORE, assert_same, varied_store

import featshard
from featshard import FeatshardError
from featshard.cli import main
from featshard.export.push import push
from featshard.format import remote_index, retry, signed

SECRET = "hunter2-secret"
pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.xdist_group("urls"),
]


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return varied_store(Project(tmp_path_factory.mktemp("remote")))


@pytest.fixture
def server(tmp_path):
    """It serves a copy of the small store as /train."""
    shutil.copytree(SMALL_STORE, tmp_path / "served/train")
    with serving(tmp_path / "served") as server, mock.patch.object(retry, "_FIRST_PAUSE", 0.001):
        yield server


@pytest.fixture(scope="module")
def s3(local):
    with s3_options() as options:
        push(local.path, "s3://bucket/train")
        yield options


@pytest.fixture(params=["s3", "http", "zip"])
def store(request, local, tmp_path):
    if request.param == "s3":
        yield featshard.open("s3://bucket/train/", storage_options=request.getfixturevalue("s3"))
    elif request.param == "zip":
        archive = shutil.make_archive(tmp_path / "stores", "zip", local.path.parent, "train")
        yield featshard.open(f"zip://train::{archive}")
    else:
        with serving(local.path.parent) as server:
            yield featshard.open(f"{server.url}/train")


def test_items_spans_and_pickles_equal_the_local_ones(store, local):
    assert_same([store[item["id"]] for item in local], local)
    assert_same([pickle.loads(pickle.dumps(store))[3]], [local[3]])
    assert "absent" not in store
    np.testing.assert_array_equal(store.read(2, "audio", 0.1, 0.2), local.read(2, "audio", 0.1, 0.2))
    np.testing.assert_array_equal(store.statistics("fbank"), local.statistics("fbank"))
    cut = next(iter(store.to_lhotse("fbank")))
    np.testing.assert_array_equal(cut.load_features(), local[0]["fbank"])
    assert [sample["id"] for sample in store.to_webdataset()] == [item["id"] for item in local]


def noisy(batch):
    return batch | {"noise": torch.rand(1)}


@pytest.mark.parametrize("streaming", [False, True])
def test_batches_equal_the_local_ones_with_forked_workers_too(store, local, streaming):
    options = {"max_items": 3, "streaming": streaming, "where": lambda item: item["energy"] > 0}
    for more in ({"crop": 0.3}, {"num_workers": 2, "multiprocessing_context": "fork", "transform": noisy}):
        assert_same(featshard.loader(store, **options, **more), featshard.loader(local, **options, **more))


def test_the_main_process_shares_no_tensor_with_its_workers(store, local, monkeypatch):
    """It would hold a lock of PyTorch's, and workers that another loader forks just then would hang on it."""
    shared, share = [], torch.UntypedStorage._share_fd_cpu_
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", lambda one: shared.append(1) or share(one))
    options = {"max_items": 3, "streaming": True, "num_workers": 2, "multiprocessing_context": "fork"}
    batches = list(featshard.loader(store, transform=noisy, **options))
    assert sum(len(batch["fbank"]) for batch in batches) == len(local)
    assert not shared


def test_s3_explains_wrong_keys_and_wrong_places(s3):
    with pytest.raises(FeatshardError, match=r"may not be read.*Check the credentials") as caught:
        featshard.open("s3://bucket/train", s3 | {"secret": SECRET})
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    for url in ("s3://bucket/other", "s3://absent/train"):
        with pytest.raises(FeatshardError, match=f"{url} is not a finished store"):
            featshard.loader(url, max_items=1, storage_options=s3)


def test_s3_is_read_by_signed_urls_and_by_the_client_where_they_fail(s3, local, monkeypatch):
    import s3fs

    fetched, refusals, cat_file, sign = [], [], s3fs.S3FileSystem._cat_file, s3fs.S3FileSystem.sign

    async def noting(client, path, *arguments, **options):
        fetched.append(path)
        return await cat_file(client, path, *arguments, **options)

    def refused(client, path, **options):
        refusals.append(path)
        return sign(client, path, **options).replace("Signature=", "Signature=0")

    def tars_read_by_the_client(store):
        fetched.clear()
        assert_same([store[0]], [local[0]])
        return len({path for path in fetched if path.endswith(".tar")})

    monkeypatch.setattr(s3fs.S3FileSystem, "_cat_file", noting)
    store, everything = featshard.open("s3://bucket/train", s3), len(local.features)
    assert tars_read_by_the_client(store) == 0
    own_certificates = featshard.open("s3://bucket/train", s3 | {"client_kwargs": {"verify": False}})
    assert tars_read_by_the_client(own_certificates) == everything

    monkeypatch.setattr(s3fs.S3FileSystem, "sign", refused)
    assert tars_read_by_the_client(featshard.open("s3://bucket/train", s3)) == everything
    assert len(refusals) == 1  # and never again
    assert_same([store[15]], [local[15]])  # as when the keys expire, and are then renewed
    monkeypatch.setattr(s3fs.S3FileSystem, "sign", sign)
    assert tars_read_by_the_client(store) == 0


def test_signed_urls_keep_to_the_proxy_settings(monkeypatch):
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")  # nothing is sent
    monkeypatch.setenv("no_proxy", "localhost")
    assert [signed._needs_proxy(f"https://{host}:9/a") for host in ("localhost", "127.0.0.1")] == [
        False,
        True,
    ]


def test_s3_keys_enter_no_pickle_text_and_no_state(s3):
    store = featshard.open("s3://bucket/train", s3)
    batches = featshard.loader(store, max_items=4)
    next(iter(batches))
    texts = [repr(store), repr(pickle.dumps(store)), repr(pickle.dumps(batches)), repr(batches.state_dict())]
    assert [text for text in texts if s3["secret"] in text or s3["key"] in text or "Signature" in text] == []


def test_a_warm_lookup_takes_at_most_four_requests_of_few_bytes(server, monkeypatch):
    monkeypatch.setattr(remote_index, "_PAGE_SIZE", 64)  # as in a large index, each item is on a new page
    store = featshard.open(f"{server.url}/train")
    store["u0"]["fbank"]
    for number in (7, 31, 19):
        server.requests.clear()
        array = store[f"u{number}"]["fbank"]
        assert len(server.requests) <= 4
        assert sum(request.size for request in server.requests) < array.nbytes + 600


@pytest.mark.parametrize("workers", [0, 2])
def test_streaming_takes_long_runs_and_no_byte_twice(server, workers):
    options = {"max_items": 4, "streaming": True, "num_workers": workers, "transform": noisy}
    assert len(list(featshard.loader(f"{server.url}/train", **options))) == 10
    tars = [request for request in server.requests if request.name.endswith(".tar")]
    assert len(tars) == 2
    assert all(request.size < (server.folder / request.name).stat().st_size for request in tars)


def test_a_batch_is_read_in_parallel(server):
    together = threading.Barrier(3, timeout=30)
    waiting = iter(range(3))

    def hold_the_first_three(request):
        if ".tar" in request.path and next(waiting, None) is not None:
            together.wait()

    server.fault = hold_the_first_three
    next(iter(featshard.loader(f"{server.url}/train", max_items=8)))
    assert not together.broken and next(waiting, None) is None


def test_forked_workers_make_their_own_connections(server):
    store = featshard.open(f"{server.url}/train")
    own = {request.port for request in server.requests}
    batches = featshard.loader(store, max_items=8, num_workers=2, multiprocessing_context="fork")
    server.requests.clear()
    assert len(list(batches)) == 5
    assert server.requests and own.isdisjoint(request.port for request in server.requests)
    assert_same([store[1]], [featshard.open(SMALL_STORE)[1]])


def test_bytes_spoilt_on_the_way_are_fetched_again_and_a_damaged_copy_is_named(server):
    store, spoilt = featshard.open(f"{server.url}/train"), iter(["flip"])
    server.fault = lambda request: next(spoilt, None) if ".tar" in request.path else None
    assert_same(featshard.loader(store, max_items=40), featshard.loader(SMALL_STORE, max_items=40))
    flip_bit(server.folder / "train/fbank/000000.tar", 512 + 140)
    for read in (lambda: store["u0"]["fbank"], lambda: list(featshard.loader(store, max_items=9, crop=0.1))):
        with pytest.raises(FeatshardError, match=r"000000\.tar: item 'u0' is damaged.*push --verify"):
            read()
    (server.folder / "train/fbank/000001.tar").unlink()
    with pytest.raises(FeatshardError, match=r"000001\.tar is missing"):
        store["u30"]["fbank"]


def test_a_store_replaced_on_the_server_gives_an_error_and_no_other_values(project):
    project.add(8, seconds=0.5).build()  # equal sizes: another item would fit the old offsets exactly
    with serving(project.store_path) as server:
        has_read, has_not = featshard.open(server.url), featshard.open(server.url)
        has_read.read("u1", "fbank", 0.1, 0.1)
        project.rows[0]["audio"], project.rows[1]["audio"] = "audio/1.flac", "audio/0.flac"
        project.build()
        for read in (
            lambda: has_read["u1"]["fbank"],
            lambda: has_read.read("u1", "fbank", 0.1, 0.1),
            lambda: has_not["u1"],
        ):
            with pytest.raises(FeatshardError, match="open it again"):
                read()


def test_a_server_that_ignores_ranges_gives_right_values_and_a_warning(server):
    server.fault = lambda request: "no ranges"
    with pytest.warns(UserWarning, match="ignores ranges"):
        assert_same([featshard.open(f"{server.url}/train")["u25"]], [featshard.open(SMALL_STORE)["u25"]])


@pytest.mark.parametrize("place", ["login", "query", "header"])
def test_a_secret_reaches_the_server_and_no_text(server, place, monkeypatch):
    monkeypatch.setenv("FEATSHARD_RETRY_SECONDS", "0.05")
    url, options = {
        "login": (server.url.replace("//", f"//ann:{SECRET}@") + "/train", None),
        "query": (f"{server.url}/train?token={SECRET}", None),
        "header": (f"{server.url}/train", {"headers": {"Authorization": f"Bearer {SECRET}"}}),
    }[place]
    server.fault = lambda request: None if SECRET in request.path or request.headers["Authorization"] else 401
    store = pickle.loads(pickle.dumps(featshard.open(url, options)))
    batches = featshard.loader(store, max_items=4)
    texts = [repr(store), repr(vars(store._reader)), repr(pickle.dumps(batches))]
    texts += [json.dumps(batches.state_dict()), repr(next(iter(store.to_lhotse())).to_dict())]
    texts += [repr(next(iter(store.to_webdataset())))]
    for fault, message in [
        (403, "may not be read"),
        (500, "tries over .* HTTP status 500"),
        ("drop", "tries over"),
        (404, "missing"),
    ]:
        server.fault = lambda request, fault=fault: fault
        with pytest.raises(FeatshardError, match=message) as caught:
            store[0]["fbank"]
        texts += traceback.format_exception(caught.value)
    assert store.path == f"{server.url}/train"
    assert [text for text in texts if SECRET in text] == []


def test_a_server_that_is_down_and_an_unknown_protocol_are_explained(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_PAUSE", 0.001)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(FeatshardError, match=r"dataset\.yaml could not be read in 8 tries"):
            featshard.open(f"http://127.0.0.1:{unused.getsockname()[1]}/train")
    with pytest.raises(FeatshardError, match="nothing://x cannot be opened: Protocol not known"):
        featshard.open("nothing://x")
    assert featshard.open(f"file://{SMALL_STORE}").path == SMALL_STORE


@pytest.mark.parametrize(
    "command", [["show"], ["verify"], ["push", "out"], ["report", "out"], ["export", "out", "--format=hdf5"]]
)
def test_commands_refuse_a_url(server, command, capsys):
    with pytest.raises(SystemExit):
        main([command[0], f"{server.url}/train?token={SECRET}", *command[1:]])
    assert f"{server.url}/train is a URL" in capsys.readouterr().err
    assert server.requests == []


@given(st.integers(1, 9), st.integers(1, 4), st.lists(st.tuples(st.integers(5, 60), st.integers(0, 30))))
def test_pages_give_the_bytes_of_their_section(size, kept, reads):
    data = bytes(range(70))
    pages = remote_index._Pages(lambda offset, count: data[offset : offset + count], 5, 60, size, kept)
    assert [pages.read(at, count) for at, count in reads] == [
        data[:60][at : at + count] for at, count in reads
    ]
