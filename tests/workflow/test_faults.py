"""Bad audio, kills, full disks and rival runs, through real Snakemake."""

import glob
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import soundfile
import torch
from helpers import RATE, Gate, Project, assert_tidy, contents, is_alive, loaded, speech, wait_until
from hypothesis import given
from hypothesis import strategies as st

from featshard import FeatshardError
from featshard.features.engine import batches

TEXT_FEATURE = """
class Bytes:
    reads = "text"
    def __call__(self, texts):
        return [list(text.encode()) for text in texts]

class Picky:
    sample_rate, min_samples = 16000, 2000
    def __call__(self, waves):
        return [wave[:2] for wave in waves]
"""


def spoil(project):
    """Spoil four files of shard 1, and return each item's cause."""
    project.audio(4).write_bytes(random.Random(0).randbytes(5000))
    os.truncate(project.audio(5), project.audio(5).stat().st_size // 2)
    project.audio(6).write_bytes(b"")
    soundfile.write(project.audio(7), speech(0.01), RATE)
    return {"u4": "corrupt", "u5": "truncated", "u6": "empty", "u7": "too short"}


def test_bad_audio_fails_its_shard_alone_until_it_is_repaired(project):
    project.add(12).config["shards_per_job"] = 3
    intact = contents(project.folder / "audio")
    causes = spoil(project)
    result = project.run(ok=False)
    assert result.written == {"train/fbank/0", "train/fbank/2"}
    ending = result.text.rpartition("train/fbank/000001 failed")[2].splitlines()
    for item, cause in causes.items():
        assert any(f"'{item}'" in line and f"{item[1]}.flac" in line and cause in line for line in ending)
    assert not (project.store_path / "dataset.yaml").exists()

    states = project.status()["features"]["fbank"]
    assert (states["done"], states["failed"][0]["items"]) == ([0, 2], list(causes))
    assert "too short" in Path(states["failed"][0]["log"]).read_text()
    assert "2 done (shards #0, 2), 1 failed (shard #1)" in project.command("status", "config.yaml").text

    for number in range(4, 8):
        project.audio(number).write_bytes(intact[f"{number}.flac"])
    assert project.run().written == {"train/fbank/1"}
    assert len(project.open()) == 12
    assert_tidy(project)


def test_skipped_items_leave_every_feature_and_return_when_repaired(project):
    (project.folder / "own.py").write_text(TEXT_FEATURE)
    project.add(12).config |= {"on_error": "skip"}
    project.config["features"] |= {"words": {"extractor": "own:Bytes"}, "picky": {"extractor": "own:Picky"}}
    causes = spoil(project) | {"u9": "too short"}
    soundfile.write(project.audio(9), speech(0.1), RATE)  # enough for all features but one
    with pytest.raises(FeatshardError, match=r"5 of 12 items were skipped; the limit is 10\.0%"):
        project.build()
    assert not (project.store_path / "dataset.yaml").exists()

    project.config["max_skipped"] = 0.5
    result = project.run()
    assert "5 skipped items" in result.text
    assert result.written == {"train/fbank/2", "train/words/2"}  # packed again, without u9
    listed = json.loads((project.store_path / "validation.json").read_text())["skipped"]
    assert [causes[skip["id"]] in skip["cause"] for skip in listed] == [True] * 5
    assert [item["id"] for item in project.open()] == ["u0", "u1", "u2", "u3", "u8", "u10", "u11"]
    for feature in project.config["features"]:  # no tar is left of the shard that lost all its items
        names = [
            subprocess.check_output(["tar", "tf", tar], text=True)
            for tar in sorted(project.store_path.glob(f"{feature}/*.tar"))
        ]
        assert [listing.count(".json") for listing in names] == [4, 3]
    assert project.plan() == {}

    project.rows[8]["text"] = "fixed"
    assert project.plan() == {"fbank/2": "repack", "picky/2": "repack", "words/2": "extract"}
    project.build()
    soundfile.write(project.audio(5), speech(1), RATE)
    project.config["check_audio"] = False
    assert project.run().written == {"train/fbank/1", "train/words/1", "train/picky/1"}
    assert bytes(project.open()["u5"]["words"].astype("uint8")) == b"this is item 5"
    del project.config["features"]["picky"]
    assert "u9" in project.build()


def test_an_unmounted_corpus_does_not_empty_a_store_that_skips(project):
    project.add(8).config["on_error"] = "skip"
    project.build()
    before = contents(project.store_path)
    shutil.rmtree(project.folder / "audio")
    with pytest.raises(FeatshardError, match="does not exist"):
        project.build()
    assert contents(project.store_path) == before


def test_a_job_killed_mid_write_is_redone_alone(project):
    gate = Gate(project)
    run = project.start("run", "config.yaml", "--cores", "2")
    pid = gate.reached()
    assert list(project.store_path.glob("slow/.partial-*/*")), "the job should be writing"
    assert project.status()["features"]["slow"]["running"] == [1]
    assert "slow/1" not in project.tars()
    os.kill(pid, signal.SIGKILL)
    assert "train/slow/000001 failed" in run.communicate()[0]
    assert run.returncode
    assert set(contents(project.store_path)) == {"manifest.sqlite", "slow/000000.tar", "slow/000002.tar"}
    assert "was killed" in project.status()["features"]["slow"]["failed"][0]["cause"]
    assert project.run().written == {"train/slow/1"}
    assert_tidy(project)


def test_a_second_run_refuses_and_the_orphan_of_a_killed_one_does_no_harm(project, tmp_path_factory):
    gate = Gate(project)
    first = project.start("run", "config.yaml", "--cores", "2", stdout=subprocess.DEVNULL)
    orphan = gate.reached()
    elsewhere = [
        "--directory",
        tmp_path_factory.mktemp("elsewhere"),
        "--config",
        f"output={project.folder}/results",
    ]
    refused = project.run(*elsewhere, ok=False)
    assert f"another run (process {first.pid} " in refused.text
    assert is_alive(orphan)

    first.kill()
    first.wait()
    assert project.status()["features"]["slow"]["running"] == [1]
    project.rows[5]["text"] = "newer than what the orphan knows"
    assert "slow: " in project.run("-n").text
    assert "train/slow/1" in project.run().written
    finished = contents(project.store_path)
    gate.release()
    wait_until(lambda: not is_alive(orphan))
    assert contents(project.store_path) == finished
    assert project.open()["u5"]["text"] == project.rows[5]["text"]
    assert_tidy(project)


def test_a_full_disk_is_named_and_finished_shards_stay(project, small_disk):
    project.add(12, seconds=3).config["output"] = "disk"  # tars of 390 kB on a disk of 1 MB
    result = project.run("--cores", "1", ok=False)
    assert "the disk or quota is full" in result.text.rpartition(" failed:")[2]
    assert "out of memory" not in result.text
    kept = project.tars()
    assert len(kept) == 2
    small_disk.remount("size=4m")
    assert len(project.run().written) == 1
    assert project.tars().items() > kept.items()


def test_when_the_quota_of_files_runs_out_the_cause_comes_last(small_disk):
    project = Project(small_disk.path).add(8, seconds=0.1)
    project.save()
    inodes = os.statvfs(small_disk.path)
    small_disk.remount(f"nr_inodes={inodes.f_files - inodes.f_ffree + 38}")
    assert "the disk or quota is full" in project.run(ok=False).text.splitlines()[-1]
    small_disk.remount("nr_inodes=1000")
    project.run()
    assert_tidy(project)


def test_runs_killed_at_each_stage_end_in_the_same_bytes(project):
    project.add(8).config["features"]["ceps"] = {"extractor": "mfcc", "shards_per_job": 2}
    project.config["output"] = "undisturbed"
    expected = contents(project.build().path)

    project.config["output"] = "results"
    project.save()

    def found(sign):  # unlike pathlib's, this glob bears with folders that vanish
        return set(glob.glob(sign, root_dir=project.store_path.parent))  # noqa: PTH207

    for sign, kill in [
        (".featshard/run-*", os.killpg),  # it plans
        (".featshard/run-*/notes/*.json", os.kill),  # a job has begun, and lives on beside the next run
        (".featshard/run-*/sources/train/validate.log", os.kill),
        (".featshard/run-*/sources/train/index.log", os.killpg),
    ]:
        earlier = found(sign)
        run = project.start(
            "run", "config.yaml", "--cores", "2", start_new_session=True, stdout=subprocess.DEVNULL
        )
        wait_until(lambda sign=sign, earlier=earlier: found(sign) - earlier, 300)
        kill(run.pid, signal.SIGKILL)
        assert run.wait() == -signal.SIGKILL
    project.run()
    assert contents(project.store_path) == expected
    assert_tidy(project)


@given(st.lists(st.floats(0.01, 50), max_size=40), st.floats(1, 100), st.booleans())
def test_batches_hold_each_item_once_within_the_budget(lengths, budget, padded):
    def cost(places):
        return len(places) * max(lengths[p] for p in places) if padded else sum(lengths[p] for p in places)

    made = list(batches(lengths, budget, padded))
    assert sorted(place for batch in made for place in batch) == list(range(len(lengths)))
    assert all(len(batch) == 1 or cost(batch) <= budget + 1e-6 for batch in made)
    assert all(cost([*batch, following[0]]) > budget for batch, following in itertools.pairwise(made))


@pytest.mark.parametrize("hoard", ["numpy.empty(1 << 58)", "torch.empty(1 << 58)", "mmap.mmap(-1, 1 << 60)"])
def test_memory_that_the_host_refuses_is_named_as_such(project, hoard):
    """Under a limit on address space, a job is not killed. Slurm's retry looks for these words."""
    name = hoard.partition(".")[0]
    code = f"import {name}\nclass Own:\n    sample_rate = 16000\n    def __call__(self, waves): {hoard}"
    (project.folder / f"by_{name}.py").write_text(code)
    project.add(1).config["features"] = {"own": {"extractor": f"by_{name}:Own"}}
    with pytest.raises(FeatshardError, match="the job ran out of memory"):
        project.build()


def test_a_batch_that_exhausts_the_gpu_is_split(tiny):
    engine, waves = loaded(extractor="ssl", model=tiny("wavlm")), [speech(1 + n / 10, n) for n in range(7)]
    names = list("abcdefg")
    expected, start, sizes = engine.compute(waves, names), engine.extractor.start, []

    def scarce(batch):
        sizes.append(len(batch))
        if sum(map(len, batch)) > 3.5 * RATE:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return start(batch)

    engine.extractor.start = scarce
    for found, whole in zip(engine.compute(waves, names), expected, strict=True):
        assert found == pytest.approx(whole, abs=1e-4)
    assert (sizes[0], engine.batch_seconds < 3.5) == (7, True)
    with pytest.raises(FeatshardError, match=r"'long'.*does not fit.*window_seconds"):
        engine.compute([speech(4)], ["long"])
