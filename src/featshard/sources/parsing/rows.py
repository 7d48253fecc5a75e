"""The standard columns: one row of a manifest in, an item out."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from featshard.errors import ItemError, suggest
from featshard.items import MAX_ITEM_SECONDS, Item, Part, mixture, with_origin
from featshard.sources.columns import SYNONYMS, audio_advice

MAX_SECONDS = 1e7
MAX_NESTING = 32
MAX_GAIN = 1000
_ROUNDING = 0.11  # seconds, where times are written with one decimal
_CLOCK = re.compile(r"(\d{1,4}):([0-5]\d):([0-5]\d(?:\.\d+)?)")
ITEM_COLUMNS = ("id", "audio", "text", "speaker", "start", "duration", "channel")
_PART_KEYS = (*ITEM_COLUMNS, "offset", "gain")


def to_item(row: Mapping[str, Any]) -> Item:
    """Check a row. A null, or an empty number, counts as absent."""
    sources = row.get("sources")
    if isinstance(sources, list) and (
        not row.get("audio") or any(isinstance(part, dict) for part in sources)
    ):
        return _mixture(row, sources)
    for name in ("id", "audio"):
        if row.get(name) in (None, ""):
            advice = f"; {audio_advice(row)}" if name == "audio" and name not in row else ""
            raise ItemError(f"`{name}` is missing or empty (the row has: {', '.join(row):.200}){advice}")
    start, duration, channel = number(row, "start"), number(row, "duration"), _channel(row)
    if row.get("end") not in (None, ""):
        duration = _duration_until(number(row, "end") or 0.0, start or 0.0, duration)
    if duration == 0:
        raise ItemError("`duration` is 0; leave it out to use the whole file")
    if duration and duration > MAX_ITEM_SECONDS:
        raise ItemError(
            f"`duration` is {duration:g}, over the limit of {MAX_ITEM_SECONDS:,}; it is in seconds. "
            "To read whole files, set it aside with `columns: {duration: null}`"
        )
    return Item(
        id=_text(row, "id"),
        audio=_text(row, "audio"),
        text=_text(row, "text"),
        speaker=_text(row, "speaker"),
        start=start or 0.0,
        duration=duration,
        channel=channel,
        extra=extra_columns({name: row[name] for name in row if name not in SYNONYMS}),
    )


def _channel(row: Mapping[str, Any]) -> int | None:
    if row.get("channel") in (None, ""):
        return None
    with suppress(ItemError):
        if (channel := number(row, "channel") or 0.0).is_integer():
            return int(channel)
    raise ItemError(
        f"`channel` is {row['channel']!r:.60}; it must be a whole number from 0. "
        "If it means something else, set it aside with `columns: {channel: null}`"
    )


def described(row: Mapping[str, Any]) -> Item:
    """Check a row whose audio is the whole item, so that its `duration` only describes it."""
    item = to_item({**row, "duration": None})
    stated = number(row, "duration")
    return with_origin(item, stated=stated) if stated else item


def extra_columns(columns: Mapping[str, Any]) -> dict[str, Any] | None:
    extra = {
        name: value for name, value in columns.items() if value is not None and value == value
    }  # NaN: absent
    for name, value in extra.items():
        if isinstance(value, dict | list) and _nests_deeper(value, MAX_NESTING):
            raise ItemError(f"`{name}` nests deeper than {MAX_NESTING} levels; flatten it")
    return extra or None


def _duration_until(end: float, start: float, duration: float | None) -> float:
    if end <= start:
        raise ItemError(f"it ends at {end:g} s, which is not after its start at {start:g} s")
    if duration is not None and abs(start + duration - end) > _ROUNDING:
        raise ItemError(
            f"`end` is {end:g}, but `start` and `duration` give {start + duration:g}; "
            "correct one, or set it aside with `columns: {end: null}`"
        )
    return round(end - start, 9) if duration is None else duration


def _mixture(row: Mapping[str, Any], sources: list[Any]) -> Item:
    for name in ("audio", "start", "channel"):
        if row.get(name) not in (None, ""):
            raise ItemError(f"it has both `sources` and `{name}`; in a mixture, each source has its own")
    if not sources:
        raise ItemError("`sources` is empty; a mixture needs at least one")
    item = to_item({**row, "sources": None, "audio": "mixed"})
    parts = []
    for place, source in enumerate(sources, 1):
        try:
            parts.append(_part(source, f"{item.id}-{place}"))
        except ItemError as error:
            raise ItemError(f"source {place} of {item.id!r}: {error}") from None
    return mixture(item, parts)


def _part(source: object, default_id: str) -> Part:
    if not isinstance(source, dict) or "sources" in source:
        raise ItemError('it must be one recording, such as {"audio": "a.wav", "offset": 1.5}')
    if unknown := [name for name in source if name not in _PART_KEYS]:
        raise ItemError(f"unknown key `{unknown[0]}`. {suggest(unknown[0], _PART_KEYS)}")
    try:
        gain = number(source, "gain", MAX_GAIN)
    except ItemError as error:
        raise ItemError(f"{error}: a factor, not decibels") from None
    if (offset := number(source, "offset") or 0.0) > MAX_ITEM_SECONDS:
        raise ItemError(f"`offset` is {offset:g}, over the limit of {MAX_ITEM_SECONDS:,}; it is in seconds")
    item = to_item({"id": default_id} | {name: source[name] for name in ITEM_COLUMNS if name in source})
    return Part(item, offset, 1.0 if gain is None else gain)


def _text(row: Mapping[str, Any], name: str) -> str:
    value = row.get(name)
    if value is None or type(value) in (str, int):
        return "" if value is None else str(value)
    wanted = "one path; join a file for each channel with `sox -M`" if name == "audio" else "text, in quotes"
    raise ItemError(f"`{name}` is {value!r:.60}; it must be {wanted}")


def number(row: Mapping[str, Any], name: str, most: float = MAX_SECONDS) -> float | None:
    value = row.get(name)
    if value is None or value == "":
        return None
    if isinstance(value, str) and (clock := _CLOCK.fullmatch(value)):
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3])
    try:
        found = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        found = math.nan
    if not 0 <= found <= most:
        raise ItemError(f"`{name}` is {value!r:.60}; it must be a number from 0 to {most:,.0f}")
    return found


def _nests_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_deeper(child, levels - 1) for child in children)
