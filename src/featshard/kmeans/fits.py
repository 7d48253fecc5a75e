"""Which centroids each `kmeans` feature gets: those that the output already has, or those of a new fit.

A fit has its id before it runs, so the plan knows the units' recipes. Once centroids exist for a feature's
settings they stay, however the corpus changes. `OUTPUT/.featshard/centroids/` has every set, and each
store a copy of those that it uses.
"""

import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from featshard.cache.catalog import tar_folders
from featshard.config import Config, FeatureConfig
from featshard.config.selection import Selection
from featshard.extractors.kmeans import FitSettings, KmeansSettings
from featshard.features.feature import Feature
from featshard.format import centroids
from featshard.format.centroids import Centroids, Provenance
from featshard.format.staging import STATE_FOLDER
from featshard.util.files import atomic, digest


@dataclass
class PendingFit:
    source: str
    features: list[str]  # that get its centroids; the job is named for the first


@dataclass(frozen=True)
class AtStart:
    """What the output held when the run began. So a fit has one id in all plans, whenever made."""

    centroids: dict[str, Provenance]  # by path
    recipes: frozenset[str]

    @classmethod
    def of(cls, output: Path, parents: Collection[Path] = ()) -> "AtStart":
        """The stores `parents` give the centroids that the output has none for."""
        paths = [
            *sorted(output.glob(f"*/{centroids.PATTERN}")),
            *centroids_folder(output).glob(centroids.PATTERN),
        ]
        found = {str(path): file[1] for path in paths if (file := centroids.intact_file(path))}
        keys = {provenance.key for provenance in found.values()}
        for path in (path for store in parents for path in sorted(store.glob(centroids.PATTERN))):
            if (file := centroids.intact_file(path)) and file[1].key not in keys:
                found[str(path)] = file[1]
        return cls(found, frozenset(folder.recipe for folder in tar_folders(output)))


def centroids_folder(output: Path) -> Path:
    return output / STATE_FOLDER / "centroids"


class Fits:
    def __init__(
        self, config: Config, only: Selection, at_start: AtStart, discarded: Collection[str], *, dry: bool
    ) -> None:
        self._config, self._only, self._at_start, self._discarded, self._dry = (
            config,
            only,
            at_start,
            discarded,
            dry,
        )
        self._corpora: dict[str, str] = {}  # digests of sources, so that other corpora give other recipes
        self._passed_over: set[str] = set()
        self._new: set[str] = set()

    def centroids_of(self, name: str, feature: FeatureConfig, upstream: Feature) -> Centroids | None:
        if not isinstance(own := feature.own, KmeansSettings):
            return None
        if own.centroids:
            values = centroids.read_given(Path(own.centroids))
            return self._kept(values, Provenance(digest(values.shape, values.tobytes())))
        fit, source = own.fit or FitSettings(), self._source_of(own)
        key = digest(own.clusters, fit.hours, fit.seed, upstream.recipe)
        earlier = {found: path for path, found in self._at_start.centroids.items() if found.key == key}
        newest = max(
            self._usable(list(earlier), source, fit), key=lambda f: (f.generation, f.id), default=None
        )
        if newest and newest.id not in self._discarded:
            paths = (
                Path(earlier[newest]),
                Path(self._record(newest, 0).path),
            )  # a store gives up its old ones
            if kept := next(filter(None, map(centroids.intact_file, paths)), None):
                return self._kept(*kept)
        generation = 1 + max((found.generation for found in earlier), default=0)
        while (new := digest(key, source, self._corpora.get(source), generation)) in self._passed_over:
            generation += 1
        self._new.add(new)
        return self._record(Provenance(new, key, source, generation), own.clusters or 0)

    def fitted_on(self, sources: Collection[str]) -> list[str]:
        """Return the features of this run whose centroids are fitted on one of these sources."""
        return [name for name, source in self._fitted(self._config.features).items() if source in sources]

    def sources_of(self, configs: Mapping[str, FeatureConfig]) -> set[str]:
        return set(self._fitted(configs).values())

    def pending(
        self, configs: Mapping[str, FeatureConfig], features: Mapping[str, Feature]
    ) -> list[PendingFit]:
        """Return the fits that this run needs. A dry run assumes one where a model is out of reach."""
        fits: dict[str, PendingFit] = {}
        for name, source in self._fitted(configs).items():
            found = features[name].centroids if name in features else None
            if found is None or found.provenance.id in self._new:
                key = found.provenance.id if found else configs[name].part_of or name
                fits.setdefault(key, PendingFit(source, [])).features.append(name)
        return list(fits.values())

    def must_repeat(
        self,
        configs: Mapping[str, FeatureConfig],
        features: Mapping[str, Feature],
        corpus: Callable[[str], str],
    ) -> bool:
        """Say whether the features must be made again, after which they have what was learnt here."""
        if unread := [
            fit.source for fit in self.pending(configs, features) if fit.source not in self._corpora
        ]:
            self._corpora |= {name: corpus(name) for name in unread}
            return True
        for feature in features.values():
            found = feature.centroids and feature.centroids.provenance
            if found and found.id in self._new and feature.recipe in self._at_start.recipes:
                self._passed_over.add(found.id)  # those tars were made with centroids that are lost
                return True
        return False

    def users(self, name: str) -> set[str]:
        """Return the sources that store a feature, or one that is made from it."""
        return {source for source, _ in self._stored_from(name)}

    def _fitted(self, configs: Mapping[str, FeatureConfig]) -> dict[str, str]:
        return {
            name: self._source_of(feature.own)
            for name, feature in configs.items()
            if isinstance(feature.own, KmeansSettings) and feature.own.clusters and self._is_wanted(name)
        }

    def _source_of(self, settings: KmeansSettings) -> str:
        return (settings.fit and settings.fit.source) or next(iter(self._config.sources))

    def _stored_from(self, name: str) -> list[tuple[str, str]]:
        """Return the sources and stored features that are made from a feature, or are it."""
        config = self._config
        return [
            (s, f) for s in config.sources for f in config.stored_features(s) if name in config.lineage(f)
        ]

    def _is_wanted(self, name: str) -> bool:
        return any(not self._only or self._only.has_some(*stored) for stored in self._stored_from(name))

    def _usable(self, earlier: list[Provenance], source: str, fit: FitSettings) -> list[Provenance]:
        """A source that is no longer in the config may have been renamed."""
        own = [found for found in earlier if found.source == source]
        return own or [
            found for found in earlier if not fit.source or found.source not in self._config.sources
        ]

    def _record(self, provenance: Provenance, clusters: int, dim: int | None = None) -> Centroids:
        path = centroids_folder(self._config.output) / Centroids(provenance, clusters).file_name
        return Centroids(provenance, clusters, dim, str(path))

    def _kept(self, values: np.ndarray, provenance: Provenance) -> Centroids:
        record = self._record(provenance, *values.shape)
        if not (self._dry or centroids.intact_file(Path(record.path))):
            centroids.write(Path(record.path), values, provenance)
        return record


def put_in_store(store: Path, names: Collection[str], scratch: Path) -> None:
    """Copy centroids into a store before it is published. The old store has no need of these names."""
    for name in names:
        kept = centroids_folder(store.parent) / name
        if not centroids.intact_file(store / name) and kept.exists():  # a held feature's may be lost
            with kept.open("rb") as original, atomic(store / name, scratch) as copy:
                shutil.copyfileobj(original, copy)


def retire_others(store: Path, names: Collection[str]) -> None:
    """Take the centroids that a store no longer uses out of it."""
    for path in store.glob(centroids.PATTERN):
        if path.name not in names and (found := centroids.intact_file(path)):
            centroids.write(centroids_folder(store.parent) / path.name, *found)
            path.unlink()
