"""Compares one item of a real batch, as it would be stored, with the same item computed plainly."""

from collections.abc import Sequence

import numpy as np

from featshard.extractors.base import Computed
from featshard.extractors.kmeans import OnCpu, as_frames
from featshard.extractors.neural.network import TOLERANCES, relative_error, token_tolerance

_NEAR_TIES = 2  # frames, which a short item may have beyond the usual share
_GROWTH = 1.5


def is_due(size: int, largest_checked: int) -> bool:
    """The first batch is checked, and any that is much larger."""
    return size > _GROWTH * largest_checked


def problem(
    computed: Sequence[Computed],
    place: int,
    expected: Sequence[np.ndarray],
    labelled: Sequence[tuple[np.ndarray, np.ndarray]],
    precision: str,
) -> str | None:
    """`computed` has an entry for each of `expected`, and then for each pair of rows and centroids."""
    for arrays, wanted in zip(computed, expected, strict=False):
        if found := _values(arrays[place], wanted, precision):
            return found
    for arrays, (rows, centroids) in zip(computed[len(expected) :], labelled, strict=True):
        if not np.isfinite(rows).all():
            continue
        if (arrays[place][:, 0] != OnCpu(centroids)(as_frames(rows))).sum() > _NEAR_TIES:
            return "an item's units are not the nearest centroids"
    return None


def _values(found: np.ndarray, wanted: np.ndarray, precision: str) -> str | None:
    if found.shape != wanted.shape:
        return f"an item has the shape {found.shape}, and {wanted.shape} alone"
    if wanted.dtype.kind != "f":
        shares = np.array([token_tolerance(precision, column) for column in range(wanted.shape[1])])
        is_off = ((found != wanted).sum(0) > shares * len(wanted) + _NEAR_TIES).any()
        return "an item has other tokens than it has alone" if is_off else None
    fits = np.isfinite(wanted)  # a value that `dtype` cannot hold is that item's own error
    with np.errstate(all="ignore"):
        error = relative_error(found[fits].astype(np.float64), wanted[fits].astype(np.float64))
    if error <= TOLERANCES[precision] + np.finfo(wanted.dtype).eps:
        return None
    return f"an item is off by {error:.2g} from its values alone"
