"""Compares a config with its stores: which tars are stale, and which of their arrays exist."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from featshard.cache import contents
from featshard.cache.catalog import Catalog, Donor, catalog_path, donors_in, shelves_of
from featshard.cache.history import History
from featshard.config import Config
from featshard.config.selection import Selection
from featshard.errors import FeatshardError
from featshard.features.feature import Feature
from featshard.format.manifest import open_manifest
from featshard.format.tar import root_digest
from featshard.kmeans.fits import Fits, PendingFit
from featshard.manifest.scan import Scan
from featshard.planning.pins import pinned_features
from featshard.planning.source_plan import LARGE_SOURCE, SourcePlan, SourcePlanner
from featshard.planning.tasks import Stale, settle_doubts


@dataclass
class Plan:
    config: Config
    features: dict[str, Feature]
    unreachable: dict[str, str]  # features whose model cannot be looked at, with the cause
    sources: list[SourcePlan]
    fits: list[PendingFit]
    history: History
    item_bytes: dict[str, float]  # by recipe, in a tar that exists


def make_plan(config: Config, history: History, spool: Path, *, dry: bool) -> Plan:
    """Plan every source. New manifests and catalogs go to `spool`, and new pins into `history`."""
    _require_apart(config)
    shelves = shelves_of(config.output)
    only, redo = _selections(config)
    fits, recipes = Fits(config, only, redo, dry=dry), {shelf.recipe for shelf in shelves}
    scans: dict[str, Scan] = {}
    while True:
        features, unreachable = pinned_features(config, history, recipes, fits.centroids_of, dry=dry)
        planner = SourcePlanner(config, features, history, shelves, only, redo, spool, dry, scans)
        if not fits.must_repeat(features, recipes, planner.scan):
            break
    pending, sources, errors = fits.pending(features), [], []
    for name in config.sources:
        if not only or only.has_source(name) or any(fit.source == name for fit in pending):
            try:
                sources.append(planner.plan(name))
            except FeatshardError as error:
                errors.append(str(error))
    if errors:
        raise FeatshardError("\n".join(errors))
    only.require_all_used()
    redo.require_all_used()
    for feature in features.values():
        _find_arrays(planner, feature, sources)
    item_bytes = {shelf.recipe: shelf.item_bytes for shelf in shelves}
    return Plan(config, features, unreachable, sources, pending, history, item_bytes)


def _selections(config: Config) -> tuple[Selection, Selection]:
    """An entry's name selects each of its arrays. To redo a feature is to redo what is made from it."""

    def names(name: str) -> list[str]:
        feature = config.features[name]
        return [name, feature.part_of] if feature.part and feature.part_of else [name]

    stored = [name for name, feature in config.features.items() if feature.common.store]
    with_inputs = {name: [n for made in config.lineage(name) for n in names(made)] for name in stored}
    return (
        Selection("only", config.run.only, config.sources, {name: names(name) for name in stored}),
        Selection("redo", config.run.redo, config.sources, with_inputs),
    )


def _require_apart(config: Config) -> None:
    for name in config.sources:
        store = config.output / name
        for other, source in config.sources.items():
            if any(Path(path).resolve().is_relative_to(store.resolve()) for path in source.paths):
                raise FeatshardError(
                    f"source {other!r} lies in {store}, where a store would be written. Change `output`."
                )


def _find_arrays(planner: SourcePlanner, feature: Feature, sources: Sequence[SourcePlan]) -> None:
    """Look for the arrays of a feature's stale tars. Other tars are read only if their own lack some."""
    stale = [
        one for s in sources for one in s.stale if one.feature is feature and one.shard.number in s.examined
    ]
    lacking: list[Stale] = []
    for one in stale:
        is_own = one.task.reason not in ("new", "settings or model changed")
        if is_own and not lacking:
            one.examine(None)
        if lacking or not is_own or one.lacking:
            lacking.append(one)
    readers = {
        s.name for s in sources for one in s.stale if one.feature.upstream and _reads(one.feature, feature)
    }
    needy = {s.name for s in sources if any(one.feature is feature for one in s.stale)}
    unexamined = any(
        one.feature is feature and one.shard.number not in s.examined for s in sources for one in s.stale
    )
    if not (lacking or unexamined or any(feature.name not in s.tasks for s in sources if s.name in readers)):
        return
    donors, loose = _donors(planner, feature, sources, needy)
    catalog = None
    if donors:
        with_stamps = planner.config.run.check_audio
        catalog = Catalog.build(
            donors, planner.config.output, reads_audio=feature.reads_audio, with_stamps=with_stamps
        )
        if not planner.dry:
            catalog.save(catalog_path(planner.spool, feature.name))
        for one in lacking:
            one.examine(catalog)
    settle_doubts(stale, catalog, loose)


def _reads(feature: Feature, other: Feature) -> bool:
    return any(made.name == other.name for made in list(feature.lineage())[1:])


def _donors(
    planner: SourcePlanner, feature: Feature, sources: Sequence[SourcePlan], needy: set[str]
) -> tuple[list[Donor], int]:
    """Return the tars that may hold the feature's arrays, and how many of those lie in no current tar."""
    planned = {source.store: source for source in sources}
    # A large source's current tars hold other items than its stale ones, and take long to read.
    alone = [source for source in sources if {source.name} == needy and source.scan.items > LARGE_SOURCE]
    donors, loose, confirmed = [], 0, contents.identities(planner.config.output)
    for shelf in planner.shelves:
        if shelf.recipe not in (feature.recipe, *feature.convertible):
            continue
        manifest = open_manifest(shelf.store) if shelf.store else None
        root = root_digest(manifest.source.root) if manifest else ""
        is_own = any(shelf.folder.is_relative_to(source.store / feature.name) for source in alone)
        passed_over = alone[0].current if is_own else ()
        found = list(donors_in(shelf, root, planner.history.roots, confirmed, passed_over))
        source = planned.get(shelf.store) if shelf.store else None
        if source or not planner.is_in_use(shelf):
            current = source.current if source else ()
            loose += sum(donor.contents for donor in found if Path(donor.path) not in current)
        donors += found
    return donors, loose
