"""Times the steps that prepare raw recordings beside their makers' code, and the whole flow beside a script.

A step's models are loaded on both sides before the clock starts. `flow` and `memory` time whole commands.

example: python benchmarks/raw.py vad quality transcribe align flow --speech FOLDER
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import raw_peers as peers
import soundfile
import torch
from harness import CORES, run_featshard, timed
from make_corpus import EXAMPLE
from raw_peers import CTC, RATE

import featshard
from featshard import config
from featshard.audio import Audio
from featshard.extractors.base import Example
from featshard.features import hub
from featshard.features.building import make_feature
from featshard.features.engine import Engine
from featshard.items import MAX_ITEM_SECONDS

Work = Callable[[Sequence[np.ndarray]], list[Any]]


@dataclass
class Bench:
    speech: Path
    items: int
    minutes: float
    whisper: str
    threads: int

    @cached_property
    def utterances(self) -> list[np.ndarray]:
        return [soundfile.read(path, dtype="float32")[0] for path in sorted(self.speech.rglob("*.flac"))]

    @cached_property
    def waves(self) -> list[np.ndarray]:
        return [self.utterances[number % len(self.utterances)] for number in range(self.items)]

    def recording(self, seconds: float, seed: int = 0) -> Iterator[np.ndarray]:
        """Yield utterances, each with a pause of 0.3 to 2 s after it, over faint noise."""
        random = np.random.default_rng(seed)
        while seconds > 0:
            wave = self.utterances[random.integers(len(self.utterances))]
            wave = np.pad(wave, (0, int(random.uniform(0.3, 2) * RATE)))
            yield 0.9 * wave + random.normal(0, 5e-4, len(wave)).astype(np.float32)
            seconds -= len(wave) / RATE

    def save(self, path: Path, seconds: float, seed: int = 0) -> None:
        path.parent.mkdir(exist_ok=True)
        with soundfile.SoundFile(path, "w", RATE, 1) as file:
            for wave in self.recording(seconds, seed):
                file.write(wave[: MAX_ITEM_SECONDS * RATE - file.frames])

    def ours(self, texts: Sequence[str] = (), **settings: Any) -> Work:
        """Return what a job does with decoded audio."""
        model = hub.resolve(settings["model"], None) if "model" in settings else None
        if model:
            hub.fetch(model, tokenizer=True)
        feature = make_feature("it", config.parse_feature("it", settings, Path.cwd()), model)
        engine = Engine(feature, "cpu", self.threads)

        def work(waves: Sequence[np.ndarray]) -> list[Any]:
            examples = [
                Example(Audio(one, RATE), text=texts[n] if texts else "") for n, one in enumerate(waves)
            ]
            return engine.compute(list(map(engine.prepare, examples)), ["it"] * len(waves))

        return work

    def vad(self) -> None:
        waves = [np.concatenate(list(self.recording(150, seed))) for seed in range(4)]
        ours, theirs = compare(
            waves,
            {"featshard": self.ours(extractor="vad"), "get_speech_timestamps": each(peers.speech_timestamps)},
        )
        found = [[(round(m["start"] * RATE), round(m["end"] * RATE)) for m in marks] for marks in ours]
        print(f"  equal marks: {found == theirs}")

    def quality(self) -> None:
        routes = {"featshard": self.ours(extractor="quality"), "speechmos": each(peers.mos)}
        waves = self.waves[: self.items // 2]
        errors = np.abs(np.subtract(*compare(waves, routes)))
        print(f"  difference: {np.median(errors):.1e} in the median, {errors.max():.1e} at most")

    def transcribe(self) -> None:
        def batched(waves: Sequence[np.ndarray]) -> list[str]:
            batches = (waves[first : first + 16] for first in range(0, len(waves), 16))
            return [text for batch in batches for text in peers.transcribe(batch, self.whisper)]

        routes = {
            "featshard": self.ours(extractor="transcribe", model=self.whisper, language="en"),
            "a loop over generate": each(lambda wave: peers.transcribe([wave], self.whisper)[0]),
            "generate, 16 at a time": batched,
        }
        ours, theirs, _ = compare(self.waves, routes)
        print(f"  equal text: {sum(map(str.__eq__, ours, theirs))} of {len(ours)}")

    def align(self) -> None:
        texts = self.ours(extractor="transcribe", model=CTC)(self.waves[: len(self.utterances)]) * self.items
        routes = {
            "featshard": self.ours(texts, extractor="align", model=CTC),
            "the model alone, as `ssl` runs it": self.ours(extractor="ssl", model=CTC, logits=True),
            "the model alone, in transformers": each(peers.logits),
        }
        compare(self.waves, routes)

    def flow(self) -> None:
        with TemporaryDirectory() as name:
            folder, count = Path(name), max(1, round(self.minutes / 2))
            for seed in range(count):
                self.save(folder / f"talks/{seed}.flac", self.minutes * 60 / count, seed)
            ours = run_featshard(self._flow_config(), folder)
            theirs = timed(
                [sys.executable, peers.__file__, "talks", "out", "--whisper", self.whisper], folder
            )
            kept = [
                [item["duration"] for item in featshard.open(folder / "results/clean")],
                [json.loads(row)["duration"] for row in (folder / "out/manifest.jsonl").open()],
            ]
        print(f"  {self.minutes:g} minutes in {count} recordings")
        for route, cost, durations in zip(("featshard", "the script"), (ours, theirs), kept, strict=True):
            spent = f"{cost.seconds:6.1f} s, {cost.cpu_seconds:6.1f} s of CPU, {cost.peak_mb:.0f} MB"
            print(f"  {route:10} {spent}; kept {len(durations)} items, {sum(durations):.0f} s")
        ratios = theirs.seconds / ours.seconds, theirs.cpu_seconds / ours.cpu_seconds
        print("  ratio {:.2f}; of CPU, {:.2f}".format(*ratios))

    def _flow_config(self) -> dict[str, Any]:
        cut = {"by": "vad", "max": peers.LONGEST, "pause": peers.PAUSE, "pad": peers.PAD}
        where = {"mos": {"min": peers.LEAST_MOS}, "words": {"not": ""}}
        return {
            "sources": {
                "speech": {"path": "talks", "segments": cut, "features": ["words", "mos"]},
                "clean": {
                    "from": "speech",
                    "columns": {"text": "words"},
                    "where": where,
                    "features": ["times", "fbank"],
                },
            },
            "features": {
                "words": {"extractor": "transcribe", "model": self.whisper, "language": "en"},
                "mos": {"extractor": "quality"},
                "times": {"extractor": "align", "model": CTC},
                "fbank": {"extractor": "fbank"},
            },
        }

    def vad_memory(self) -> None:
        for minutes in (20, 360):
            self._whole_file(minutes, "", {"extractor": "vad"})

    def align_memory(self) -> None:
        words = (EXAMPLE / "sentences.txt").read_text().split()
        for minutes in (2, 60):
            text = " ".join(np.resize(words, minutes * 150))
            self._whole_file(minutes, text, {"extractor": "align", "model": CTC})

    def _whole_file(self, minutes: int, text: str, feature: dict[str, str]) -> None:
        with TemporaryDirectory() as name:
            self.save(Path(name, "long.flac"), minutes * 60)
            Path(name, "it.jsonl").write_text(json.dumps({"id": "long", "audio": "long.flac", "text": text}))
            cost = run_featshard({"sources": {"it": "it.jsonl"}, "features": {"it": feature}}, Path(name))
        print(f"  one file of {minutes} minutes: {cost.seconds:.0f} s, {cost.peak_mb:.0f} MB", flush=True)


def each(compute: Callable[[np.ndarray], Any]) -> Work:
    return lambda waves: list(map(compute, waves))


def compare(waves: Sequence[np.ndarray], routes: dict[str, Work]) -> list[list[Any]]:
    """Time each route, and return its results. The first is featshard."""
    audio, results, costs = sum(map(len, waves)) / RATE, [], []
    print(f"  {len(waves)} items, {audio:.0f} s of audio")
    for name, work in routes.items():
        work([wave[: 10 * RATE] for wave in waves[:2]])  # to load, and to warm up
        started, cpu = time.perf_counter(), time.process_time()
        results.append(work(waves))
        costs.append(cost := np.array([time.perf_counter() - started, time.process_time() - cpu]))
        ratio = ", ratio {:.2f}; of CPU, {:.2f}".format(*cost / costs[0]) * (len(costs) > 1)
        print(f"  {name:34} {audio / cost[0]:6.1f} x real time, {cost[1]:5.1f} s of CPU{ratio}", flush=True)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "steps",
        nargs="+",
        choices=["vad", "quality", "transcribe", "align", "flow", "vad_memory", "align_memory"],
    )
    parser.add_argument(
        "--speech", type=Path, default=EXAMPLE / "corpus", help="a folder of 16 kHz FLAC files"
    )
    parser.add_argument("--items", type=int, default=32, help="utterances for a step")
    parser.add_argument("--minutes", type=float, default=4, help="of recordings for the flow")
    parser.add_argument("--whisper", default=peers.WHISPER)
    parser.add_argument("--threads", type=int, default=CORES, help="PyTorch's, for a step")
    given = vars(parser.parse_args())
    steps, bench = given.pop("steps"), Bench(**given)
    torch.set_num_threads(bench.threads)
    for step in steps:
        print(f"{step}, on {CORES} cores:", flush=True)
        getattr(bench, step)()
