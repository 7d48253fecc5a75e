"""Decides by content whether a tar still holds, where only its audio's root, size or time has changed.

Such a tar is not written again: the output's history records that it was confirmed.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path

from featshard.cache.item_audio import ItemAudio
from featshard.cache.reuse import Found, TarArrays
from featshard.cache.target import Target
from featshard.errors import FeatshardError
from featshard.features.feature import Feature
from featshard.format.tar import Tar, stamps_digest
from featshard.items import Item

_AT_ONCE = 64


def confirm(
    target: Target, shard: int, items: Sequence[Item], features: Sequence[Feature], pool: Executor
) -> tuple[dict[str, Tar], str]:
    """Return the tars that hold as they are, by feature, and the digest of their audio's stamps now."""
    policy, ordered = target.policy, sorted(features, key=lambda feature: not feature.reads_audio)
    candidates = {one.name: held for one in ordered if (held := _as_listed(target, shard, one))}
    stamps: list[int] = []

    def differing(place: int) -> tuple[int, list[str]]:
        audio = ItemAudio(items[place], policy.root)
        try:
            stamp = policy.stamp(items[place])
            return stamp, [
                name
                for name, held in candidates.items()
                if (held.root, held.arrays[place].entry.stamp) != (policy.here, stamp)
                and not _is_same(target.features[name], held.arrays[place], audio)
            ]
        except (FeatshardError, OSError):  # the job that follows says why
            return 0, list(candidates)

    for first in range(0, len(items), _AT_ONCE):
        places = range(first, min(first + _AT_ONCE, len(items))) if candidates else ()
        for stamp, names in list(pool.map(differing, places)):
            stamps.append(stamp)
            candidates = {name: held for name, held in candidates.items() if name not in names}
    return {name: held.tar for name, held in candidates.items()}, stamps_digest(stamps, policy.here)


def _as_listed(target: Target, shard: int, feature: Feature) -> TarArrays | None:
    """Return the newest tar, if it has just the manifest's items and metadata."""
    for held in target.finder(feature, [shard]).own[:1]:
        summary = held.tar.summary
        expected = feature.digests(target.manifest.shard(shard), summary.digests.stamps)
        is_newest = Path(held.tar.path) == target.newest(feature.name, shard)
        if summary.digests == expected and not summary.skipped and is_newest:
            return held
    return None


def _is_same(feature: Feature, found: Found, audio: ItemAudio) -> bool:
    if not feature.reads_audio:
        return found.entry.duration == audio.duration()
    return found.content == audio.content(feature)
