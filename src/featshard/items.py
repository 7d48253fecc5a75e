"""The item: one utterance or segment, as a source describes it."""

import os
import struct
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from featshard.files import checksum

Reads = Literal["audio", "text"]
Stamp = tuple[int, int] | None  # an audio file's size and time; None where it is missing


class Item(msgspec.Struct, omit_defaults=True, gc=False):
    id: str
    audio: str  # as the source gives it; a relative path starts at the source's root
    text: str = ""
    speaker: str = ""
    start: float = 0.0
    duration: float | None = None  # None: to the end of the file
    channel: int | None = None  # None: the average of all channels
    extra: dict[str, Any] | None = None


def audio_spec(item: Item) -> tuple[object, ...]:
    """Return what decides an item's waveform.

    Tars hold digests of this. Append a new field only where it is set, or every store goes stale.
    """
    return (item.audio, item.start, item.duration, item.channel)


def input_key(item: Item, reads: Reads) -> int:
    """Return a checksum of what an extractor reads of this item."""
    return checksum(msgspec.json.encode(item.text if reads == "text" else audio_spec(item)))


def id_hash(item_id: str) -> int:
    return checksum(item_id.encode("utf-8", "surrogatepass"))


def audio_path(item: Item, root: str) -> str:
    return os.path.join(root, item.audio)  # noqa: PTH118 - pathlib is too slow for millions of items


def stamp_of(path: str) -> Stamp:
    try:
        status = os.stat(path)  # noqa: PTH116
    except (FileNotFoundError, NotADirectoryError):
        return None
    return (status.st_size, status.st_mtime_ns)


def stamp_key(stamp: Stamp) -> int:
    """Return a checksum of a stamp; 0 for a missing file."""
    return checksum(b"%d %d" % stamp) if stamp else 0


def stamps_bytes(keys: Sequence[int]) -> bytes:
    """Return stamp keys as a shard's `stamps` digest takes them."""
    return struct.pack(f"<{len(keys)}Q", *keys)
