"""`init`, progress, `show` and `report`, as a newcomer meets them."""

import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import yaml
from browser import page_after_loading
from helpers import EXAMPLE, RATE, Gate, Project, speech

import featshard
from featshard import config
from featshard.cli import commands, init

MARKUP = '<script>document.title = "run"</script><b id="bold">$\\frac$ & more</b>'


def test_init_describes_a_corpus_and_its_config_runs(project):
    said = project.command("init", EXAMPLE).text
    assert "format librispeech, 24 items, 0.021 hours (75 s), 16000 Hz, mono" in said
    assert "exists" in project.command("init", EXAMPLE, ok=False).text
    result = project.command("run", "config.yaml")
    assert re.search(r"^fbank: 24 of 24 items, [\d,.]+ x real time$", result.text, re.M)
    assert not re.search(r"wildcards:|steps \(|\x1b\[", result.text)
    example = "\n".join(line.strip() for line in result.text.partition("in Python:\n")[2].splitlines()[:3])
    subprocess.run([sys.executable, "-c", example], cwd=project.folder, check=True)


@pytest.mark.parametrize("preset", init.PRESETS)
def test_each_preset_is_a_valid_config_whatever_the_path(tmp_path, preset, capsys):
    corpus = tmp_path / "007 #a: 'b' {c}"
    corpus.mkdir()
    soundfile.write(corpus / "a.wav", speech(1), 8000)
    soundfile.write(corpus / "b.mp3", np.stack([speech(1)] * 2, axis=1), 44_100)
    with pytest.raises(SystemExit, match="0"):
        commands.main(["init", str(corpus), "--preset", preset, "--output", str(tmp_path / "c.yaml")])
    said = capsys.readouterr().out
    assert re.search(r"8000 Hz \(50%\) and 44100 Hz \(50%\), 1 channels \(50%\) and 2 channels", said)
    parsed = config.parse(yaml.safe_load((tmp_path / "c.yaml").read_text()))
    assert [source.path for source in parsed.sources.values() if source.path] == [str(corpus)]
    assert parsed.run.shards_per_job == (1 if preset == "asr" else "auto")
    entries = [name for name, feature in parsed.features.items() if not (feature.part_of or "-vad" in name)]
    assert entries == re.findall(r"^\w+", "\n".join(init.PRESETS[preset][1]), re.M)


def test_on_a_terminal_the_progress_line_is_redrawn(project):
    gate, (screen, terminal) = Gate(project), pty.openpty()
    project.environment["TERM"] = "xterm"
    run = project.start("run", "config.yaml", "--cores", "2", "--set-threads", "extract=1", stdout=terminal)
    os.close(terminal)
    gate.reached()
    seen = ""
    while not re.search(r"\x1b\[2Kslow: (8|9|10|11) of 12 items, [\d,.]+ x real time, [\d.]+ s left", seen):
        seen += os.read(screen, 4096).decode()
    gate.release()
    while "Read it in Python" not in seen:
        seen += os.read(screen, 4096).decode()
    assert (run.wait(), "slow: 12 of 12 items" in seen) == (0, True)
    os.close(screen)


def test_status_names_the_bottleneck_and_the_plan_the_time_left(project):
    code = "import time\nclass Slow:\n    sample_rate = 16000\n    def __call__(self, waves):\n"
    (project.folder / "slow.py").write_text(
        code + "        return [time.sleep(0.05) or [0] for _ in waves]\n"
    )
    project.add(8).config |= {"features": {"slow": "slow:Slow"}, "only": "slow/0"}
    with pytest.raises(featshard.FeatshardError, match="not a finished store"):
        project.build()
    del project.config["only"]
    assert re.search(r"#1: new\).*, [\d.]+ s of job time", project.run("-n").text)
    spent = project.status()["features"]["slow"]["time"]
    assert (spent["bottleneck"], spent["seconds"]["model"] >= 0.2) == ("model", True)
    assert "the bottleneck is model: " in project.command("status", "config.yaml").text


def test_features_of_one_pass_share_its_time_and_its_advice(project):
    (project.folder / "two.py").write_text(
        "import time\nclass Two:\n    sample_rate, returns = 16000, ['a', 'b']\n"
        "    def __call__(self, waves):\n"
        "        return [time.sleep(0.1) or {'a': [0], 'b': [1]} for _ in waves]\n"
    )
    project.add(4).config["features"] = {"two": "two:Two"}
    project.build()
    spent = [feature["time"] for feature in project.status()["features"].values()]
    assert [one["seconds"]["model"] >= 0.2 for one in spent] == [True, True]
    assert project.command("status", "config.yaml").text.count("the bottleneck is") == 1


@pytest.mark.parametrize("command", ["init", "run", "status", "verify", "show", "report", "export"])
def test_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit):
        commands.main([command, "--help"])
    assert f"example: featshard {command} " in capsys.readouterr().out


@pytest.fixture(scope="module")
def varied(tmp_path_factory, tiny):
    project = Project(tmp_path_factory.mktemp("varied")).add(12, seconds=3)
    soundfile.write(project.audio(1), np.zeros(RATE), RATE)
    soundfile.write(project.audio(2), (20 * speech(2)).clip(-1, 1), RATE)
    project.audio(3).write_bytes(b"")
    project.rows[4] |= {"text": MARKUP * 3, "id": "<i>u4</i>"}
    project.config |= {"on_error": "skip"}
    project.config["features"] |= {
        "tokens": {"extractor": "codec", "model": tiny("dac")},
        "states": {"extractor": "ssl", "model": tiny("wavlm"), "layers": [1, 2], "dtype": "float16"},
        "audio": {"extractor": "audio"},
    }
    project.build()
    return project


def test_statistics_equal_a_second_pass_also_after_a_repack(varied, project):
    project.add(6).build()
    del project.rows[1]
    for store, name in [(varied.open(), "fbank"), (varied.open(), "states"), (project.build(), "fbank")]:
        frames = np.concatenate([item[name] for item in store]).astype(np.float64)
        mean, variance = store.statistics(name)
        np.testing.assert_allclose(mean, frames.mean(0), rtol=1e-5, atol=1e-5)
        np.testing.assert_allclose(variance, frames.var(0), rtol=1e-4, atol=1e-5)
    with pytest.raises(ValueError, match="no statistics"):
        varied.open().statistics("tokens")


def test_show_summarises_plots_and_suggests(varied):
    assert "states: float16 (frames, 2, 32)" in varied.command("show", "results/train").text
    assert (
        "fbank: float32 (300, 80)"
        in varied.command("show", "results/train", "<i>u4</i>", "--plot", "a.png").text
    )
    assert (varied.folder / "a.png").read_bytes().startswith(b"\x89PNG")
    for arguments, hint in [
        (["show", "results/train", "u100"], "Did you mean 'u10'?"),
        (["show", "results/train", "u3"], "was skipped: the audio file is empty"),
        (["show", "results/trian"], "results/train?"),
        (["status", "confg.yaml"], "Did you mean config.yaml?"),
        (["init", "train.jsnl", "--output", "new.yaml"], "train.jsonl?"),
    ]:
        assert hint in varied.command(*arguments, ok=False).text


def test_the_report_in_a_real_browser(varied):
    varied.command("report", "results/train", "report.html")
    page = page_after_loading(varied.folder / "report.html")
    assert "<title>train: featshard report</title>" in page
    assert '&lt;b id="bold"&gt;' in page
    assert not re.search(r"<(script|b|i)[ >]", page)
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    for heading, item in [
        ("Silence: 1", "u1"),
        ("Clipping: 1", "u2"),
        ("too long: 1", "&lt;i&gt;u4"),
        ("items: 1", "u3"),
    ]:
        assert re.search(rf"{heading}</h.>.*?<td>(.*?)</td>", page, re.S)[1].startswith(item)
    assert "Distinct tokens per codebook" in page
    assert 'alt="Seconds per shard"' in page
