"""One epoch's batches for all ranks: a pure function of the items' lengths, the seed and the epoch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from featshard.errors import FeatshardError, plural
from featshard.training.options import LoaderOptions

_JITTER = 0.01  # of the lengths, when sorting: the same items then do not meet in every epoch
_BUFFER_IN_STORED_ORDER = 4  # batches; with nothing to mix, the buffer only reads ahead
_DRAWS = 64  # of an epoch's order; nearly always the first has a number of batches that fits


@dataclass(frozen=True)
class BatchOrder:
    """Batches as slices of `order`. Those of one window, which is a shuffle buffer, are read together."""

    order: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    windows: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def batch(self, step: int) -> np.ndarray:
        return self.order[self.starts[step] : self.starts[step] + self.sizes[step]]

    def select(self, steps: np.ndarray | slice) -> "BatchOrder":
        return BatchOrder(self.order, self.starts[steps], self.sizes[steps], self.windows[steps])

    def packed(self) -> "BatchOrder":
        """Return the same batches, holding no other items."""
        starts = np.cumsum(self.sizes) - self.sizes
        indices = np.repeat(self.starts - starts, self.sizes)
        indices += np.arange(len(indices))
        return BatchOrder(self.order[indices], starts, self.sizes.copy(), self.windows.copy())

    def share(self, rank: int, world_size: int) -> "BatchOrder":
        """Return a rank's batches. They are neighbours, so that ranks seldom read the same window."""
        steps = len(self) // world_size
        return self.select(slice(rank * steps, (rank + 1) * steps)).packed()

    def rest(self, world_size: int, done: int) -> "BatchOrder":
        """Return the batches that are left when each rank has taken `done` steps."""
        return self.select(np.arange(len(self)).reshape(world_size, -1)[:, done:].ravel()).packed()


@dataclass(frozen=True)
class ItemSizes:
    """The items of stores with `counts` items each.

    `batch_limits` has the size of each item's largest batch.
    """

    lengths: np.ndarray
    batch_limits: np.ndarray
    counts: Sequence[int]


def draw_epoch(items: ItemSizes, options: LoaderOptions, epoch: int, attempt: int = 0) -> BatchOrder:
    """Return an epoch's batches, as full as they come. Their number changes a little with the epoch."""
    random = np.random.default_rng([options.seed, epoch, attempt] if attempt else [options.seed, epoch])
    order = _draw(items.counts, options, random)
    if options.shuffle:
        order = _shuffle_runs(order, options.run_length, random)
    return _shuffle_steps(
        _cut_windows(order, items.lengths, items.batch_limits, options, random), options, random
    )


def count_batches(items: ItemSizes, options: LoaderOptions, first: BatchOrder) -> int:
    """Return the number of batches in every epoch, over all ranks, given the draw of epoch 0."""
    varies = (
        options.shuffle or options.weights is not None
    ) and items.batch_limits.min() < items.batch_limits.max()
    return _even_count(first, options, math.sqrt(len(first)) / 4 if varies else 0)  # about two deviations


def plan_epoch(items: ItemSizes, options: LoaderOptions, epoch: int, count: int) -> BatchOrder:
    """Return an epoch of exactly `count` batches: trainers ask for the length once, and then trust it."""
    for attempt in range(_DRAWS):
        plan = draw_epoch(items, options, epoch, attempt)
        if len(plan) >= count if options.drop_last else len(plan) <= count:
            return with_count(plan, count)
    random = np.random.default_rng([options.seed, epoch, _DRAWS])
    return with_count(_shuffle_steps(draw_epoch(items, options, 0), options, random), count)


def even_out(plan: BatchOrder, options: LoaderOptions) -> BatchOrder:
    """Return a plan with as many batches for each rank, changed as little as can be."""
    return with_count(plan, _even_count(plan, options, 0))


def with_count(plan: BatchOrder, count: int) -> BatchOrder:
    """Drop the last batches, or split the largest in two, until there are `count`."""
    for _ in range(count - len(plan)):
        step = int(plan.sizes.argmax())
        plan = plan.select(np.insert(np.arange(len(plan)), step, step))
        half = plan.sizes[step] // 2
        plan.sizes[step] = half
        plan.starts[step + 1] += half
        plan.sizes[step + 1] -= half
    return plan.select(slice(count))


def _even_count(plan: BatchOrder, options: LoaderOptions, margin: float) -> int:
    ranks, items = options.world_size, len(plan.order)
    if options.drop_last:
        if len(plan) < ranks:
            raise FeatshardError(
                f"{plural(items, 'item')} do not fill one batch for each of "
                f"{plural(ranks, 'rank')}. Lower the batch size, or remove `drop_last`."
            )
        return max(1, (len(plan) - int(margin / 2)) // ranks) * ranks
    if len(plan) > items // ranks * ranks:
        raise FeatshardError(
            f"{plural(items, 'item')} cannot give {ranks} ranks the same number of batches "
            "without repeating one. Raise the batch size, use fewer ranks, or pass `drop_last=True`."
        )
    return min(-(-(len(plan) + round(margin)) // ranks), items // ranks) * ranks


def _shuffle_steps(plan: BatchOrder, options: LoaderOptions, random: np.random.Generator) -> BatchOrder:
    if not options.shuffle:
        return plan
    steps = random.permutation(len(plan))
    if options.streaming:
        steps = steps[np.argsort(plan.windows[steps], kind="stable")]
    return plan.select(steps)


def _draw(counts: Sequence[int], options: LoaderOptions, random: np.random.Generator) -> np.ndarray:
    """Return the epoch's items. With weights, each store gives whole passes and a random part of one."""
    total = sum(counts)
    everything = np.arange(total, dtype=np.min_scalar_type(total))
    if options.weights is None:
        return everything
    bounds = np.rint(np.cumsum([0, *options.weights]) * total / sum(options.weights)).astype(np.int64)
    parts = []
    for own, wanted in zip(np.split(everything, np.cumsum(counts)[:-1]), np.diff(bounds), strict=True):
        if wanted:
            passes, rest = divmod(wanted, len(own))
            parts += [np.tile(own, passes), np.sort(_shuffle_runs(own, options.run_length, random)[:rest])]
    return np.concatenate(parts)


def _shuffle_runs(items: np.ndarray, run: int, random: np.random.Generator) -> np.ndarray:
    items = np.roll(items, random.integers(len(items)))  # the runs start elsewhere in each epoch
    if run == 1:
        random.shuffle(items)
    else:
        runs = items[: len(items) - len(items) % run].reshape(-1, run)
        runs[:] = runs[random.permutation(len(runs))]
    return items


def _cut_windows(
    order: np.ndarray,
    lengths: np.ndarray,
    batch_limits: np.ndarray,
    options: LoaderOptions,
    random: np.random.Generator,
) -> BatchOrder:
    """Cut `order` into batches, rearranging it within each window. Leftovers join the next window."""
    buffer = options.buffer_batches if options.shuffle or options.bucket else _BUFFER_IN_STORED_ORDER
    expected = np.reciprocal(batch_limits[order], dtype=np.float32).sum(dtype=np.float64)
    count = max(1, round(float(expected) / buffer))
    sizes, first = [], 0
    for window in range(count):
        end = len(order) * (window + 1) // count
        items = order[first:end]
        if options.shuffle:
            random.shuffle(items)
        if options.bucket:
            jitter = random.uniform(1 - _JITTER, 1 + _JITTER, len(items)) if options.shuffle else 1
            items[:] = items[np.argsort(lengths[items] * jitter, kind="stable")]
        found = _full_batches(batch_limits[items])
        if options.bucket and options.shuffle:
            # Cut from both ends towards a random place, or the longest would always be left over.
            found = found[: random.integers(len(found) + 1)]
            rest = items[sum(found) :]
            rest[:] = rest[::-1].copy()
            found += _full_batches(batch_limits[rest])
        first += sum(found)
        if window == count - 1 and first < end and not options.drop_last:
            found.append(end - first)
        sizes.append(np.array(found, np.int64))
    flat = np.concatenate(sizes)
    windows = np.repeat(np.arange(count, dtype=np.int32), list(map(len, sizes)))
    return BatchOrder(order, np.cumsum(flat) - flat, flat, windows)


def _full_batches(batch_limits: np.ndarray) -> list[int]:
    """Return the sizes of the batches that these items fill in turn. The rest fit in one more."""
    sizes, size, limit = [], 0, 0
    for item_limit in batch_limits.tolist():
        if size >= item_limit:
            sizes.append(size)
            size = 0
        if size == 0 or item_limit < limit:
            limit = item_limit
        size += 1
        if size == limit:
            sizes.append(size)
            size = 0
    return sizes
