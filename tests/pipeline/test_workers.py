"""A job in several processes, and jobs that take turns on a card."""

import os
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import soundfile
from helpers import RATE, assert_tidy, contents, is_alive, speech, wait_until

from featshard.extraction import capacity, gpus

# The first process holds its first shard until another has begun, so that each has some to do.
WHO = """
import os, pathlib, time

class Who:
    sample_rate = 16000

    def __call__(self, waves):
        here = pathlib.Path(__file__).parent
        calls = here / f"pid-{os.getpid()}"
        with calls.open("a") as file:
            file.write("." * len(waves))
        if calls.stat().st_size > 4:
            for _ in range(600):
                time.sleep(0.1 * (len(list(here.glob("pid-*"))) < 2))
        if any(len(wave) == 4321 for wave in waves):
            if (here / "greedy").exists() and not (here / "failed").exists():
                (here / "failed").touch()
                raise MemoryError
            (here / "held").write_text(str(os.getpid()))
            while (here / "shut").exists():
                time.sleep(0.1)
        return [wave[:4000] for wave in waves]
"""


@pytest.fixture
def one_job(project):
    project.add(24).config |= {"shards_per_job": 6}
    project.config["features"]["who"] = {"extractor": "who:Who", "batch_seconds": 0.01}
    (project.folder / "who.py").write_text(WHO)
    soundfile.write(project.audio(21), speech(1)[:4321], RATE)
    project.save()
    return project


def processes(project):
    return [int(path.name[4:]) for path in project.folder.glob("pid-*")]


@pytest.mark.slow
def test_two_processes_store_the_bytes_of_one_and_lack_of_memory_falls_back_to_one(one_job):
    (one_job.folder / "greedy").touch()
    result = one_job.run("--cores", "2")
    assert (result.jobs["extract"], len(processes(one_job))) == (1, 2)
    assert (one_job.folder / "failed").exists()
    assert_tidy(one_job)
    shared = contents(one_job.store_path)
    one_job.config["output"] = "alone"
    assert contents(one_job.build().path) == shared


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["the holder", "the first process"])
def test_a_killed_process_ends_its_job_and_leaves_no_other(one_job, victim):
    (one_job.folder / "shut").touch()
    run = one_job.start("run", "config.yaml", "--cores", "2")
    holder = int(wait_until(lambda: (held := one_job.folder / "held").exists() and held.read_text()))
    wait_until(lambda: len(one_job.tars()) >= 8)
    first, second = sorted(processes(one_job))
    os.kill(second if victim == "the holder" and holder == second else first, signal.SIGKILL)
    text = run.communicate(timeout=120)[0]
    assert run.returncode and "train/who/000005" in text and "was killed" in text, text
    wait_until(lambda: not is_alive(first) and not is_alive(second), 10)

    (one_job.folder / "shut").unlink()
    finished = one_job.tars()
    one_job.build()
    assert finished.items() <= one_job.tars().items() and len(one_job.open()) == 24


def test_processes_stay_within_the_memory_of_their_job(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1 << 40))
    monkeypatch.setattr(capacity, "_cgroup_limits", list)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    counts = [capacity.processes_in_memory(os.cpu_count(), int(peak * share)) for share in (0.5, 2.5, 3.5)]
    assert counts == [1, 1, 2]


def test_one_job_loads_while_another_has_the_card_and_a_third_waits(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    first, second, third = (gpus.Turn(["7"], tmp_path) for _ in range(3))
    assert first.queue() and os.environ["CUDA_VISIBLE_DEVICES"] == "7"
    reached = {name: threading.Event() for name in ("loading", "computing")}

    def next_job():
        assert not second.queue()
        reached["loading"].set()
        second.wait()
        reached["computing"].set()

    with ThreadPoolExecutor(2) as pool:
        running = pool.submit(next_job)
        assert not reached["loading"].wait(0.3)  # until the card shows how much the first one takes
        first.admit_next()
        assert reached["loading"].wait(30) and not reached["computing"].wait(0.1)
        last = pool.submit(third.queue)
        first.close()
        running.result(30)
        assert not last.done()
        second.close()
        last.result(30)
    third.close()


def test_jobs_take_a_free_card_before_they_queue_for_a_busy_one(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    turns = [gpus.Turn(["0", "1", "2"], tmp_path) for _ in range(3)]
    for turn in turns:
        assert turn.queue()
        turn.admit_next()
    assert [turn.gpu for turn in turns] == ["0", "1", "2"]
    for turn in turns:
        turn.close()
