"""Rereads a tar against its own record. It needs no config, no manifest and no audio."""

import io
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence

from featshard.errors import Problems, ShardError
from featshard.format.fetch import File
from featshard.format.tar import BLOCK, RECORD_MEMBER, Entry, Table, Tar, ascii_sum, record_bytes
from featshard.util.files import checksum

_READ_SIZE = 1 << 20  # stays in the cache for the passes over it
Member = tuple[str, int, int]  # name, offset, size
Check = Callable[[Entry, int, memoryview], str | None]  # an entry, its start and its bytes -> a problem


def reread(tar: Tar, table: Table) -> None:
    """Raise ShardError unless every byte agrees with its checksum."""
    check_record(tar, table, reread_items(tar.file, table.entries, range(len(table.entries))))


def check_record(tar: Tar, table: Table, of_items: Iterable[str]) -> None:
    problems, entries = Problems(), table.entries
    for problem in of_items:
        problems.add(problem)
    start = entries[-1].end if entries else 0
    record = tar.read(start, tar.size - start)
    expected = [(RECORD_MEMBER, BLOCK, len(record) - 3 * BLOCK)]
    if record != record_bytes(table, tar.summary.digests)[0] or members_of(record[: -2 * BLOCK]) != expected:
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


def members_of(data: bytes | memoryview) -> list[Member]:
    """Read members by their headers, without our record. They must fill `data`; else there are none."""
    members, position = [], 0
    try:
        while position < len(data):
            block = bytes(data[position : position + BLOCK])
            if block[156:157] != tarfile.REGTYPE or not block.isascii():
                return _members_by_tarfile(data)
            total = ascii_sum(block) - ascii_sum(block[148:156]) + 8 * ord(" ")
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
