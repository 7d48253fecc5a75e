"""Locks on file systems that have only some kinds."""

import errno
import fcntl
import subprocess
import sys

import pytest

from featshard import FeatshardError
from featshard.runs import lock

HOLD = "{}\nprint(flush=True)\nimport sys; sys.stdin.read()"


@pytest.fixture
def holding(tmp_path):
    """Return a function that runs code in a process, which then stays until the test ends."""
    processes = []

    def start(code):
        command = [sys.executable, "-c", HOLD.format(code)]
        processes.append(
            subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        return processes[-1], processes[-1].stdout.readline().decode().strip()

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_a_second_login_node_is_refused_where_flock_is_local(tmp_path, holding, monkeypatch):
    first, _ = holding("import pathlib, featshard.runs.lock as lock; lock.acquire(pathlib.Path('out'))")
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    assert lock.is_held(tmp_path / "out")
    with pytest.raises(FeatshardError, match=rf"another run \(process {first.pid} "):
        lock.acquire(tmp_path / "out")
    first.kill()
    first.wait()
    assert not lock.is_held(tmp_path / "out")


def test_a_run_of_the_first_release_is_respected(tmp_path, holding):
    (tmp_path / ".featshard").mkdir()
    holding("import fcntl; file = open('.featshard/lock', 'w'); fcntl.flock(file, fcntl.LOCK_EX)")
    with pytest.raises(FeatshardError, match="another run"):
        lock.acquire(tmp_path)


def test_the_holder_may_ask_and_be_refused_without_losing_its_lock(tmp_path, holding):
    (tmp_path / "alias").symlink_to(tmp_path)
    lock.acquire(tmp_path)
    assert lock.is_held(tmp_path / "alias")
    with pytest.raises(FeatshardError, match="another run"):
        lock.acquire(tmp_path / "alias")
    _, seen = holding("import pathlib, featshard.runs.lock as lock; print(lock.is_held(pathlib.Path()))")
    lock.release(tmp_path)
    assert (seen, lock.is_held(tmp_path)) == ("True", False)


def test_without_any_locks_a_run_warns_and_its_jobs_still_share_the_gpus(
    tmp_path, holding, monkeypatch, capsys
):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(fcntl, "lockf", unsupported)
    lock.acquire(tmp_path)
    lock.release(tmp_path)
    assert "cannot be locked (Function not implemented)" in capsys.readouterr().err

    code = "import fcntl, pathlib, featshard.extraction.gpus as gpus; del fcntl.flock, fcntl.lockf\n"
    code += (
        "turn = gpus.Turn(['3', '5'], pathlib.Path.cwd()); turn.queue(); turn.admit_next(); print(turn.gpu)"
    )
    (first, one), (_, other) = holding(code), holding(code)
    first.kill()
    assert (one, other, holding(code)[1]) == ("3", "5", "3")
