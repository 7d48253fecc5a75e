"""A store that a source is made from, and how to tell one from a corpus."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from featshard.errors import FeatshardError
from featshard.format.dataset import DATASET_FILE
from featshard.format.index import INDEX_FILE
from featshard.format.manifest import MANIFEST_FILE, Manifest, open_manifest
from featshard.format.reader import StoreReader
from featshard.items import input_key
from featshard.sources import globs
from featshard.sources.settings import SourceSettings


class Parent:
    def __init__(self, name: str, path: Path, allow_commands: bool) -> None:
        """`name` is for messages: that of a source, or the path."""
        self.name, self.path, self.allow_commands = name, path, allow_commands
        self.reader = StoreReader(path)
        self.entries: Mapping[str, Mapping[str, Any]] = self.reader.info["features"]
        if (manifest := open_manifest(path)) is None:
            raise FeatshardError(
                f"{path / MANIFEST_FILE} is missing or damaged, and a source needs it to know the items. "
                "Copy it again, or run that store's own config."
            )
        self.manifest: Manifest = manifest

    @cached_property
    def present(self) -> list[str]:
        """The features whose tars are there. A copy of a store may have only some."""
        if not (names := [name for name in self.entries if not self.reader.lacks(name)]):
            raise FeatshardError(f"{self.path} has no tars. Copy the folders of its features too.")
        return names

    @cached_property
    def of_audio_alone(self) -> list[str]:
        """The features that read nothing else. `dataset.yaml` does not say, but an entry's key shows it."""
        items = {item.id: item for item in self.manifest.items(self.reader.index.header.shards[0])}
        firsts = {name: self.reader.open_tar(name, 0).table().entries[0] for name in self.present}
        return [
            name
            for name, entry in firsts.items()
            if entry.id in items and entry.key == input_key(items[entry.id], "audio")
        ]

    @cached_property
    def audio_feature(self) -> str | None:
        """The one with the highest rate, among those that hold the audio itself."""
        found = [name for name in self.present if self.entries[name]["extractor"] == "audio"]
        found = [name for name in found if not self.entries[name]["settings"].get("source_feats")]
        return max(found, key=lambda name: self.entries[name]["sample_rate"], default=None)


@dataclass(frozen=True)
class Derivation:
    parents: Sequence[Parent]
    features: Sequence[str]  # that the new source stores


def is_column(entry: Mapping[str, Any]) -> bool:
    """Say whether a feature holds text or one number."""
    return entry["encoding"] == "text" or (entry["shape"] is not None and set(entry["shape"]) <= {1})


def is_store(path: Path | None) -> bool:
    return path is not None and all(map(_is_file, (path / DATASET_FILE, path / INDEX_FILE)))


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except (OSError, ValueError):  # reading the source says what is wrong with it
        return False


def stores_at(source: SourceSettings, own_store: Path) -> tuple[Path, ...]:
    """Return the stores that a source's `path` names; none if it is read as a corpus."""
    given = [globs.split(path) for path in source.paths] if source.format in (None, "store") else []
    if not source.format and not any(is_store(globs.any_match(*one) if one[1] else one[0]) for one in given):
        return ()
    found = [path for top, pattern in given for path in (globs.matches(top, pattern) if pattern else [top])]
    if not source.format and _was_read_as_tars(found, own_store):
        return ()
    if others := [path for path in found if path.exists() and not is_store(path)]:
        raise FeatshardError(
            f"{others[0]} is no finished store, so it cannot be read as one or be merged with one. "
            "Make a source of each path, and merge those with `from`."
        )
    return tuple(dict.fromkeys(found))


def _was_read_as_tars(paths: Sequence[Path], own_store: Path) -> bool:
    """Up to featshard 0.2, a store was read as a WebDataset of audio. Such an output keeps its items."""
    if (manifest := open_manifest(own_store)) is None or manifest.source.derived:
        return False
    first = manifest.items(manifest.shards()[0].number)[0]
    tar = Path(manifest.source.root, first.audio).parts[-2:]  # the store may have moved since
    return bool(first.origin and first.origin.member) and any(_is_file(path.joinpath(*tar)) for path in paths)
