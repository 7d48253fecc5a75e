"""Reads planned batches. Threads put each array straight into its row of the padded batch."""

import bisect
import functools
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from featshard.format import sweep
from featshard.format.index import Rows
from featshard.format.layout import Layout
from featshard.format.reader import StoreReader
from featshard.store import Store, reader_of
from featshard.training.batch import Batch, Batcher, ReadTargets
from featshard.training.buffers import BufferPool
from featshard.training.crop import Crop
from featshard.training.options import LoaderOptions
from featshard.training.order import BatchOrder

_LOCAL_THREADS, _REMOTE_THREADS = 4, 16
_LOCAL_RUN, _REMOTE_RUN = 4 << 20, 16 << 20  # bytes that one thread reads at a time
# A consumer that takes a whole window within so many seconds gains nothing if the next is read meanwhile.
# That one then waits, and takes over its memory.
_FAST_CONSUMER_SECONDS = 0.05
Read = Callable[[], None]  # one thread's piece of work
T = TypeVar("T")


@dataclass
class _ReadWindow:
    """Batches that are read together."""

    batches: deque[tuple[Batch, list[int]]]  # each with its items' indices in the stored order
    metadata: list[Any]  # in the stored order
    reads: deque[Read]
    threads: list[Future[None]]


class BatchReader:
    def __init__(
        self, stores: Sequence[Store], options: LoaderOptions, crop: Crop | None, threads: int | None
    ) -> None:
        self._stores, self._options, self._crop = stores, options, crop
        self._readers = list(map(reader_of, stores))
        self._firsts = [0, *itertools.accumulate(map(len, stores))]
        self._batcher = Batcher(stores, options.features, crop)
        self._is_remote = any(reader.folder.is_remote for reader in self._readers)
        self._threads = threads or self._usual_threads()

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchReader, (self._stores, self._options, self._crop, self._threads)

    def _usual_threads(self) -> int:
        if self._is_remote:
            return _REMOTE_THREADS
        # Streaming mostly copies, and more threads than cores would only pass the GIL around.
        return min(_LOCAL_THREADS, os.cpu_count() or 1) if self._options.streaming else _LOCAL_THREADS

    @property
    def needs_one_process(self) -> bool:
        """A run's items go to many batches. Workers that each fetched their own would cut it into pieces."""
        return self._is_remote and self._options.streaming

    def read(self, plan: BatchOrder, steps: range, seed: Sequence[int]) -> Generator[Batch, None, None]:
        """Yield the batches of `plan`, which are those of `steps`. The next window is read meanwhile."""
        by_window = plan.windows.__getitem__ if self._options.streaming else None
        pool, buffers = ThreadPoolExecutor(self._threads, "featshard-read"), BufferPool.for_epoch()
        started: deque[_ReadWindow] = deque()
        windows = (
            self._start([(plan.batch(at), [*seed, steps[at]]) for at in window], pool, buffers)
            for _, window in itertools.groupby(range(len(plan)), by_window)
        )
        delay = _FAST_CONSUMER_SECONDS if self._options.streaming and not self._is_remote else 0

        def read_ahead(count: int) -> None:
            started.extend(itertools.islice(windows, max(0, count - len(started))))

        try:
            read_ahead(1 if delay else 2)
            while started:
                for thread in started[0].threads:
                    thread.result()
                waited = 0.0
                while started[0].batches:
                    batch, indices = started[0].batches.popleft()
                    self._batcher.finish(batch, [started[0].metadata[index] for index in indices])
                    handed_out = time.monotonic()
                    yield batch
                    if (waited := waited + time.monotonic() - handed_out) > delay:
                        read_ahead(2)
                started.popleft()
                read_ahead(1 if delay else 2)
        finally:
            for window in started:
                window.reads.clear()
            pool.shutdown(wait=False, cancel_futures=True)
            buffers.hand_on()

    def _start(
        self,
        planned: Sequence[tuple[np.ndarray, Sequence[int]]],
        pool: ThreadPoolExecutor,
        buffers: BufferPool,
    ) -> _ReadWindow:
        positions = np.concatenate([batch for batch, _ in planned])
        ascending = np.argsort(positions, kind="stable")
        rows = self._rows(positions[ascending].tolist(), pool)
        stores = [store for store, own in enumerate(rows) for _ in range(len(own))]
        frames = {
            name: [count for store, own in enumerate(rows) for count in own.frames(self._column(store, name))]
            for name in self._options.features
        }
        window, targets = _ReadWindow(deque(), [None] * len(stores), deque(), []), ReadTargets()
        in_batch_order = iter(np.argsort(ascending).tolist())
        for items, seed in planned:
            indices = list(itertools.islice(in_batch_order, len(items)))
            lengths = {name: _pick(counts, indices) for name, counts in frames.items()}
            batch = self._batcher.lay_out(_pick(stores, indices), lengths, seed, buffers, targets)
            window.batches.append((batch, indices))
        window.reads.extend(self._reads(rows, ascending.tolist(), targets, window.metadata))
        window.threads += [
            pool.submit(_work, window.reads) for _ in range(min(self._threads, len(window.reads)))
        ]
        return window

    def _column(self, store: int, feature: str) -> int:
        return self._readers[store].layouts[feature].column

    def _rows(self, positions: list[int], pool: ThreadPoolExecutor) -> list[Rows]:
        """Return each store's rows among these ascending positions."""
        rows = []
        for reader, (first, end) in zip(self._readers, itertools.pairwise(self._firsts), strict=True):
            own = positions[bisect.bisect_left(positions, first) : bisect.bisect_left(positions, end)]
            own = [position - first for position in own]
            if reader.folder.is_remote:
                parts = [own[part] for part in self._for_each_thread(len(own))]
                rows.append(Rows.joined(list(pool.map(reader.index.rows, parts))))
            else:
                rows.append(reader.index.rows(own))
        return rows

    def _reads(
        self, rows: list[Rows], slots: list[int], targets: ReadTargets, metadata: list[Any]
    ) -> Iterator[Read]:
        """`slots` has each row's index in `targets`."""
        first = 0
        for reader, layouts, own in zip(self._readers, self._batcher.layouts, rows, strict=True):
            for part in self._for_each_thread(len(own)):
                yield functools.partial(_read_metadata, reader, own[part], metadata, first + part.start)
            for part in self._runs(own, layouts):
                run, indices = own[part], slots[first + part.start : first + part.stop]
                for layout in layouts:
                    outs = _pick(targets.outs[layout.name], indices)
                    firsts = (
                        _pick(found, indices) if (found := targets.first_frames.get(layout.name)) else None
                    )
                    yield functools.partial(self._read_feature, reader, layout, run, firsts, outs)
            first += len(own)

    def _runs(self, rows: Rows, layouts: Sequence[Layout]) -> Iterator[slice]:
        """Split rows into runs of neighbours. The gaps in a run are other workers' items."""
        gap, most = max(2, self._options.run_length), _REMOTE_RUN if self._is_remote else _LOCAL_RUN
        first = size = 0
        sizes = zip(*(rows.sizes(layout.column) for layout in layouts), strict=True)
        for index, own_sizes in enumerate(sizes):
            if index and (size >= most or rows.positions[index] - rows.positions[index - 1] >= gap):
                yield slice(first, index)
                first, size = index, 0
            size += sum(own_sizes)
        if rows:
            yield slice(first, len(rows))

    def _for_each_thread(self, count: int) -> list[slice]:
        size = -(-count // self._threads) or 1
        return [slice(first, first + size) for first in range(0, count, size)]

    def _read_feature(
        self,
        reader: StoreReader,
        layout: Layout,
        rows: Rows,
        firsts: list[int] | None,
        outs: list[np.ndarray],
    ) -> None:
        if self._options.streaming:
            sweep.will_read(reader, layout, rows)
        if firsts:
            sweep.read_spans(reader, layout, rows, firsts, outs)
        else:
            sweep.read_arrays(reader, layout, rows, outs)


def _read_metadata(reader: StoreReader, rows: Rows, into: list[Any], first: int) -> None:
    into[first : first + len(rows)] = reader.metadata_of(rows)


def _pick(values: Sequence[T], indices: Sequence[int]) -> list[T]:
    return [values[index] for index in indices]


def _work(reads: deque[Read]) -> None:
    while True:
        try:
            read = reads.popleft()
        except IndexError:
            return
        read()
