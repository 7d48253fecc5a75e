"""A shard's tars under way. Each takes its items in order, rereads them, and is named once it is valid."""

from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from featshard.cache.check_tar import Checked, Expected
from featshard.cache.target import Target
from featshard.cache.timing import Timing
from featshard.errors import FeatshardError, Problems, ShardError
from featshard.features.feature import Feature, with_inputs
from featshard.format import encodings, moments, staging
from featshard.format.fetch import LocalFile
from featshard.format.reread import runs
from featshard.format.tar import Skip, Summary, Tar, stamps_digest, tar_path
from featshard.format.tar_writer import TarWriter, Wrapped
from featshard.items import Item
from featshard.util.files import unique_name
from featshard.util.streams import InlineExecutor

_RUNS_A_TASK = 32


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
    """A tar that was reread and found intact."""

    summary: Summary
    modified: int
    timing: Timing | None = None


class Member(msgspec.Struct, gc=False):
    """An item as it goes into a tar."""

    wrapped: Wrapped
    computed: bool

    def array(self, feature: Feature) -> Any:
        """Return the array, str or marks as a reader would get them."""
        stored = feature.encoding.parse(b"".join(self.wrapped.buffers[1:-1]), np.dtype(feature.dtype))
        return encodings.unpack(stored, feature.kind)


class ShardWriter:
    """A tar that fails stops no other. Nothing reaches the disk before the first `add`."""

    def __init__(
        self,
        target: Target,
        number: int,
        items: Sequence[Item],
        features: Sequence[Feature],
        leave_out: Mapping[str, Skip] | None = None,
    ) -> None:
        self.target, self.number, self.items, self.leave_out = target, number, items, leave_out or {}
        self.tars = {feature.name: NewTar(target, feature, number, items) for feature in features}
        # Each comes before its inputs. Those that read audio come first, since they give the duration.
        readers_first = list(with_inputs(features).values())[::-1]
        self.features = sorted(readers_first, key=lambda one: not one.reads_audio)
        self._readers = {
            made.name: [tar for tar in self.tars.values() if made.name in tar.feature.lineage]
            for made in self.features
        }

    def is_wanted(self, feature: Feature) -> bool:
        """Say whether a tar that may still succeed needs this feature's arrays."""
        return any(not (tar.error or tar.has_bad_item) for tar in self._readers[feature.name])

    def fail(self, feature: Feature, error: Exception) -> None:
        for tar in self._readers[feature.name]:
            tar.fail(error)

    def meet_bad_item(self, feature: Feature) -> None:
        for tar in () if self.target.policy.skip else self._readers[feature.name]:
            tar.has_bad_item = True

    def discard(self) -> None:
        for tar in self.tars.values():
            tar.discard()


class NewTar:
    def __init__(self, target: Target, feature: Feature, shard: int, items: Sequence[Item]) -> None:
        self._target, self.feature, self._shard, self._items = target, feature, shard, items
        self._partial = unique_name(target.scratch(feature.name), f"{shard:06d}")
        self._file: _RereadFile | None = None
        self._skips: list[Skip] = []
        self._stamps: list[int] = []
        self.computed_seconds = 0.0
        self.has_bad_item = False  # the others are then only checked, to report them all
        self.error: Exception | None = None

    def fail(self, error: Exception) -> None:
        if isinstance(error, OSError) and error.filename in (None, str(self._partial)):
            error.filename = str(tar_path(self._target.store / self.feature.name, self._shard))
        self.error = self.error or error

    def add(self, outcomes: Sequence[Member | Skip | None], stamps: Sequence[int]) -> None:
        """Add what became of each item, with the stamp of its audio."""
        members = [outcome for outcome in outcomes if isinstance(outcome, Member)]
        self._skips += [outcome for outcome in outcomes if isinstance(outcome, Skip)]
        if self.has_bad_item or self.error:
            return
        try:
            if self._file is None:
                expected = Expected(self.feature, self._items, self._target.manifest.source.columns)
                self._file = _RereadFile(self._partial, expected)
            self._file.add([member.wrapped for member in members])
        except OSError as error:
            self.fail(error)
        self._stamps += [
            outcome.wrapped.entry.stamp if isinstance(outcome, Member) else stamp
            for outcome, stamp in zip(outcomes, stamps, strict=True)
        ]
        self.computed_seconds += sum(member.wrapped.entry.duration for member in members if member.computed)

    def reread(self, pool: Executor) -> None:
        """Start to check what was added since the last call."""
        if self._file and not (self.has_bad_item or self.error):
            try:
                self._file.start_rereading(pool)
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
        file, self._file = self._file, None
        with suppress(OSError):
            if file:
                file.close()
        self._partial.unlink(missing_ok=True)

    def _finish(self) -> Validated:
        target, feature, file = self._target, self.feature, self._file
        if self.has_bad_item or file is None:
            raise BadItems(self._skips, target.policy.root)
        stamps = stamps_digest(self._stamps, target.policy.here)
        digests = feature.digests(target.manifest.shard(self._shard), stamps)
        summary = file.finish(self._skips, file.reread_rest(), digests)
        try:
            file.check()
        except ShardError as error:
            raise FeatshardError(f"the new tar failed validation and was discarded: {error}") from None
        file.close()
        modified = self._partial.stat().st_mtime_ns
        staging.put_in_place(self._partial, summary, target.folders[feature.name], self._shard, target.output)
        return Validated(summary, modified)


class _RereadFile(TarWriter):
    """Checks items soon after they are written, while their bytes are still in the processor's cache."""

    def __init__(self, path: Path, expected: Expected) -> None:
        super().__init__(path)
        self._path, self._reading, self._expected = path, LocalFile(path), expected
        self._running: deque[tuple[Future[list[Checked]], int]] = deque()
        self._started = 0
        self._problems: list[str] = []
        self._moments = moments.Accumulator()

    def start_rereading(self, pool: Executor, may_grow: bool = True) -> None:
        ready = list(runs(self.entries, self._started, may_grow=may_grow))
        for first in range(0, len(ready), _RUNS_A_TASK):
            some = ready[first : first + _RUNS_A_TASK]
            self._started = some[-1].stop
            self._running.append((pool.submit(self._check_runs, some), self.entries[self._started - 1].end))
        while self._running and (self._running[0][0].done() or not may_grow):
            task, end = self._running.popleft()
            for problems, sums in task.result():
                self._problems += problems
                for one in sums:
                    self._moments.add(one)
            self.reread_to = end

    def reread_rest(self) -> moments.Moments | None:
        self.start_rereading(InlineExecutor(), may_grow=False)
        return self._moments.result()

    def check(self) -> None:
        self._expected.check_whole(Tar(self._path), self.entries[: self._started], self._problems)

    def _check_runs(self, some: Sequence[range]) -> list[Checked]:
        return [self._expected.check_run(self._reading, self.entries, run) for run in some]
