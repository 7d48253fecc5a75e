"""Plans one source at a time: reads it, makes its features, and compares them with its store."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from featshard.cache.catalog import TarFolder, tar_folders
from featshard.cache.history import History
from featshard.config import Config, FeatureConfig
from featshard.config.selection import selections
from featshard.errors import FeatshardError
from featshard.features import hub
from featshard.features.feature import Feature
from featshard.features.probes import Probes
from featshard.format.manifest import open_manifest, run_manifest
from featshard.kmeans.fits import AtStart, Fits
from featshard.manifest.scan import Scan, load_scan, scan
from featshard.planning import arrays, inheritance, pins, source_plan
from featshard.planning.inheritance import Inheritance
from featshard.planning.record import Wait
from featshard.planning.source_plan import SourcePlan
from featshard.util.files import digest


class MustWait(Exception):
    def __init__(self, waits: list[Wait], features: dict[str, Feature] | None = None) -> None:
        self.waits, self.features = waits, features or {}


@dataclass
class Planner:
    """It writes only into `run_folder`. What it learns for later runs goes into `history`."""

    config: Config
    history: History
    run_folder: Path
    at_start: AtStart
    dry: bool
    may_read: Callable[[str], bool] = lambda source: True  # another source, which a fit needs
    _scans: dict[str, Scan] = field(default_factory=dict)
    _models: dict[tuple[str, str | None, bool], hub.Model] = field(default_factory=dict)

    @cached_property
    def folders(self) -> list[TarFolder]:
        return tar_folders(self.config.output)

    def plan(self, name: str, compared: bool = False) -> SourcePlan:
        """Raise MustWait where other work must come first. With `compared`, no audio is left in doubt."""
        config = self.config
        _require_apart(config, name)
        only, redo = selections(config)
        fits = Fits(config, only, self.at_start, self.history.discarded, dry=self.dry)
        inherited = Inheritance(config, name)
        repacked, restored = inherited.undefined()
        configs = self._configs([*config.stored_features(name), *restored], fits, name) | restored
        while True:
            probes = self._probes()
            features, unavailable = self.features(configs, fits, probes=probes)
            found = self._scan(name, features, inherited)
            if probes.lacking and not self.dry:  # a dry run still tells of the other features
                raise MustWait([Wait.for_probe(spec) for spec in probes.lacking.values()])
            if not fits.must_repeat(configs, features, lambda source: self._corpus(source, fits)):
                break
        pending, features = fits.pending(configs, features), features | repacked
        configs |= {feature.name: inheritance.placeholder(feature) for feature in repacked.values()}
        inheritance.check_descendants(config, name, list(found.source.columns), features)
        plan = SourcePlan(name, config.output / name, found, configs, features, unavailable)
        plan.fits, plan.examined = pending, self._examined(name, features)
        plan.parents, plan.notes = inherited.arrays(features, found), inherited.notes
        source_plan.compare(plan, config, self.history, self.run_folder, only, redo)
        arrays.find(
            plan, config, self.history, self.folders, self.run_folder, dry=self.dry, compared=compared
        )
        plan.probes = list(probes.lacking.values())
        inheritance.require_audio(plan)
        plan.item_bytes = {folder.recipe: folder.item_bytes for folder in self.folders}
        plan.matched = [*only.matched, *redo.matched]
        return plan

    def features(
        self,
        configs: Mapping[str, FeatureConfig],
        fits: Fits,
        passed_over: type[FeatshardError] | None = None,
        probes: Probes | None = None,
    ) -> tuple[dict[str, Feature], dict[str, str]]:
        """Return the features, and why any could not be made. A dry run does without models."""
        errors = (passed_over,) if passed_over else (hub.ModelUnreachable,) if self.dry else ()
        output, probes = self.config.output, probes or self._probes()
        recipes = {folder.recipe for folder in self.folders if folder.store}
        return pins.pinned_features(
            configs, output, self.history, self._models, recipes, fits.centroids_of, errors, probes
        )

    def _probes(self) -> Probes:
        return Probes(partial(pins.known_probe, self.config.output, self.history))

    def _configs(self, names: Iterable[str], fits: Fits, source: str) -> dict[str, FeatureConfig]:
        """Return these features with all that they need, and all that share a fit's source with them."""
        needed = self.config.with_needed([*names, *fits.fitted_on({source})])
        while len(more := self.config.with_needed([*needed, *fits.fitted_on(fits.sources_of(needed))])) > len(
            needed
        ):
            needed = more
        return needed

    def _corpus(self, source: str, fits: Fits) -> str:
        """Return a digest of the items that centroids are to be fitted on."""
        found = self._scans.get(source) or load_scan(self.run_folder, source)
        if found is None:
            if not self.may_read(source):
                raise MustWait(
                    [Wait("source", source, f"{source} is read, since centroids are fitted on it")]
                )
            configs = self.config.with_needed(self.config.stored_features(source))
            found = self._scan(source, self.features(configs, fits)[0], Inheritance(self.config, source))
        return digest([shard.metadata for shard in found.shards])

    def _scan(self, name: str, features: Mapping[str, Feature], inherited: Inheritance) -> Scan:
        """A source is read once in a run."""
        if not (found := self._scans.get(name) or load_scan(self.run_folder, name)):
            config, kept = self.config, self._examined(name, features) if self.dry else None
            manifest = run_manifest(self.run_folder, name)
            manifest.parent.mkdir(exist_ok=True)
            manifest.unlink(missing_ok=True)  # of a try that was killed
            paths = sorted({path for feature in features.values() for path in feature.marks_paths})
            settings, store = config.sources[name], config.output / name
            found = scan(name, settings, config.run, store, manifest, kept, paths, inherited.derivation)
            found.save(self.run_folder, name)
        self._scans[name] = found
        return found

    def _examined(self, name: str, features: Mapping[str, Feature]) -> Container[int]:
        stored = [features[one] for one in self.config.stored_features(name) if one in features]
        previous = open_manifest(self.config.output / name)
        return arrays.shards_to_examine(self.config, name, stored, self.folders, previous)


def _require_apart(config: Config, source: str) -> None:
    for path in config.sources[source].paths:
        for store in (config.output / name for name in config.sources):
            if Path(path).resolve().is_relative_to(store.resolve()):
                is_other_store = Path(path).resolve() == store.resolve() and store.name != source
                raise FeatshardError(
                    f"source {source!r} lies in {store}, where a store would be written. Change `output`"
                    + (f", or write `from: {store.name}`." if is_other_store else ".")
                )
