"""Reading outlasts a server's bad minute. The pauses and limits are scaled down."""

import email.utils
import itertools
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import wait_until
from http_server import Hub, serving
from training_helpers import SMALL_STORE, assert_same

import featshard
from featshard import FeatshardError
from featshard.format import remote, retry

pytestmark = pytest.mark.slow
LOCAL = featshard.open(SMALL_STORE)
FAULTS = [503, 429, "drop", "cut", "short", "empty", "page"]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(retry, "_LONGEST_PAUSE", 0.002)
    monkeypatch.setenv("FEATSHARD_RETRY_SECONDS", "30")


@pytest.fixture
def server():
    with serving(SMALL_STORE) as server:
        yield server


@pytest.fixture
def hub():
    with serving(SMALL_STORE.parent, Hub) as server:
        options = {"endpoint": server.url, "token": False}
        server.open = lambda name="train": featshard.open(f"hf://datasets/lab/speech/{name}", options)
        yield server


def fail(server, faults, where=""):
    """Answer the next GET requests for such a path with these faults."""
    faults = iter(faults)
    server.fault = lambda ask: next(faults, None) if ask.command == "GET" and where in ask.path else None
    return faults


def read_in_each_way(store):
    options = {"max_items": 20, "streaming": True, "read_threads": 1}
    assert_same(featshard.loader(store, **options), featshard.loader(LOCAL, **options))
    assert_same([store["u25"]], [LOCAL["u25"]])
    np.testing.assert_array_equal(store.read(0, "fbank", 0.05, 0.05), LOCAL.read(0, "fbank", 0.05, 0.05))


@pytest.mark.parametrize("fault", FAULTS)
def test_every_request_may_fail_twice(server, fault):
    fail(server, itertools.cycle([fault, fault, None]))
    read_in_each_way(featshard.open(server.url))


@pytest.mark.parametrize("fault", [503, "drop", "empty"])
def test_a_server_that_fails_all_requests_for_a_while_is_waited_for_in_a_new_worker_too(server, fault):
    pickled, faults = pickle.dumps(featshard.open(server.url)), iter([fault] * 100)
    server.fault = lambda request: next(faults, None)
    read_in_each_way(pickle.loads(pickled))


@pytest.mark.parametrize("where", ["dataset.yaml", ".tar"])
@pytest.mark.parametrize(
    ("fault", "limit"),
    [("stall", "_STALL_SECONDS"), ("hang", "_STALL_SECONDS"), ("trickle", "_DEADLINE_SECONDS")],
)
def test_a_request_that_stalls_is_made_again(server, monkeypatch, fault, limit, where):
    monkeypatch.setattr(remote, limit, 0.3)
    monkeypatch.setattr(remote, "_SLOWEST_BYTES_PER_SECOND", 1e9)
    monkeypatch.setenv("FEATSHARD_RETRY_SECONDS", "5")  # under the other limit, which thus cannot step in
    faults = fail(server, [fault], where)
    assert_same([featshard.open(server.url)[3]], [LOCAL[3]])
    assert len([request for request in server.requests if request.size and where in request.name]) > 1
    assert list(faults) == []


def test_a_throttle_is_obeyed_and_a_long_wait_is_told(server, monkeypatch, caplog):
    monkeypatch.setattr(retry, "_next_warning", 0)
    monkeypatch.setattr(retry, "_WARN_AFTER_SECONDS", 0.5)
    store = featshard.open(server.url)
    fail(server, [(429, {"Retry-After": "1"})], ".tar")
    assert_same([store[3]], [LOCAL[3]])
    assert "cannot be read just now: HTTP status 429. Trying again" in caplog.text
    refused, answered = [request.time for request in server.requests if ".tar" in request.name][:2]
    assert answered - refused >= 1


def test_retry_after_is_read_as_seconds_or_a_date_from_each_client():
    def asked(text):
        headers = {"retry-after": text}
        errors = [OSError() for _ in range(3)]
        errors[0].status, errors[0].headers = 429, headers
        errors[1].response = SimpleNamespace(status_code=429, headers=headers)
        errors[2].response = {"ResponseMetadata": {"HTTPStatusCode": 429, "HTTPHeaders": headers}}
        return list(map(retry.retry_after, errors))

    assert asked("15") == [15] * 3
    assert asked(email.utils.formatdate(time.time() + 100, usegmt=True)) == pytest.approx([100] * 3, abs=5)
    assert asked("soon") == asked("-3") == asked("Wed, 21 Oct 2015 07:28:00 GMT") == [0] * 3


@pytest.mark.parametrize(
    ("fault", "cause"),
    [((429, {"Retry-After": "3600"}), "HTTP status 429"), ("empty", "another number of bytes")],
)
def test_a_fault_that_lasts_is_blamed_on_the_server_and_not_on_the_store(server, monkeypatch, fault, cause):
    store = featshard.open(server.url)
    fail(server, itertools.repeat(fault), ".tar")
    monkeypatch.setenv("FEATSHARD_RETRY_SECONDS", "0.2")
    with pytest.raises(FeatshardError, match=rf"000000\.tar could not be read in \d+ tries over .*{cause}"):
        store[0]["fbank"]
    monkeypatch.setenv("FEATSHARD_RETRY_SECONDS", "an hour")
    with pytest.raises(FeatshardError, match="FEATSHARD_RETRY_SECONDS is 'an hour'"):
        store[0]["fbank"]


def test_a_file_that_really_is_short_is_named_at_once(tmp_path):
    tar = shutil.copytree(SMALL_STORE, tmp_path / "train") / "fbank/000000.tar"
    os.truncate(tar, 700)
    with serving(tmp_path / "train") as server:
        store = featshard.open(server.url)
        for position in (0, 5):  # one ends in the middle, and the other lies past the end
            with pytest.raises(FeatshardError, match=r"000000\.tar is truncated"):
                store[position]["fbank"]
        assert len(server.requests) < 30


def test_ctrl_c_ends_a_program_whose_threads_are_waiting_to_retry(server):
    fail(server, itertools.repeat((503, {"Retry-After": "500"})), ".tar")
    code = (
        "import concurrent.futures as futures, featshard, signal;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"futures.ThreadPoolExecutor().submit(featshard.open({server.url!r})[0].get, 'fbank').result()"
    )
    environment = os.environ | {"FEATSHARD_RETRY_SECONDS": "600"}
    with subprocess.Popen([sys.executable, "-c", code], env=environment, stderr=subprocess.DEVNULL) as child:
        try:
            wait_until(lambda: any(".tar" in request.name for request in server.requests))
            child.send_signal(signal.SIGINT)
            assert child.wait(60) == -signal.SIGINT
        finally:
            child.kill()


def test_short_and_slow_replies_are_retried_on_s3_too(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with serving(SMALL_STORE.parent) as server:
        fail(server, itertools.cycle(["empty", "short", "empty", None]))
        options = {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": server.url}
        read_in_each_way(featshard.open("s3://train", options))
        faults = fail(server, ["trickle"], ".tar")
        store = featshard.open("s3://train", options)
        monkeypatch.setattr(remote, "_DEADLINE_SECONDS", 0.5)
        assert_same([store[3]], [LOCAL[3]])
        assert list(faults) == [] and sum(".tar" in each.name for each in server.requests[-2:]) == 2


def test_the_hub_sends_only_the_bytes_that_are_needed(hub):
    store = hub.open()
    hub.requests.clear()
    arrays = [store[position]["fbank"] for position in (0, 1, 30)]
    fetched = sum(request.size for request in hub.requests if request.name.endswith(".tar"))
    assert fetched == sum(128 + array.nbytes for array in arrays)  # each has its .npy header
    read_in_each_way(store)
    with pytest.raises(FeatshardError, match="other is not a finished store"):
        hub.open("other")


@pytest.mark.parametrize(("fault", "where"), [("empty", ".tar"), ("short", "/tree/"), ("stall", "/tree/")])
def test_the_hub_may_fail_too(hub, monkeypatch, fault, where):
    monkeypatch.setattr(remote, "_DEADLINE_SECONDS", 1)
    faults = fail(hub, [fault], where)
    read_in_each_way(hub.open())
    assert list(faults) == []


@pytest.mark.parametrize("cache", ["simplecache", "blockcache"])
def test_a_cache_may_stand_before_the_server(server, tmp_path, cache):
    store = featshard.open(f"{cache}::{server.url}", {cache: {"cache_storage": str(tmp_path)}})
    assert_same([store["u25"]], [LOCAL["u25"]])
