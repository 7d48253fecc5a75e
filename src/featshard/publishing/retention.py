"""Frees replaced tars: when a store has all their arrays, when their days are over, or on request."""

import os
import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from featshard.cache.catalog import place_hash, tar_folders
from featshard.cache.upgrade import contents_of
from featshard.config import Config
from featshard.errors import ShardError
from featshard.format import staging
from featshard.format.tar import Tar, shard_files
from featshard.publishing.index import Publication

_DAY = 24 * 3600


def kept_files(output: Path) -> list[Path]:
    return sorted(staging.kept_folder(output).glob("*/*"))


def size_of(paths: Iterable[Path]) -> int:
    total = 0
    for path in paths:
        with suppress(FileNotFoundError):  # a run may be at work
            total += path.stat().st_size
    return total


def sweep(output: Path, keep_days: float, *, stores_changed: bool) -> None:
    """Call it after a run that succeeded: while one is unfinished, kept tars may be all that it has."""
    limit = time.time() - keep_days * _DAY
    remove([path for path in kept_files(output) if not keep_days or path.stat().st_mtime < limit])
    folders = tar_folders(output) if stores_changed and kept_files(output) else []
    for kept in (folder for folder in folders if folder.store is None):
        public = [
            folder.tars()
            for folder in folders
            if folder.recipe == kept.recipe and folder.path.parent == folder.store
            if Publication(folder.path.parent).lists(folder.path.name)
        ]
        if public:
            remove(list(_covered(kept.tars(), [path for tars in public for path in tars], output)))


def _inputs(path: Path, output: Path) -> Iterator[tuple[int, int]]:
    """Yield what each array was made from: its content, if that is known, and its place."""
    table = (tar := Tar(path)).table()
    for entry, content in zip(table.entries, contents_of(tar, table, output), strict=True):
        yield content, place_hash(entry.key, entry.stamp, "") ^ entry.checksum


def _covered(kept: Sequence[Path], public: Sequence[Path], output: Path) -> Iterator[Path]:
    found = array("Q", [0])
    for path in public:
        with suppress(ShardError):
            found.extend([value for pair in _inputs(path, output) for value in pair])
    held = np.frombuffer(found, np.uint64)
    held.sort()
    for path in kept:
        try:
            wanted = np.array([content or place for content, place in _inputs(path, output)], np.uint64)
        except ShardError:
            wanted = held[:0]
        if (held[held.searchsorted(wanted).clip(max=len(held) - 1)] == wanted).all():
            yield path


@dataclass
class Prunable:
    replaced: list[Path]
    unused: dict[Path, list[Path]] = field(default_factory=dict)  # by the folder of a feature that is gone
    still_listed: list[Path] = field(default_factory=list)  # such folders, which a store's index still needs


def prunable(config: Config) -> Prunable:
    found = Prunable(kept_files(config.output))
    for source in config.sources:
        store, wanted = config.output / source, config.stored_features(source)
        publication = Publication(store)
        for home in sorted(store.glob("[!.]*/")):
            files = [
                path for folder in (home, *home.glob(f"{staging.NEXT}*/")) for _, path in shard_files(folder)
            ]
            if home.name in wanted or not files:
                continue
            if publication.lists(home.name):
                found.still_listed.append(home)
            else:
                found.unused[home] = files
    return found


def remove(paths: Sequence[Path]) -> None:
    """Delete files, and the folders that they leave empty."""
    for path in paths:
        path.unlink(missing_ok=True)
    for folder in sorted({path.parent for path in paths}, reverse=True):
        with suppress(OSError):
            os.rmdir(folder)  # noqa: PTH106
            if folder.name.startswith(staging.NEXT) or folder.parent.parent.name == staging.STATE_FOLDER:
                folder.parent.rmdir()
