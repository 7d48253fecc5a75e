"""Makes a redo durable. Its shards stay stale until remade, and their old arrays are never reused."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from featshard.cache import upgrade
from featshard.config import Config
from featshard.config.selection import selections
from featshard.errors import FeatshardError, ShardError
from featshard.features.feature import Feature
from featshard.format.dataset import inputs_in
from featshard.format.tar import Tar, shard_files
from featshard.kmeans.fits import Fits
from featshard.planning import pins
from featshard.planning.plan import Planner


def record(planner: Planner) -> None:
    """Put the config's `redo` into the history. It reads no source, so it comes before all that may fail."""
    config, history = planner.config, planner.history
    only, redo = selections(config)
    if not redo:
        return
    fits = Fits(config, only, planner.at_start, history.discarded, dry=True)
    features, _ = planner.features(config.features, fits, FeatshardError)
    made_from = history.made_from | {
        entry["recipe"]: [other["recipe"] for other in inputs_in(entry)]
        for entry in pins.entries(config.output)
    }
    for name, settings in config.features.items():
        feature = features.get(name)
        if feature and feature.centroids and not settings.part_of and redo.has_whole(name, fits.users(name)):
            history.discarded.add(feature.centroids.provenance.id)
        for source in (source for source in config.sources if redo.has_some(source, name)):
            own = [one for one in planner.folders if one.path.is_relative_to(config.output / source / name)]
            shards = {n for folder in own for n, _ in shard_files(folder.path) if redo.has(source, name, n)}
            if name in config.stored_features(source):
                history.to_redo.setdefault(f"{source}/{name}", set()).update(shards)
            if feature and _is_copied(config, source, feature):
                continue
            recipes = (
                {*feature.recipes, *feature.other_types} if feature else {folder.recipe for folder in own}
            )
            _rule_out(planner, source, name, _with_derived(recipes, made_from), features)


def _is_copied(config: Config, source: str, feature: Feature) -> bool:
    """A source takes such a feature from those that it is made from. Only their redo gives new arrays."""
    settings, parents = config.sources[source], config.parents(source)
    if settings.changes_audio or (settings.columns and (feature.reads_text or feature.columns)):
        return False
    return bool(parents) and all(feature.name in config.stored_features(parent) for parent in parents)


def _with_derived(recipes: set[str], made_from: Mapping[str, list[str]]) -> set[str]:
    """Add what was made from these, also by features that the config no longer has."""
    while more := {one for one, inputs in made_from.items() if not recipes.isdisjoint(inputs)} - recipes:
        recipes = recipes | more
    return recipes


def _rule_out(
    planner: Planner, source: str, name: str, recipes: set[str], features: Mapping[str, Feature]
) -> None:
    """Mark the tars that could give a redone shard an array, now or after any later change of the config."""
    config, history, redo = planner.config, planner.history, selections(planner.config)[1]
    is_whole = redo.has_all_shards(source, name)
    redone: list[Path] = []
    others: list[Path] = []
    for folder in (folder for folder in planner.folders if folder.recipe in recipes):
        owner = folder.store.name if folder.store else None
        # Another feature of the config keeps its tars. If it is made from this one, it has its own turn.
        other = features.get(folder.feature) if folder.feature != name else None
        stays = other and other.recipe == folder.recipe and other.name in config.stored_features(source)
        paths = folder.tars()
        if owner == source:
            own = [] if stays else [path for path in paths if redo.has(source, name, int(path.stem))]
        else:  # what no source uses may be this one's, from under another name or `limit`
            own = paths if is_whole and owner not in config.sources else []
        redone += own
        others += set(paths) - set(own)
        history.discarded |= (identities := {tar.summary.identity for tar in _opened(own)})
        if owner and identities:
            history.redone.setdefault(f"{owner}/{folder.feature}", set()).update(identities)
    inputs = _Inputs(_opened(redone if others else ()), config.output)
    for tar in _opened(others if inputs.places else ()):
        if inputs.overlap(_Inputs([tar], config.output)):
            history.discarded.add(tar.summary.identity)


def _opened(paths: Iterable[Path]) -> Iterator[Tar]:
    for path in paths:
        with suppress(ShardError):
            yield Tar(path)


class _Inputs:
    """What the arrays of some tars were computed from."""

    def __init__(self, tars: Iterable[Tar], output: Path) -> None:
        self.contents: set[int] = set()
        self.places: set[int] = set()
        self.without_content: set[int] = set()  # places
        for tar in tars:
            with suppress(ShardError):
                table = tar.table()
                for entry, content in zip(
                    table.entries, upgrade.contents_of(tar, table, output), strict=True
                ):
                    self.places.add(entry.key)
                    (self.contents if content else self.without_content).add(content or entry.key)

    def overlap(self, other: "_Inputs") -> bool:
        by_place = self.without_content & other.places or self.places & other.without_content
        return bool(by_place or self.contents & other.contents)
