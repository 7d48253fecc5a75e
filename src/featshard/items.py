"""The item: one utterance, segment or mixture, as a source describes it."""

import errno
import os
import struct
import unicodedata
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from featshard.errors import FeatshardError
from featshard.util.files import checksum

Reads = Literal["audio", "text"]
Stamp = tuple[int, int] | None  # an audio file's size and time; None where it is missing
NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
MAX_ITEM_SECONDS = 6 * 3600
Effect = tuple[Literal["speed", "volume", "rate"], float]


class ZipEntry(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What a zip's directory says of one file, so that a job need not read the directory."""

    header: int  # the offset of the entry's own header
    packed_size: int
    size: int
    method: int
    crc: int


class Cell(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Where a Parquet or Arrow file holds an item's audio."""

    column: str
    group: int  # the row group, or Arrow's record batch
    row: int  # within the group


class Origin(msgspec.Struct, omit_defaults=True, frozen=True, gc=False):
    """What few items need in order to find their audio.

    From the file inwards: it is inflated (`gzipped` or `zipped`), cut to `member`, and read at `cell`.
    """

    member: tuple[int, int] | None = None  # offset and size, where `audio` is a tar
    command_files: tuple[str, ...] | None = None  # where `audio` is a shell command: the files it names
    stated: float | None = None  # the whole recording's seconds, by the manifest; only checked
    samples: tuple[int, int | None] | None = None  # first and end, in place of `start` and `duration`
    averaged: "tuple[Item, ...]" = ()  # channels that are not simply those of one file
    effects: tuple[Effect, ...] = ()  # applied in order, after cutting
    gzipped: bool = False
    zipped: ZipEntry | None = None
    cell: Cell | None = None
    channels: int | None = None  # `channel: all`: this many are kept apart
    trim: float | None = None  # decibels under the peak
    loudness: float | None = None  # LUFS
    augmentation: "Augmentation | None" = None  # applied last

    @property
    def place(self) -> tuple[object, ...]:
        """Tells the recordings of one file apart."""
        return (self.zipped, self.member, self.cell)


class MarkFile(msgspec.Struct, omit_defaults=True, frozen=True, gc=False):
    """Where an item's time marks are, and how their times become the item's."""

    path: str = ""  # empty where no file has them
    checksum: int = 0  # of a TextGrid's bytes, or of `lines`
    lines: tuple[tuple[int, str], ...] | None = None  # the item's own in a CTM, so that no job searches it
    start: float | None = None  # of the item, where the marks are those of a longer recording
    speed: float = 1.0  # of the item, against the marks
    recorded_speed: float = 1.0  # of the item, against its audio file
    speaker: str = ""
    channel: int | None = None
    encoding: str | None = None  # the source's
    hint: str = ""  # on why there are none

    @property
    def key(self) -> int:
        """A checksum of all that decides the marks. The file may move."""
        return checksum(msgspec.json.encode(msgspec.structs.replace(self, path="", lines=None, hint="")))


class Item(msgspec.Struct, omit_defaults=True, gc=False):
    id: str
    audio: str  # as the source gives it; a relative path starts at the source's root
    text: str = ""
    speaker: str = ""
    start: float = 0.0  # this and `duration` are seconds of the file, whatever the speed
    duration: float | None = None  # None: to the end of the file
    channel: int | None = None  # None: the average of all channels
    extra: dict[str, Any] | None = None
    speed: float = 1.0
    sources: "list[Part] | None" = None  # of a mixture, whose `audio` only names the first of them
    origin: Origin | None = None
    mark_files: dict[str, MarkFile] | None = None  # by the `path` of each `marks` feature
    is_trimmed_copy: bool = False  # see `has_unknown_start`
    stored: "Stored | None" = None

    @property
    def is_command(self) -> bool:
        return self.origin is not None and self.origin.command_files is not None


class Part(msgspec.Struct, omit_defaults=True, gc=False):
    """One source of a mixture."""

    item: Item
    offset: float = 0.0  # seconds into the mixture, at the mixture's speed
    gain: float = 1.0  # of the amplitude
    snr: float | None = None  # scales it further, to this many decibels under the reference
    reference: bool = False


class Augmentation(msgspec.Struct, omit_defaults=True, frozen=True, gc=False):
    """What was drawn for a copy. The paths of these items are absolute."""

    response: Item | None = None  # of a room
    noise: Item | None = None
    noise_start: float = 0.0  # seconds into the noise
    snr: float = 0.0


def mark_file(item: Item, path: str) -> MarkFile:
    return (item.mark_files or {}).get(path) or MarkFile()


class Stored(msgspec.Struct, array_like=True, gc=False):
    """Where a parent store holds this same audio's arrays. None of it decides the waveform."""

    parent: int  # among the source's stores
    shard: int  # these two count from 0, in that store's index
    place: int
    duration: float
    stamp: int  # stands for the audio's size and time, and changes only when the parent reads it again
    content: int = 0  # of the samples, where the file was touched since; they must still be the same
    is_gone: bool = False  # the audio is not where it was
    copy: Item | None = None  # the same audio in a store's `audio` feature, which is then read in its place
    copy_stamp: int = 0  # of that tar
    checksums: tuple[int, ...] = ()  # of the parent's arrays; the manifest keeps only their digests


def detached(item: Item) -> Item:
    """Return an item whose audio may be changed: it has no part in its parent's arrays."""
    if not (stored := item.stored):
        return item
    if not stored.copy:
        return msgspec.structs.replace(item, stored=None)
    described = {"id": item.id, "text": item.text, "speaker": item.speaker, "extra": item.extra}
    return msgspec.structs.replace(stored.copy, **described, is_trimmed_copy=has_unknown_start(item))


def has_unknown_start(item: Item) -> bool:
    """A store's copy of trimmed audio does not say how much was cut off."""
    return item.is_trimmed_copy or bool(item.stored and item.stored.copy and item.origin and item.origin.trim)


def is_augmented(item: Item) -> bool:
    return item.origin is not None and item.origin.augmentation is not None


def with_origin(item: Item, **fields: Any) -> Item:
    """Set fields of the item's origin, and return the item."""
    item.origin = msgspec.structs.replace(item.origin, **fields) if item.origin else Origin(**fields)
    return item


def mixture(item: Item, parts: Sequence[Part]) -> Item:
    """Return `item` as a mixture. Its column `sources` tells the store's readers who speaks when."""
    parts = sorted(parts, key=lambda part: (part.offset, part.item.speaker))
    speakers = {part.item.speaker for part in parts} - {""}
    listed = [
        {"id": p.item.id, "offset": p.offset, "gain": p.gain, "speaker": p.item.speaker, "text": p.item.text}
        | ({} if p.snr is None else {"snr": p.snr})
        | (p.item.extra or {})
        for p in parts
    ]
    return msgspec.structs.replace(
        item,
        audio=parts[0].item.audio,
        text=item.text or " ".join(part.item.text for part in parts if part.item.text),
        speaker=item.speaker or (speakers.pop() if len(speakers) == 1 else ""),
        extra=(item.extra or {}) | {"sources": listed},
        sources=parts,
    )


def at_speed(item: Item, speed: float) -> Item:
    """Return the copy `ID-0.9`. The sources of a mixture change with it."""
    if speed == 1:
        return item
    item = detached(item)
    copy = msgspec.structs.replace(item, id=f"{item.id}-{speed}", speed=item.speed * speed)
    if not item.sources:
        return copy
    return mixture(
        copy,
        [
            msgspec.structs.replace(part, item=at_speed(part.item, speed), offset=part.offset / speed)
            for part in item.sources
        ],
    )


def audio_spec(item: Item) -> tuple[object, ...]:
    """Return what decides an item's waveform.

    Tars hold digests of this. Append a new field only where it is set, or every store goes stale.
    """
    if item.origin is None and item.sources is None and item.speed == 1.0:
        return (item.audio, item.start, item.duration, item.channel)
    parts = [(audio_spec(p.item), p.offset, p.gain, p.snr, p.reference) for p in item.sources or ()]
    return (item.audio, item.start, item.duration, item.channel, item.speed, item.origin, parts)


def input_key(item: Item, reads: Reads) -> int:
    """Return a checksum of what an extractor reads of this item."""
    return checksum(msgspec.json.encode(item.text if reads == "text" else audio_spec(item)))


def id_hash(item_id: str) -> int:
    return checksum(item_id.encode("utf-8", "surrogatepass"))


def audio_path(item: Item, root: str) -> str:
    return _under(root, item.audio)


def _under(root: str, path: str) -> str:
    """As `os.path.join`, which is too slow for millions of items."""
    return path if path[:1] == "/" else root + path if root[-1:] in "/" else f"{root}/{path}"


def recordings_of(item: Item) -> list[Item]:
    """Return the items, each with one file or command, that this one's audio is made of."""
    inner = [part.item for part in item.sources or ()] or (item.origin.averaged if item.origin else ())
    own = [found for part in inner for found in recordings_of(part)] or [item]
    if item.origin and (drawn := item.origin.augmentation):
        own += [found for added in (drawn.response, drawn.noise) if added for found in recordings_of(added)]
    return own


def audio_files(item: Item) -> Sequence[str]:
    """Return every file that the item's audio comes from."""
    if item.origin is None and item.sources is None:
        return [item.audio]
    files: list[str] = []
    for found in recordings_of(item):
        files += (found.origin.command_files or ()) if found.origin and found.is_command else [found.audio]
    return files


def files_stamp(files: Sequence[str], root: str) -> int:
    return joint_key([stamp_key(stamp_of(_under(root, file))) for file in files])


def joint_key(keys: Sequence[int]) -> int:
    return keys[0] if len(keys) == 1 else checksum(stamps_bytes(keys))


def stamp_of(path: str) -> Stamp:
    try:
        status = os.stat(path)  # noqa: PTH116
    except UnicodeEncodeError:
        raise FeatshardError(f"{path!a} cannot be named in this locale. Set PYTHONUTF8=1.") from None
    except OSError as error:
        if error.errno not in NO_SUCH_FILE:
            raise
        return stamp_of(other) if (other := respelled(path)) else None
    return (status.st_size, status.st_mtime_ns)


def respelled(path: str) -> str | None:
    """Find a missing file under the other Unicode form of its name, or with `/` for Windows's `\\`."""
    if path.isascii() and "\\" not in path:
        return None
    found = ""
    for name in path.replace("\\", "/").split("/"):
        forms = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
        form = next((form for form in forms if os.path.exists(found + form or "/")), None)  # noqa: PTH110
        if form is None:
            return None
        found += form + "/"
    return found[:-1] if found[:-1] != path else None


def stamp_key(stamp: Stamp) -> int:
    """Return a checksum of a stamp; 0 for a missing file."""
    return checksum(b"%d %d" % stamp) if stamp else 0


def stamps_bytes(keys: Sequence[int]) -> bytes:
    """Return stamp keys as a shard's `stamps` digest takes them."""
    return struct.pack(f"<{len(keys)}Q", *keys)
