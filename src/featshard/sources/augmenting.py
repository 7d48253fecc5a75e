"""`augment`: adds the copies `ID-aug1`, `ID-aug2` and so on, and draws a room and a noise for each."""

import hashlib
import math
from collections.abc import Callable, Iterator

import numpy as np
from msgspec import structs

from featshard import audio
from featshard.errors import FeatshardError, plural
from featshard.items import (
    Augmentation,
    Item,
    Origin,
    Part,
    detached,
    is_augmented,
    recordings_of,
    with_origin,
)
from featshard.sources import dispatch
from featshard.sources.archives.gzip_indexes import GzipIndexes
from featshard.sources.report import Corpus, Located, Report
from featshard.sources.settings import AugmentSettings, SourceSettings

COLUMN_PREFIX = "augment_"
Reader = Callable[[SourceSettings, Report], Corpus]
_POINTS, _PROBES = 16, 16  # with these, each recording's share of the draws is within some 5 % of even


def with_copies(
    items: Iterator[Located], settings: AugmentSettings, report: Report, read: Reader
) -> Iterator[Located]:
    noises, responses = (
        _Pool(key, source, report, read) if (source := settings.source(key)) else None
        for key in ("noise", "reverb")
    )
    for item, file, line in items:
        if is_augmented(item):
            report.problem(
                file,
                line,
                f"item {item.id!r} is a copy made by `augment`; augment the source of its original",
            )
            continue
        for pool in filter(None, (noises, responses)):
            pool.check_channels(item)
        if taken := [name for name in item.extra or () if name.startswith(COLUMN_PREFIX)]:
            report.note(f"in the copies, `augment` may write over the column `{taken[0]}`", COLUMN_PREFIX)
        yield item, file, line
        for number in range(1, settings.copies + 1):
            yield _copy(item, f"{item.id}-aug{number}", settings, noises, responses), file, line


def _copy(
    item: Item, copy_id: str, settings: AugmentSettings, noises: "_Pool | None", responses: "_Pool | None"
) -> Item:
    numbers = _numbers(f"{settings.seed} {copy_id}", 2 * _PROBES + 2)
    drawn, columns = Augmentation(), dict[str, object]()
    if responses:
        drawn = Augmentation(response=(response := responses.draw(numbers[:_PROBES])[0]))
        columns["reverb"] = response.id
    if noises:
        noise, seconds = noises.draw(numbers[_PROBES:-2])
        (low, high), (loudness, place) = settings.snr_range, (numbers[-2:] / 2**64).tolist()
        snr = min(high, max(low, round(low + loudness * (high - low), 2)))
        start = math.floor(100 * place * seconds) / 100
        drawn = structs.replace(drawn, noise=noise, noise_start=start, snr=snr)
        columns |= {"noise": noise.id, "noise_start": start, "snr": snr}
    extra = (item.extra or {}) | {COLUMN_PREFIX + name: value for name, value in columns.items()}
    return with_origin(structs.replace(detached(item), id=copy_id, extra=extra), augmentation=drawn)


def _numbers(key: str, count: int) -> np.ndarray:
    """Return random numbers that are the same on every machine, and under every version of NumPy."""
    return np.frombuffer(hashlib.shake_128(key.encode("utf-8", "surrogatepass")).digest(8 * count), "<u8")


class _Pool:
    """Recordings to draw from, by consistent hashing: a new one redoes only the copies that now get it."""

    def __init__(self, key: str, source: SourceSettings, report: Report, read: Reader) -> None:
        self._key, own = key, Report(encoding=source.encoding)
        own.share(GzipIndexes, report)
        try:
            root, found = read(source, own)
            self._items = [_bare(item) for item, _, _ in dispatch.absolute((root, found))]
            own.problems.check("it", "Correct these.")
        except FeatshardError as error:
            raise FeatshardError(f"`augment.{key}`: {error}") from None
        if not self._items:
            raise FeatshardError(f"`augment.{key}`: {', '.join(source.paths)} holds no items.")
        for note in own.notes:
            report.note(f"`augment.{key}`: {note}")
        if own.left_out.count:
            report.note(f"`augment.{key}` leaves out {own.left_out.count:,}, such as {own.left_out.shown[0]}")
        self._channels, self._seconds = own.channels or 1, dict[int, float]()
        for item in self._items if key == "reverb" and source.channel is None else ():
            _take_first_channel(item)  # the average of an array's responses is no room
        points = np.concatenate([_numbers(item.id, _POINTS) for item in self._items])
        if len({item.id for item in self._items}) < len(self._items):
            raise FeatshardError(f"`augment.{key}`: two of its items have one id. Give each its own.")
        self._owners = np.argsort(points)
        self._ring = points[self._owners]

    def check_channels(self, item: Item) -> None:
        if self._channels not in (1, channels := (item.origin and item.origin.channels) or 1):
            raise FeatshardError(
                f"`augment.{self._key}` keeps {self._channels} channels apart, and the source has "
                f"{plural(channels, 'channel')}. Give `augment.{self._key}` one `channel`."
            )

    def draw(self, probes: np.ndarray) -> tuple[Item, float]:
        """Return the item whose point follows a probe most closely, and for noise its stated seconds."""
        places = self._ring.searchsorted(probes) % len(self._ring)
        number = int(self._owners[places[(self._ring[places] - probes).argmin()]]) // _POINTS
        if self._key == "noise" and number not in self._seconds:
            self._seconds[number] = audio.estimate_duration(self._items[number], "/") or 0.0
        return self._items[number], self._seconds.get(number, 0.0)


def _bare(item: Item) -> Item:
    """Drop what does not decide the waveform, as every copy's line in the manifest repeats the rest."""
    parts: list[Part] | None = item.sources and [structs.replace(p, item=_bare(p.item)) for p in item.sources]
    return structs.replace(item, text="", speaker="", extra=None, sources=parts)


def _take_first_channel(item: Item) -> None:
    for recording in recordings_of(item):
        if recording.channel is None and not (recording.origin or Origin()).channels:
            recording.channel = 0
