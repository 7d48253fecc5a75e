"""The listing and seek index of each large gzipped tar. A store's manifest keeps them."""

import sqlite3
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from featshard.audio import gzipped
from featshard.format.manifest import Catalog, Manifest
from featshard.sources.archives import tars


class GzipIndexes:
    def __init__(self) -> None:
        self.previous: Manifest | None = None
        self.keys: list[str] = []
        self._database: sqlite3.Connection | None = None  # a temporary file: there may be thousands
        self._lock = threading.Lock()

    def listing(self, path: Path) -> tars.TarListing:
        """List a gzipped tar, and make its middle reachable. Only a new one is inflated for that."""
        key = gzipped.content_key(str(path))
        if known := self._get(key) or (self.previous and self.previous.catalog(key)):
            self.add(known)
            return msgspec.msgpack.decode(zlib.decompress(known.listing), type=tars.TarListing)
        found = tars.listing(path, path.stat().st_size)
        if found.size > gzipped.SPACING:
            self.add(
                Catalog(key, gzipped.make_index(str(path)), zlib.compress(msgspec.msgpack.encode(found), 1))
            )
        return found

    def __iter__(self) -> Iterator[Catalog]:
        return filter(None, map(self._get, self.keys))

    def add(self, index: Catalog) -> None:
        with self._lock:
            if self._database is None:
                self._database = sqlite3.connect("", check_same_thread=False)
                self._database.execute("CREATE TABLE indexes (key TEXT PRIMARY KEY, seek_index, listing)")
                gzipped.use_seek_indexes(index.key, self._seek_index)
            if self._database.execute("INSERT OR IGNORE INTO indexes VALUES (?, ?, ?)", index).rowcount:
                self.keys.append(index.key)

    def _get(self, key: str) -> Catalog | None:
        with self._lock:
            query = "SELECT * FROM indexes WHERE key = ?"
            row = self._database.execute(query, [key]).fetchone() if self._database else None
        return Catalog(*row) if row else None

    def _seek_index(self, key: str) -> bytes | None:
        return found.seek_index if (found := self._get(key)) else None
