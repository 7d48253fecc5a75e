"""The own columns: one row of a manifest in, an item out."""

import math
from collections.abc import Mapping
from typing import Any

from featshard.errors import ItemError
from featshard.items import Item

MAX_SECONDS = 1e7
MAX_NESTING = 32
OWN_COLUMNS = ("id", "audio", "text", "speaker", "start", "duration", "channel")


def to_item(row: Mapping[str, Any]) -> Item:
    """Check a row. A null, or an empty number, counts as absent."""
    for name in ("id", "audio"):
        if row.get(name) in (None, ""):
            raise ItemError(f"`{name}` is missing or empty (the row has: {', '.join(row):.200})")
    start, duration, channel = (_number(row, name) for name in ("start", "duration", "channel"))
    if duration == 0:
        raise ItemError("`duration` is 0; leave it out to use the whole file")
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
