"""The file `manifest.sqlite`: a source's items, grouped by shard, so that a job reads only its own."""

import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from errno import ENOSPC
from functools import lru_cache
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self, TypeVar

import msgspec
import numpy as np

from featshard.errors import FeatshardError
from featshard.format.account import Account
from featshard.format.validation import VALIDATION_FILE, read_validation
from featshard.items import Item, id_hash, stamp_of

T = TypeVar("T")
MANIFEST_FILE = "manifest.sqlite"
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA locking_mode = EXCLUSIVE;
    CREATE TABLE source (value TEXT);
    CREATE TABLE shards (number INTEGER PRIMARY KEY, value TEXT);
    CREATE TABLE blocks (shard INTEGER, id_hashes BLOB, items BLOB);
    CREATE INDEX blocks_by_shard ON blocks (shard);
    CREATE TABLE account (value TEXT);
    CREATE TABLE archives (key TEXT PRIMARY KEY, seek_index BLOB, listing BLOB);
"""


class Source(msgspec.Struct, frozen=True, omit_defaults=True):
    root: str
    shard_size: int
    columns: dict[str, str]
    shuffle: int | None = None
    shard_hours: float | None = None
    channels: int | None = None  # that `channel: all` keeps apart
    archives: str | None = None  # a digest of the keys of its catalogs
    derived: str | None = None  # set if it is made from stores: a digest of the stored audio that it reads

    @property
    def layout(self) -> tuple[int, float | None, int | None]:
        """What decides which items share a shard."""
        return self.shard_size, self.shard_hours, self.shuffle


class Catalog(NamedTuple):
    """What it takes the inflating of a whole gzipped tar to learn."""

    key: str
    seek_index: bytes
    listing: bytes


class Shard(msgspec.Struct, frozen=True, omit_defaults=True):
    """A shard's size, and digests of its items in order."""

    number: int
    items: int
    audio: str
    text: str
    metadata: str
    marks: dict[str, str] = {}  # by the `path` of each `marks` feature
    inherited: dict[str, str] = {}  # by feature, of the arrays that its parents have for these items


def _connect(path: Path, option: str) -> sqlite3.Connection:
    # The file has one writer and never changes afterwards, and many cluster file systems have no locks.
    return sqlite3.connect(f"{path.absolute().as_uri()}?{option}", uri=True)


class ManifestWriter:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._database = _connect(path, "nolock=1")

    def __enter__(self) -> Self:
        with self._writing():
            self._database.executescript(_SCHEMA)
        return self

    def add(self, shard: int, items: Sequence[Item], hashes: np.ndarray) -> None:
        block = (shard, hashes.astype("<u8").tobytes(), zlib.compress(msgspec.json.encode(items), 1))
        with self._writing():
            self._database.execute("INSERT INTO blocks VALUES (?, ?, ?)", block)

    def add_findings(self, account: Account, catalogs: Iterable[Catalog]) -> None:
        with self._writing():
            self._database.execute("INSERT INTO account VALUES (?)", [msgspec.json.encode(account).decode()])
            self._database.executemany("INSERT INTO archives VALUES (?, ?, ?)", catalogs)

    def finish(self, source: Source, shards: Sequence[Shard]) -> None:
        with self._writing(), self._database:
            self._database.execute("INSERT INTO source VALUES (?)", [msgspec.json.encode(source).decode()])
            rows = ((shard.number, msgspec.json.encode(shard).decode()) for shard in shards)
            self._database.executemany("INSERT INTO shards VALUES (?, ?)", rows)

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._database.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:  # SQLite reports a full quota as an I/O error
            raise OSError(ENOSPC, str(error), str(self._path)) from None


class Manifest:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.source = self._decode(self._query("SELECT value FROM source")[0][0], Source)

    def shards(self) -> list[Shard]:
        rows = self._query("SELECT value FROM shards ORDER BY number")
        return [self._decode(value, Shard) for (value,) in rows]

    def shard(self, number: int) -> Shard:
        return self._decode(self._query("SELECT value FROM shards WHERE number = ?", number)[0][0], Shard)

    def items(self, shard: int) -> list[Item]:
        blocks = self._query("SELECT items FROM blocks WHERE shard = ? ORDER BY rowid", shard)
        try:
            return [item for (block,) in blocks for item in _decode_items(zlib.decompress(block))]
        except (zlib.error, TypeError, msgspec.DecodeError) as error:
            raise self._damaged(error) from None

    def account(self) -> Account | None:
        """Return None for a store that was made before accounts were kept."""
        if not self._query("SELECT count(*) FROM sqlite_master WHERE name = 'account'")[0][0]:
            return None
        return msgspec.json.decode(self._query("SELECT value FROM account")[0][0], type=Account)

    def catalog(self, key: str) -> Catalog | None:
        row = self._of_archive("*", key)
        return Catalog(*row) if row else None

    def catalogs(self) -> Iterator[Catalog]:
        with self._reading() as database:
            rows = database.execute("SELECT * FROM archives") if self.source.archives else ()
            yield from (Catalog(*row) for row in rows)

    def seek_index(self, key: str) -> bytes | None:
        row = self._of_archive("seek_index", key)
        return row[0] if row else None

    def _of_archive(self, columns: str, key: str) -> Any:
        if not self.source.archives:
            return None
        with self._reading() as database:
            return database.execute(f"SELECT {columns} FROM archives WHERE key = ?", [key]).fetchone()

    def id_hashes(self) -> Iterator[tuple[int, bytes]]:
        """Yield shard numbers, each with the hashes of some of its ids."""
        with self._reading() as database:
            yield from database.execute("SELECT shard, id_hashes FROM blocks")

    def check(self, *, thoroughly: bool) -> None:
        """Raise FeatshardError if the file contradicts itself. This serves where it has no checksum."""
        if self._query("PRAGMA quick_check") != [("ok",)]:
            raise self._damaged("its pages are inconsistent")
        hashes: dict[int, bytes] = {}
        for number, block in self.id_hashes():
            if thoroughly:
                hashes[number] = hashes.get(number, b"") + block
            elif not isinstance(block, bytes) or len(block) % 8:
                raise self._damaged("its ids are cut short")
        for shard in self.shards():
            ids = [id_hash(item.id) for item in self.items(shard.number)] if thoroughly else []
            if thoroughly and (len(ids), np.array(ids, "<u8").tobytes()) != (
                shard.items,
                hashes.get(shard.number),
            ):
                raise self._damaged(f"shard {shard.number} has other ids than it lists")

    def _decode(self, data: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeError, TypeError) as error:
            raise self._damaged(error) from None

    def _query(self, query: str, *values: int) -> list[tuple[Any, ...]]:
        with self._reading() as database:
            rows = database.execute(query, values).fetchall()
        if not rows:
            raise self._damaged("rows are missing")
        return rows

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(_connect(self.path, "mode=ro&immutable=1")) as database:
                yield database
        except (sqlite3.DatabaseError, UnicodeError) as error:
            raise self._damaged(error) from None

    def _damaged(self, cause: object) -> FeatshardError:
        return FeatshardError(f"{self.path} is damaged ({cause}). Delete it and run again to rebuild it.")


def run_manifest(run_folder: Path, source: str) -> Path:
    return run_folder / "sources" / source / MANIFEST_FILE


def open_manifest(store: Path) -> Manifest | None:
    """Return a store's manifest, unless it is missing or damaged. The next run then writes it again."""
    path = store / MANIFEST_FILE
    with suppress(FileNotFoundError, NotADirectoryError):
        return _intact_manifest(
            path, stamp_of(str(path)), path.stat().st_ctime_ns, stamp_of(str(store / VALIDATION_FILE))
        )
    return None


@lru_cache(8)
def _intact_manifest(path: Path, *stamps: object) -> Manifest | None:
    record = None
    with suppress(FeatshardError):
        record = read_validation(path.parent)
    with suppress(FeatshardError):
        manifest = Manifest(path)
        if not (record and record.checksums):
            manifest.check(thoroughly=False)
        return None if record and record.contradicts(path) else manifest
    return None


_decode_items = msgspec.json.Decoder(list[Item]).decode
