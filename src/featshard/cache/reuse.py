"""Which arrays exist already. The plan and the jobs ask the same questions here."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from featshard.cache import upgrade
from featshard.cache.catalog import CachedTar, Catalog, place_hash
from featshard.cache.parents import ParentArrays
from featshard.errors import ShardError
from featshard.features.feature import Feature
from featshard.format.tar import Entry, Skip, Tar, root_digest
from featshard.items import Item, audio_files, files_stamp, input_key

_OPEN_TARS = 32


@dataclass(frozen=True)
class ReusePolicy:
    """What decides whether a stored array, or a stored skip, still holds for an item of one source."""

    output: Path
    root: str
    check_audio: bool
    skip: bool  # `on_error: skip`
    features: Sequence[Feature]  # an item that one refuses is left out of the others
    known_roots: Mapping[str, str]  # see `upgrade.root_of`
    discarded: Collection[str] = ()  # identities of the tars whose arrays a redo has ruled out
    parents: ParentArrays = field(default_factory=ParentArrays)

    @cached_property
    def here(self) -> str:
        return root_digest(self.root)

    def root_of(self, tar: Tar) -> str:
        return upgrade.root_of(tar, self.known_roots, self.here)

    def stamp(self, item: Item) -> int:
        return item.stored.stamp if item.stored else files_stamp(audio_files(item), self.root)

    def refusing(self, skip: Skip) -> list[Feature]:
        """Return the features that may have refused an item. Two `marks` may share a recipe."""
        return [feature for feature in self.features if feature.recipe == skip.recipe]

    def cause_remains(self, skip: Skip) -> bool:
        """Skipped files are few, so they are looked at whatever `check_audio` says."""
        if not self.skip or (skip.recipe and not self.refusing(skip)):
            return False
        files = [skip.audio] if skip.files is None else skip.files
        return skip.reads == "text" or skip.stamp == files_stamp(files, self.root)

    def skip_holds(self, skip: Skip, item: Item) -> bool:
        if not self.cause_remains(skip):
            return False
        if not skip.recipe:
            return skip.key == input_key(item, "audio")
        return any(skip.key == feature.key(item) for feature in self.refusing(skip))


class Found(NamedTuple):
    tar: Tar
    entry: Entry
    content: int  # a checksum of the input itself; 0 where it is not known


class TarArrays:
    """The arrays of one tar, by their input."""

    def __init__(self, tar: Tar, root: str, output: Path) -> None:
        table = tar.table()
        contents = upgrade.contents_of(tar, table, output)
        self.tar, self.root = tar, root
        self.arrays = [Found(tar, *pair) for pair in zip(table.entries, contents, strict=True)]
        self.by_key = {found.entry.key: found for found in self.arrays}
        self.by_content = {found.content: found for found in self.arrays if found.content}
        self.skips = {skip.id: skip for skip in table.skips}


class ArrayFinder:
    """Looks for one feature's arrays: in the source's parents, the shard's own tars, and then the output."""

    def __init__(
        self, feature: Feature, policy: ReusePolicy, own: Sequence[Tar] = (), catalog: Catalog | None = None
    ) -> None:
        self._feature, self._policy, self.catalog = feature, policy, catalog
        self.own = [
            TarArrays(tar, policy.root_of(tar), policy.output)
            for tar in own
            if tar.summary.digests.recipe in feature.recipes and tar.summary.identity not in policy.discarded
        ]
        self.is_empty = not (self.own or catalog or policy.parents.has_any(feature.name))
        self._arrays_in = lru_cache(_OPEN_TARS)(self._open)

    def skip_of(self, item: Item) -> Skip | None:
        for held in self.own[:1]:
            if (skip := held.skips.get(item.id)) and held.root == self._policy.here:
                is_ours = held.tar.summary.digests.recipe == self._feature.recipe
                return skip if is_ours and self._policy.skip_holds(skip, item) else None
        return None

    def place_hash(self, key: int, stamp: int) -> int:
        if not self._feature.reads_audio:
            return key
        return place_hash(key, stamp if self._policy.check_audio else 0, self._policy.here)

    def is_inherited(self, item: Item) -> bool:
        return self._policy.parents.has(self._feature.name, item)

    def without_decoding(self, item: Item, key: int, stamp: int) -> Found | None:
        if item.stored and self.is_inherited(item):
            return Found(*self._policy.parents.find(self._feature.name, item.stored))
        return self.by_place(key, stamp)

    def by_place(self, key: int, stamp: int) -> Found | None:
        """The quick test: the same place under the same root, with the same size and time."""
        for held in self.own:
            if found := self._at_place(held, key, stamp):
                return found
        for cached in self.catalog.holders(self.place_hash(key, stamp)) if self.catalog else ():
            if (other := self._arrays_in(cached)) and (found := self._at_place(other, key, stamp)):
                return found
        return None

    def by_content(self, content: int) -> Found | None:
        for held in self.own:
            if found := held.by_content.get(content):
                return found
        for cached in self.catalog.holders(content) if self.catalog else ():
            if (other := self._arrays_in(cached)) and (found := other.by_content.get(content)):
                return found
        return None

    def to_adopt(self, items: Sequence[Item]) -> list[tuple[Tar, list[tuple[Item, Entry]]]]:
        """Return the own tars that `upgrade.adopt` must look at, each with the items that it concerns."""
        policy, rest = self._policy, (self._policy.output, self._policy.check_audio)
        return [
            (own.tar, moved)
            for own in self.own
            if (
                moved := upgrade.moved_without_contents(
                    own.tar, own.root, self._feature, items, policy.root, *rest
                )
            )
        ]

    def _at_place(self, held: TarArrays, key: int, stamp: int) -> Found | None:
        found, policy = held.by_key.get(key), self._policy
        if found is None or not self._feature.reads_audio:
            return found
        is_same = held.root == policy.here and (found.entry.stamp == stamp or not policy.check_audio)
        return found if is_same else None

    def _open(self, cached: CachedTar) -> TarArrays | None:
        output = self._policy.output
        try:
            return TarArrays(tar, cached.root, output) if (tar := cached.open(output)) else None
        except ShardError:
            return None
