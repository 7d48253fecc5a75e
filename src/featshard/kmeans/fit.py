"""The rule `fit`: learns a feature's centroids from a seeded sample of a source's items.

The sample's arrays come from their tars where they are stored. Otherwise they are computed, a few items
at a time, and never written.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from featshard.cache.target import Target
from featshard.errors import FeatshardError, ItemError, plural
from featshard.extraction.batch import Row
from featshard.extraction.engines import Engines
from featshard.extraction.pipeline import Pipeline
from featshard.extraction.writer import BadItems, Member, ShardWriter
from featshard.extractors.kmeans import FitSettings, as_frames
from featshard.features.feature import Feature
from featshard.format import centroids
from featshard.format.manifest import Manifest
from featshard.format.tar import Skip
from featshard.items import Item, id_hash
from featshard.kmeans.clustering import cluster
from featshard.util import units

_HELD_ITEMS = 50_000  # the manifest is read once for each such part of the sample
_ROUND_ITEMS = (4, 64)  # the first round, and the most: each item may need a tar open
_ROUND_BYTES = 2**27
Placed = tuple[int, Item]  # with its shard
log = logging.getLogger("featshard")


def fit(
    feature: Feature,
    target: Target,
    engines: Engines,
    threads: int,
    device: str,
    progressed: Callable[[float], None],
) -> None:
    """Write the centroids. `engines` compute the feature's input; `progressed` hears of the seconds read."""
    assert feature.centroids
    settings = msgspec.convert(feature.settings["fit"] or {}, FitSettings)
    library: Any = np
    if device != "cpu":
        from featshard.extractors.neural.runtime import torch as library
    with closing(Pipeline(engines, threads)) as pipeline, threadpool_limits(threads, "blas"):
        sample = _Sample(feature.inputs[0], target, pipeline, progressed)
        found = cluster(sample.arrays(settings), feature.centroids.clusters, settings.seed, library, device)
    provenance = msgspec.structs.replace(
        feature.centroids.provenance, frames=found.frames, seconds=round(sample.seconds, 3)
    )
    centroids.write(Path(feature.centroids.path), found.centroids, provenance, scratch=target.run_folder)
    log.info(
        "%s: %s fitted on %s of %s (%s); mean squared distance %.6g",
        *(feature.name, plural(len(found.centroids), "centroid"), plural(found.frames, "frame")),
        *(provenance.source, units.hours(sample.seconds), found.inertia),
    )


def sampled(manifest: Manifest, seed: int) -> Iterator[Placed]:
    """Yield all items in an order that follows from their ids and the seed, and not from their shards."""
    below = None
    while True:
        ranks = np.empty(0, np.uint64)
        shards = np.empty(0, np.int64)
        for shard, block in manifest.id_hashes():
            own = _ranks(np.frombuffer(block, "<u8"), seed)
            own = own if below is None else own[own > below]
            own = own[own < ranks[-1]] if len(ranks) == _HELD_ITEMS else own
            if len(own):
                ranks, shards = (
                    np.concatenate([ranks, own]),
                    np.concatenate([shards, np.full(len(own), shard)]),
                )
                kept = np.argsort(ranks, kind="stable")[:_HELD_ITEMS]
                ranks, shards = ranks[kept], shards[kept]
        if not len(ranks):
            return
        yield from _items_at(manifest, ranks, shards, seed)
        below = ranks[-1]


def _ranks(hashes: np.ndarray, seed: int) -> np.ndarray:
    """Scramble the ids' hashes, one to one."""
    salt, factor = np.random.SeedSequence(seed).generate_state(2, np.uint64)
    return np.asarray((hashes ^ salt) * (factor | np.uint64(1)))


def _items_at(manifest: Manifest, ranks: np.ndarray, shards: np.ndarray, seed: int) -> list[Placed]:
    placed: dict[int, Placed] = {}
    for shard in np.unique(shards).tolist():
        items = manifest.items(shard)
        own = _ranks(np.array([id_hash(item.id) for item in items], np.uint64), seed)
        for place in np.flatnonzero((ranks[0] <= own) & (own <= ranks[-1])).tolist():
            placed[int(own[place])] = (shard, items[place])
    return [placed[rank] for rank in sorted(placed)]


class _Sample:
    def __init__(
        self,
        feature: Feature,
        target: Target,
        pipeline: Pipeline,
        progressed: Callable[[float], None],
    ) -> None:
        self._progressed = progressed
        self._feature, self._target, self._pipeline = feature, target, pipeline
        self.seconds = 0.0

    def arrays(self, settings: FitSettings) -> Iterator[np.ndarray]:
        """Yield the frames of one item after another, until they cover the hours asked for."""
        order, count = sampled(self._target.manifest, settings.seed), _ROUND_ITEMS[0]
        items = size = width = 0
        while self.seconds < settings.hours * 3600 and (some := list(islice(order, count))):
            for row in self._compute(some):
                if self.seconds < settings.hours * 3600 and (frames := self._frames_of(row)) is not None:
                    if (width := width or frames.shape[1]) != frames.shape[1]:
                        raise FeatshardError(
                            f"item {row.item.id!r} of {self._feature.name!r} has frames of "
                            f"{frames.shape[1]} values, and earlier ones of {width}. Correct the extractor."
                        )
                    self.seconds += row.duration
                    items, size = items + 1, size + frames.nbytes
                    yield frames
            self._progressed(self.seconds)
            if size and self.seconds:
                left = settings.hours * 3600 - self.seconds
                fitting = min(_ROUND_BYTES * items // size, math.ceil(left * items / self.seconds))
                count = max(1, min(_ROUND_ITEMS[1], fitting))

    def _compute(self, some: Sequence[Placed]) -> list[Row]:
        target, name, shards = self._target, self._feature.name, sorted({shard for shard, _ in some})
        finders = {made.name: target.finder(made, shards) for made in self._feature.lineage.values()}
        items = [item for _, item in some]
        skipped = {
            item.id: skip
            for held in finders[name].own
            for item in items
            if (skip := held.skips.get(item.id)) and target.policy.skip_holds(skip, item)
        }
        writer = ShardWriter(target, shards[0], items, [self._feature], skipped)  # it only hears of errors
        rows = self._pipeline.compute((writer, finders))
        if error := writer.tars[name].error:
            raise error
        skips = [found for row in rows if isinstance(found := row.done.get(name), Skip)]
        if skips and not target.policy.skip:
            raise BadItems(skips, target.policy.root)
        return rows

    def _frames_of(self, row: Row) -> np.ndarray | None:
        """Return None for an item that the units' own jobs will skip."""
        channels = self._target.manifest.source.channels
        feature = self._feature.with_channels(channels)
        if not isinstance(outcome := row.done.get(feature.name), Member):
            return None
        array = outcome.array(feature)
        if channels and feature.reads_audio and array.ndim > 1:  # each channel is labelled alone
            array = array.reshape(len(array) * channels, *array.shape[2:])
        try:
            return as_frames(array)
        except ItemError as error:
            if self._target.policy.skip:
                return None
            raise FeatshardError(
                f"item {row.item.id!r}: {error}. Repair it, or set `on_error: skip`."
            ) from None
