"""k-means over a stream of frames, in bounded memory. Its products run in NumPy, or in torch on a GPU.

A first solution comes from one batch: greedy k-means++, then splits and merges. Lloyd's steps refine it on
the frames that fit in memory. All later frames move it in mini-batches, so they must come in random order.
"""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from featshard.errors import FeatshardError

MEMORY = 2**29  # bytes of frames that are held
_HELD_PER_CLUSTER = (32, 1000)  # at least, and at most
_BATCH_PER_CLUSTER = 20  # frames of a mini-batch, and of the seeding
_SMALLEST_BATCH = 10_000
_CANDIDATES = 16  # for each seed; they cost little more than one, since memory limits the product
_MAX_STEPS = 100
_SETTLED = 2e-4  # Lloyd's steps end when the inertia falls by less than this share
_SEARCH_WORK = 1e10  # a small problem is searched longer: its local optima differ most
_ROUNDS = (2, 16)  # of splits and merges: at least, and at most
_REVIVALS = 10
_BLOCK = 2**21  # distances at a time


@dataclass
class Clusters:
    centroids: np.ndarray
    frames: int
    inertia: float  # the mean squared distance of the held frames to their centroids


class _Solution(NamedTuple):
    centroids: np.ndarray
    counts: np.ndarray  # of each cluster's frames
    inertia: float


class _Frames:
    """Frames on a device. Arguments and results are NumPy's."""

    def __init__(self, rows: np.ndarray, library: Any, device: str) -> None:
        self.rows, self._xp, self._device = rows, library, device
        self._there = self._put(rows)
        with self._in_float32():
            self._norms = self._xp.einsum("ij,ij->i", self._there, self._there)

    def _in_float32(self) -> AbstractContextManager[None]:
        """Keep TF32 out of a product. Around the whole fit, this would lock out the model that feeds it."""
        if self._xp is np:
            return nullcontext()
        from featshard.extractors.neural import runtime

        return runtime.computing(self._device)

    def like(self, rows: np.ndarray) -> "_Frames":
        return _Frames(rows, self._xp, self._device)

    def _put(self, array: np.ndarray) -> Any:
        return self._xp.asarray(array, device=self._device)

    def _get(self, values: Any) -> np.ndarray:
        return np.asarray(values if self._xp is np else values.cpu())

    def distances(self, places: np.ndarray) -> np.ndarray:
        """Return the squared distances from the frames at `places` to all frames."""
        chosen = self._put(places)
        with self._in_float32():
            products = self._there[chosen] @ self._there.T
        return self._get(self._norms[chosen][:, None] - 2 * products + self._norms).clip(min=0)

    def nearest(self, centroids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each frame's centroid, and its squared distance."""
        xp, step = self._xp, max(256, _BLOCK // len(centroids))
        weights = self._put(np.ascontiguousarray(-2 * centroids.T, np.float32))
        bias = self._put(np.square(centroids).sum(1).astype(np.float32))
        labels, lowest = [], []
        with self._in_float32():
            for first in range(0, len(self.rows), step):
                scores = self._there[first : first + step] @ weights
                scores += bias
                labels.append(scores.argmin(1))
                lowest.append(scores[xp.arange(len(scores), device=self._device), labels[-1]])
        return self._get(xp.concat(labels)), self._get(xp.concat(lowest) + self._norms).clip(min=0)

    def moved(self, old: np.ndarray, new: np.ndarray, clusters: int) -> np.ndarray:
        """Return how each cluster's sum changes with the labels; -1 is no cluster.

        It is a product, because a GPU's scattered additions differ from run to run.
        """
        total, places = np.zeros((clusters, self.rows.shape[1])), np.flatnonzero(old != new)
        for some in np.array_split(places, 1 + len(places) * clusters // _BLOCK):
            signs, columns = np.zeros((clusters + 1, len(some)), np.float32), np.arange(len(some))
            signs[new[some], columns], signs[old[some], columns] = 1, -1
            with self._in_float32():
                total += self._get(self._put(signs[:-1]) @ self._there[self._put(some)])
        return total


def cluster(
    arrays: Iterable[np.ndarray], clusters: int, seed: int, library: Any = np, device: str = "cpu"
) -> Clusters:
    """Fit centroids to arrays of shape (frames, dim). Each centroid is the nearest of some frame."""
    random, batch = np.random.default_rng(seed), max(_SMALLEST_BATCH, _BATCH_PER_CLUSTER * clusters)
    blocks = _blocks(iter(arrays), clusters, batch)
    rows = next(blocks, np.empty((0, 0), np.float32))
    if len(rows) < clusters:
        raise FeatshardError(
            f"the sample has {len(rows):,} frames, too few for {clusters:,} clusters. "
            "Lower `clusters`, or fit on more audio."
        )
    centre = rows.mean(0, dtype=np.float64).astype(np.float32)  # a large mean would cost float32's low bits
    rows -= centre
    held = _Frames(rows, library, device)
    some = held.like(rows[np.sort(random.permutation(len(rows))[:batch])])
    centroids, counts, _ = _lloyd(held, _first_solution(some, clusters, random).centroids)
    seen = len(rows)
    for block in blocks:
        # Frames count less with age: the centroids that they were assigned to have moved since.
        counts = counts * seen / (seen + len(block))
        centroids, counts = _mini_batch(held.like(block - centre), centroids, counts)
        seen += len(block)
    centroids, inertia = _without_dead(held, centroids)
    return Clusters((centroids + centre).astype(np.float32), seen, inertia)


def _blocks(arrays: Iterator[np.ndarray], clusters: int, batch: int) -> Iterator[np.ndarray]:
    """Yield as many frames as are held, and then mini-batches."""
    if (first := next(arrays, None)) is None:
        return
    fewest, most = (clusters * count for count in _HELD_PER_CLUSTER)
    size = max(fewest, min(MEMORY // (4 * first.shape[1]), max(most, 10 * batch)))
    block, used = np.empty((size, first.shape[1]), np.float32), 0
    for array in itertools.chain([first], arrays):
        while len(array):
            count = min(len(array), len(block) - used)
            block[used : used + count], array, used = array[:count], array[count:], used + count
            if used == len(block):
                yield block
                block, used = np.empty((batch, block.shape[1]), np.float32), 0
    if used:
        yield block[:used]


def _first_solution(frames: _Frames, clusters: int, random: np.random.Generator) -> _Solution:
    """To leave a local optimum, add centroids where they help most, and merge as many close pairs."""
    one = frames.rows[random.integers(len(frames.rows), size=1)].astype(np.float64)
    best = _lloyd(frames, _with_seeds(frames, one, clusters - 1, random))
    count = min(clusters, max(2, clusters // 10), 50)
    for _ in range(int(np.clip(_SEARCH_WORK // (frames.rows.size * clusters), *_ROUNDS))):
        more = _lloyd(frames, _with_seeds(frames, best.centroids, count, random))
        best = min(best, _lloyd(frames, _merged(more, count)), key=lambda tried: tried.inertia)
    return best


def _with_seeds(
    frames: _Frames, centroids: np.ndarray, count: int, random: np.random.Generator
) -> np.ndarray:
    """Greedy k-means++: draw candidates far from the centroids so far, and keep the one that helps most."""
    chosen, (_, nearest) = [], frames.nearest(centroids)
    for _ in range(count):
        shares = np.cumsum(nearest, dtype=np.float64)
        candidates = np.searchsorted(shares, random.random(_CANDIDATES) * shares[-1])
        with_each = np.minimum(frames.distances(candidates), nearest)
        best = int(with_each.sum(1, dtype=np.float64).argmin())
        chosen.append(int(candidates[best]))
        nearest = with_each[best]
    return np.concatenate([centroids, frames.rows[chosen]])


def _merged(solution: _Solution, count: int) -> np.ndarray:
    """Return the centroids after merging the `count` pairs that add least to the inertia."""
    centroids, weights = solution.centroids.copy(), solution.counts + 1e-9
    norms, partners, costs = np.square(centroids).sum(1), [], []
    for own in np.array_split(np.arange(len(centroids)), 1 + len(centroids) ** 2 // _BLOCK):
        added = norms[own, None] - 2 * centroids[own] @ centroids.T + norms
        added /= 1 / weights[own, None] + 1 / weights
        added[np.arange(len(own)), own] = np.inf
        partners += added.argmin(1).tolist()
        costs += added.min(1).tolist()
    gone: set[int] = set()
    for one in np.argsort(costs).tolist():
        if len(gone) < count and not gone & {one, (other := partners[one])}:
            centroids[other] = np.average(centroids[[one, other]], 0, weights[[one, other]])
            gone.add(one)
    return np.delete(centroids, sorted(gone), axis=0)[: len(centroids) - count]  # if too few pairs were free


def _lloyd(frames: _Frames, centroids: np.ndarray) -> _Solution:
    clusters, inertia = len(centroids), np.inf
    labels, sums = np.full(len(frames.rows), -1), np.zeros_like(centroids)
    for _ in range(_MAX_STEPS):
        new_labels, distances = frames.nearest(centroids)
        sums += frames.moved(labels, new_labels, clusters)
        labels, counts = new_labels, np.bincount(new_labels, minlength=clusters)
        centroids = sums / counts.clip(min=1)[:, None]
        _revive(centroids, counts == 0, frames, distances)
        before, inertia = inertia, float(distances.mean(dtype=np.float64))
        if before - inertia <= _SETTLED * inertia:
            break
    return _Solution(centroids, counts, inertia)


def _mini_batch(frames: _Frames, centroids: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    labels, _ = frames.nearest(centroids)
    sums = frames.moved(np.full_like(labels, -1), labels, len(centroids))
    added = np.bincount(labels, minlength=len(centroids))
    counts = counts + added
    return centroids + (sums - added[:, None] * centroids) / counts.clip(min=1)[:, None], counts


def _revive(centroids: np.ndarray, dead: np.ndarray, frames: _Frames, distances: np.ndarray) -> None:
    """Put dead centroids on the frames that are served worst. Equal distances may be equal frames."""
    if dead.any():
        places = np.unique(distances, return_index=True)[1][::-1][: dead.sum()]
        centroids[np.flatnonzero(dead)[: len(places)]] = frames.rows[places]


def _without_dead(frames: _Frames, centroids: np.ndarray) -> tuple[np.ndarray, float]:
    for _ in range(_REVIVALS):
        labels, distances = frames.nearest(centroids)
        dead = np.bincount(labels, minlength=len(centroids)) == 0
        if not dead.any():
            return centroids, float(distances.mean(dtype=np.float64))
        _revive(centroids, dead, frames, distances)
    raise FeatshardError(
        f"the sample has too few distinct frames for {len(centroids):,} clusters. "
        "Lower `clusters`, and check that the audio is not silent."
    )
