"""The arrays that a source made from stores takes from them. No audio is looked at to find one."""

from collections.abc import Sequence
from functools import cache, lru_cache

import msgspec

from featshard.format.reader import StoreReader, reopen
from featshard.format.tar import Entry, Table, Tar
from featshard.items import Item, Stored

_OPEN_TARS = 64


class ParentFeatures(msgspec.Struct, frozen=True):
    store: str
    digest: str  # of the store when it was read
    names: dict[str, str]  # for each feature whose arrays it has, its name there


class ParentArrays:
    def __init__(self, parents: Sequence[ParentFeatures] = ()) -> None:
        self.parents = parents
        self._reader, self._table = cache(self._open_store), lru_cache(_OPEN_TARS)(self._read_table)

    def has_any(self, feature: str) -> bool:
        return any(feature in parent.names for parent in self.parents)

    def has(self, feature: str, item: Item) -> bool:
        return item.stored is not None and feature in self.parents[item.stored.parent].names

    def find(self, feature: str, stored: Stored) -> tuple[Tar, Entry, int]:
        """Return an array's tar and entry, and the checksum of its input."""
        tar, table = self._table(stored.parent, self.parents[stored.parent].names[feature], stored.shard)
        return tar, table.entries[stored.place], table.contents[stored.place] if table.contents else 0

    def _open_store(self, parent: int) -> StoreReader:
        return reopen(self.parents[parent].store, self.parents[parent].digest)

    def _read_table(self, parent: int, name: str, shard: int) -> tuple[Tar, Table]:
        return (tar := self._reader(parent).open_tar(name, shard)), tar.table()
