"""The few items of a source that estimates are made from."""

import heapq
from collections.abc import Mapping

import numpy as np

from featshard.items import Item, recordings_of
from featshard.sources.archives.placing import region

SAMPLE_SIZE = 1000
_INFLATED_BYTES = 16 << 20  # of a zip, for the sample's headers
_GZIP_REGIONS = 2
_LONGEST = 8


class Sample:
    """Keeps a seeded, uniform sample: the items that drew the smallest numbers."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._draws = np.empty(0)
        self.items: list[Item] = []

    def add(self, items: list[Item]) -> None:
        draws, pool = np.append(self._draws, self._random.random(len(items))), self.items + items
        kept = (
            np.argpartition(draws, SAMPLE_SIZE)[:SAMPLE_SIZE]
            if len(pool) > SAMPLE_SIZE
            else np.arange(len(pool))
        )
        self._draws, self.items = draws[kept], [pool[place] for place in kept.tolist()]


class Longest:
    """Keeps the items that a sample would miss: those stated to be longest, and the largest whole files."""

    def __init__(self) -> None:
        self._stated: list[tuple[float, Item]] = []
        self._files: list[tuple[float, Item]] = []

    def add(self, items: list[Item], large_files: Mapping[str, int]) -> None:
        least = self._stated[-1][0] if len(self._stated) == _LONGEST else 0
        self._stated = _top(self._stated + [(s, item) for item in items if (s := _stated(item)) > least])
        if large_files:
            large = [item for item in items if item.audio in large_files and item.origin is None]
            self._files = _top(self._files + [(large_files[i.audio], i) for i in large if i.duration is None])

    @property
    def items(self) -> list[Item]:
        return [item for _, item in self._stated + self._files]


def _stated(item: Item) -> float:
    return (
        item.duration or (item.stored and item.stored.duration) or (item.origin and item.origin.stated) or 0
    )


def _top(scored: list[tuple[float, Item]]) -> list[tuple[float, Item]]:
    return heapq.nlargest(_LONGEST, scored, key=lambda pair: pair[0])


def openable(items: list[Item], row_groups: int = 0) -> list[Item]:
    """Return the items whose headers are cheap to read. A table gives a whole row group or nothing."""
    kept, inflated = [], 0
    regions: set[object] = set()
    groups: set[object] = set()
    for item in items:
        origin = recordings_of(item)[0].origin
        if origin and origin.cell:
            fits = _has_room(
                groups, (item.audio, origin.member, origin.zipped, origin.cell.group), row_groups
            )
        elif origin and origin.gzipped:
            fits = _has_room(regions, (item.audio, region(item)), _GZIP_REGIONS)
        elif origin and origin.zipped:
            fits, inflated = inflated < _INFLATED_BYTES, inflated + origin.zipped.size
        else:
            fits = True
        if fits:
            kept.append(item)
    return kept


def states_its_duration(item: Item) -> bool:
    return item.duration is not None or bool(item.stored or (item.origin and item.origin.stated))


def _has_room(taken: set[object], key: object, most: int) -> bool:
    if len(taken) < most:
        taken.add(key)
    return key in taken
