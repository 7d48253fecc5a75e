"""Calls the compiled passes over arrays. Each says whether it served; where not, the caller uses NumPy."""

import ctypes
import functools
from pathlib import Path

import numpy as np

from featshard.util import compiled
from featshard.util.compiled import INT, POINTER, SIZE, address

_TwoDoubles = ctypes.c_double * 2
LIBRARY = Path(__file__).with_name("libsums_kernel.so")


@functools.cache
def _library() -> ctypes.CDLL | None:
    return compiled.load(
        LIBRARY,
        levels=(POINTER, SIZE, ctypes.c_float, POINTER),
        items_column_sums=(POINTER, INT, POINTER, SIZE, SIZE, POINTER),
        to_halves=(POINTER, SIZE, POINTER),
        halves_are_finite=(POINTER, SIZE),
    )


def levels(samples: np.ndarray, limit: float) -> tuple[float, int] | None:
    """Return the sum of squares, and how many samples are as large as `limit`."""
    if not (library := _library()) or samples.dtype != np.float32 or not samples.flags.c_contiguous:
        return None
    totals = _TwoDoubles()
    served = library.levels(address(samples), samples.size, limit, totals)
    return (totals[0], int(totals[1])) if served else None


def add_column_sums(rows: np.ndarray, counts: list[int], totals: np.ndarray) -> bool:
    """`counts` are the rows of each item."""
    if (
        not (library := _library())
        or rows.dtype not in (np.float16, np.float32)
        or not rows.flags.c_contiguous
    ):
        return False
    held = np.array(counts, np.int64)
    layout = (rows.itemsize == 2, address(held), len(counts), rows.shape[1])
    return bool(library.items_column_sums(address(rows), *layout, address(totals)))


def to_halves(array: np.ndarray) -> np.ndarray | None:
    if not (library := _library()) or array.dtype != np.float32 or not array.flags.c_contiguous:
        return None
    halves = np.empty(array.shape, np.float16)
    return halves if library.to_halves(address(array), array.size, address(halves)) else None


def halves_are_finite(array: np.ndarray) -> bool:
    library = _library()
    return bool(
        library and array.flags.c_contiguous and library.halves_are_finite(address(array), array.size)
    )
