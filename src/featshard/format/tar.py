"""The tar format: keys, members, and the record at the end of each tar. See docs/store.md."""

import os
import re
import tarfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash

from featshard.errors import FeatshardError, ShardError
from featshard.format.fetch import File, LocalFile
from featshard.format.moments import Moments
from featshard.items import Reads, stamps_bytes
from featshard.util.files import checksum, digest

FORMAT_VERSION = 1
RECORD_MEMBER = "__featshard__"
BLOCK = tarfile.BLOCKSIZE
_END_OF_TAR = bytes(2 * BLOCK)
_SUMMARY_SIZE = 2 * BLOCK  # fixed, so that one read at the end of a tar finds it
_UNSAFE_IN_KEY = re.compile(r"[%./\\\x00-\x1f\x7f]|^_(?=_)")
_PLAIN_HEADER = tarfile.TarInfo().tobuf(tarfile.PAX_FORMAT)
_OWNER, _TIME, _REST = _PLAIN_HEADER[100:124], _PLAIN_HEADER[136:148], _PLAIN_HEADER[156:]
_PLAIN_SUM = sum(_OWNER + _TIME + b" " * 8 + _REST)
T = TypeVar("T")


class Entry(msgspec.Struct, array_like=True, gc=False):
    """One item of a tar. Its bytes run from the previous entry's `end` to its own."""

    id: str
    key: int  # of the extractor's input: the audio's place, or the text
    stamp: int  # of the audio file's size and time
    duration: float
    shape: tuple[int, ...]
    warnings: list[str]
    levels: tuple[float, float] | None = None  # of the audio: decibels of full scale, and the share clipped
    offset: int = 0  # of the array's member
    size: int = 0
    checksum: int = 0
    end: int = 0
    wrapping_checksum: int = 0  # of the item's other bytes: headers, padding and KEY.json


class Skip(msgspec.Struct, frozen=True, omit_defaults=True):
    """An item left out, and what must change before it is tried again."""

    id: str
    audio: str
    cause: str
    feature: str  # the one that refused it; empty where the audio is at fault
    recipe: str
    reads: Reads
    key: int
    stamp: int
    files: list[str] | None = None  # those that `stamp` covers; None: `audio` alone


class Digests(msgspec.Struct, frozen=True):
    """What a tar was made from. It is stale when these differ from the plan's."""

    recipe: str  # extractor, version, settings, model revision
    values: str  # the recipe, and each item's id and input
    metadata: str
    stamps: str  # the audio files' sizes and times, and after an `@` their root

    @property
    def root(self) -> str:
        """It is empty in tars of featshard 0.1."""
        return self.stamps.partition("@")[2]


def root_digest(root: str) -> str:
    return digest(os.fsencode(root).hex())


def stamps_digest(stamps: Sequence[int], root: str) -> str:
    return f"{xxhash.xxh3_64_hexdigest(stamps_bytes(stamps))}@{root}"


class Summary(msgspec.Struct, frozen=True):
    format: int
    digests: Digests
    items: int
    skipped: int
    size: int
    table_offset: int
    table_size: int
    table_checksum: int

    @property
    def identity(self) -> str:
        """Return a checksum that stands for every byte of the tar."""
        return xxhash.xxh3_64_hexdigest(msgspec.json.encode(self))


class Table(msgspec.Struct):
    entries: list[Entry]
    skips: list[Skip]
    moments: Moments | None = None
    # For each entry, a checksum of its input itself: the decoded samples. Tars of featshard 0.1 have none.
    contents: list[int] | msgspec.UnsetType = msgspec.UNSET


def key_of(item_id: str) -> str:
    """Escape what WebDataset or tar would misread. `urllib.parse.unquote` gives the id back."""
    if not _UNSAFE_IN_KEY.search(item_id):
        return item_id
    return _UNSAFE_IN_KEY.sub(lambda match: f"%{ord(match[0]):02X}", item_id)


def tar_path(folder: Path, shard: int) -> Path:
    return folder / f"{shard:06d}.tar"


def empty_path(folder: Path, shard: int) -> Path:
    """Return the name for a shard whose items were all skipped: readers fail on an empty `.tar`."""
    return folder / f"{shard:06d}.skipped"


def damage_mark(folder: Path, shard: int) -> Path:
    return folder / f"{shard:06d}.damaged"


def locate(folder: Path, shard: int) -> Path:
    path = tar_path(folder, shard)
    return empty_path(folder, shard) if not path.exists() and empty_path(folder, shard).exists() else path


def ascii_sum(data: bytes | memoryview) -> int:
    """Return the sum of at most a block of ASCII bytes. It is the low half of their Adler checksum."""
    return zlib.adler32(data, 0) & 0xFFFF


def header(name: str, size: int) -> bytes:
    if name.isascii() and len(name) <= 100 and size < 8**11:  # tarfile's bytes, in a tenth of its time
        encoded, length = name.encode(), b"%011o\0" % size
        total = b"%06o\0 " % (ascii_sum(encoded + length) + _PLAIN_SUM)
        return b"".join((encoded.ljust(100, b"\0"), _OWNER, length, _TIME, total, _REST))
    info = tarfile.TarInfo(name)  # time, owner and group stay zero
    info.size = size
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8", "strict")


def _summary_block(summary: Summary) -> bytes:
    line = msgspec.json.encode({"identity": summary.identity, "summary": summary})
    return line.ljust(_SUMMARY_SIZE - 1) + b"\n"


def record_bytes(table: Table, digests: Digests) -> tuple[bytes, Summary]:
    """Return all that follows the last item: the record's member and the end of the tar."""
    start = table.entries[-1].end if table.entries else 0
    line = msgspec.json.encode(table)
    line += b" " * (-(len(line) + 1) % BLOCK) + b"\n"
    head = header(RECORD_MEMBER, len(line) + _SUMMARY_SIZE)
    summary = Summary(
        format=FORMAT_VERSION,
        digests=digests,
        items=len(table.entries),
        skipped=len(table.skips),
        size=start + len(head) + len(line) + _SUMMARY_SIZE + len(_END_OF_TAR),
        table_offset=start + len(head),
        table_size=len(line),
        table_checksum=checksum(line),
    )
    return head + line + _summary_block(summary) + _END_OF_TAR, summary


class _SummaryBlock(msgspec.Struct):
    summary: Summary


class Tar:
    """A finished tar. Opening it reads only its last two kilobytes."""

    def __init__(self, path: Path | File) -> None:
        try:
            self.file = file = LocalFile(path) if isinstance(path, Path) else path
        except FileNotFoundError:
            raise ShardError(f"{path} is missing") from None
        self.path, self.size, self.modified = file.path, file.size, file.modified
        self.read, self.read_into = file.read, file.read_into
        tail_size = _SUMMARY_SIZE + len(_END_OF_TAR)
        tail = self.read(max(0, self.size - tail_size), tail_size)
        block = tail[:_SUMMARY_SIZE]
        self.summary = self._parse(block, _SummaryBlock).summary
        if tail != _summary_block(self.summary) + _END_OF_TAR or self.summary.size != self.size:
            raise self._damaged()
        if self.summary.format > FORMAT_VERSION:
            raise FeatshardError(f"{self.path} has format {self.summary.format}; upgrade featshard to use it")

    def table(self) -> Table:
        data = self.read(self.summary.table_offset, self.summary.table_size)
        if checksum(data) != self.summary.table_checksum:
            raise self._damaged()
        return self._parse(data, Table)

    def member(self, entry: Entry) -> bytes:
        data = self.read(entry.offset, entry.size)
        if checksum(data) != entry.checksum:
            raise ShardError(f"{self.path}: item {entry.id!r} is damaged (wrong checksum)")
        return data

    def _parse(self, data: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise self._damaged() from None

    def _damaged(self) -> ShardError:
        return ShardError(f"{self.path} is truncated, or the record at its end is damaged")


def open_intact_tar(folder: Path, shard: int) -> Tar | None:
    """Return a shard's tar, unless it is missing, truncated or marked as damaged."""
    if damage_mark(folder, shard).exists():
        return None
    try:
        return Tar(locate(folder, shard))
    except ShardError:
        return None


def shard_files(folder: Path) -> list[tuple[int, Path]]:
    """Return the files of `folder` that are ours, each with its shard's number."""
    found = (re.fullmatch(r"(\d{6,})\.(tar|skipped|damaged)", path.name) for path in folder.glob("[0-9]*"))
    return sorted((int(match[1]), folder / match[0]) for match in found if match)
