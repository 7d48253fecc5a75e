"""The loop of every job: decode each item once, compute its features, and write a tar for each.

    threads: decode, reuse,   ->  one thread: start    ->  threads: encode,  ->  write in order  ->  reread
    light features                a model's batches        checksum, sum

Shards follow one another through it with no pause, so a device has work while the last tar is validated.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Protocol

from featshard import audio
from featshard.cache.timing import Laps, Stopwatch
from featshard.extraction.passes import Passes
from featshard.extraction.sink import Validated
from featshard.extraction.work import ShardWork, Work
from featshard.features.engine import Engine
from featshard.features.pieces import Result
from featshard.items import Item
from featshard.util import streams

_CHUNK_SECONDS, _CHUNK_ITEMS = 60.0, 32  # a thread's share at a time
_MAX_CHUNKS_AHEAD = 64


class Listener(Protocol):
    def progressed(self, shard: ShardWork, items: int, seconds: float) -> None:
        """More of the shard's items, with that much audio, are written."""

    def ended(self, shard: int, feature: str, outcome: Validated | Exception) -> None: ...


@dataclass
class _Group:
    """Consecutive items of one shard."""

    shard: ShardWork
    works: list[Work]
    is_last: bool
    started: list[tuple[Engine, list[Work], Callable[[], list[list[Result]]]]] = field(default_factory=list)


class Extraction:
    def __init__(self, passes: Passes, threads: int, clock: Stopwatch) -> None:
        self._passes, self._threads, self._clock = passes, threads, clock
        self._window_seconds = passes.window_seconds()
        self._item_seconds = _CHUNK_SECONDS  # a running estimate
        self._exits = ExitStack()
        self.pool = self._executor(threads)
        self._finisher = self._executor(1)

    def _executor(self, threads: int) -> Executor:
        if self._threads == 1:
            return streams.InlineExecutor()
        return self._exits.enter_context(ThreadPoolExecutor(threads))

    def close(self) -> None:
        self._exits.close()

    def make_tars(self, shards: Iterable[ShardWork], listener: Listener) -> None:
        """A tar that fails stops no other: `listener` hears how each ended."""
        finishing: Future[None] | None = None
        with closing(self._computed(shards)) as groups:
            for group in groups:
                self._write(group)
                listener.progressed(group.shard, len(group.works), sum(w.duration for w in group.works))
                if group.is_last:
                    if finishing:
                        finishing.result()
                    finishing = self._finisher.submit(self._finish, group.shard, listener)
        if finishing:
            finishing.result()

    def compute(self, shard: ShardWork) -> list[Work]:
        """Return a few items with their arrays, and write nothing."""
        return [work for group in self._computed([shard]) for work in group.works]

    def _computed(self, shards: Iterable[ShardWork]) -> streams.Stream[_Group]:
        gathered = streams.ordered_map(self.pool, self._gather, self._chunks(shards), self._chunks_ahead)
        started = self._started(self._windows(gathered))
        with closing(
            streams.ahead(started) if self._threads > 1 and self._window_seconds else started
        ) as groups:
            for group in groups:
                self._receive(group)
                self._pack(group.works)
                yield group

    def _chunks(self, shards: Iterable[ShardWork]) -> Iterator[_Group]:
        for shard in shards:
            with audio.prefetching(_to_decode(shard), shard.target.policy.root):
                first = 0
                while first < len(shard.items):
                    end = first + max(1, min(_CHUNK_ITEMS, int(_CHUNK_SECONDS / self._item_seconds)))
                    works = [Work(shard, item) for item in shard.items[first:end]]
                    yield _Group(shard, works, is_last=end >= len(shard.items))
                    first = end

    def _chunks_ahead(self) -> int:
        """Keep every thread at work, and the next window decoded by the time that the model wants it."""
        if self._threads == 1:
            return 0
        for_window = int(self._window_seconds / max(_CHUNK_SECONDS, self._item_seconds))
        return self._threads + min(_MAX_CHUNKS_AHEAD, max(1, for_window))

    def _gather(self, chunk: _Group) -> _Group:
        laps = Laps()
        for work in chunk.works:
            work.gather(self._passes, self._clock, laps)
        self._clock.add(laps, self._threads)
        mean = sum(work.duration for work in chunk.works) / len(chunk.works)
        self._item_seconds = max(1e-3, mean, (self._item_seconds + mean) / 2)
        return chunk

    def _windows(self, chunks: Iterable[_Group]) -> Iterator[_Group]:
        """Gather the items that wait for a batch. Where a window ends depends on the items alone."""
        works: list[Work] = []
        seconds = 0.0
        for chunk in chunks:
            for work in chunk.works:
                if seconds and seconds >= self._window_seconds:
                    yield _Group(chunk.shard, works, is_last=False)
                    works, seconds = [], 0.0
                works.append(work)
                seconds += work.duration if seconds or work.waiting else 0.0
            if chunk.is_last or not seconds:
                yield _Group(chunk.shard, works, chunk.is_last)
                works, seconds = [], 0.0

    def _started(self, windows: Iterable[_Group]) -> streams.Stream[_Group]:
        laps = Laps()
        for window in windows:
            laps.end("waiting" if self._threads > 1 and any(work.waiting for work in window.works) else None)
            for engine in self._passes.engines:
                self._start(engine, window)
                laps.end(f"model {engine.features[0].name}")
            self._clock.add(laps)
            yield window
            laps = Laps()

    def _start(self, engine: Engine, window: _Group) -> None:
        works = [work for work in window.works if engine in work.waiting]
        if any(work.awaits_upstream(engine) for work in works):
            self._receive(window)
        if works := [work for work in works if work.prepare(engine)]:
            try:
                wait = engine.start([work.inputs[engine] for work in works], [work.item.id for work in works])
                window.started.append((engine, works, wait))
            except Exception as error:
                for work in works:
                    work.abandon(engine, error)

    def _receive(self, window: _Group) -> None:
        while window.started:
            engine, works, wait = window.started.pop(0)
            try:
                for work, results in zip(works, wait(), strict=True):
                    work.receive(engine, results)
            except Exception as error:
                for work in works:
                    work.abandon(engine, error)

    def _pack(self, works: Sequence[Work]) -> None:
        def pack(part: Sequence[Work]) -> None:
            laps = Laps()
            for work in part:
                work.pack()
            laps.end("writing")
            self._clock.add(laps, self._threads)

        unpacked = [work for work in works if not work.is_packed]
        parts = min(self._threads, len(unpacked))
        list(self.pool.map(pack, [unpacked[first::parts] for first in range(parts)]))

    def _write(self, group: _Group) -> None:
        laps = Laps()
        for name, sink in group.shard.sinks.items():
            sink.add([(work.outcomes.get(name), work.stamp) for work in group.works])
        for work in group.works:
            work.outcomes.clear()  # a long item's array must be gone before its tar is reread
        for sink in group.shard.sinks.values():
            sink.reread(group.shard.items, self.pool)
        laps.end("writing")
        self._clock.add(laps)

    def _finish(self, shard: ShardWork, listener: Listener) -> None:
        laps = Laps()
        outcomes = {name: sink.finish() for name, sink in shard.sinks.items()}
        laps.end("writing")
        self._clock.add(laps)
        for name, timing in self._clock.take(list(outcomes)).items():
            if isinstance(outcome := outcomes[name], Validated):
                timing.recipe, timing.audio = (
                    shard.sinks[name].feature.recipe,
                    shard.sinks[name].computed_seconds,
                )
                outcome.timing = timing
            listener.ended(shard.number, name, outcome)


def _to_decode(shard: ShardWork) -> list[Item]:
    """Return the items whose audio is likely to be read."""
    decoding = [
        (s.feature, shard.finders[name]) for name, s in shard.sinks.items() if s.feature.input.sample_rate
    ]
    if any(finder.is_empty for _, finder in decoding):
        return list(shard.items)
    return [
        item
        for item in shard.items
        if any(
            not finder.catalog and not any(feature.key(item) in held.by_key for held in finder.own)
            for feature, finder in decoding
        )
    ]
