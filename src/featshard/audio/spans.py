"""Where a stored item's audio came from. The store's manifest knows; the tars do not."""

import bisect
import math
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from msgspec import structs

from featshard.audio.decode import stated_layout
from featshard.audio.gzipped import use_seek_indexes
from featshard.audio.loading import estimate_duration, trimmed_seconds
from featshard.errors import FeatshardError, ItemError
from featshard.format.manifest import MANIFEST_FILE, Manifest
from featshard.format.reader import StoredItem, StoreReader
from featshard.items import Item, Origin, Part, audio_path, recordings_of, respelled

Kind = Literal["file", "archive", "command", "mixture"]


@dataclass(frozen=True)
class AudioSpan:
    """`start` and `duration` are seconds of the recording, whatever the `speed`."""

    path: str  # of the audio file, or of the archive that holds it; a command's text; "" for a mixture
    start: float
    duration: float | None  # None only for a source of a mixture, whose file cannot be read
    channel: int | None = None  # None: all of them
    speed: float = 1.0
    kind: Kind = "file"
    sources: "tuple[AudioSpan, ...]" = ()  # of a mixture
    offset: float = 0.0  # of a source: seconds into its mixture


class SourceItems:
    """Finds stored items in the manifest. It keeps one shard's, so a pass in order reads each shard once."""

    def __init__(self, reader: StoreReader) -> None:
        self._reader, path = reader, Path(reader.path, MANIFEST_FILE)
        if reader.folder.is_remote:  # SQLite reads only files
            self._copy = TemporaryDirectory(prefix="featshard-")
            path = Path(self._copy.name, MANIFEST_FILE)
            path.write_bytes(reader.read_file(MANIFEST_FILE))
        if not path.exists():
            raise FeatshardError(f"{path} is missing. Run the workflow to rebuild it.")
        self._manifest = Manifest(path)
        self.root = self._manifest.source.root
        use_seek_indexes(str(path), self._manifest.seek_index)
        self._kept: dict[str, Item] = {}

    def item(self, stored: StoredItem) -> Item:
        kept, reader = self._kept, self._reader
        if stored["id"] not in kept:
            shard = reader.index.header.shards[bisect.bisect_right(reader.shard_ends, stored.row.position)]
            self._kept = kept = {item.id: item for item in self._manifest.items(shard)}
        if stored["id"] not in kept:
            raise FeatshardError(f"{reader.path} was updated after it was opened. Open it again.")
        return kept[stored["id"]]

    def span(self, stored: StoredItem) -> AudioSpan:
        return _span_of(self.item(stored), self.root, stored["duration"])


def _span_of(item: Item, root: str, seconds: float | None) -> AudioSpan:
    """`seconds` is the item's length as it is heard."""
    origin = item.origin or Origin()
    if drawn := origin.augmentation:  # no file holds what is heard
        original = structs.replace(item, origin=structs.replace(origin, augmentation=None))
        sources = [_span_of(original, root, seconds)]
        if drawn.noise:
            noise = _span_of(drawn.noise, root, seconds)
            sources.append(replace(noise, start=noise.start + drawn.noise_start * noise.speed))
        return AudioSpan("", 0.0, seconds, kind="mixture", sources=tuple(sources))
    speed = item.speed * math.prod(value for name, value in origin.effects if name == "speed")
    duration, trimmed = seconds and seconds * speed, _trimmed(item, root)
    if parts := item.sources or [Part(channel) for channel in origin.averaged]:
        sources = [
            replace(_span_of(part.item, root, estimate_duration(part.item, root)), offset=part.offset)
            for part in parts
        ]
        return AudioSpan("", trimmed, duration, None, speed, "mixture", tuple(sources))
    if item.is_command:
        return AudioSpan(item.audio, item.start + trimmed, duration, item.channel, speed, "command")
    path = audio_path(item, root)
    path = path if Path(path).exists() else respelled(path) or path
    kind: Kind = "archive" if any(origin.place) else "file"
    return AudioSpan(path, _start(item, root) + trimmed, duration, item.channel, speed, kind)


def _trimmed(item: Item, root: str) -> float:
    if item.origin and item.origin.trim and any(found.is_command for found in recordings_of(item)):
        raise FeatshardError(
            f"item {item.id!r} was trimmed, and only running its command could tell where. "
            "Store it as the feature `audio`, and read that."
        )
    try:
        return trimmed_seconds(item, root)
    except ItemError as error:
        raise FeatshardError(
            f"item {item.id!r} was trimmed, and only its audio can tell where: {error}. "
            f"Check that {audio_path(item, root)} is still there."
        ) from None


def _start(item: Item, root: str) -> float:
    if not (item.origin and item.origin.samples and item.origin.samples[0]):
        return item.start
    if (layout := stated_layout(item, root)) is None:
        raise FeatshardError(
            f"item {item.id!r} starts at a sample of {audio_path(item, root)}, whose rate cannot be read. "
            "Check that the audio is still there."
        )
    return item.origin.samples[0] / layout[0]
