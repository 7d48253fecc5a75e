"""Decides by content whether a tar still holds, where only its audio's root, size or time has changed.

Such a tar is not written again: the output's history notes that it was confirmed.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from featshard.cache.decoding import Decoding
from featshard.cache.reuse import Finder, Found, Holdings
from featshard.errors import FeatshardError
from featshard.extraction.extract import Extraction
from featshard.extraction.sink import Packed
from featshard.extraction.work import ShardWork, sounds_alike
from featshard.features.feature import Feature
from featshard.format.tar import Tar, stamps_digest

_SAMPLE = 2  # items of each tar that has no checksums of its audio
_AT_ONCE = 64
# Another card or library gives other last bits. Other audio gives differences near 1.
_TOLERANCE, _MODEL_TOLERANCE = 1e-3, 2e-2


class Confirmed(NamedTuple):
    """A tar that holds as it is."""

    tar: Tar
    stamps: str  # of its audio now
    contents: list[int]  # of its entries, if it lacks them


def recompute_sample(shard: ShardWork, extraction: Extraction) -> None:
    """Vouch for arrays of featshard 0.1 under a new root, if some of them come out the same again."""
    olds = {
        name: {
            item.id: found
            for item in shard.items
            if (found := shard.finders[name].moved_without_content(sink.feature.key(item)))
        }
        for name, sink in shard.sinks.items()
        if sink.feature.reads_audio
    }
    chosen = {item_id for found in olds.values() for item_id in _spread(list(found))}
    if not chosen:
        return
    sinks = {name: shard.sinks[name] for name, found in olds.items() if found}
    sample = replace(shard, items=[item for item in shard.items if item.id in chosen], sinks=sinks)
    works = extraction.compute(sample)
    for name, sink in sinks.items():
        pairs = [(work.outcomes.get(name), olds[name].get(work.item.id)) for work in works]
        shard.finders[name].sample_agreed = all(
            isinstance(new, Packed) and _agree(sink.feature, new, old) for new, old in pairs if old
        )


def _spread(ids: Sequence[str]) -> Sequence[str]:
    count = min(_SAMPLE, 1 + len(ids) // 32)
    return [ids[len(ids) * (2 * place + 1) // (2 * count)] for place in range(count)] if ids else []


def _agree(feature: Feature, new: Packed, old: Found) -> bool:
    storage = feature.convertible.get(old.tar.summary.digests.recipe, feature.storage)
    try:
        before = feature.encoding_of(storage).parse(old.tar.member(old.entry), np.dtype(storage.dtype))
    except FeatshardError:
        return False
    now = feature.encoding.parse(b"".join(new.wrapped.buffers[1:-1]), np.dtype(feature.dtype))
    if now.shape != before.shape:
        return False
    tolerance = _MODEL_TOLERANCE if any(other.model for other in feature.lineage()) else _TOLERANCE
    if now.dtype.kind != "f":
        return bool(np.count_nonzero(now != before) <= tolerance * now.size)
    return bool(
        np.linalg.norm(now - before.astype(np.float64))
        <= tolerance * np.linalg.norm(before.astype(np.float64))
    )


def confirm(shard: ShardWork, pool: Executor) -> dict[str, Confirmed]:
    """Return the features whose tar holds as it is."""
    policy = shard.target.policy
    sinks = sorted(shard.sinks.items(), key=lambda pair: not pair[1].feature.reads_audio)
    candidates = {name: held for name, sink in sinks if (held := _as_listed(shard, sink.feature))}
    contents = {name: [found.content for found in held.arrays] for name, held in candidates.items()}
    stamps: list[int] = []

    def differing(place: int) -> tuple[int, list[str]]:
        item, names = shard.items[place], []
        decoding = Decoding(item, policy.root)
        try:
            stamp = policy.stamp(item)
            for name, held in candidates.items():
                feature, found = shard.sinks[name].feature, held.arrays[place]
                if held.root == policy.here and found.entry.stamp == stamp:
                    continue
                if not _same(feature, shard.finders[name], found, decoding):
                    names.append(name)
                elif feature.reads_audio:
                    contents[name][place] = decoding.content(feature)
        except (FeatshardError, OSError):  # the job that follows says why
            return 0, list(candidates)
        return stamp, names

    for first in range(0, len(shard.items), _AT_ONCE):
        places = range(first, min(first + _AT_ONCE, len(shard.items))) if candidates else ()
        for stamp, names in list(pool.map(differing, places)):
            stamps.append(stamp)
            candidates = {name: held for name, held in candidates.items() if name not in names}
    now = stamps_digest(stamps, policy.here)
    return {
        name: Confirmed(held.tar, now, contents[name] if any(contents[name]) and not held.by_content else [])
        for name, held in candidates.items()
    }


def _as_listed(shard: ShardWork, feature: Feature) -> Holdings | None:
    """Return the newest tar, if it has just the manifest's items and metadata."""
    for held in shard.finders[feature.name].own[:1]:
        summary = held.tar.summary
        expected = feature.digests(shard.target.manifest.shard(shard.number), summary.digests.stamps)
        is_newest = Path(held.tar.path) == shard.target.newest(feature.name, shard.number)
        if summary.digests == expected and not summary.skipped and is_newest and not shard.leave_out:
            return held
    return None


def _same(feature: Feature, finder: Finder, found: Found, decoding: Decoding) -> bool:
    if not feature.reads_audio:
        return found.entry.duration == decoding.duration()
    if found.content:
        return found.content == decoding.content(feature)
    is_vouched_for = finder.sample_agreed and finder.moved_without_content(found.entry.key) is not None
    return is_vouched_for and sounds_alike(found.entry, decoding, feature)
