"""Small corpora, and ways to run the workflow on them."""

import functools
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
import yaml

import featshard
from featshard import config
from featshard.features import hub
from featshard.features.building import make_feature
from featshard.features.engine import Engine
from featshard.planning import forecast
from featshard.planning.record import Machine
from featshard.runs import direct
from featshard.runs.lifecycle import Lifecycle

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared" / "data"
EXAMPLE = ROOT / "example" / "corpus"
RATE = 16_000
LOCAL = Machine(cluster=False, cores=2)


@functools.cache
def _tape():
    return np.concatenate(
        [soundfile.read(path, dtype="float32")[0] for path in sorted(EXAMPLE.rglob("*.flac"))]
    )


def speech(seconds: float, seed: int = 0) -> np.ndarray:
    """Return synthetic speech at 16 kHz, on the 16-bit grid, over faint noise as a recording has."""
    random, count = np.random.default_rng(seed), round(seconds * RATE)
    samples = _tape().take(random.integers(len(_tape())) + np.arange(count), mode="wrap")
    return (np.rint(samples * 32768 + random.normal(0, 20, count)) / 32768).astype(np.float32)


def relative_error(found, expected) -> float:
    assert found.shape == tuple(expected.shape)
    expected = np.asarray(expected, np.float64)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


@dataclass
class Result:
    code: int
    text: str
    log: str = ""  # Snakemake's own
    written: set[str] | None = None  # the tars that a run made, as "source/feature/shard"

    @property
    def jobs(self) -> dict[str, int]:
        """Snakemake's own count of jobs for each rule."""
        table = (self.log or self.text).partition("Job stats:")[2].partition("total")[0]
        return {rule: int(count) for rule, count in re.findall(r"^(\w+) +(\d+)$", table, re.M)}


class Project:
    """A folder with a JSON Lines source `train`, a config and an output."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.rows: list[dict] | None = []  # None: the test writes its own source
        self.config = {
            "output": "results",
            "shard_size": 4,
            "sources": {"train": "train.jsonl"},
            "features": {"fbank": {"extractor": "fbank"}},
        }
        self.environment: dict[str, str] = {}
        self.started: list[subprocess.Popen] = []
        (folder / "audio").mkdir(parents=True, exist_ok=True)

    @property
    def store_path(self) -> Path:
        return self.folder / self.config["output"] / "train"

    def open(self) -> featshard.Store:
        return featshard.open(self.store_path)

    def audio(self, number: int) -> Path:
        return self.folder / "audio" / f"{number}.flac"

    def add(self, count: int, seconds: float | None = None) -> "Project":
        """Add items u0, u1, ..., each with audio of its own."""
        first = len(list((self.folder / "audio").iterdir()))
        for number in range(first, first + count):
            soundfile.write(self.audio(number), speech(seconds or 0.4 + number * 0.137 % 0.9, number), RATE)
            row = {"id": f"u{number}", "audio": f"audio/{number}.flac", "text": f"this is item {number}"}
            self.rows.append(row | {"speaker": f"s{number % 3}"})
        return self

    def save(self) -> Path:
        if self.rows is not None:
            lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in self.rows)
            (self.folder / "train.jsonl").write_text("".join(lines), encoding="utf-8")
        (self.folder / "config.yaml").write_text(yaml.safe_dump(self.config, sort_keys=False))
        return self.folder / "config.yaml"

    def start(self, *arguments, **options) -> subprocess.Popen:
        """Start the `featshard` command."""
        process = subprocess.Popen(
            [sys.executable, "-m", "featshard", *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | self.environment,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options,
        )
        self.started.append(process)
        return process

    def command(self, *arguments, ok: bool | None = True) -> Result:
        process = self.start(*arguments)
        result = Result(0, process.communicate(timeout=600)[0])
        result.code = process.returncode
        assert ok is None or (result.code == 0) == ok, result.text
        assert "Traceback" not in result.text, result.text
        return result

    def run(self, *arguments, ok: bool | None = True) -> Result:
        """Run the workflow through real Snakemake. It takes seconds; `build` is quicker."""
        self.save()
        before, logs = self._all_tars(), set(self.folder.glob(".snakemake/log/*"))
        result = self.command("run", "config.yaml", *(arguments or ["--cores", "2"]), ok=ok)
        logs = sorted(set(self.folder.glob(".snakemake/log/*")) - logs)
        result.log = logs[-1].read_text() if logs else ""
        result.written = {name for identity, name in self._all_tars().items() if identity not in before}
        return result

    def _all_tars(self) -> dict[tuple[int, int], str]:
        output = self.folder / self.config["output"]
        return {
            (path.stat().st_ino, path.stat().st_mtime_ns): "/".join(
                [*path.relative_to(output).parts[:2], str(int(path.stem))]
            )
            for path in output.glob("[!.]*/**/*.tar")
        }

    def status(self) -> dict:
        return json.loads(self.command("status", "config.yaml", "--json").text)["sources"]["train"]

    def settings(self) -> config.Config:
        return config.parse(self.config | {"output": str(self.folder / self.config["output"])}, self.save())

    def build(self) -> featshard.Store:
        """Do what the workflow does, in this process. Problems raise FeatshardError."""
        direct.build(self.settings())
        return self.open()

    def planned(self, machine: Machine = LOCAL) -> Lifecycle:
        """Return a dry run, with each source's `plans` and `details`."""
        life = Lifecycle(self.settings(), machine, dry=True)
        try:
            life.start()
            life.plan_now(life.selected)
        finally:
            life.finish()
        return life

    def record(self, machine: Machine = LOCAL, source: str = "train"):
        return self.planned(machine).plans[source][0]

    def jobs(self, machine: Machine = LOCAL, source: str = "train"):
        return [job for _, _, job in self.record(machine, source).all_jobs()]

    def forecast(self, machine: Machine = LOCAL) -> str:
        life = self.planned(machine)
        return forecast.describe(life.config.output, [rounds[0].forecast for rounds in life.plans.values()])

    def plan(self) -> dict[str, str]:
        """Return the action for each stale tar of the first source, by "feature/shard"."""
        tasks = next(iter(self.planned().details.values())).tasks
        return {f"{name}/{shard}": task.action for name in tasks for shard, task in tasks[name].items()}

    def tars(self) -> dict[str, tuple[int, int]]:
        """Return what changes when a tar is rewritten, by "feature/shard"."""
        found = {
            f"{path.parent.name}/{int(path.stem)}": path.stat() for path in self.store_path.glob("*/*.tar")
        }
        return {name: (status.st_ino, status.st_mtime_ns) for name, status in found.items()}

    def files(self) -> list[str]:
        """Return every file and link that runs have left."""
        tops = (self.folder / self.config["output"], self.folder / ".snakemake")
        paths = [path for top in tops for path in top.rglob("*") if path.is_symlink() or not path.is_dir()]
        return sorted(str(path.relative_to(self.folder)) for path in paths)


def contents(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fetched(name: str) -> Path:
    """Return the folder of a hub model, or skip the test where there is no network."""
    import pytest

    try:
        model = hub.resolve(name, None)
        hub.fetch(model, tokenizer=any(kind in name for kind in ("bert", "whisper", "960h")))
        if "whisper" in name:  # featshard needs no such file, but the stock front end does
            hub._first_of(model, ["preprocessor_config.json"])
    except hub.ModelUnreachable as error:
        pytest.skip(str(error))
    return Path(model.folder)


def made(settings: dict):
    """Return a feature. Its `like` holds the other feature's settings, in place of a name."""
    like = settings.get("like")
    parsed = config.parse_feature("feature", settings | ({"like": "other"} if like else {}), Path.cwd())
    model = hub.resolve(settings["model"], None) if "model" in settings else None
    return make_feature("feature", parsed, model, like=like and made(like))


_VERDICTS = TemporaryDirectory()  # so that each model meets the stock one once


def loaded(device: str = "cpu", state: Path = Path(_VERDICTS.name), **settings) -> Engine:
    """Return an engine, ready to compute, for a feature with these settings."""
    engine = Engine(made(settings), device)
    engine.extractor.state_folder = state
    engine.load()
    return engine


def use_form(monkeypatch, form: str) -> None:
    """Have models on any device take the steps of one form, such as "plain", which a GPU runs in float32."""
    from featshard.extractors.neural import backends

    monkeypatch.setattr(backends, "backends_for", lambda _, precision: [backends.Backend(form, precision)])


def flip_bit(path: Path, offset: int, keep_time: bool = True) -> None:
    status = path.stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 4]), offset)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + (0 if keep_time else 10**9)))


def wait_until(condition, seconds: float = 120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.05)
    return result


class Gate:
    """A feature `slow` whose job stops in the middle of shard 1, for as long as the gate is shut."""

    CODE = """
import os, pathlib, time

class Slow:
    sample_rate = 16000

    def __call__(self, waves):
        folder = pathlib.Path(__file__).parent
        if len(waves[0]) == 4321 and (folder / "shut").exists():
            (folder / "pid.new").write_text(f"{os.getpid()} {os.environ.get('SLURM_JOB_ID', '')}")
            (folder / "pid.new").rename(folder / "pid")
            for _ in range(3000):
                if (folder / "shut").exists() or (folder / f"hold-{os.getpid()}").exists():
                    time.sleep(0.1)
        return [wave[:4000] for wave in waves]
"""

    def __init__(self, project: Project, items: int = 12):
        self.folder = project.add(items).folder
        soundfile.write(project.audio(7), speech(1)[:4321], RATE)
        (self.folder / "slow.py").write_text(self.CODE)
        (self.folder / "shut").touch()
        project.config["features"] = {"slow": {"extractor": "slow:Slow", "batch_seconds": 0.01}}
        project.save()

    def reached(self) -> int:
        """Wait for the job, and return its process id. It stays held until `release`."""
        wait_until((self.folder / "pid").exists)
        pid, _, self.slurm_job = (self.folder / "pid").read_text().partition(" ")
        self._hold = self.folder / f"hold-{pid}"
        self._hold.touch()
        (self.folder / "shut").unlink()
        return int(pid)

    def release(self) -> None:
        self._hold.unlink()


def is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def assert_tidy(project: Project, replaced: bool = False) -> None:
    """Nothing is left but the stores, the files of state, and Snakemake's last logs."""
    kept = r"results/(\w+\.done|\w+/(\w+/\d{6}\.tar|dataset.yaml|index.bin|manifest.sqlite|validation.json)"
    kept += r"|\.featshard/(lock|history.json|models.json))|\.snakemake/log/.*"
    kept += r"|results/\.featshard/kept/\w+/\w+\.tar" * replaced
    assert [name for name in project.files() if not re.fullmatch(kept, name)] == []
