"""The mean and variance of a feature over the frames of one store or several."""

import math
from collections.abc import Sequence

import numpy as np

from featshard.format import sweep
from featshard.format.layout import Layout
from featshard.format.reader import StoreReader

_BYTES_AT_ONCE = 8 << 20


def mean_and_variance(
    readers: Sequence[StoreReader], feature: str, ignore: float | None, repeats: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """`repeats` says how often the items of each store count."""
    count, sums, squares = sum(
        times * _totals(reader, reader.layout(feature), ignore)
        for reader, times in zip(readers, repeats, strict=True)
        if times
    )  # type: ignore[misc]
    if not np.all(count):
        raise ValueError(f"{feature!r} has no statistics without {ignore}: some dimension holds nothing else")
    mean = sums / count
    return np.asarray(mean, np.float32), np.asarray(np.maximum(squares / count - mean**2, 0), np.float32)


def _totals(reader: StoreReader, layout: Layout, ignore: float | None) -> np.ndarray:
    """Return the counts, the sums and the sums of squares, each shaped like one frame."""
    if not layout.is_array:
        raise ValueError(f"{layout.name!r} holds {layout.kind}, and only arrays have statistics")
    if ignore is not None:
        return _totals_by_reading(reader, layout, ignore)
    stored = reader.index.header.moments.get(layout.name)
    if stored is None or len(stored.sums) != math.prod(layout.fixed_shape):
        raise ValueError(
            f"{layout.name!r} has no statistics: tokens, waveforms and NaN give none. "
            "Pass `ignore=math.nan` to compute them from the arrays."
        )
    totals = np.array([[stored.count] * len(stored.sums), stored.sums, stored.squares])
    return totals.reshape(3, *layout.fixed_shape)


def _totals_by_reading(reader: StoreReader, layout: Layout, ignore: float) -> np.ndarray:
    totals = np.zeros((3, *layout.fixed_shape))
    for rows in sweep.chunks(reader, [layout], range(len(reader)), _BYTES_AT_ONCE):
        arrays = sweep.whole_arrays(reader, layout, rows)
        frames = np.concatenate(arrays) if layout.varies else np.stack(arrays)
        counted = (frames != float(ignore)) & ~np.isnan(frames)
        values = np.where(counted, frames, 0).astype(np.float64)
        totals += counted.sum(0), values.sum(0), np.square(values).sum(0)
    return totals
