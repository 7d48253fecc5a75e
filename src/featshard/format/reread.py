"""Rereads a tar against its own record. It needs no config, no manifest and no audio."""

import io
import struct
import tarfile
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from featshard.errors import Problems, ShardError
from featshard.format.fetch import File
from featshard.format.tar import BLOCK, RECORD_MEMBER, Entry, Table, Tar, ascii_sum, record_bytes
from featshard.util.files import checksum

_READ_SIZE = 1 << 19  # stays in the cache for the passes over it
# name, size, checksum; then what marks a plain member: the checksum's end, type, magic, and no prefix
_HEADER = struct.Struct("100s24x11s13x6s2sc100x6s82xc")
_PLAIN = (b"\0 ", tarfile.REGTYPE, b"ustar\0", b"\0")
Member = tuple[str, int, int]  # name, offset, size


def reread(tar: Tar, table: Table) -> None:
    """Raise ShardError unless every byte agrees with its checksum."""
    problems: list[str] = []
    for run in runs(table.entries):
        intact_items(tar.file, table.entries, run, problems)
    check_record(tar, table, problems)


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


def runs(entries: Sequence[Entry], first: int = 0, *, may_grow: bool = False) -> Iterator[range]:
    """Split the entries from `first` on into neighbours that are read at once.

    If they `may_grow`, an unfilled last run is held back.
    """
    while first < len(entries):
        end = 1 + bisect_left(entries, _start(entries, first) + _READ_SIZE, first, key=attrgetter("end"))
        if end > len(entries) and may_grow:
            return
        yield range(first, first := min(end, len(entries)))


def intact_items(
    file: File, entries: Sequence[Entry], run: range, problems: list[str]
) -> list[tuple[Entry, int, memoryview]]:
    """Return the entries whose bytes are intact, each with its start and bytes. The others are `problems`."""
    base = start = _start(entries, run.start)
    block = memoryview(file.read(base, size) if (size := entries[run[-1]].end - base) < 1 << 30 else b"")
    if size >= 1 << 30:  # one call reads at most 2 GB
        file.read_into(block := memoryview(bytearray(size)), base)
    intact = []
    for entry in entries[run.start : run.stop]:
        data, first = block[start - base : entry.end - base], entry.offset - start
        if checksum(data[first : first + entry.size]) != entry.checksum:
            problems.append(f"item {entry.id!r}: its array is damaged (wrong checksum)")
        elif checksum(b"".join([data[:first], data[first + entry.size :]])) != entry.wrapping_checksum:
            problems.append(f"item {entry.id!r}: its metadata or tar headers are damaged (wrong checksum)")
        else:
            intact.append((entry, start, data))
        start = entry.end
    return intact


def members_of(data: bytes | memoryview) -> list[Member]:
    """Read members by their headers, without our record. They must fill `data`; else there are none."""
    members, position, end = [], 0, len(data)
    try:
        while position < end:
            fields = _HEADER.unpack_from(data, position)
            if fields[4] != tarfile.REGTYPE:
                return _members_by_tarfile(data)
            if fields[3:] != _PLAIN:
                return []
            stated, size = fields[2], int(fields[1], 8)
            position += BLOCK
            if int(stated, 8) != ascii_sum(data[position - BLOCK : position]) - sum(stated) + 7 * ord(" "):
                return []
            members.append((fields[0].rstrip(b"\0").decode(), position, size))
            position += size + -size % BLOCK
    except (ValueError, struct.error, tarfile.TarError):
        return []
    return members if position == end else []


def _members_by_tarfile(data: bytes | memoryview) -> list[Member]:
    """It takes twenty times as long, so it reads only long and non-ASCII names."""
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:", encoding="utf-8") as archive:
        members = [(member.name, member.offset_data, member.size) for member in archive]
        return members if archive.offset == len(data) else []
