"""Times `featshard run` on one core and on all, beside an earlier release from git's history.

`short` and `host` take the model's time out: their extractor returns 768 float16 values a frame, which it has
ready. What remains is all that the host does to feed a GPU, in one job. `short` has four items of 0.2 s for
each of the corpus's, so that nearly all of its time is Python's.

example: python benchmarks/engine.py CORPUS short host three --rounds 3
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import soundfile
from harness import CORES, timed, utterances, warm

import featshard

ROOT = Path(__file__).resolve().parents[1]
RELEASES = {"0.1": "42a77ce", "0.2": "57aed95"}
NO_MODEL = """
import time
import numpy as np, psutil

class NoModel:
    sample_rate, frame_shift = 16000, 0.02

    def load(self, device):
        self.states = np.random.default_rng(0).normal(size=(4096, 768)).astype("float16")
        since_boot = psutil.Process().create_time() - psutil.boot_time()
        with open("starts", "a") as file:
            print(time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + since_boot, file=file)

    def __call__(self, waves):
        return [self.states[: (len(wave) - 80) // 320] for wave in waves]
"""
HOST = {"states": {"extractor": "no_model:NoModel", "dtype": "float16", "shards_per_job": 1000}}
FEATURES = {"short": HOST, "host": HOST, "three": {"fbank": "fbank", "mfcc": "mfcc", "audio": "audio"}}


class Times(NamedTuple):
    command: float
    job: float  # from the start of its process to its last tar


def unpack(release: str, folder: Path) -> Path:
    archive = subprocess.check_output(["git", "archive", RELEASES[release]], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    for source in folder.glob("src/**/*.c"):
        library = source.with_name(f"lib{source.stem}.so")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-lm"], check=True)
    return folder / "src"


def short_items(files: list[Path], folder: Path) -> list[Path]:
    clips = []
    for path in files:
        wave, rate = soundfile.read(path, dtype="int16", frames=4 * 3200)
        for clip in wave.reshape(4, -1):
            clips.append(folder / f"{len(clips)}.flac")
            soundfile.write(clips[-1], clip, rate)
    return clips


def run(features: dict[str, object], files: list[Path], source: Path, cores: int) -> Times:
    pinned = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))]
    command = [*pinned, sys.executable, "-m", "featshard", "run", "config.yaml", "--cores", cores]
    with TemporaryDirectory() as temporary:
        folder, rows = Path(temporary), ({"id": path.stem, "audio": str(path)} for path in files)
        (folder / "items.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "no_model.py").write_text(NO_MODEL)
        (folder / "config.yaml").write_text(
            json.dumps({"sources": {"it": "items.jsonl"}, "features": features})
        )
        warm([("", path, "") for path in files])
        seconds = timed(command, folder, PYTHONPATH=str(source)).seconds
        assert len(featshard.open(folder / "results/it")) == len(files)
        if features is not HOST:
            return Times(seconds, seconds)
        ended = max(tar.stat().st_mtime for tar in folder.glob("results/it/*/*.tar"))
        return Times(seconds, ended - min(map(float, (folder / "starts").read_text().split())))


def compare(name: str, files: list[Path], rounds: int, versions: dict[str, Path]) -> None:
    features = FEATURES[name]
    routes = [(version, cores) for cores in {1: None, CORES: None} for version in versions]
    times: dict[tuple[str, int], list[Times]] = {route: [] for route in routes}
    for version, cores in routes * rounds:
        times[version, cores].append(run(features, files, versions[version], cores))

    def ratio(slow: tuple[str, int], fast: tuple[str, int], measure: str) -> str:
        pairs = zip(times[slow], times[fast], strict=True)
        ratios = [getattr(one, measure) / getattr(other, measure) for one, other in pairs]
        return f"{median(ratios):.2f} x ({min(ratios):.2f} to {max(ratios):.2f})"

    print(f"{name}: {len(files):,} items")
    release = list(versions)[1]
    for measure in Times._fields if features is HOST else ["command"]:
        for route in routes:
            version, cores = route
            seconds = median(getattr(one, measure) for one in times[route])
            line = f"  the {measure}, {version} on {cores}: {seconds:.1f} s"
            line += f"; {ratio((release, cores), route, measure)} {release}" * (version != release)
            print(line + f"; {ratio((version, 1), route, measure)} one core" * (cores > 1), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a LibriSpeech folder, as make_corpus.py writes")
    parser.add_argument("jobs", nargs="+", choices=FEATURES)
    parser.add_argument("--release", choices=RELEASES, default="0.2")
    parser.add_argument("--items", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=1, help="report the median of this many")
    given = parser.parse_args()
    with TemporaryDirectory() as top, TemporaryDirectory() as clips:
        sources = {
            "this": Path(featshard.__file__).parents[1],
            given.release: unpack(given.release, Path(top)),
        }
        for code in sources.values():
            compileall.compile_dir(code, quiet=1)
        corpus = [path for _, path, _ in utterances(given.corpus.resolve(), given.items)]
        for job in given.jobs:
            compare(
                job, short_items(corpus, Path(clips)) if job == "short" else corpus, given.rounds, sources
            )
