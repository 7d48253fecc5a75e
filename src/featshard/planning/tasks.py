"""What a stale tar needs: its arrays exist, may exist, or must be computed."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from featshard.cache.catalog import Catalog
from featshard.cache.decoding import Decoding
from featshard.cache.reuse import Finder, Policy
from featshard.cache.target import own_tars
from featshard.errors import FeatshardError, ShardError
from featshard.features.feature import Feature
from featshard.format.manifest import Manifest, Shard
from featshard.items import Item, audio_files, recordings_of

Action = Literal["extract", "repack", "compare"]
_FEW = 16  # items in doubt that the plan decodes itself, to spare a round of jobs
_SMALL_FILE = 8 << 20


@dataclass
class Task:
    """`compare`: audio must be decoded to tell whether its arrays exist. If not, they are extracted."""

    action: Action
    reason: str
    afresh: bool = False  # keep nothing that exists
    same_items: bool = False  # the tar may hold as it is: only its audio's root, size or time differs
    reused: int = 0  # arrays, with those in doubt


@dataclass
class Stale:
    """A tar that is not current, and what is known so far of its items."""

    feature: Feature
    shard: Shard
    task: Task
    folder: Path
    home: Path
    manifest: Path
    policy: Policy
    is_shaken: bool  # its source has moved, lost items or is new, so items may be old ones under new names
    lacking: int = 0  # items with no array at their place
    touched: int = 0  # of those, the ones whose id had an array or a skip before
    few: list[Item] = field(default_factory=list)  # the lacking items, where they are few

    def finder(self, catalog: Catalog | None) -> Finder:
        own = own_tars(self.home, self.folder, self.shard.number)
        return Finder(self.feature, self.policy, own, self.home.parent.parent, catalog)

    def examine(self, catalog: Catalog | None) -> None:
        """Look for each item's array at its place."""
        try:
            finder = self.finder(None)
        except ShardError:
            self.task.reason, self.task.afresh = "damaged", True
            return
        items = Manifest(self.manifest).items(self.shard.number)
        finder.look_for_touching(items)
        with_stamps = self.feature.reads_audio and self.policy.check_audio
        wanted = [
            (item, key, stamp)
            for item in items
            for key, stamp in [(self.feature.key(item), self.policy.stamp(item) if with_stamps else 0)]
            if not (finder.skip_of(item) or finder.by_place(key, stamp))
        ]
        if catalog:
            held = catalog.has([finder.place_hash(key, stamp) for _, key, stamp in wanted])
            wanted = [one for one, is_held in zip(wanted, held, strict=True) if not is_held]
        self.lacking, self.few = len(wanted), [item for item, _, _ in wanted] if len(wanted) <= _FEW else []
        self.task.reused = len(items) - self.lacking
        self.task.action = "extract" if wanted else "repack"
        if sampled := sum(bool(finder.moved_without_content(key)) for _, key, _ in wanted):
            self.task.reused, self.lacking = self.task.reused + sampled, self.lacking - sampled
            self.task.reason, self.task.same_items = "the audio has moved, so a sample is recomputed", True
        elif self.feature.reads_audio:
            before = {found.entry.id for own in finder.own for found in own.arrays if found.content}
            before |= {name for own in finder.own if own.root != self.policy.here for name in own.skips}
            self.touched = sum(item.id in before for item, _, _ in wanted)


def settle_doubts(stale: Sequence[Stale], catalog: Catalog | None, loose: int) -> None:
    """Decide which lacking arrays may exist for the same audio. `loose` arrays lie in no current tar.

    This is a forecast: every job looks for an array by content before it computes one.
    """
    loose -= sum(one.task.reused + one.touched for one in stale)
    doubtful = []
    for one in stale:
        strangers = one.lacking - one.touched
        may_exist = not strangers or (one.is_shaken and strangers <= loose)
        if one.lacking and one.feature.reads_audio and may_exist and not one.task.afresh:
            loose -= strangers
            doubtful.append(one)
    are_few = sum(one.lacking for one in doubtful) <= _FEW
    for one in doubtful:
        if are_few and all(_is_quick_to_decode(item, one.policy.root) for item in one.few):
            found = _count_by_content(one, catalog)
            one.task.action = "repack" if found == one.lacking else "extract"
            one.task.reused += found
        else:
            one.task.action, one.task.reused = "compare", one.shard.items
            one.task.reason = "the audio may be the same"


def _is_quick_to_decode(item: Item, root: str) -> bool:
    if any(recording.is_command for recording in recordings_of(item)):
        return False
    with suppress(OSError):
        return all(os.stat(Path(root, name)).st_size <= _SMALL_FILE for name in audio_files(item))  # noqa: PTH116
    return True


def _count_by_content(stale: Stale, catalog: Catalog | None) -> int:
    finder, found = stale.finder(catalog), 0
    for item in stale.few:
        with suppress(FeatshardError, OSError):  # the job says why
            found += bool(finder.by_content(Decoding(item, stale.policy.root).content(stale.feature)))
    return found


def reason_for(differences: Mapping[str, bool], otherwise: str) -> str:
    return next((reason for reason, holds in differences.items() if holds), otherwise)


def recipes_of(features: Collection[Feature]) -> set[str]:
    """Return the recipes whose arrays these features could take."""
    return {
        recipe
        for feature in features
        for made in feature.lineage()
        for recipe in (made.recipe, *made.convertible)
    }
