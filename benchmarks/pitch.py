"""Compares the two methods of `pitch`: their errors on speech whose pitch is known, and their speed.

example: python benchmarks/pitch.py SPEECH --corpus CORPUS
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import soundfile
import soxr
from harness import CORES, run_featshard, utterances, warm
from known_pitch import CONDITIONS, RATE, Errors, spoken_again

import featshard
from featshard import config
from featshard.features.building import extractor_of, make_features

METHODS = ("pyin", "autocorrelation")


def features(method: str) -> dict[str, Any]:
    return {"mel": {"extractor": "mel"}, "f0": {"extractor": "pitch", "like": "mel", "method": method}}


def loaded(method: str) -> Any:
    configs = config.parse({"sources": {"it": "."}, "features": features(method)}).features
    extractor = extractor_of(make_features(configs, lambda *_: None)[0]["f0"])
    extractor.load("cpu", 1)
    extractor([np.zeros(RATE, np.float32)])  # librosa compiles on its first call
    return extractor


def compare_errors(speech: Path, seeds: int) -> None:
    waves = [
        soxr.resample(*soundfile.read(path), RATE)[: 8 * RATE] for path in sorted(speech.rglob("*.flac"))
    ]
    known = [pair for seed in range(seeds) for pair in spoken_again(waves, seed)]
    extractors, spent = {method: loaded(method) for method in METHODS}, dict.fromkeys(METHODS, 0.0)
    clock, random = extractors["pyin"].output.clock, np.random.default_rng(0)
    seconds = sum(len(wave) for wave, _ in known) / RATE
    print(f"{seconds:.0f} s in each condition: gross errors, missed, invented, median error")
    for condition, change in CONDITIONS.items():
        found, truths = defaultdict(list), []
        for wave, hertz in known:
            heard = soxr.resample(change(wave, random).astype(np.float32), RATE, clock.sample_rate)
            middles = clock.first_centre + clock.hop * np.arange(clock.frames(len(heard)))
            truths.append(hertz[middles * RATE // clock.sample_rate])
            for method, extractor in extractors.items():
                started = time.process_time()
                found[method] += extractor([heard])
                spent[method] += time.process_time() - started
        for method in METHODS:
            errors = Errors.of(np.concatenate(found[method]), np.concatenate(truths))
            shares = f"{errors.gross:7.2%} {errors.missed:6.1%} {errors.invented:6.1%}"
            print(f"  {condition:15} {method:16} {shares} {errors.cents:4.0f} cents", flush=True)
    for method in METHODS:
        print(f"{method:16} {len(CONDITIONS) * seconds / spent[method]:6.0f} x real time on one core")
    print(f"ratio {spent['pyin'] / spent['autocorrelation']:.1f}")


def compare_runs(corpus: Path, count: int) -> None:
    items, seconds = utterances(corpus, count), {}
    source = {"path": str(corpus.resolve()), "limit": len(items)}
    for method in METHODS:
        warm(items)
        with TemporaryDirectory() as folder:
            values = {"sources": {"it": source}, "features": features(method)}
            seconds[method] = run_featshard(values | {"shard_size": -(-count // CORES)}, Path(folder)).seconds
            audio = featshard.open(Path(folder, "results/it")).info["seconds"]
        print(f"mel and pitch by {method:16} {seconds[method]:6.1f} s for {audio:,.0f} s, on {CORES} cores")
    print(f"ratio {seconds['pyin'] / seconds['autocorrelation']:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="a folder of FLAC files with one adult's voice in each")
    parser.add_argument("--seeds", type=int, default=2, help="how often each is spoken again, in each way")
    parser.add_argument("--corpus", type=Path, help="also time whole runs on this LibriSpeech folder")
    parser.add_argument("--items", type=int, default=200)
    given = parser.parse_args()
    compare_errors(given.speech, given.seeds)
    if given.corpus:
        compare_runs(given.corpus, given.items)
