"""Rereads one tar: against its own record, as other programs will read it, and against the manifest."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from featshard import audio
from featshard.errors import ShardError
from featshard.extractors.records import Clock, Shape
from featshard.features.feature import Feature
from featshard.format import encodings, metadata
from featshard.format.fetch import File
from featshard.format.moments import Sums
from featshard.format.reread import check_record, intact_items, members_of, runs
from featshard.format.tar import Entry, Tar, key_of
from featshard.items import Item


def shape_of(shapes: Sequence[Shape], is_timed: bool) -> Shape:
    """Return the shape of a user's feature, which shows only in its arrays."""
    first = shapes[0] if shapes else ()
    varies = is_timed or any(shape[:1] != first[:1] for shape in shapes)
    return (None, *first[1:]) if varies else first


def fits(found: tuple[int, ...], shape: Shape) -> bool:
    return len(found) == len(shape) and all(size in (None, n) for size, n in zip(shape, found, strict=True))


class Checked(NamedTuple):
    """What rereading a run of entries has found."""

    problems: list[str]
    sums: list[Sums]  # for the feature's mean and variance, which are so those of the bytes in the tar


class Expected:
    """What a feature's tar must hold for a shard's items."""

    def __init__(self, feature: Feature, items: Sequence[Item], columns: metadata.Columns) -> None:
        origin = items[0].origin
        self._feature = feature.with_channels(origin.channels if origin else None)
        self._items, self._columns = {item.id: item for item in items}, columns
        self._dtype = np.dtype(feature.dtype)

    def check_run(self, file: File, entries: Sequence[Entry], run: range) -> Checked:
        feature, problems, ids, arrays = self._feature, list[str](), [], []
        for entry, start, data in intact_items(file, entries, run, problems):
            if isinstance(found := self._array_or_problem(entry, start, data), str):
                problems.append(f"item {entry.id!r}: {found}")
            else:
                ids.append(entry.id)
                arrays.append(found)
        sums = feature.sums(arrays) if feature.has_moments else []
        # Finite sums of squares prove finite values.
        if not (sums and all(math.isfinite(totals[:, 1].max()) for _, totals in sums)):
            problems += [
                f"item {name!r}: it holds NaN or infinite values"
                for name, array in zip(ids, arrays, strict=True)
                if not (
                    encodings.all_finite(array) or (feature.output.allow_nan and not np.isinf(array).any())
                )
            ]
        return Checked(problems, sums)

    def _array_or_problem(self, entry: Entry, start: int, data: memoryview) -> np.ndarray | str:
        if (item := self._items.get(entry.id)) is None:
            return "it is not in the manifest"
        feature, key, members = self._feature, key_of(item.id), members_of(data)
        if [member[0] for member in members] != [f"{key}.{feature.encoding.suffix}", f"{key}.json"]:
            return "its members' names differ from the manifest's id, or are no valid tar members"
        (_, offset, size), (_, row_offset, row_size) = members
        if start + offset != entry.offset or size != entry.size:
            return "the record points to other bytes than its tar header"
        if entry.key != feature.key(item):
            return "it was computed from another input than the manifest's"
        row = data[row_offset : row_offset + row_size].tobytes()
        if row != metadata.encode(item, entry.duration, self._columns):
            return "its metadata differs from the manifest's"
        try:
            array = feature.encoding.parse(data[offset : offset + size], self._dtype)
        except (ValueError, RuntimeError) as error:
            return f"its array does not decode ({error})"
        if array.dtype != self._dtype:
            return f"its dtype is {array.dtype}, not {feature.dtype}"
        if (shape := array.shape) != entry.shape:
            return f"its shape is {shape}, where the record says {entry.shape}"
        if not 0 < entry.duration < math.inf:
            return f"its duration is {entry.duration}"
        if (clock := feature.output.clock) and (problem := _length_problem(shape, entry.duration, clock)):
            return f"its shape is {shape}, where {problem}"
        return array

    def check_whole(self, tar: Tar, checked: Sequence[Entry], problems: Sequence[str]) -> None:
        """Raise ShardError for any of the `problems` of the `checked` entries, or one of the whole tar."""
        table, output = tar.table(), self._feature.output
        skipped, entries = {skip.id for skip in table.skips}, table.entries
        if [entry.id for entry in entries] != [name for name in self._items if name not in skipped]:
            raise ShardError(f"{tar.path}: its ids, or their order, differ from the manifest's")
        if entries != checked:
            raise ShardError(f"{tar.path}: its record differs from the items that were reread")
        if (shape := output.shape) is None:
            shape = shape_of([entry.shape for entry in entries], bool(output.clock))
        wrong = {found for found in {entry.shape for entry in entries} if not fits(found, shape)}
        misfits = [
            f"item {one.id!r}: its shape is {one.shape}, not {shape}" for one in entries if one.shape in wrong
        ]
        check_record(tar, table, [*problems, *misfits])


def check_tar(tar: Tar, feature: Feature, items: Sequence[Item], columns: metadata.Columns) -> None:
    """Raise ShardError unless the tar holds exactly these items, in order, with valid arrays."""
    expected, entries = Expected(feature, items, columns), tar.table().entries
    problems = [one for run in runs(entries) for one in expected.check_run(tar.file, entries, run).problems]
    expected.check_whole(tar, entries, problems)


def _length_problem(shape: tuple[int, ...], duration: float, clock: Clock) -> str | None:
    if (frames := clock.frames(audio.num_samples(duration, clock.sample_rate))) is not None:
        return None if shape[:1] == (frames,) else f"{duration:.3f} s should give {frames} frames"
    rate = clock.sample_rate / clock.hop
    if clock.slack is not None and (not shape or abs(shape[0] - duration * rate) > 3 + clock.slack * rate):
        return f"`frame_shift` should give about {duration * rate:.0f} frames"
    return None
