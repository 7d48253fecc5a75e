"""Runs docs/raw.md as a reader would, and `init` on raw recordings."""

import re
import shlex

import numpy as np
import pytest
import soundfile
import yaml
from helpers import RATE, ROOT, fetched
from raw_references import CTC, WHISPER

import featshard
from featshard.cli import init

BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/raw.md").read_text(), re.S | re.M)


@pytest.mark.slow
def test_the_tutorial_goes_from_recordings_to_a_batch(project, monkeypatch):
    fetched(WHISPER), fetched(CTC)
    (project.folder / "example").symlink_to(ROOT / "example")
    monkeypatch.chdir(project.folder)
    said, names = "", {}
    for language, block in BLOCKS:
        if language == "yaml":
            (project.folder / "raw.yaml").write_text(block)
        elif language == "sh":
            said += project.command(*shlex.split(block)[1:]).text
        else:
            exec(block, names)
    pieces, store, batch = featshard.open("results/raw/talks-speech"), names["store"], names["batch"]
    assert "is left out" in said and len(pieces) == 4
    assert [item["id"] for item in store] == [item["id"] for item in pieces][:3]
    assert "opens his shop" in store[0]["text"]
    assert batch["fbank"].shape[::2] == (3, 80)
    for text, times in zip(batch["text"], batch["times"], strict=True):
        assert [mark["label"] for mark in times] == text.split()


def written(folder, seconds, preset, text=None):
    (folder / "talks").mkdir()
    soundfile.write(folder / "talks/a.flac", np.zeros(seconds * RATE), RATE)
    if text:
        (folder / "talks/a.txt").write_text(text)
    said = init.write_config(folder / "talks", folder / "c.yaml", preset, None, False)
    return said, yaml.safe_load((folder / "c.yaml").read_text())


def test_the_preset_is_the_tutorials_flow(tmp_path):
    _, config = written(tmp_path, 1, "raw")
    config["sources"]["talks-speech"]["path"] = "talks"
    config["features"]["words"] |= {"model": WHISPER}
    del config["features"]["words"]["precision"]
    expected = yaml.safe_load(dict(BLOCKS)["yaml"])
    assert (config["sources"], config["features"]) == (expected["sources"], expected["features"])


@pytest.mark.parametrize(
    ("seconds", "preset", "text", "advice"),
    [
        (90, "asr", None, ["cuts, transcribes"]),
        (20, "asr", None, []),
        (90, "asr", "a chapter", []),
        (90, "raw", None, []),
        (90, "raw", "a chapter", ["transcribes anew"]),
    ],
)
def test_init_suggests_the_preset_for_long_audio_with_no_text(tmp_path, seconds, preset, text, advice):
    said, _ = written(tmp_path, seconds, preset, text)
    assert re.findall(r"`--preset raw` (\w+,? \w+)", said) == advice
