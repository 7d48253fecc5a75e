"""One tar under way: takes its items in order, rereads them, and gets its name once it is validated."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from featshard.cache.check_tar import Expected, reread_items, runs
from featshard.cache.target import Target
from featshard.cache.timing import Timing
from featshard.errors import FeatshardError, Problems, ShardError
from featshard.features.feature import Feature
from featshard.format import moments, staging
from featshard.format.fetch import LocalFile
from featshard.format.tar import Skip, Summary, Tar, stamps_digest, tar_path
from featshard.format.tar_writer import TarWriter, Wrapped
from featshard.items import Item
from featshard.util.files import unique_name

_TASK_SIZE = 16 << 20  # bytes that one thread rereads


class BadItems(FeatshardError):
    """Items of a shard cannot be used, and `on_error` is `fail`."""

    def __init__(self, skips: Sequence[Skip], root: str) -> None:
        self.items = [skip.id for skip in skips]
        super().__init__(
            f"{describe_skips(skips, root).lines()}\n"
            "  Repair or remove these items, or set `on_error: skip`, and run again."
        )


def describe_skips(skips: Sequence[Skip], root: str) -> Problems:
    problems = Problems()
    for skip in skips:
        problems.add(f"item {skip.id!r} ({Path(root, skip.audio)}): {skip.cause}")
    return problems


@dataclass
class Validated:
    """A tar that was reread and found sound."""

    summary: Summary
    modified: int
    timing: Timing | None = None


class Packed(NamedTuple):
    """An item as it goes into a tar."""

    wrapped: Wrapped
    sums: moments.Sums | None
    computed: bool


class _Rereading:
    """Checks items soon after they are written, while their bytes are still in the processor's cache."""

    def __init__(self, writer: TarWriter, path: Path, expected: Expected) -> None:
        self._writer, self._file, self._expected = writer, LocalFile(path), expected
        self._running: deque[tuple[Future[list[str]], int]] = deque()
        self._started = 0
        self._problems: list[str] = []

    def catch_up(self, pool: Executor) -> None:
        entries = self._writer.entries
        for run in runs(entries, range(self._started, len(entries)), _TASK_SIZE):
            task = pool.submit(reread_items, self._file, entries, run, self._expected.check_item)
            self._running.append((task, entries[run[-1]].end))
        self._started = len(entries)
        while self._running and self._running[0][0].done():
            self._collect()

    def finish(self, tar: Tar) -> None:
        while self._running:
            self._collect()
        self._expected.check_whole(tar, self._writer.entries[: self._started], self._problems)

    def _collect(self) -> None:
        task, end = self._running.popleft()
        self._problems += task.result()
        self._writer.reread_to = end


class Sink:
    def __init__(self, target: Target, feature: Feature, shard: int) -> None:
        self._target, self.feature, self._shard = target, feature, shard
        self._partial = unique_name(target.scratch(feature.name), f"{shard:06d}")
        self._writer: TarWriter | None = None
        self._rereading: _Rereading | None = None
        self._skips: list[Skip] = []
        self._stamps: list[int] = []
        self._moments = moments.Accumulator()
        self.computed_seconds = 0.0
        self.doomed = False  # by a bad item: the others are then only checked, to report them all
        self.error: Exception | None = None

    def fail(self, error: Exception) -> None:
        if isinstance(error, OSError) and error.filename in (None, str(self._partial)):
            error.filename = str(tar_path(self._target.store / self.feature.name, self._shard))
        self.error = self.error or error

    def add(self, outcomes: Sequence[tuple[Packed | Skip | None, int]]) -> None:
        """Add what became of each item, with the stamp of its audio."""
        self._skips += [outcome for outcome, _ in outcomes if isinstance(outcome, Skip)]
        if self.doomed or self.error:
            return
        packed = [outcome for outcome, _ in outcomes if isinstance(outcome, Packed)]
        try:
            self._writer = self._writer or TarWriter(self._partial)
            self._writer.add([item.wrapped for item in packed])
        except OSError as error:
            self.fail(error)
        self._stamps += [got.wrapped.entry.stamp if isinstance(got, Packed) else own for got, own in outcomes]
        for item in packed:
            self._moments.add(item.sums)
            self.computed_seconds += item.wrapped.entry.duration * item.computed

    def reread(self, items: Sequence[Item], pool: Executor) -> None:
        """Start to check what was added since the last call. `items` are all of the shard's."""
        if self._writer and not (self.doomed or self.error):
            try:
                if not self._rereading:
                    expected = Expected(self.feature, items, self._target.manifest.source.columns)
                    self._rereading = _Rereading(self._writer, self._partial, expected)
                self._rereading.catch_up(pool)
            except Exception as error:
                self.fail(error)

    def finish(self) -> Validated | Exception:
        try:
            if not self.error:
                return self._finish()
        except Exception as error:
            self.fail(error)
        finally:
            self.discard()
        assert self.error
        return self.error

    def discard(self) -> None:
        self._rereading = None
        with suppress(OSError):
            if self._writer:
                self._writer.close()
        self._partial.unlink(missing_ok=True)

    def _finish(self) -> Validated:
        target, feature = self._target, self.feature
        if self.doomed or self._writer is None or self._rereading is None:
            raise BadItems(self._skips, target.policy.root)
        stamps = stamps_digest(self._stamps, target.policy.here)
        digests = feature.digests(target.manifest.shard(self._shard), stamps)
        summary = self._writer.finish(self._skips, self._moments.result(), digests)
        try:
            self._rereading.finish(Tar(self._partial))
        except ShardError as error:
            raise FeatshardError(f"the new tar failed validation and was discarded: {error}") from None
        self._writer.close()
        modified = self._partial.stat().st_mtime_ns
        staging.put_in_place(self._partial, summary, target.folders[feature.name], self._shard, target.output)
        return Validated(summary, modified)
