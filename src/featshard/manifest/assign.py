"""Gives items their shards. Known ids keep theirs; new ones fill the last shard and then start others."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from featshard.errors import ShardError
from featshard.format.manifest import Manifest
from featshard.format.tar import Tar, shard_files
from featshard.items import id_hash

KnownIds = Iterable[tuple[int, bytes]]  # a shard's number, and 64-bit hashes of ids in it


class Assigner:
    def __init__(self, shard_size: int, known: KnownIds, shard_hours: float | None = None) -> None:
        hashes, numbers, counts = bytearray(), [], []
        for shard, block in known:
            hashes += block
            numbers.append(shard)
            counts.append(len(block) // 8)
        self._hashes = np.frombuffer(hashes, "<u8")
        self._shards = np.repeat(np.array(numbers, np.int32), counts)
        self._followed: int | None = 0  # how many ids have come in their old order; None once one has not
        self._shard_size = shard_size
        last = max(numbers, default=0)
        self._next_slot = last * shard_size + int(np.count_nonzero(self._shards == last))
        self._most_seconds = shard_hours and shard_hours * 3600
        self._seconds = math.inf if numbers else 0.0  # how full the last shard is was not kept

    def assign(
        self, hashes: np.ndarray, seconds_of: Callable[[list[int]], Iterable[float]] = lambda places: ()
    ) -> np.ndarray:
        """Return the shard of each id. With `shard_hours`, it asks for the seconds of the new ones."""
        if (first := self._followed) is not None:  # the usual case, and no search through memory
            self._followed = last = first + len(hashes)
            if np.array_equal(self._hashes[first:last], hashes):
                return self._shards[first:last]
            self._followed, self._shards = None, self._shards[np.argsort(self._hashes)]
            self._hashes.sort()
        shards = np.full(len(hashes), -1)
        if len(self._hashes):
            places = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
            shards = np.where(self._hashes[places] == hashes, self._shards[places], shards)
        new = np.flatnonzero(shards < 0)
        if self._most_seconds:
            shards[new] = [
                self._next_shard(seconds, self._most_seconds) for seconds in seconds_of(new.tolist())
            ]
            return shards
        shards[new] = (self._next_slot + np.arange(len(new))) // self._shard_size
        self._next_slot += len(new)
        return shards

    def _next_shard(self, seconds: float, most_seconds: float) -> int:
        if self._seconds + seconds > most_seconds + 1e-6:
            self._next_slot += -self._next_slot % self._shard_size
        self._seconds = seconds + (self._seconds if self._next_slot % self._shard_size else 0)
        self._next_slot += 1
        return (self._next_slot - 1) // self._shard_size


def known_ids(store: Path, manifest: Manifest | None, shard_size: int) -> KnownIds:
    """Return the earlier assignment: the manifest's or, where that was lost, the tars'."""
    if manifest:
        return manifest.id_hashes()
    found: dict[int, bytes] = {}
    for folder in sorted(store.glob("[!.]*/")):
        for shard, path in shard_files(folder):
            with suppress(ShardError):
                if shard not in found:
                    table = Tar(path).table()
                    ids = [entry.id for entry in table.entries] + [skip.id for skip in table.skips]
                    if len(ids) > shard_size:
                        return ()
                    found[shard] = np.array([id_hash(item_id) for item_id in ids], "<u8").tobytes()
    return found.items()
