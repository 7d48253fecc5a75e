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


Sums = tuple[int, np.ndarray]  # a count, and an array (2, values per frame)


def sums_of(arrays: Sequence[np.ndarray], varies: bool) -> list[Sums]:
    """Sum over the first axis where its length varies. Otherwise each whole array is one frame."""
    frames = [array if varies and array.ndim else array[None] for array in arrays]
    are_small = sum(array.nbytes for array in frames) < _SMALL * len(frames)
    if are_small and len({array.shape[1:] for array in frames}) == 1:
        frames = [np.concatenate(frames)]
    return [_column_sums(array.reshape(len(array), -1)) for array in frames if array.size]


def _column_sums(rows: np.ndarray) -> Sums:
    total = np.zeros((2, rows.shape[1]))
    if sums_kernel.add_column_sums(rows, total):
        return len(rows), total
    for first in range(0, len(rows), _BLOCK):
        block = rows[first : first + _BLOCK].astype(np.float32, copy=False)
        with np.errstate(over="ignore", invalid="ignore"):
            total += np.einsum("ij->j", block), np.einsum("ij,ij->j", block, block)
    return len(rows), total


class Accumulator:
    def __init__(self) -> None:
        self._count = 0
        self._total: np.ndarray | None = None
        self._usable = True

    def add(self, sums: Sums | Moments | None) -> None:
        if sums is None:
            self._usable = False
            return
        count, total = (
            (sums.count, np.array([sums.sums, sums.squares])) if isinstance(sums, Moments) else sums
        )
        if count and self._total is not None and total.shape != self._total.shape:
            self._usable = False
        elif count:
            self._count += count
            self._total = total if self._total is None else self._total + total

    def result(self) -> Moments | None:
        if not self._usable or self._total is None or not np.isfinite(self._total).all():
            return None
        return Moments(self._count, *self._total.tolist())
