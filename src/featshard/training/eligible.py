"""The items that a loader draws from, in a dozen bytes each. It reads the indexes, and no array."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from featshard.errors import FeatshardError, plural
from featshard.format.layout import Layout
from featshard.store import Store, reader_of
from featshard.training.crop import Crop
from featshard.training.filtering import Where, passing
from featshard.training.options import LoaderOptions

_NO_LIMIT = 2**31 - 1


class EligibleItems:
    """The items of all stores that pass the filters, each with its position, length and batch limit."""

    def __init__(
        self,
        stores: Sequence[Store],
        options: LoaderOptions,
        duration_range: tuple[float | None, float | None] | None,
        where: Where | None,
    ) -> None:
        self._options = options
        layouts = _agreed_layouts(stores, options.features)
        self._varying = next((layout for layout in layouts if layout.is_array and layout.varies), None)
        self._timed = next((layout for layout in layouts if layout.sample_rate), None)
        if options.max_frames and not self._varying:
            raise ValueError("`max_frames` needs a feature whose length varies. Use `max_items`.")
        if options.max_samples and not self._timed:
            raise ValueError("`max_samples` needs a feature made from audio. Use `max_duration`.")
        self.crop = Crop(options.crop, layouts) if options.crop else None

        total = sum(map(len, stores))
        positions = np.empty(total, np.min_scalar_type(total))  # as if the stores were joined end to end
        lengths, batch_limits = np.empty(total, np.float32), np.empty(total, np.int32)
        self.counts: list[int] = []
        self.firsts = np.cumsum([0, *map(len, stores)])
        end = 0
        for store, first in zip(stores, self.firsts, strict=False):
            for chosen, durations, frames in _choose(store, duration_range, where):
                filled = slice(end, end := end + len(chosen))
                positions[filled] = chosen + first
                lengths[filled], batch_limits[filled] = self._measure(store, durations, frames)
            self.counts.append(end - sum(self.counts))
        self.positions, self.lengths, self.batch_limits = positions[:end], lengths[:end], batch_limits[:end]
        self._check_counts(stores)
        self._warn_of_oversized(stores)
        np.maximum(self.batch_limits, 1, out=self.batch_limits)

    def _measure(self, store: Store, durations: np.ndarray, frames: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the length to sort by, and how many items as long as each one fit in a batch."""
        options = self._options
        lengths = durations = np.minimum(durations, options.crop or np.inf)
        if self._varying:
            lengths = frames[:, reader_of(store).layout(self._varying.name).column]
            if self.crop and self._varying.name in self.crop.frames:
                lengths = np.minimum(lengths, self.crop.frames[self._varying.name])
        samples = np.rint(durations * ((self._timed and self._timed.sample_rate) or 0))
        batch_limits = np.full(len(durations), min(options.max_items or _NO_LIMIT, _NO_LIMIT), np.float64)
        budgets = (options.max_duration, options.max_frames, options.max_samples)
        for budget, costs in zip(budgets, (durations, lengths, samples), strict=True):
            if budget:  # the margin keeps ten items of 0.1 s within 1 s
                np.fmin(
                    batch_limits, np.floor(budget / np.maximum(costs, 1e-9) * (1 + 1e-12)), out=batch_limits
                )
        return lengths, batch_limits

    def _check_counts(self, stores: Sequence[Store]) -> None:
        weights = self._options.weights or [not any(self.counts)] * len(stores)
        for store, count, weight in zip(stores, self.counts, weights, strict=True):
            if weight and not count:
                raise FeatshardError(
                    f"none of the {plural(len(store), 'item')} of {store.path} is left to load. "
                    "Loosen `duration_range` or `where`."
                )

    def _warn_of_oversized(self, stores: Sequence[Store]) -> None:
        if count := np.count_nonzero(self.batch_limits == 0):
            position = int(self.positions[self.batch_limits.argmin()])
            number = int(np.searchsorted(self.firsts, position, "right")) - 1
            item = stores[number][position - self.firsts[number]]
            warnings.warn(
                f"{plural(int(count), 'item')} over the batch's budget will come alone, such as "
                f"{item['id']!r} ({item['duration']:.1f} s). Raise the budget, or use `crop` or "
                "`duration_range`.",
                stacklevel=5,
            )


def _choose(
    store: Store, duration_range: tuple[float | None, float | None] | None, where: Where | None
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the positions, durations and frame counts of the items that pass the filters."""
    shortest, longest = duration_range or (None, None)
    first = 0
    for durations, frames in reader_of(store).index.lengths():
        outside = (durations < (shortest or 0)) | (durations > (np.inf if longest is None else longest))
        chosen = np.flatnonzero(~outside)
        if where:
            chosen = chosen[passing(reader_of(store), (chosen + first).tolist(), where)]
        yield chosen + first, durations[chosen], frames[chosen]
        first += len(durations)


def _agreed_layouts(stores: Sequence[Store], features: Sequence[str]) -> list[Layout]:
    """Return the first store's layouts, once sure that the others' arrays can share a batch with them."""
    layouts = [[reader_of(store).layout(name) for name in features] for store in stores]
    for name in features:
        first = stores[0].info["features"][name]
        for store in stores[1:]:
            other = store.info["features"][name]
            are_arrays = all(reader_of(each).layout(name).is_array for each in (stores[0], store))
            for key in ("dtype", "shape", "hop", "sample_rate") if are_arrays else ("encoding",):
                if first[key] != other[key]:
                    raise FeatshardError(
                        f"{name!r} has {key} {first[key]} in {stores[0].path} but {other[key]} in "
                        f"{store.path}. Extract both with the same settings."
                    )
            if first["recipe"] != other["recipe"]:
                warnings.warn(
                    f"{name!r} was made with other settings in {store.path} than in {stores[0].path}; "
                    "compare their dataset.yaml.",
                    stacklevel=5,
                )
    return layouts[0]
