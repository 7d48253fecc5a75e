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

from featshard.cache.catalog import Catalog, catalog_path
from featshard.cache.reuse import Finder
from featshard.cache.target import Target
from featshard.cache.timing import Stopwatch
from featshard.errors import FeatshardError, ItemError, plural
from featshard.extraction.extract import Extraction
from featshard.extraction.passes import Passes
from featshard.extraction.sink import BadItems, Packed, Sink
from featshard.extraction.work import ShardWork, Work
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
    spool: Path,
    passes: Passes,
    threads: int,
    device: str,
    progressed: Callable[[float], None],
) -> None:
    """Write the centroids. `passes` computes the feature's input; `progressed` hears of the seconds read."""
    assert feature.centroids and feature.upstream
    settings = msgspec.convert(feature.settings["fit"] or {}, FitSettings)
    library: Any = np
    if device != "cpu":
        from featshard.extractors.neural.runtime import torch as library
    with closing(Extraction(passes, threads, Stopwatch())) as extraction, threadpool_limits(threads, "blas"):
        sample = _Sample(feature.upstream, target, spool, extraction, progressed)
        found = cluster(sample.arrays(settings), feature.centroids.clusters, settings.seed, library, device)
    provenance = msgspec.structs.replace(
        feature.centroids.provenance, frames=found.frames, seconds=round(sample.seconds, 3)
    )
    centroids.write(Path(feature.centroids.path), found.centroids, provenance, scratch=spool)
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
        spool: Path,
        extraction: Extraction,
        progressed: Callable[[float], None],
    ) -> None:
        self._progressed = progressed
        self._feature, self._target, self._extraction = feature, target, extraction
        self._catalogs = {
            made.name: Catalog.load(catalog_path(spool, made.name)) for made in feature.lineage()
        }
        self.seconds = 0.0

    def arrays(self, settings: FitSettings) -> Iterator[np.ndarray]:
        """Yield the frames of one item after another, until they cover the hours asked for."""
        order, count = sampled(self._target.manifest, settings.seed), _ROUND_ITEMS[0]
        items = size = width = 0
        while self.seconds < settings.hours * 3600 and (some := list(islice(order, count))):
            for work in self._compute(some):
                if self.seconds < settings.hours * 3600 and (frames := self._frames_of(work)) is not None:
                    if (width := width or frames.shape[1]) != frames.shape[1]:
                        raise FeatshardError(
                            f"item {work.item.id!r} of {self._feature.name!r} has frames of "
                            f"{frames.shape[1]} values, and earlier ones of {width}. Correct the extractor."
                        )
                    self.seconds += work.duration
                    items, size = items + 1, size + frames.nbytes
                    yield frames
            self._progressed(self.seconds)
            if size and self.seconds:
                left = settings.hours * 3600 - self.seconds
                fitting = min(_ROUND_BYTES * items // size, math.ceil(left * items / self.seconds))
                count = max(1, min(_ROUND_ITEMS[1], fitting))

    def _compute(self, some: Sequence[Placed]) -> list[Work]:
        target, shards = self._target, sorted({shard for shard, _ in some})
        finders = {}
        for made in self._feature.lineage():
            own = [tar for shard in shards for tar in target.own_tars(made, shard)]
            finders[made.name] = Finder(made, target.policy, own, target.output, self._catalogs[made.name])
        sink = Sink(target, self._feature, shards[0])  # it hears of errors, and is given no items
        items = [item for _, item in some]
        skipped = {
            item.id: skip
            for held in finders[self._feature.name].own
            for item in items
            if (skip := held.skips.get(item.id)) and target.policy.skip_holds(skip, item)
        }
        works = self._extraction.compute(
            ShardWork(target, shards[0], items, {self._feature.name: sink}, finders, skipped)
        )
        if sink.error:
            raise sink.error
        skips = [found for work in works if isinstance(found := work.outcomes.get(self._feature.name), Skip)]
        if skips and not target.policy.skip:
            raise BadItems(skips, target.policy.root)
        return works

    def _frames_of(self, work: Work) -> np.ndarray | None:
        """Return None for an item that the units' own jobs will skip."""
        channels = self._target.manifest.source.channels
        feature = self._feature.with_channels(channels)
        if not isinstance(outcome := work.outcomes.get(feature.name), Packed):
            return None
        member = b"".join(outcome.wrapped.buffers[1:-1])
        array = feature.encoding.parse(member, np.dtype(feature.dtype))
        if channels and feature.reads_audio and array.ndim > 1:  # each channel is labelled alone
            array = array.reshape(len(array) * channels, *array.shape[2:])
        try:
            return as_frames(array)
        except ItemError as error:
            if self._target.policy.skip:
                return None
            raise FeatshardError(
                f"item {work.item.id!r}: {error}. Repair it, or set `on_error: skip`."
            ) from None
