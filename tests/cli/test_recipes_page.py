"""Runs docs/recipes.md from top to bottom."""

import re
import shlex

import numpy as np
import pytest
import yaml
from helpers import ROOT, fetched

import featshard
from featshard import config
from featshard.runs import direct


@pytest.mark.slow
def test_each_recipe_does_what_it_says(project, monkeypatch):
    fetched("facebook/wav2vec2-base-960h")
    (project.folder / "example").symlink_to(ROOT / "example")
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", project.folder / "cache")
    names = {}
    page = (ROOT / "docs/recipes.md").read_text()
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.S | re.M):
        if language == "yaml":
            direct.build(config.parse(yaml.safe_load(block)))
        elif language == "sh":
            for line in block.splitlines():
                project.command(*shlex.split(line)[1:])
        else:
            exec(block, names)

    def column(source, name="id"):
        return [item[name] for item in featshard.open(f"results/{source}")]

    assert sorted(column("train") + column("dev")) == column("all")
    assert set(column("train", "speaker")).isdisjoint(column("dev", "speaker"))
    scores = dict(zip(column("scored"), column("scored", "mos"), strict=True))
    assert column("clean") == [name for name, score in scores.items() if score >= 3] != list(scores)
    assert (
        " ".join(column("lines", "text")) == " ".join(column("heard", "words")) and len(column("lines")) > 2
    )
    assert max(column("lines", "duration")) <= 1.5 and max(column("speech", "duration")) <= 2
    assert column("noisy") == [name + end for name in column("dev") for end in ("", "-aug1")]
    assert featshard.open("results/more").features == ("mfcc", "fbank", "audio")
    assert column("both") == column("train") + column("noisy")
    low, high = np.sort(
        [featshard.open(f"results/{s}").statistics("fbank")[0] for s in ("train", "noisy")], 0
    )
    assert (low <= names["mean"]).all() and (names["mean"] <= high).all()
    assert [item["id"] for item in featshard.open("published/train")] == column("train")
    assert list(names["dataset"]["train"]["id"]) == column("train")
