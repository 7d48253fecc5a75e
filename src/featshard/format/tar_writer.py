"""Writes a tar. Any thread wraps items as members; one thread adds them, in order."""

import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash

from featshard.format.encodings import Pieces
from featshard.format.moments import Moments
from featshard.format.tar import BLOCK, Digests, Entry, Skip, Summary, Table, header, key_of, record_bytes
from featshard.util.files import checksum

_SYNC_EVERY = 32 << 20
_MAX_BUFFERS = 1024  # that one `writev` takes


class Wrapped(msgspec.Struct, gc=False):
    """An item's two members. Its entry's `offset` and `end` count from the item's own start."""

    entry: Entry
    content: int
    buffers: Pieces


def wrap(entry: Entry, content: int, pieces: Pieces, metadata: bytes, suffix: str) -> Wrapped:
    key, entry.size = key_of(entry.id), sum(map(len, pieces))
    before = header(f"{key}.{suffix}", entry.size)
    after = bytes(-entry.size % BLOCK) + header(f"{key}.json", len(metadata))
    after += metadata + bytes(-len(metadata) % BLOCK)
    hasher = xxhash.xxh3_64()
    for piece in pieces:
        hasher.update(piece)
    entry.checksum, entry.wrapping_checksum = hasher.intdigest(), checksum(before + after)
    entry.offset, entry.end = len(before), len(before) + entry.size + len(after)
    return Wrapped(entry, content, [before, *pieces, after])


class TarWriter:
    """The caller renames the file into place once it is validated and closed."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self.entries: list[Entry] = []
        self.reread_to = 0  # bytes before it need not stay in memory
        self._contents: list[int] = []
        self._position = self._synced = 0
        # Syncing as we go keeps the disk busy while we compute, and leaves little for the end.
        self._syncer = ThreadPoolExecutor(1)
        self._sync: Future[None] = self._syncer.submit(lambda: None)

    def add(self, items: Sequence[Wrapped]) -> None:
        self._write([buffer for item in items for buffer in item.buffers])
        for item in items:
            entry = item.entry
            entry.offset += self._position
            entry.end = self._position = self._position + entry.end
            self.entries.append(entry)
            self._contents.append(item.content)
        if self._position - self._synced > _SYNC_EVERY and self._sync.done():
            self._start_sync()

    def finish(self, skips: list[Skip], moments: Moments | None, digests: Digests) -> Summary:
        """Write the record. The file can be read from now on; `close` waits for the disk."""
        data, summary = record_bytes(Table(self.entries, skips, moments, self._contents), digests)
        self._write([data])
        self._position += len(data)
        self._start_sync()
        return summary

    def close(self) -> None:
        if self._descriptor < 0:
            return
        self._syncer.shutdown()
        descriptor, self._descriptor = self._descriptor, -1
        _release(descriptor, self._position)
        os.close(descriptor)
        self._sync.result()

    def _write(self, buffers: Pieces) -> None:
        first = 0
        while first < len(buffers):
            done = os.writev(self._descriptor, buffers[first : first + _MAX_BUFFERS])
            while first < len(buffers) and done >= len(buffers[first]):
                done -= len(buffers[first])
                first += 1
            if done:  # a full disk, or over 2 GB at once
                buffers[first] = memoryview(buffers[first])[done:]

    def _start_sync(self) -> None:
        self._sync.result()  # network file systems report a full quota only here
        self._sync = self._syncer.submit(self._sync_and_release, self._descriptor)
        self._synced = self._position

    def _sync_and_release(self, descriptor: int) -> None:
        os.fsync(descriptor)
        _release(descriptor, self.reread_to)


def _release(descriptor: int, size: int) -> None:
    """Drop a file's first bytes from the cache. The next writes reuse that memory, and evict no audio."""
    if size and hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(descriptor, 0, size, os.POSIX_FADV_DONTNEED)
