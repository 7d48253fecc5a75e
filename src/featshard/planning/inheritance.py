"""What a source takes from the stores that it is made from, and what it must compute anew."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from featshard.cache.item_audio import AUDIO_IS_GONE
from featshard.cache.parents import ParentArrays, ParentFeatures
from featshard.config import Config, FeatureConfig, stores
from featshard.errors import FeatshardError, listed, suggest
from featshard.features import entries
from featshard.features.feature import Feature
from featshard.manifest.scan import Scan
from featshard.planning.source_plan import SourcePlan
from featshard.sources.augmenting import COLUMN_PREFIX
from featshard.sources.stores import names
from featshard.sources.stores.parent import Derivation, Parent, is_store
from featshard.util.settings import Settings


class Inheritance:
    """Of a source that is read from a corpus, it is empty."""

    def __init__(self, config: Config, source: str) -> None:
        self._config, self._source, self._settings = config, source, config.sources[source]
        self._stored, self.parents = config.stored_features(source), _parents(config, source)
        self.notes: list[str] = []
        self._require_features()
        self._require_one_recipe()

    @property
    def derivation(self) -> Derivation | None:
        return Derivation(self.parents, self._stored) if self.parents else None

    def _require_features(self) -> None:
        if not (self._stored or self._settings.features):
            raise FeatshardError(f"source {self._source!r} is no store, and the config has no `features`.")
        of_stores = self._config.stores_features(self._source)
        known = [*of_stores, *(one.part_of or name for name, one in self._config.features.items())]
        for name in set(self._settings.features or ()) - {*known, *self._config.features}:
            raise FeatshardError(
                f"`sources.{self._source}.features`: {name!r} is no feature. {suggest(name, known)}"
            )

    def _require_one_recipe(self) -> None:
        for name in self._stored:
            for first, other in itertools.pairwise(one for one in self.parents if name in one.entries):
                if difference := _difference(first.entries[name], other.entries[name]):
                    raise FeatshardError(
                        f"source {self._source!r} cannot merge {first.name} and {other.name}: their features "
                        f"{name!r} have different recipes ({difference}). Leave it out with `features`; or "
                        f"define {name!r} in this config, make a source of each, and merge those with `from`."
                    )

    def undefined(self) -> tuple[dict[str, Feature], dict[str, FeatureConfig]]:
        """Return the stored features that the config lacks: those to repack, and those to compute anew."""
        repacked: dict[str, Feature] = {}
        computed: dict[str, FeatureConfig] = {}
        for name in (name for name in self._stored if name not in self._config.features):
            if why := self._why_anew(name):
                store, entry = self._config.stores_features(self._source)[name]
                self._restore(name, entry, store, why, computed)
                self.notes.append(f"{name} is computed with the settings in {store}, since {why}")
                continue
            first = self.parents[0]
            entry = dict(first.entries[name])
            if any(other.entries[name]["shape"] != entry["shape"] for other in self.parents):
                entry["shape"] = None  # of a user's class; the arrays show it again
            repacked[name] = entries.to_repack(name, entry, name in first.of_audio_alone)
        return {name: one for name, one in repacked.items() if name not in computed}, computed

    def _why_anew(self, name: str) -> str | None:
        if self._settings.changes_audio:
            return "the source changes the audio"
        for parent in self.parents:
            if name not in parent.present:
                return f"{parent.name} lacks its tars"
            if self._settings.columns and name not in parent.of_audio_alone:
                return f"it may read the {listed(self._settings.columns)}, which the source sets anew"
        return None

    def _restore(
        self, name: str, entry: Mapping[str, Any], store: Path, why: str, into: dict[str, FeatureConfig]
    ) -> None:
        """Add the config that a store's feature was made with, and those of all that it needs."""
        if name in self._config.features:
            into |= self._config.with_needed([name])
            return
        if stores.runs_code(entry):
            raise FeatshardError(
                f"source {self._source!r} must compute the feature {name!r} anew, since {why}. It is made by "
                f"code of its own ({entry['extractor']}), and code that only {store} names is never run. "
                "Define the feature in this config, or leave it out with the source's `features`."
            )
        for other in stores.needed_by(entry):
            self._restore(other["name"], other, store, why, into)
        into[name] = entries.to_compute(name, entry, store)

    def arrays(self, features: Mapping[str, Feature], scan: Scan) -> ParentArrays:
        """Match each feature with a parent's, by recipe and under any name."""
        found = []
        for parent, digest in zip(self.parents, scan.parents, strict=True):
            if parent.reader.info["digest"] != digest:
                raise FeatshardError(f"{parent.path} was updated during this run. Run again.")
            matches = {name: self._match(feature, parent) for name, feature in features.items()}
            found.append(ParentFeatures(str(parent.path), digest, {n: m for n, m in matches.items() if m}))
        return ParentArrays(found)

    def _match(self, feature: Feature, parent: Parent) -> str | None:
        changed = {*self._settings.columns, *(f"original_{own}" for own in self._settings.columns)}
        if not feature.entry and changed & {*feature.columns, *["text"] * feature.reads_text}:
            return None
        recipes = {name: parent.entries[name]["recipe"] for name in parent.present}
        usable = [name for name, recipe in recipes.items() if recipe in feature.recipes]
        if feature.marks_paths:  # no recipe covers those files, and only a source of this run has read them
            return feature.name if self._settings.parents and feature.name in usable else None
        if not usable and feature.name in recipes and feature.name in self._stored:
            self.notes.append(
                f"the config's {feature.name} has another recipe than that of {parent.name}, so it is "
                f"computed anew ({_difference(parent.entries[feature.name], feature.describe())})"
            )
        return min(usable, key=lambda n: (recipes[n] != feature.recipe, n != feature.name), default=None)


def require_audio(plan: SourcePlan) -> None:
    """Refuse a plan whose jobs would have to read audio that is gone."""
    for name, tasks in plan.tasks.items():
        feature = plan.features.get(name)
        for shard, task in tasks.items() if feature and feature.input.sample_rate else ():
            count, item = plan.scan.without_audio.get(shard, (0, None))
            if item and task.reused < count and not (task.may_reuse_more or plan.policy.skip):
                raise FeatshardError(
                    f"source {plan.name!r} must compute {name!r} for items such as {item.id!r} "
                    f"({Path(plan.policy.root, item.audio)}), but {AUDIO_IS_GONE}."
                )


def placeholder(feature: Feature) -> FeatureConfig:
    """Return the config of a feature that is only repacked."""
    return FeatureConfig(feature.common, Settings())


def _parents(config: Config, source: str) -> list[Parent]:
    def allows_commands(name: str) -> bool:
        """A source's own commands were allowed when it was read. Those of a store on disk never were."""
        return config.sources[name].allow_commands or not any(
            config.stores(other) and not config.sources[other].allow_commands
            for other in config.ancestry(name)
        )

    for parent in config.parents(source):
        if not is_store(config.output / parent):
            raise FeatshardError(
                f"source {source!r} is made from {parent!r}, whose store is not finished. "
                f"Run without `only`, or with {parent!r} in it."
            )
    paths = {name: config.output / name for name in config.parents(source)}
    paths |= {str(path): path for path in config.stores(source)}
    return [Parent(name, path, allows_commands(source)) for name, path in paths.items()]


def _difference(first: Mapping[str, Any], second: Mapping[str, Any]) -> str | None:
    """Say in what two entries of `dataset.yaml` differ; None if they have one recipe."""
    if first["recipe"] == second["recipe"]:
        return None
    one, other = (
        {"extractor": entry["extractor"], **entry["settings"], **entry} for entry in (first, second)
    )
    keys = ["extractor", *first["settings"], "dtype", "encoding", "model", "centroids", "extractor_version"]
    if key := next((key for key in keys if one.get(key) != other.get(key)), None):
        return f"`{key}` is {one.get(key)!r} and {other.get(key)!r}"
    return "their code or inputs differ"


def check_descendants(
    config: Config, source: str, columns: list[str], features: Mapping[str, Feature]
) -> None:
    """Find a misspelt name in the sources that are made from this one, before any job of it runs."""
    stored = config.stored_features(source)
    described = {name: features[name].describe() if name in features else None for name in stored}
    for child, settings in config.sources.items():
        if settings.parents == (source,):
            try:
                names.check(settings, source, columns, described)
            except FeatshardError as error:
                raise FeatshardError(f"source {child!r}: {error}") from None
            added = [f"original_{own}" for own in settings.columns]
            added += [COLUMN_PREFIX + name for name in ("noise", "noise_start", "snr", "reverb")] * bool(
                settings.augment
            )
            check_descendants(config, child, [*columns, *added], features)
