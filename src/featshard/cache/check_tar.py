"""Rereads one tar: against its own record, as other programs will read it, and against the manifest."""

import io
import math
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from featshard import audio
from featshard.errors import Problems, ShardError
from featshard.extractors.records import Clock, Shape
from featshard.features.feature import Feature
from featshard.format import encodings, metadata
from featshard.format.fetch import File
from featshard.format.tar import BLOCK, RECORD_MEMBER, Entry, Table, Tar, key_of, record_bytes
from featshard.items import Item
from featshard.util.files import checksum

_READ_SIZE = 1 << 20  # stays in the cache for the passes over it
Member = tuple[str, int, int]  # name, offset, size
Check = Callable[[Entry, int, memoryview], str | None]  # an entry, its start and its bytes -> a problem


def shape_of(shapes: Sequence[Shape], is_timed: bool) -> Shape:
    """Return the shape of a user's feature, which shows only in its arrays."""
    first = shapes[0] if shapes else ()
    varies = is_timed or any(shape[:1] != first[:1] for shape in shapes)
    return (None, *first[1:]) if varies else first


def fits(found: tuple[int, ...], shape: Shape) -> bool:
    return len(found) == len(shape) and all(size in (None, n) for size, n in zip(shape, found, strict=True))


def reread(tar: Tar, table: Table) -> None:
    """Raise ShardError unless every byte agrees with its checksum."""
    _check_record(tar, table, reread_items(tar.file, table.entries, range(len(table.entries))))


def _check_record(tar: Tar, table: Table, of_items: Iterable[str]) -> None:
    problems, entries = Problems(), table.entries
    for problem in of_items:
        problems.add(problem)
    start = entries[-1].end if entries else 0
    record = tar.read(start, tar.size - start)
    expected = [(RECORD_MEMBER, BLOCK, len(record) - 3 * BLOCK)]
    if record != record_bytes(table, tar.summary.digests)[0] or _members(record[: -2 * BLOCK]) != expected:
        problems.add("the record at its end is damaged")
    problems.check(str(tar.path), kind=ShardError)


def _start(entries: Sequence[Entry], place: int) -> int:
    return entries[place - 1].end if place else 0


def runs(entries: Sequence[Entry], places: range, size: int) -> Iterator[range]:
    """Split places into neighbours of about `size` bytes."""
    first = places.start
    for place in places:
        if entries[place].end - _start(entries, first) >= size or place == places[-1]:
            yield range(first, place + 1)
            first = place + 1


def reread_items(
    file: File, entries: Sequence[Entry], places: range, check: Check | None = None
) -> list[str]:
    """Return the problems of these entries' bytes."""
    problems = []
    for run in runs(entries, places, _READ_SIZE):
        base = _start(entries, run.start)
        block = memoryview(file.read(base, size) if (size := entries[run[-1]].end - base) < 1 << 30 else b"")
        if size >= 1 << 30:  # one call reads at most 2 GB
            file.read_into(block := memoryview(bytearray(size)), base)
        for place in run:
            entry, start = entries[place], _start(entries, place)
            data, first = block[start - base : entry.end - base], entry.offset - start
            if checksum(data[first : first + entry.size]) != entry.checksum:
                problem: str | None = "its array is damaged (wrong checksum)"
            elif checksum(b"".join([data[:first], data[first + entry.size :]])) != entry.wrapping_checksum:
                problem = "its metadata or tar headers are damaged (wrong checksum)"
            else:
                problem = check(entry, start, data) if check else None
            if problem:
                problems.append(f"item {entry.id!r}: {problem}")
    return problems


class Expected:
    """What a feature's tar must hold for a shard's items."""

    def __init__(self, feature: Feature, items: Sequence[Item], columns: metadata.Columns) -> None:
        origin = items[0].origin
        self._feature = feature.with_channels(origin.channels if origin else None)
        self._items, self._columns = {item.id: item for item in items}, columns

    def check_item(self, entry: Entry, start: int, data: memoryview) -> str | None:
        if (item := self._items.get(entry.id)) is None:
            return "it is not in the manifest"
        feature, key, members = self._feature, key_of(item.id), _members(data)
        if [name for name, _, _ in members] != [f"{key}.{feature.encoding.suffix}", f"{key}.json"]:
            return "its members' names differ from the manifest's id, or are no sound tar members"
        (_, offset, size), (_, row_offset, row_size) = members
        if (start + offset, size) != (entry.offset, entry.size):
            return "the record points to other bytes than its tar header"
        if entry.key != feature.key(item):
            return "it was computed from another input than the manifest's"
        if data[row_offset : row_offset + row_size] != metadata.encode(item, entry.duration, self._columns):
            return "its metadata differs from the manifest's"
        return _array_problem(entry, data[offset : offset + size], feature)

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
        misfits = [
            f"item {entry.id!r}: its shape is {entry.shape}, not {shape}"
            for entry in entries
            if not fits(entry.shape, shape)
        ]
        _check_record(tar, table, [*problems, *misfits])


def check_tar(tar: Tar, feature: Feature, items: Sequence[Item], columns: metadata.Columns) -> None:
    """Raise ShardError unless the tar holds exactly these items, in order, with sound arrays."""
    expected, entries = Expected(feature, items, columns), tar.table().entries
    expected.check_whole(
        tar, entries, reread_items(tar.file, entries, range(len(entries)), expected.check_item)
    )


def _members(data: bytes | memoryview) -> list[Member]:
    """Read members by their headers, without our record. They must fill `data`; else there are none."""
    members, position = [], 0
    try:
        while position < len(data):
            block = bytes(data[position : position + BLOCK])
            if block[156:157] != tarfile.REGTYPE:
                return _members_by_tarfile(data)
            total = sum(block.translate(None, b"\0")) - sum(block[148:156]) + 8 * ord(" ")
            if block[257:263] != b"ustar\0" or block[345] or int(block[148:154], 8) != total:
                return []
            size = int(block[124:135], 8)
            members.append((block[:100].partition(b"\0")[0].decode(), position + BLOCK, size))
            position += BLOCK + size + -size % BLOCK
    except (ValueError, IndexError, tarfile.TarError):
        return []
    return members if position == len(data) else []


def _members_by_tarfile(data: bytes | memoryview) -> list[Member]:
    """It takes twenty times as long, so it reads only long and non-ASCII names."""
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:", encoding="utf-8") as archive:
        members = [(member.name, member.offset_data, member.size) for member in archive]
        return members if archive.offset == len(data) else []


def _array_problem(entry: Entry, member: memoryview, feature: Feature) -> str | None:
    try:
        array = feature.encoding.parse(member, np.dtype(feature.dtype))
    except (ValueError, RuntimeError) as error:
        return f"its array does not decode ({error})"
    if array.dtype != feature.dtype:
        return f"its dtype is {array.dtype}, not {feature.dtype}"
    if array.shape != entry.shape:
        return f"its shape is {array.shape}, where the record says {entry.shape}"
    if not 0 < entry.duration < math.inf:
        return f"its duration is {entry.duration}"
    if (clock := feature.output.clock) and (problem := _length_problem(array.shape, entry.duration, clock)):
        return f"its shape is {array.shape}, where {problem}"
    if encodings.all_finite(array) or (feature.output.allow_nan and not np.isinf(array).any()):
        return None
    return "it holds NaN or infinite values"


def _length_problem(shape: tuple[int, ...], duration: float, clock: Clock) -> str | None:
    if (frames := clock.frames(audio.num_samples(duration, clock.sample_rate))) is not None:
        return None if shape[:1] == (frames,) else f"{duration:.3f} s should give {frames} frames"
    rate = clock.sample_rate / clock.hop
    if clock.slack is not None and (not shape or abs(shape[0] - duration * rate) > 3 + clock.slack * rate):
        return f"`frame_shift` should give about {duration * rate:.0f} frames"
    return None
