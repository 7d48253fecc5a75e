"""Times `featshard run` with `augment` beside Lhotse's `reverb_rir` and `mix` on the same cores.

Both store each item and two copies, each copy with a room and a noise.

example: python benchmarks/augment.py CORPUS --items 2000
"""

import argparse
import random
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import soundfile
from harness import CORES, run_featshard, timed, utterances, warm
from peers import Items, on_all_cores, write_tar

RATE, COPIES, SNR = 16_000, 2, (5, 20)
FEATURES = {"fbank": {"extractor": "fbank"}, "audio": {"extractor": "audio", "bits": 32}}


def make_pools(folder: Path) -> None:
    """Write 100 noises of 35 to 120 s, and 1,000 responses of 0.25 to 1 s, as 16-bit WAV."""
    generator = np.random.default_rng(0)
    for name in ("noise", "rooms"):
        (folder / name).mkdir()
    for number in range(100):
        noise = generator.normal(0, 0.05, int(generator.uniform(35, 120) * RATE))
        soundfile.write(folder / f"noise/{number}.wav", noise, RATE)
    for number in range(1000):
        count = int(generator.uniform(0.25, 1) * RATE)
        tail = generator.normal(0, 0.05, count) * np.exp(-7 * np.arange(count) / count)
        soundfile.write(folder / f"rooms/{number}.wav", np.concatenate([np.zeros(145), [0.9], tail]), RATE)


def _lhotse_waves(noises: list[Any], rooms: list[Any], items: Items) -> Iterator[tuple[str, np.ndarray]]:
    from lhotse import Recording

    draw = random.Random(0)
    for key, path, _ in items:
        cut = Recording.from_file(path).to_cut()
        yield key, cut.load_audio()[0]
        for number in range(1, COPIES + 1):
            noise = draw.choice(noises)
            start = round(draw.uniform(0, noise.duration - cut.duration - 0.01), 2)
            stretch = noise.truncate(offset=start, duration=cut.duration)
            copy = cut.reverb_rir(draw.choice(rooms)).mix(stretch, snr=draw.uniform(*SNR))
            yield f"{key}-aug{number}", copy.load_audio()[0]


def _lhotse_shard(feature: str, noises: list[Any], rooms: list[Any], items: Items) -> None:
    from lhotse import Fbank

    arrays, fbank = _lhotse_waves(noises, rooms, items), Fbank()
    if feature == "fbank":
        arrays = ((key, fbank.extract(wave, RATE)) for key, wave in arrays)
    write_tar(items[0][0], arrays)


def lhotse_loop(feature: str, pools: Path, items: Items) -> None:
    """Lhotse at its fastest: one process per core, with no manifests and no checks."""
    from lhotse import Recording

    noises = [Recording.from_file(path).to_cut() for path in sorted(pools.glob("noise/*"))]
    rooms = [Recording.from_file(path) for path in sorted(pools.glob("rooms/*"))]
    on_all_cores(partial(_lhotse_shard, feature, noises, rooms), items)


def compare(corpus: Path, feature: str, count: int, rounds: int, pools: Path) -> None:
    items = utterances(corpus, count)
    augment = {"copies": COPIES, "noise": str(pools / "noise"), "snr": SNR, "reverb": str(pools / "rooms")}
    config = {
        "sources": {"it": {"path": str(corpus), "limit": len(items), "augment": augment}},
        "features": {"it": FEATURES[feature]},
    }
    peer = [sys.executable, Path(__file__).resolve(), corpus, "--features", feature, "--items", count]
    ours, theirs = [], []
    for _ in range(rounds):
        warm(items)
        with TemporaryDirectory() as folder:
            ours.append(run_featshard(config, Path(folder)))
        with TemporaryDirectory() as folder:
            theirs.append(timed([*peer, "--as-peer", pools], Path(folder), OMP_NUM_THREADS="1"))
    print(f"{feature}: {len(items):,} items and {COPIES} copies of each, {CORES} cores")
    for route, costs in (("featshard", ours), ("Lhotse", theirs)):
        seconds, cpu = median(c.seconds for c in costs), median(c.cpu_seconds for c in costs)
        print(f"  {route:10} {seconds:6.1f} s, {cpu:6.1f} s of CPU")
    ratios = [other.seconds / own.seconds for other, own in zip(theirs, ours, strict=True)]
    print(f"  ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a LibriSpeech folder, as make_corpus.py writes")
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=["fbank"])
    parser.add_argument("--items", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=1, help="report the median of this many")
    parser.add_argument("--as-peer", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.as_peer:
        lhotse_loop(given.features[0], given.as_peer, utterances(given.corpus, given.items))
    else:
        with TemporaryDirectory() as top:
            make_pools(Path(top))
            for chosen in given.features:
                compare(given.corpus.resolve(), chosen, given.items, given.rounds, Path(top))
