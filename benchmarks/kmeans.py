"""The k-means fit beside scikit-learn's MiniBatchKMeans with HuBERT's settings, on wav2vec2-base states.

Both get the same frames in memory. Inertia is measured in float64, on the frames of other items.
Nearly all of scikit-learn's time goes to its 20 initialisations; fewer `--inits` favour its speed.

example: python benchmarks/kmeans.py CORPUS --items 100 --states /tmp/states
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import CORES
from sklearn.cluster import MiniBatchKMeans

import featshard
from featshard import config
from featshard.kmeans.clustering import cluster
from featshard.runs import direct

STATES = {"extractor": "ssl", "model": "facebook/wav2vec2-base-960h", "layers": [6]}
HUBERT = {"max_iter": 100, "batch_size": 10_000, "tol": 0, "max_no_improvement": 100, "reassignment_ratio": 0}


def states_of(corpus: Path, items: int, output: Path) -> list[np.ndarray]:
    sources = {"it": {"path": str(corpus), "limit": items}}
    direct.build(config.parse({"output": str(output), "sources": sources, "features": {"l6": STATES}}), CORES)
    return [item["l6"] for item in featshard.open(output / "it")]


def distances(frames: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    frames, centroids = frames.astype(np.float64), centroids.astype(np.float64)
    return np.square(frames).sum(1)[:, None] - 2 * frames @ centroids.T + np.square(centroids).sum(1)


def main(corpus: Path, items: int, clusters: int, inits: int, states: Path | None) -> None:
    with TemporaryDirectory() as scratch:
        arrays = states_of(corpus, items, states or Path(scratch))
    held_out = np.concatenate(arrays[::5])
    train = np.concatenate([array for number, array in enumerate(arrays) if number % 5])
    print(f"{len(train):,} frames to fit, {len(held_out):,} held out, {clusters} clusters, {CORES} cores")
    peer = MiniBatchKMeans(clusters, n_init=inits, compute_labels=False, random_state=0, **HUBERT)
    fits = {
        "featshard": lambda: cluster([train], clusters, seed=0).centroids,
        f"scikit-learn, n_init={inits}": lambda: peer.fit(train).cluster_centers_,
    }
    results = []
    for name, fit in fits.items():
        started, cpu = time.perf_counter(), time.process_time()
        centroids = fit()
        cpu = time.process_time() - cpu
        seconds, inertia = time.perf_counter() - started, distances(held_out, centroids).min(1).mean()
        dead = clusters - len(np.unique(distances(train, centroids).argmin(1)))
        print(
            f"{name}: {seconds:.1f} s ({cpu:.0f} s of CPU), held-out inertia {inertia:.5g}, {dead} dead",
            flush=True,
        )
        results.append((seconds, inertia))
    (own_seconds, own_inertia), (peer_seconds, peer_inertia) = results
    print(
        f"speed: {peer_seconds / own_seconds:.1f} x the peer's; inertia: {own_inertia / peer_inertia:.4f} x"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--items", type=int, default=100)
    parser.add_argument("--clusters", type=int, default=500)
    parser.add_argument("--inits", type=int, default=20, help="scikit-learn's n_init")
    parser.add_argument("--states", type=Path, help="an output that keeps the states for the next time")
    main(**vars(parser.parse_args()))
