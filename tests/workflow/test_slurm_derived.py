"""Sources that are made from stores, on a real Slurm."""

import numpy as np
import pytest
from helpers import assert_tidy
from test_slurm import SMALL, on_slurm, settled

import featshard

pytestmark = pytest.mark.xdist_group("slurm")
SECONDS = """
class Seconds:
    sample_rate = 16000

    def __call__(self, waves):
        return [wave[:1] * 0 + len(wave) / 16000 for wave in waves]
"""


@on_slurm
def test_a_derived_source_is_repacked_and_extended_by_slurm_jobs(project):
    (project.add(6).folder / "mine.py").write_text(SECONDS)
    long = {"from": "train", "where": {"seconds": {"min": 0.6}}, "features": ["seconds", "fbank"]}
    project.config |= {
        "shard_size": 6,
        "sources": {"train": {"path": "train.jsonl", "features": ["seconds"]}, "long": long},
        "features": {"seconds": "mine:Seconds", "fbank": "fbank"},
    }
    project.run(*SMALL)
    store, parent = featshard.open(project.folder / "results/long"), project.open()
    assert [item["id"] for item in store] == [item["id"] for item in parent if item["duration"] >= 0.6]
    for item in store:
        np.testing.assert_array_equal(item["seconds"], parent[item["id"]]["seconds"])
        assert len(item["fbank"]) == (round(item["duration"] * 16000) + 80) // 160
    jobs = settled(project)
    assert {job["State"] for job in jobs} == {"COMPLETED"}
    rules = sorted(job["Comment"].split("_")[1] for job in jobs if "_long" in job["Comment"])
    assert rules == ["extract", "repack"]
    assert_tidy(project)
