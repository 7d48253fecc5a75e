"""Which arrays exist already. The plan and the jobs ask the same questions here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from featshard.cache.catalog import Catalog, Donor, place_hash
from featshard.cache.contents import contents_of
from featshard.errors import ShardError
from featshard.features.feature import Feature
from featshard.format.tar import Entry, Skip, Tar, root_digest
from featshard.items import Item, audio_files, files_stamp, input_key

_OPEN_DONORS = 32


@dataclass(frozen=True)
class Policy:
    """How a source's audio is told from what it was."""

    root: str
    check_audio: bool
    skip: bool  # `on_error: skip`
    features: Mapping[str, Feature]  # by recipe: an item that one refuses is left out of the others
    former_roots: Mapping[str, str]  # of tars that name none, by identity, where it is not `root`

    @cached_property
    def here(self) -> str:
        return root_digest(self.root)

    def root_of(self, tar: Tar) -> str:
        return tar.summary.digests.root or self.former_roots.get(tar.summary.identity, self.here)

    def stamp(self, item: Item) -> int:
        return files_stamp(audio_files(item), self.root)

    def cause_remains(self, skip: Skip) -> bool:
        """Skipped files are few, so they are looked at whatever `check_audio` says."""
        if not self.skip or (skip.recipe and skip.recipe not in self.features):
            return False
        files = [skip.audio] if skip.files is None else skip.files
        return skip.reads == "text" or skip.stamp == files_stamp(files, self.root)

    def skip_holds(self, skip: Skip, item: Item) -> bool:
        if not self.cause_remains(skip):
            return False
        return skip.key == (self.features[skip.recipe].key(item) if skip.recipe else input_key(item, "audio"))


class Found(NamedTuple):
    tar: Tar
    entry: Entry
    content: int  # a checksum of the input itself; 0 where featshard 0.1 took none


class Holdings:
    """The arrays of one tar, by their input."""

    def __init__(self, tar: Tar, root: str, output: Path) -> None:
        table = tar.table()
        contents = contents_of(tar, table, output)
        self.tar, self.root = tar, root
        self.arrays = [Found(tar, *pair) for pair in zip(table.entries, contents, strict=True)]
        self.by_key = {found.entry.key: found for found in self.arrays}
        self.by_content = {found.content: found for found in self.arrays if found.content}
        self.all_touched = False  # no file has the size and time that it had
        self.skips = {skip.id: skip for skip in table.skips}


class Finder:
    """Looks for one feature's arrays: in the shard's own tars, and then in the rest of the output."""

    def __init__(
        self,
        feature: Feature,
        policy: Policy,
        own: Sequence[Tar],
        output: Path,
        catalog: Catalog | None = None,
    ) -> None:
        self._feature, self._policy, self._output, self.catalog = feature, policy, output, catalog
        usable = [tar for tar in own if tar.summary.digests.recipe in (feature.recipe, *feature.convertible)]
        self.own = [Holdings(tar, policy.root_of(tar), output) for tar in usable]
        self._holdings = lru_cache(_OPEN_DONORS)(self._open)
        self.sample_agreed = False  # a sample of the arrays without a content came out the same

    @property
    def is_empty(self) -> bool:
        return not (self.own or self.catalog)

    def skip_of(self, item: Item) -> Skip | None:
        for held in self.own[:1]:
            skip = held.skips.get(item.id)
            is_ours = (
                held.root == self._policy.here and held.tar.summary.digests.recipe == self._feature.recipe
            )
            if skip and is_ours and self._policy.skip_holds(skip, item):
                return skip
        return None

    def place_hash(self, key: int, stamp: int) -> int:
        if not self._feature.reads_audio:
            return key
        return place_hash(key, stamp if self._policy.check_audio else 0, self._policy.here)

    def by_place(self, key: int, stamp: int) -> Found | None:
        """The quick test: the same place under the same root, with the same size and time."""
        for held in self.own:
            if found := self._at_place(held, key, stamp):
                return found
        for donor in self.catalog.holders(self.place_hash(key, stamp)) if self.catalog else ():
            if (other := self._holdings(donor)) and (found := self._at_place(other, key, stamp)):
                return found
        return None

    def by_content(self, content: int) -> Found | None:
        for held in self.own:
            if found := held.by_content.get(content):
                return found
        for donor in self.catalog.holders(content) if self.catalog else ():
            if (other := self._holdings(donor)) and (found := other.by_content.get(content)):
                return found
        return None

    def look_for_touching(self, items: Sequence[Item]) -> None:
        """Where no file has kept its time, the corpus was touched or copied back, and counts as moved."""
        for held in self.own if self._feature.reads_audio and self._policy.check_audio else ():
            if held.arrays and not held.by_content:
                known = ((item, held.by_key.get(self._feature.key(item))) for item in items)
                held.all_touched = not any(
                    old and old.entry.stamp == self._policy.stamp(item) for item, old in known
                )

    def moved_without_content(self, key: int) -> Found | None:
        """Return an array of the same place under another root, which only recomputing can vouch for."""
        for held in self.own:
            has_moved = held.root != self._policy.here or held.all_touched
            if has_moved and (found := held.by_key.get(key)) and not found.content:
                return found
        return None

    def _at_place(self, held: Holdings, key: int, stamp: int) -> Found | None:
        found, policy = held.by_key.get(key), self._policy
        if found is None or not self._feature.reads_audio:
            return found
        is_same = held.root == policy.here and (found.entry.stamp == stamp or not policy.check_audio)
        return found if is_same else None

    def _open(self, donor: Donor) -> Holdings | None:
        try:
            return Holdings(tar, donor.root, self._output) if (tar := donor.open(self._output)) else None
        except ShardError:
            return None
