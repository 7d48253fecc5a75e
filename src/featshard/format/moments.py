"""Sums for a feature's global mean and variance. Each tar records its own, so no second pass is needed."""

from collections.abc import Sequence

import msgspec
import numpy as np

from featshard.format import sums_kernel

_BLOCK = 1024  # frames; float32 sums of this many are exact enough
_SMALL = 32 << 10  # bytes; arrays of this size are copied together for less than a call for each costs


class Moments(msgspec.Struct, array_like=True):
    count: int
    sums: list[float]
    squares: list[float]


Sums = tuple[int, np.ndarray]  # the frames of some items, and an array (items, 2, values per frame)


def sums_of(arrays: Sequence[np.ndarray], varies: bool) -> list[Sums]:
    """Sum over the first axis where its length varies. Otherwise each whole array is one frame.

    Items are summed apart and added in order, so that a tar's bytes do not depend on how they were grouped.
    """
    items = [array if varies and array.ndim else array[None] for array in arrays if array.size]
    are_small = sum(item.nbytes for item in items) < _SMALL * len(items)
    if are_small and len({item.shape[1:] for item in items}) == 1:
        return [_column_sums(np.concatenate(items), list(map(len, items)))]
    return [_column_sums(item, [len(item)]) for item in items]


def _column_sums(frames: np.ndarray, counts: list[int]) -> Sums:
    rows = frames.reshape(len(frames), -1)
    totals = np.zeros((len(counts), 2, rows.shape[1]))
    if sums_kernel.add_column_sums(rows, counts, totals):
        return len(rows), totals
    for total, own in zip(totals, np.split(rows, np.cumsum(counts[:-1], dtype=int)), strict=True):
        for first in range(0, len(own), _BLOCK):
            block = own[first : first + _BLOCK].astype(np.float32, copy=False)
            with np.errstate(over="ignore", invalid="ignore"):
                total += np.einsum("ij->j", block), np.einsum("ij,ij->j", block, block)
    return len(rows), totals


class Accumulator:
    def __init__(self) -> None:
        self._count = 0
        self._total: np.ndarray | None = None
        self._usable = True

    def add(self, sums: Sums | Moments | None) -> None:
        if sums is None:
            self._usable = False
            return
        count, totals = (
            (sums.count, np.array([[sums.sums, sums.squares]])) if isinstance(sums, Moments) else sums
        )
        if count and self._total is not None and totals.shape[1:] != self._total.shape:
            self._usable = False
        elif count:
            self._count += count
            with np.errstate(over="ignore", invalid="ignore"):
                totals[0] += 0 if self._total is None else self._total
                self._total = totals.sum(0)

    def result(self) -> Moments | None:
        if not self._usable or self._total is None or not np.isfinite(self._total).all():
            return None
        return Moments(self._count, *self._total.tolist())
