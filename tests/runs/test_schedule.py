"""Which jobs a plan becomes, and what `status` makes of their times."""

import os
import sys

import pytest
from finished import logged
from helpers import wait_until

from featshard.cache.timing import Timing, summarise
from featshard.extraction.device_busy import DeviceBusy
from featshard.planning import schedule
from featshard.planning.record import Machine

CLUSTER = Machine(cluster=True, cores=sys.maxsize)


def jobs(project, machine):
    return project.jobs(machine)


@pytest.fixture
def mixed(project):
    project.add(8).config["features"] |= {"mfcc": "mfcc", "model": logged(project, device="cuda")}
    return project


@pytest.fixture
def large(project):
    """A hundred shards of 1,000 seconds."""
    project.add(1, seconds=10)
    project.rows = [{"id": f"u{number}", "audio": "audio/0.flac"} for number in range(10_000)]
    project.config["shard_size"] = 100
    return project


def test_features_share_a_job_by_their_resources(mixed):
    found = [(job.rule, job.features, list(job.shards)) for job in jobs(mixed, CLUSTER)]
    assert found == [
        ("extract", ["fbank", "mfcc"], [0]),
        ("extract", ["fbank", "mfcc"], [1]),
        ("extract_gpu", ["model"], [0]),
        ("extract_gpu", ["model"], [1]),
    ]


def test_auto_keeps_start_up_under_a_tenth_and_the_plan_advises_it(large):
    large.config["features"] = {"model": logged(large)}
    code = large.folder / "logged.py"
    code.write_text(code.read_text() + "    prefers_gpu = True\n")
    large.config["features"]["model"]["device"] = "cuda"
    assert len(jobs(large, CLUSTER)) == 100
    assert "`shards_per_job: auto` makes 1 job of these 100" in large.forecast(CLUSTER)

    large.config["shards_per_job"] = "auto"
    large.config["features"]["model"]["device"] = "cpu"
    life = large.planned(CLUSTER)
    scheduler, found = (
        schedule.Scheduler(life.details["train"], life.config, life.planner.history, CLUSTER),
        jobs(large, CLUSTER),
    )
    assert sorted(number for job in found for number in job.shards) == list(range(100))
    shares = [start / (start + work) for start, work in (scheduler.costs(j) for j in found)]
    assert 0.05 < max(shares) <= 0.1
    assert "advice" not in large.forecast(CLUSTER)


@pytest.mark.parametrize(("gpus", "cores"), [(0, 2), (0, 16), (0, 64), (1, 16), (4, 32)])
def test_auto_keeps_every_gpu_and_core_of_a_local_run_in_use(large, monkeypatch, gpus, cores):
    monkeypatch.setattr(schedule, "local_gpus", lambda: list(map(str, range(gpus))))
    large.config["shards_per_job"] = "auto"
    large.config["features"]["fbank"]["device"] = "cuda" if gpus else "cpu"
    found = jobs(large, Machine(cluster=False, cores=cores))
    assert len(found) % (gpus or cores) == 0
    assert sum(job.threads for job in found[: gpus or cores]) == cores


@pytest.mark.parametrize(
    ("seconds", "bottleneck"),
    [
        ({"model": 90, "decoding": 20, "device": 22}, "launching"),
        ({"model": 30, "decoding": 25, "waiting": 65, "device": 22}, "decoding"),
        ({"model": 30, "writing": 85, "device": 22}, "writing"),
        ({"model": 30, "startup": 70, "device": 22}, "startup"),
        ({"model": 10, "decoding": 40, "device": 90}, "model"),
    ],
)
def test_the_bottleneck_follows_the_devices_own_busy_time(seconds, bottleneck):
    found = summarise([Timing("recipe", audio=1000, wall=100, **seconds)])
    assert (found["bottleneck"], found["device_busy"]) == (bottleneck, seconds["device"] / 100)


@pytest.mark.parametrize("answer", ["100", "[N/A]"])
def test_busy_time_comes_from_the_driver(tmp_path, monkeypatch, answer):
    (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\necho '{answer}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    busy = DeviceBusy("GPU-0")
    wait_until(busy.seconds if answer == "100" else lambda: busy._sampler.poll() is not None)
    busy.close()
    assert (busy.seconds() is None) == (answer != "100")
