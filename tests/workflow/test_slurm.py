"""Against a real Slurm, which `.ci/run` starts. The asserts are on what Slurm itself recorded."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile
from helpers import RATE, ROOT, Gate, assert_tidy, is_alive, speech, wait_until

from featshard.runs.slurm_queue import SlurmJob
from featshard.workflow.slurm import requests

pytestmark = pytest.mark.xdist_group("slurm")  # in turn: a held job would block another test's in the queue
on_slurm = pytest.mark.skipif(
    not os.environ.get("FEATSHARD_TEST_SLURM"),
    reason="needs the Slurm that .ci/run starts; see docs/contributing.md",
)
QUICK = ["--profile", "slurm", "--seconds-between-status-checks", "1"]
MANY = 34  # items: the plan compares fewer itself
SMALL = [*QUICK, "--set-threads", "extract=1"]
# An item's length in samples chooses how the first tries of its job end.
FATES = """
import os, pathlib, subprocess, time

TRIES = {4000: ["cancel", "kill"], 4001: ["time out"], 4002: ["hoard", "fail to allocate"]}

class Fated:
    sample_rate = 16000

    def __call__(self, waves):
        length, job = len(waves[0]), os.environ["SLURM_JOB_ID"]
        for fate in TRIES.get(length, ["wait"]):
            if not (met := pathlib.Path(f"met-{length}-{fate}")).exists():
                met.touch()
                if fate == "cancel":
                    subprocess.run(["scancel", job])
                elif fate == "kill":
                    os.kill(os.getpid(), 9)
                elif fate == "time out":
                    subprocess.run(["scontrol", "update", f"JobId={job}", "EndTime=now+1"])
                elif fate == "hoard":
                    hoard = b"x" * 700_000_000
                elif fate == "fail to allocate":
                    bytearray(1 << 60)
                time.sleep(300)
        return [wave[:2] for wave in waves]
"""


def give_fates(project, *fates):
    project.add(len(fates)).config |= {"shard_size": 1, "features": {"fated": {"extractor": "fates:Fated"}}}
    (project.folder / "fates.py").write_text(FATES)
    for number, fate in enumerate(fates):
        soundfile.write(project.audio(number), speech(1)[:fate], RATE)
    project.save()


def in_queue(project):
    """Return the name and state of each of the project's jobs in the queue, by id."""
    rows = [line.split("|") for line in slurm("squeue", "-h", "-o", "%Z|%i|%j|%T").splitlines()]
    return {id: (name, state) for folder, id, name, state in rows if folder == str(project.folder)}


def queued(project):
    return sorted(in_queue(project).values())


def slurm(*command):
    return subprocess.check_output(command, text=True)


def recorded(project):
    """Return Slurm's records of the project's jobs, oldest first."""
    fields = ["JobID", "WorkDir", "JobName", "Comment", "Partition", "ReqTRES", "Timelimit", "State"]
    text = slurm("sacct", "-X", "-P", "-n", "-o", ",".join(fields))
    rows = [dict(zip(fields, line.split("|"), strict=True)) for line in text.splitlines()]
    return [row for row in rows if row["WorkDir"] == str(project.folder)]


def settled(project):
    """Return the records once accounting, which lags, has seen each job end."""
    wait_until(lambda: all(job["State"] not in ("RUNNING", "PENDING") for job in recorded(project)))
    return recorded(project)


def jobs_of_shard(project, shard):
    return [job for job in settled(project) if job["Comment"].endswith(f"_{shard:06d}")]


def spy_on_sbatch(project):
    """Return a function that lists the exit codes of sbatch."""
    spy, calls = project.folder / "bin/sbatch", project.folder / "calls"
    spy.parent.mkdir()
    spy.write_text(f'#!/bin/sh\n{shutil.which("sbatch")} "$@"\ncode=$?\necho $code >> {calls}\nexit $code\n')
    spy.chmod(0o755)
    calls.touch()
    project.environment["PATH"] = f"{spy.parent}:{os.environ['PATH']}"
    return lambda: list(map(int, calls.read_text().split()))


@on_slurm
def test_the_profile_asks_for_gpus_only_where_they_help(project, tiny):
    for name in ("workflow", "profiles", "slurm", "envs"):
        shutil.copytree(ROOT / name, project.folder / name)
    shutil.copy(ROOT / "Snakefile", project.folder)
    project.add(MANY).config |= {"shard_size": MANY // 2, "shards_per_job": 2}
    project.config["features"] |= {"wavlm": {"extractor": "ssl", "model": tiny("wavlm")}, "mfcc": "mfcc"}
    (project.folder / "config").mkdir()
    project.save().rename(project.folder / "config/config.yaml")
    snakemake = Path(sys.executable).with_name("snakemake")
    profile = project.folder / "slurm/config.yaml"
    profile.write_text(profile.read_text().replace("# gpu_model:", "gpu_model:"))
    done = subprocess.run([snakemake, *QUICK], cwd=project.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "finds none, so it ran on CPU" in done.stderr  # the test cluster's GPUs are stand-ins

    cpu, gpu = sorted(settled(project), key=lambda job: job["Partition"])
    assert [(job["JobName"], job["Partition"], job["Timelimit"], job["State"]) for job in (cpu, gpu)] == [
        ("train.extract.fbank.000000", "cpu", "01:00:00", "COMPLETED"),
        ("train.extract_gpu.wavlm.000000", "gpu", "00:30:00", "COMPLETED"),
    ]
    assert cpu["ReqTRES"] == "billing=4,cpu=4,mem=8000M,node=1"
    assert gpu["ReqTRES"] == "billing=8,cpu=8,gres/gpu:a100-80gb=1,gres/gpu=1,mem=24000M,node=1"
    steps = slurm("sacct", "-j", gpu["JobID"], "-P", "-n", "-o", "JobID,NTasks").split()
    assert steps[2:] == [f"{gpu['JobID']}.0|1"]  # with several threads, it still runs once
    assert project.open()["u7"]["wavlm"].shape[1] == 32
    assert_tidy(project)

    for number in range(MANY):  # as after `cp -r`
        os.utime(project.audio(number), (1e9, 1e9))
    tars = project.tars()
    assert (project.run(*QUICK).written, project.tars()) == (set(), tars)
    (again,) = settled(project)[2:]
    assert (again["JobName"], "gpu" in again["ReqTRES"]) == ("train.compare.fbank.000000c", False)


@on_slurm
def test_the_fit_gets_the_gpu_partition_and_labels_from_tars_do_not(project):
    (project.folder / "mine.py").write_text(
        "class Frames:\n    sample_rate, prefers_gpu = 16000, True\n"
        "    def __call__(self, waves):\n        return [wave[:4000].reshape(-1, 4) for wave in waves]\n"
    )
    units = {"extractor": "kmeans", "from": "frames", "clusters": 3}
    project.add(2).config["features"] = {"frames": "mine:Frames", "units": units}
    project.run(*QUICK)
    assert [(job["JobName"], job["Partition"], "gpu" in job["ReqTRES"]) for job in settled(project)] == [
        ("train.extract_gpu.frames.000000", "gpu", True),
        ("train.fit_gpu.units", "gpu", True),
        ("train.extract.units.000000", "cpu", False),
    ]
    assert set(project.open()[0]["units"][:, 0]) == {0, 1, 2}


@on_slurm
def test_only_other_audio_goes_on_from_its_comparison_and_a_full_queue_is_waited_out(project):
    project.add(MANY).config["shard_size"] = MANY // 2
    project.build()
    for number in range(MANY):
        os.utime(project.audio(number), (1e9, 1e9))
    soundfile.write(project.audio(MANY - 1), speech(1, seed=99), RATE)
    exit_codes = spy_on_sbatch(project)
    result = project.run(*SMALL, "--retries", "0", "--default-resources", "slurm_partition=single")
    assert (result.written, any(exit_codes())) == ({"train/fbank/1"}, True)
    names = sorted(job["JobName"].removeprefix("train.") for job in settled(project))
    assert names == ["compare.fbank.000000c", "compare.fbank.000001c", "extract.fbank.000001"]
    assert project.plan() == {}


@on_slurm
def test_a_retry_asks_for_more_of_only_what_ran_out_and_bad_audio_gets_none(project):
    give_fates(project, 4000, 4001, 4002, 4003)
    project.audio(3).write_bytes(b"not audio" * 99)
    # As in version 0.1's profile, `attempt` would raise the memory at every retry.
    resources = ["slurm_partition=short", "mem_mb=600 * attempt", "runtime=60"]
    result = project.run(*SMALL, "--default-resources", *resources, ok=False)

    def tries(shard):
        jobs = jobs_of_shard(project, shard)
        return [(j["State"].split()[0], re.search(r"mem=(\d+)", j["ReqTRES"])[1]) for j in jobs]

    assert [tries(shard) for shard in range(4)] == [
        [("CANCELLED", "600"), ("FAILED", "600"), ("COMPLETED", "600")],
        [("TIMEOUT", "600"), ("COMPLETED", "600")],
        [("FAILED", "600"), ("FAILED", "1200"), ("CANCELLED", "1800"), ("COMPLETED", "1200")],  # 1500 at most
        [("FAILED", "600")],
    ]
    limits = [jobs_of_shard(project, shard)[-1]["Timelimit"] for shard in range(3)]
    assert limits == ["01:00:00", "01:30:00", "01:00:00"]  # twice, but for the partition's limit
    assert "train.extract.fated.000002 ran out of memory with `mem_mb` at 600" in result.text
    assert re.search("000002 may not ask for more .*QOSMaxMemoryPerJob", result.text)
    assert "'u3'" in result.text.rpartition("featshard: the run failed")[2]
    assert requests.ceilings(SlurmJob("", "1", "", "gpu"), 8) == {"mem_mb": 32000, "mem_mb_per_cpu": 4000}


@on_slurm
def test_preemption_leaves_one_live_job_and_spends_no_retry(project):
    give_fates(project, 4004, 4005, 4006)
    partition = "extract:slurm_partition=['spot', 'scavenge', 'grace'][int(wildcards.job)]"
    run = project.start("run", "config.yaml", *SMALL, "--retries", "0", "--set-resources", partition)
    wait_until(lambda: len(list(project.folder.glob("met-*"))) == 3, 300)
    slurm("sbatch", "-p", "urgent", "-c", "8", "-o", "/dev/null", "-D", "/", "--wrap", "true")

    wait_until(lambda: sum(job["Partition"] == "scavenge" for job in recorded(project)) == 2)
    (requeued,) = [job for job in recorded(project) if job["Partition"] == "spot"]
    assert requeued["State"] == "PREEMPTED"  # so says accounting, for two minutes
    states = project.status()["features"]["fated"]
    assert (0 in states["waiting"], states["failed"]) == (True, [])
    assert queued(project).count(("train.extract.fated.000000", "PENDING")) == 1
    slurm("scontrol", "update", f"JobId={requeued['JobID']}", "StartTime=now")
    text = run.communicate(timeout=300)[0]
    assert run.returncode == 0, text
    assert [job["JobID"] for job in jobs_of_shard(project, 0)] == [requeued["JobID"]]
    assert [job["State"] for job in jobs_of_shard(project, 1)] == ["PREEMPTED", "COMPLETED"]
    warned = [job["State"] for job in jobs_of_shard(project, 2)]  # it ended within its grace time
    assert warned[0] in ("FAILED", "PREEMPTED") and warned[1:] == ["COMPLETED"]
    assert_tidy(project)


@on_slurm
def test_no_job_outlives_its_run_by_more_than_the_next(project):
    gate = Gate(project, items=8)
    names = [f"train.extract.slow.00000{shard}" for shard in (0, 1)]
    later = "extract:slurm_extra='--begin=now+1hour' if wildcards.job == '000000' else ''"
    run = project.start("run", "config.yaml", *SMALL, "--set-resources", later, stdout=subprocess.DEVNULL)
    orphan = gate.reached()
    run.kill()
    run.wait()
    assert queued(project) == [(names[0], "PENDING"), (names[1], "RUNNING")]
    report = json.loads(project.command("status", "config.yaml", "--json").text)
    states = report["sources"]["train"]["features"]["slow"]
    assert (report["running"], report["in_slurm"]) == (False, 2)
    assert (states["waiting"], states["running"], states["failed"]) == ([0], [1], [])

    for number in (signal.SIGHUP, signal.SIGTERM):
        earlier = in_queue(project).keys()
        # The plugin would sleep through the next minutes.
        slow = ["--seconds-between-status-checks", "600", "--set-resources", "extract:slurm_extra='--hold'"]
        run = project.start(
            "run", "config.yaml", *SMALL, *slow, preexec_fn=lambda: signal.signal(1, signal.SIG_DFL)
        )
        wait_until(lambda earlier=earlier: len(in_queue(project).keys() - earlier) == 2)
        wait_until(lambda: queued(project) == [(name, "PENDING") for name in names])
        run.send_signal(number)
        text = run.communicate(timeout=100)[0]
        assert ("Cancelled 2 jobs that an earlier run left" in text) == (number == signal.SIGHUP)
        assert (queued(project), "the run was stopped" in text.splitlines()[-1]) == ([], True)
    assert not is_alive(orphan)


@on_slurm
@pytest.mark.parametrize(
    ("settings", "words", "advice"),
    [
        (["slurm_partition=gpus"], "invalid partition specified: gpus", "`slurm_partition` (now gpus)"),
        (["slurm_account=nobody"], "account nobody appears to be invalid", "`slurm_account` (now nobody)"),
        (["mem_mb=64000"], "Memory specification can not be satisfied", "`mem_mb` (now 64000)"),
        (["slurm_partition=short", "runtime=200"], "PartitionTimeLimit", "`runtime` (now 200)"),
    ],
)
def test_a_wrong_setting_stops_the_run_at_once_and_is_named_last(project, settings, words, advice):
    exit_codes = spy_on_sbatch(project.add(12))
    lines = project.run(*SMALL, "--default-resources", *settings, ok=False).text.splitlines()
    assert words in "\n".join(lines[-4:]) and advice in lines[-1] and len(lines) < 70
    is_accepted = words == "PartitionTimeLimit"  # and then waits for ever
    assert len(exit_codes()) <= (3 if is_accepted else 1)
    assert queued(project) == []


@on_slurm
def test_a_gpu_can_be_asked_for_as_gres_and_device_cuda_never_falls_back(project):
    project.add(2).config["features"]["fbank"]["device"] = "cuda"
    gres = ["--set-threads", "extract_gpu=2", "--set-resources", "extract_gpu:gres=gpu:v100:1"]
    result = project.run(*QUICK, "--retries", "0", *gres, ok=False)
    assert "was given a GPU, but PyTorch" in result.text
    assert ["gres/gpu:v100=1,gres/gpu=1," in job["ReqTRES"] for job in recorded(project)] == [True]
    (log,) = project.folder.glob("results/.featshard/run-*/sources/train/extract_gpu/fbank/000000.log")
    assert "CUDA_VISIBLE_DEVICES=1\n" in log.read_text()  # the node's v100
    assert project.tars() == {}


@on_slurm
def test_a_labs_profile_gets_our_resources_and_can_submit_every_step(project):
    (project.folder / "lab").mkdir()
    (project.folder / "lab/config.yaml").write_text(
        "executor: slurm\njobs: 10\nseconds-between-status-checks: 1\nconfig: {submit_all: true}\n"
        "set-resources: {extract_gpu: {slurm_partition: gpu}}\n"
    )
    (project.folder / "mine.py").write_text(
        "class Head:\n    sample_rate, prefers_gpu = 16000, True\n"
        "    def __call__(self, waves):\n        return [wave[:2] for wave in waves]\n"
    )
    project.add(2).config["features"] = {"head": "mine:Head"}
    project.run("--profile", "lab")
    asked = {job["JobName"]: re.search(r"mem=(\d+)", job["ReqTRES"])[1] for job in settled(project)}
    assert asked == {
        "train.manifest": "8000",
        "train.extract_gpu.head.000000": "24000",
        "train.validate": "8000",
        "train.index": "8000",
    }
    assert len(project.open()) == 2
    assert_tidy(project)


@on_slurm
def test_array_jobs_are_refused_before_any_is_submitted(project):
    exit_codes = spy_on_sbatch(project.add(8))
    text = project.run(*SMALL, "--slurm-array-jobs", "all", ok=False).text
    assert "`shards_per_job: auto`" in text.splitlines()[-1] and exit_codes() == []
