"""Makes a redo durable. Its shards stay stale until remade, and what it condemns is never reused."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from featshard.cache import upgrade
from featshard.config.selection import selections
from featshard.errors import FeatshardError, ShardError
from featshard.format.tar import Tar, shard_files
from featshard.kmeans.fits import Fits
from featshard.planning.plan import Planner


def record(planner: Planner) -> None:
    """Put the config's `redo` into the history. It reads no source, so it comes before all that may fail."""
    config, history = planner.config, planner.history
    only, redo = selections(config)
    if not redo:
        return
    fits = Fits(config, only, planner.at_start, history.discarded, dry=True)
    features, _ = planner.features(config.features, fits, FeatshardError)
    for name, settings in config.features.items():
        feature = features.get(name)
        if feature and feature.centroids and not settings.part_of and redo.has_whole(name, fits.users(name)):
            history.discarded.add(feature.centroids.provenance.id)
        for source in (source for source in config.sources if redo.has_some(source, name)):
            store = config.output / source
            own = [folder for folder in planner.folders if folder.path.is_relative_to(store / name)]
            shards = {n for folder in own for n, _ in shard_files(folder.path) if redo.has(source, name, n)}
            if name in config.stored_features(source):
                history.to_redo.setdefault(f"{source}/{name}", set()).update(shards)
            recipes = set(feature.recipes) if feature else {folder.recipe for folder in own}
            history.discarded.update(_ruled_out(planner, source, name, recipes))


def _ruled_out(planner: Planner, source: str, name: str, recipes: set[str]) -> Iterator[str]:
    """Yield the tars that could give a redone shard an array, now or after any later change of the config."""
    config, redo = planner.config, selections(planner.config)[1]
    is_whole = redo.has_all_shards(source, name)
    redone: list[Path] = []
    others: list[Path] = []
    for folder in (folder for folder in planner.folders if folder.recipe in recipes):
        owner = folder.store.name if folder.store else None
        for path in folder.tars():
            if owner == source:
                (redone if redo.has(source, name, int(path.stem)) else others).append(path)
            else:  # what no source uses may be this one's, from under another name or `limit`
                (redone if is_whole and owner not in config.sources else others).append(path)
    yield from (tar.summary.identity for tar in _opened(redone))
    inputs = {found for tar in _opened(redone) for found in _inputs(tar, config.output)} if others else set()
    for tar in _opened(others if inputs else ()):
        if not inputs.isdisjoint(_inputs(tar, config.output)):
            yield tar.summary.identity


def _opened(paths: Iterable[Path]) -> Iterator[Tar]:
    for path in paths:
        with suppress(ShardError):
            yield Tar(path)


def _inputs(tar: Tar, output: Path) -> list[int]:
    with suppress(ShardError):
        table = tar.table()
        contents = upgrade.contents_of(tar, table, output)
        return [content or entry.key for entry, content in zip(table.entries, contents, strict=True)]
    return []
