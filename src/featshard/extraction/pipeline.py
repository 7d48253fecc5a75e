"""The loop of every job: decode each item once, compute its features, and write a tar for each.

    threads: decode, reuse,   ->  one thread: start    ->  threads: encode,  ->  write in  ->  threads:
    light features                a model's batches        checksum              order         reread, sum

All stages work at once, and shards follow one another with no pause. With one core they take turns.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from typing import Protocol

from featshard import audio
from featshard.cache.item_audio import ItemAudio
from featshard.cache.reuse import ArrayFinder
from featshard.cache.timing import Laps
from featshard.extraction import steps
from featshard.extraction.batch import Batch, Row
from featshard.extraction.engines import Engines
from featshard.extraction.writer import ShardWriter, Validated
from featshard.features.engine import Engine
from featshard.features.pieces import Result
from featshard.items import Item
from featshard.util import streams

_CHUNK_SECONDS, _CHUNK_ITEMS = 60.0, 128  # a thread's share at a time
_MAX_CHUNKS_AHEAD = 64
Shard = tuple[ShardWriter, Mapping[str, ArrayFinder]]
Receivers = list[Callable[[], None]]  # each waits for the results of one engine


class Listener(Protocol):
    def progressed(self, writer: ShardWriter, items: int, seconds: float) -> None:
        """More of the shard's items, with that much audio, are written."""

    def ended(self, shard: int, feature: str, outcome: Validated | Exception) -> None: ...


class Pipeline:
    def __init__(self, engines: Engines, threads: int) -> None:
        self._engines, self._clock = engines, engines.clock
        self._window_seconds = engines.window_seconds()
        self._item_seconds = _CHUNK_SECONDS  # a running estimate
        self.pool = streams.Pool(threads)

    def close(self) -> None:
        self.pool.shutdown()

    def make_tars(self, shards: Iterable[Shard], listener: Listener) -> None:
        """`listener` hears how each tar ended."""
        finishing: Future[None] | None = None
        unfinished: set[ShardWriter] = set()
        with ExitStack() as exits:
            exits.callback(_discard, unfinished)
            finisher = exits.enter_context(ThreadPoolExecutor(1))  # it mostly waits for the disk
            for batch in exits.enter_context(closing(self._ahead(self._computed(shards)))):
                unfinished.add(batch.writer)
                self._write(batch)
                listener.progressed(batch.writer, len(batch.rows), sum(row.duration for row in batch.rows))
                if batch.is_last:
                    if finishing:
                        finishing.result()
                    finishing = finisher.submit(self._finish, batch.writer, listener)
                    unfinished.remove(batch.writer)
            if finishing:
                finishing.result()

    def compute(self, shard: Shard) -> list[Row]:
        """Return a few items with their arrays, and write nothing."""
        return [row for batch in self._computed([shard]) for row in batch.rows]

    def _ahead(self, stream: streams.Stream[streams.T]) -> streams.Stream[streams.T]:
        return streams.ahead(stream) if self.pool.threads > 1 else stream

    def _computed(self, shards: Iterable[Shard]) -> streams.Stream[Batch]:
        decoded = streams.ordered_map(self.pool, self._decode, self._chunks(shards), self._chunks_ahead)
        started = self._started(self._windows(decoded))
        with closing(self._ahead(started) if self._window_seconds else started) as windows:
            for batch, receivers in windows:
                self._receive(batch, receivers)
                yield batch

    def _chunks(self, shards: Iterable[Shard]) -> Iterator[Batch]:
        for writer, finders in shards:
            items, root, first = writer.items, writer.target.policy.root, 0
            with audio.prefetching(_to_decode(writer, finders), root):
                while first < len(items):
                    end = first + max(1, min(_CHUNK_ITEMS, int(_CHUNK_SECONDS / self._item_seconds)))
                    rows = [Row(item, ItemAudio(item, root)) for item in items[first:end]]
                    yield Batch(writer, finders, rows, is_last=end >= len(items))
                    first = end

    def _chunks_ahead(self) -> int:
        """Keep every thread at work, and the next window decoded by the time that the model wants it."""
        if self.pool.threads == 1:
            return 0
        for_window = int(
            self._window_seconds
            / min(_CHUNK_ITEMS * self._item_seconds, max(_CHUNK_SECONDS, self._item_seconds))
        )
        return self.pool.threads + min(_MAX_CHUNKS_AHEAD, max(1, for_window))

    def _decode(self, chunk: Batch) -> Batch:
        """Take the arrays that exist, compute those that need no batch, and prepare the others' input."""
        laps = Laps()
        for batch in steps.decode(chunk):
            steps.look_up(batch)
            for engine in self._engines.needed_by(batch, laps):
                if (rows := steps.prepare(batch, engine)) and engine.itemwise:
                    laps.end("decoding")
                    steps.receive(batch, engine, rows, partial(_each_alone, engine, rows))
                    laps.end(*_stages_of(engine))
                    steps.encode(batch)
                    laps.end("writing")
            later = [
                feature.name
                for feature in batch.writer.features
                if feature.inputs and feature.input.sample_rate
            ]
            for row in batch.rows:
                if not any(name in row.pending for name in later):
                    row.audio.release()
            laps.end("decoding")
        self._clock.add(laps, self.pool.threads)
        mean = sum(row.duration for row in chunk.rows) / len(chunk.rows)
        self._item_seconds = max(1e-3, mean, (self._item_seconds + mean) / 2)
        return chunk

    def _windows(self, chunks: Iterable[Batch]) -> Iterator[Batch]:
        """Gather the items that wait for a model. Where a window ends depends on the items alone."""
        rows: list[Row] = []
        seconds = 0.0
        for chunk in chunks:
            for row in chunk.rows:
                if seconds and seconds >= self._window_seconds:
                    yield chunk.with_rows(rows)
                    rows, seconds = [], 0.0
                rows.append(row)
                seconds += row.duration if seconds or row.pending else 0.0
            if chunk.is_last or not seconds:
                yield chunk.with_rows(rows, chunk.is_last)
                rows, seconds = [], 0.0

    def _started(self, windows: Iterable[Batch]) -> streams.Stream[tuple[Batch, Receivers]]:
        laps = Laps()
        for window in windows:
            receivers: Receivers = []
            if any(row.pending for row in window.rows):
                laps.end(*["waiting"] if self.pool.threads > 1 else [])
                for engine in self._engines.in_order:
                    self._start(engine, window, receivers, laps)
                    laps.end(*_stages_of(engine))
                self._clock.add(laps)
            yield window, receivers
            laps = Laps()

    def _start(self, engine: Engine, window: Batch, receivers: Receivers, laps: Laps) -> None:
        names = {feature.name for feature in engine.features}
        lacking = [row for row in window.rows if not names.isdisjoint(row.pending)]
        if self._engines.is_attached(engine):  # where its input is computed, that pass gives its arrays too
            lacking = [row for row in lacking if engine.features[0].inputs[0].name not in row.pending]
        if engine.features[0].inputs and any(engine not in row.inputs for row in lacking):
            self._receive(window, receivers)
            lacking = [row for row in lacking if not names.isdisjoint(row.pending)]
        batch = window.with_rows(lacking)
        if lacking and self._engines.load(engine, batch, laps) and (rows := steps.prepare(batch, engine)):
            try:
                wait = engine.start([row.inputs[engine] for row in rows], [row.item.id for row in rows])
                receivers.append(partial(steps.receive, window, engine, rows, wait))
            except Exception as error:
                steps.abandon(window, engine, rows, error)

    def _receive(self, window: Batch, receivers: Receivers) -> None:
        def encode(rows: list[Row]) -> None:
            laps = Laps()
            steps.encode(window.with_rows(rows))
            laps.end("writing")
            self._clock.add(laps, self.pool.threads)

        while receivers:
            receivers.pop(0)()
        computed = [row for row in window.rows if row.computed]
        parts = min(self.pool.threads, len(computed))
        list(self.pool.map(encode, [computed[first::parts] for first in range(parts)]))

    def _write(self, batch: Batch) -> None:
        laps, stamps = Laps(), [row.stamp for row in batch.rows]
        for name, tar in batch.writer.tars.items():
            tar.add([row.done.get(name) for row in batch.rows], stamps)
        for row in batch.rows:
            row.done.clear()  # a long item's array must be gone before its tar is reread
        for tar in batch.writer.tars.values():
            tar.reread(self.pool)
        laps.end("writing")
        self._clock.add(laps)

    def _finish(self, writer: ShardWriter, listener: Listener) -> None:
        laps = Laps()
        outcomes = {name: tar.finish() for name, tar in writer.tars.items()}
        laps.end("writing")
        self._clock.add(laps)
        for name, timing in self._clock.take(list(outcomes)).items():
            if isinstance(outcome := outcomes[name], Validated):
                timing.recipe, timing.audio = (
                    writer.tars[name].feature.recipe,
                    writer.tars[name].computed_seconds,
                )
                outcome.timing = timing
            listener.ended(writer.number, name, outcome)


def _discard(writers: Iterable[ShardWriter]) -> None:
    for writer in writers:
        writer.discard()


def _stages_of(engine: Engine) -> list[str]:
    return [f"model {feature.name}" for feature in engine.features]


def _each_alone(engine: Engine, rows: list[Row]) -> list[list[Result]]:
    return [engine.compute_one(row.inputs[engine], row.item.id) for row in rows]


def _to_decode(writer: ShardWriter, finders: Mapping[str, ArrayFinder]) -> list[Item]:
    """Return the items whose audio is likely to be read."""
    decoding = [
        (tar.feature, finders[name]) for name, tar in writer.tars.items() if tar.feature.input.sample_rate
    ]
    if any(finder.is_empty for _, finder in decoding):
        return list(writer.items)
    return [
        item
        for item in writer.items
        if any(
            not (finder.catalog or finder.is_inherited(item))
            and not any(feature.key(item) in held.by_key for held in finder.own)
            for feature, finder in decoding
        )
    ]
