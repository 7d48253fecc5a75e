"""The source keys that work for every format, in the order in which they apply."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import xxhash

from featshard import audio
from featshard.errors import FeatshardError
from featshard.items import Item, at_speed, recordings_of, with_origin
from featshard.sources import recordings, selection
from featshard.sources.archives import placing
from featshard.sources.parsing.lookup import sorted_items
from featshard.sources.report import Located, Report
from featshard.sources.settings import SourceSettings


def apply(items: Iterator[Located], root: str, source: SourceSettings, report: Report) -> Iterator[Located]:
    """Chain only the steps that are asked for: each costs time on every item."""
    if source.where:
        items = selection.matching(items, root, source.where, report)
    if portion := source.portion_settings:
        items = selection.portion(items, root, portion, report)
    if source.chooses_by_recording:
        items = recordings.unnamed(items)
    if source.channel == "all":
        items = _with_all_channels(items, root, report)
    elif source.channel is not None:
        items = _with_channel(items, source.channel)
    if source.min_duration is not None or source.max_duration is not None:
        items = _within_durations(items, root, source, report)
    if source.limit is not None:
        items = itertools.islice(items, source.limit)
    if source.trim is not None or source.loudness is not None:
        items = _conditioned(items, source, report)
    if (seed := source.seed) is not None:
        items = sorted_items(items, lambda item: _shuffling_key(item, seed))
    if source.speeds != (1.0,):
        items = ((_copy_at(item, speed), file, line) for item, file, line in items for speed in source.speeds)
    return items


def _conditioned(items: Iterator[Located], source: SourceSettings, report: Report) -> Iterator[Located]:
    asked = {key: value for key in ("trim", "loudness") if (value := getattr(source, key)) is not None}
    for item, file, line in items:
        for name in ("supervisions", "sources") if source.trim and item.extra else ():
            if item.extra and name in item.extra:
                report.note(f"the times in the column `{name}` count from before `trim`")
        yield with_origin(item, **asked), file, line


def _with_all_channels(items: Iterator[Located], root: str, report: Report) -> Iterator[Located]:
    """The first item that can be read says how many channels all must have."""
    head: list[Located] = []
    while report.channels is None and len(head) < 100 and (located := next(items, None)):
        head.append(located)
        report.channels = _channels_of(located[0], root)
    if head and report.channels is None:
        raise FeatshardError(
            f"`channel: all` needs the number of channels, but the audio of {head[0][0].id!r} "
            f"({head[0][0].audio}) and of the items after it cannot be read. Correct their paths."
        )
    for item, file, line in itertools.chain(head, items):
        if item.sources:
            report.problem(file, line, f"item {item.id!r} is a mixture, which `channel: all` cannot read")
        else:
            yield with_origin(item, channels=report.channels), file, line


def _channels_of(item: Item, root: str) -> int | None:
    if item.origin and item.origin.averaged:
        return len(item.origin.averaged)
    if item.channel is not None or item.sources:
        return 1
    if item.is_command:
        raise FeatshardError(
            "`channel: all` cannot count the channels of a command's output. Write it to files."
        )
    layout = None if "\0" in item.audio else audio.stated_layout(item, root)
    return layout[1] if layout else None


def _copy_at(item: Item, speed: float) -> Item:
    copy = at_speed(item, speed)
    if speed != 1 and copy.extra and "supervisions" in copy.extra:
        copy.extra = copy.extra | {"supervisions": _retimed(copy.extra["supervisions"], speed)}
    return copy


def _retimed(value: Any, speed: float) -> Any:
    """Scale the times in Lhotse's supervisions, and in their alignments of [symbol, start, duration]."""

    def scaled(time: Any) -> Any:
        return time / speed if type(time) in (int, float) else time

    if isinstance(value, dict):
        return {
            key: part
            if key == "custom"
            else scaled(part)
            if key in ("start", "duration")
            else _retimed(part, speed)
            for key, part in value.items()
        }
    if isinstance(value, list) and value and isinstance(value[0], str):
        return [value[0], *map(scaled, value[1:3]), *value[3:]]
    return [_retimed(part, speed) for part in value] if isinstance(value, list) else value


def _with_channel(items: Iterator[Located], channel: int) -> Iterator[Located]:
    for located in items:
        for item in recordings_of(located[0]):
            if item.channel is None:
                item.channel = channel
        yield located


def _within_durations(
    items: Iterator[Located], root: str, source: SourceSettings, report: Report
) -> Iterator[Located]:
    def estimate(located: Located) -> float | None:
        usable = not any("\0" in item.audio for item in recordings_of(located[0]))
        return audio.estimate_duration(located[0], root) if usable else None

    with ThreadPoolExecutor(8) as pool:  # headers may lie on a remote disk
        while chunk := list(itertools.islice(items, 1 if source.limit else 256)):
            stated = all(item.stored or item.duration is not None for item, _, _ in chunk)
            durations = map(estimate, chunk) if stated else pool.map(estimate, chunk)
            for (item, file, line), seconds in zip(chunk, durations, strict=True):
                if seconds is None and item.is_command:
                    report.problem(
                        file,
                        line,
                        f"item {item.id!r} comes from a command, so its duration "
                        "is unknown; add `utt2dur`, or remove `min_duration` and `max_duration`",
                    )
                elif seconds is not None and seconds < (source.min_duration or 0):
                    report.filtered["shorter than `min_duration`"] += 1
                elif seconds is not None and seconds > (source.max_duration or seconds):
                    report.filtered["longer than `max_duration`"] += 1
                else:  # an unreadable file goes on, to be reported with its cause
                    yield item, file, line


def _shuffling_key(item: Item, seed: int) -> tuple[int, int]:
    """Keep together what is read together: a recording, a row group, a region of a gzipped tar."""

    def hashed(name: str) -> int:
        return xxhash.xxh3_64_intdigest(name.encode("utf-8", "surrogatepass"), seed) >> 1

    origin = item.origin
    if item.sources or origin is None:
        return hashed(item.id if item.sources else item.audio), 0
    if not (origin.zipped or origin.gzipped or origin.cell):
        return hashed(f"{item.audio}{origin.member or ''}"), 0
    recording = hashed(f"{item.audio}{origin.place}")
    if origin.cell:
        return hashed(f"{item.audio}{origin.zipped, origin.member, origin.cell.group}"), 0
    return (hashed(f"{item.audio}{placing.region(item)}"), recording) if origin.gzipped else (recording, 0)
