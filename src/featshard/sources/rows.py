"""The own columns: one row of a manifest in, an item out."""

import math
from collections.abc import Mapping
from typing import Any

from featshard.errors import ItemError, suggest
from featshard.items import MAX_ITEM_SECONDS, Item, Part, mixture

MAX_SECONDS = 1e7
MAX_NESTING = 32
MAX_GAIN = 1000
OWN_COLUMNS = ("id", "audio", "text", "speaker", "start", "duration", "channel")
_PART_KEYS = (*OWN_COLUMNS, "offset", "gain")


def to_item(row: Mapping[str, Any]) -> Item:
    """Check a row. A null, or an empty number, counts as absent."""
    sources = row.get("sources")
    if isinstance(sources, list) and (
        not row.get("audio") or any(isinstance(part, dict) for part in sources)
    ):
        return _mixture(row, sources)
    for name in ("id", "audio"):
        if row.get(name) in (None, ""):
            raise ItemError(f"`{name}` is missing or empty (the row has: {', '.join(row):.200})")
    start, duration, channel = (_number(row, name) for name in ("start", "duration", "channel"))
    if duration == 0:
        raise ItemError("`duration` is 0; leave it out to use the whole file")
    if duration and duration > MAX_ITEM_SECONDS:
        raise ItemError(
            f"`duration` is {duration:g}, over the limit of {MAX_ITEM_SECONDS:,}; it is in seconds"
        )
    if channel is not None and not channel.is_integer():
        raise ItemError(f"`channel` is {channel}; it must be a whole number")
    extra = {name: value for name, value in row.items() if name not in OWN_COLUMNS and value is not None}
    for name, value in extra.items():
        if isinstance(value, dict | list) and _nests_deeper(value, MAX_NESTING):
            raise ItemError(f"`{name}` nests deeper than {MAX_NESTING} levels; flatten it")
    return Item(
        id=_text(row, "id"),
        audio=_text(row, "audio"),
        text=_text(row, "text"),
        speaker=_text(row, "speaker"),
        start=start or 0.0,
        duration=duration,
        channel=None if channel is None else int(channel),
        extra=extra or None,
    )


def _mixture(row: Mapping[str, Any], sources: list[Any]) -> Item:
    for name in ("audio", "start", "channel"):
        if row.get(name) not in (None, ""):
            raise ItemError(f"it has both `sources` and `{name}`; in a mixture, each source has its own")
    if not sources:
        raise ItemError("`sources` is empty; a mixture needs at least one")
    item = to_item({**row, "sources": None, "audio": "mixed"})
    parts = []
    for number, source in enumerate(sources, 1):
        try:
            parts.append(_part(source, f"{item.id}-{number}"))
        except ItemError as error:
            raise ItemError(f"source {number} of {item.id!r}: {error}") from None
    return mixture(item, parts)


def _part(source: object, default_id: str) -> Part:
    if not isinstance(source, dict) or "sources" in source:
        raise ItemError('it must be one recording, such as {"audio": "a.wav", "offset": 1.5}')
    if unknown := [name for name in source if name not in _PART_KEYS]:
        raise ItemError(f"unknown key `{unknown[0]}`. {suggest(unknown[0], _PART_KEYS)}")
    gain = source.get("gain")
    if gain is not None and not (type(gain) in (int, float) and 0 <= gain <= MAX_GAIN):
        raise ItemError(f"`gain` is {gain!r:.60}; it must be a factor from 0 to {MAX_GAIN}, not decibels")
    if (offset := _number(source, "offset") or 0.0) > MAX_ITEM_SECONDS:
        raise ItemError(f"`offset` is {offset:g}, over the limit of {MAX_ITEM_SECONDS:,}; it is in seconds")
    item = to_item({"id": default_id} | {name: source[name] for name in OWN_COLUMNS if name in source})
    return Part(item, offset, 1.0 if gain is None else float(gain))


def _text(row: Mapping[str, Any], name: str) -> str:
    value = row.get(name)
    if value is None or type(value) in (str, int):
        return "" if value is None else str(value)
    raise ItemError(f"`{name}` is {value!r:.60}; it must be text, in quotes")


def _number(row: Mapping[str, Any], name: str) -> float | None:
    value = row.get(name)
    if value is None or value == "":
        return None
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number <= MAX_SECONDS:
        raise ItemError(f"`{name}` is {value!r:.60}; it must be a number from 0 to {MAX_SECONDS:,.0f}")
    return number


def _nests_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_deeper(child, levels - 1) for child in children)
