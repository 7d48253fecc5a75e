"""The source keys that work for every format: channel, duration limits, limit, shuffle and speeds."""

import itertools
import sqlite3
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from errno import ENOSPC

import msgspec
import xxhash

from featshard import audio
from featshard.audio.opening import is_command
from featshard.errors import Problems
from featshard.items import Item, at_speed
from featshard.sources.base import Located, Reader, SourceSettings, place


def apply(reader: Reader, source: SourceSettings, problems: Problems) -> Reader:
    """Chain only the steps that are asked for: each costs time on every item."""
    items = reader.items
    if source.channel is not None:
        items = _with_channel(items, source.channel)
    if source.min_duration is not None or source.max_duration is not None:
        items = _within_durations(items, reader, source, problems)
    if source.limit is not None:
        items = itertools.islice(items, source.limit)
    if source.seed is not None:
        items = _shuffled(items, source.seed)
    if source.speeds != (1.0,):
        items = ((at_speed(item, speed), file, line) for item, file, line in items for speed in source.speeds)
    return replace(reader, items=items)


def _with_channel(items: Iterator[Located], channel: int) -> Iterator[Located]:
    for located in items:
        for item in [part.item for part in located[0].sources or ()] or [located[0]]:
            if item.channel is None:
                item.channel = channel
        yield located


def _within_durations(
    items: Iterator[Located], reader: Reader, source: SourceSettings, problems: Problems
) -> Iterator[Located]:
    def estimate(located: Located) -> float | None:
        return audio.estimate_duration(located[0], reader.root)

    with ThreadPoolExecutor(8) as pool:  # headers may lie on a remote disk
        while chunk := list(itertools.islice(items, 1 if source.limit else 256)):
            stated = all(item.duration is not None for item, _, _ in chunk)
            durations = map(estimate, chunk) if stated else pool.map(estimate, chunk)
            for (item, file, line), seconds in zip(chunk, durations, strict=True):
                if seconds is None and is_command(item):
                    problems.add(
                        f"{place(file, line)}: item {item.id!r} comes from a command, so its duration "
                        "is unknown; add `utt2dur`, or remove `min_duration` and `max_duration`"
                    )
                elif seconds is not None and seconds < (source.min_duration or 0):
                    reader.filtered["shorter than `min_duration`"] += 1
                elif seconds is not None and seconds > (source.max_duration or seconds):
                    reader.filtered["longer than `max_duration`"] += 1
                else:  # an unreadable file goes on, to be reported with its cause
                    yield item, file, line


def _shuffled(items: Iterator[Located], seed: int) -> Iterator[Located]:
    """Sort by a seeded hash of the recording. SQLite does so in a temporary file, in bounded memory."""
    rows = ((_recording_key(located[0], seed), msgspec.json.encode(located)) for located in items)
    decode = msgspec.json.Decoder(Located).decode
    with closing(sqlite3.connect("")) as database:
        try:
            database.execute("CREATE TABLE items (key INTEGER, item BLOB)")
            database.executemany("INSERT INTO items VALUES (?, ?)", rows)
            for (row,) in database.execute("SELECT item FROM items ORDER BY key, rowid"):
                yield decode(row)
        except sqlite3.OperationalError as error:
            raise OSError(ENOSPC, str(error), "the temporary folder ($TMPDIR)") from None


def _recording_key(item: Item, seed: int) -> int:
    name = item.id if item.sources else f"{item.audio}{(item.origin and item.origin.member) or ''}"
    return xxhash.xxh3_64_intdigest(name.encode("utf-8", "surrogatepass"), seed) >> 1
