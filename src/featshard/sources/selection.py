"""A source's `where`: keeps the items whose columns have the wanted values."""

import functools
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from featshard import audio
from featshard.errors import FeatshardError, suggest
from featshard.items import Item
from featshard.sources.report import Located, Report

_OWN = ("id", "text", "speaker", "duration", "start", "channel")
# YAML reads the language `no` as false, and a table holds truth as text.
_TRUTHS = {True: ("true", "yes", "on", "1"), False: ("false", "no", "off", "0")}


def matching(
    items: Iterator[Located], root: str, where: Mapping[str, Any], report: Report
) -> Iterator[Located]:
    tests = {name: _test(wanted) for name, wanted in where.items()}
    alike = {name: {_loosely(str(choice)) for choice in _choices(wanted)} for name, wanted in where.items()}
    unseen, known, located = set(where), set(_OWN), None
    for located in items:
        item, cause = located[0], None
        if unseen and item.extra:
            known.update(item.extra)
        for name, passes in tests.items():
            if cause and name not in unseen:
                continue
            value = _value(item, name, root, report)
            if value is not None:
                unseen.discard(name)
            elif name == "duration":
                continue  # an unreadable file goes on, to be reported with its cause
            if not cause and not passes(value):
                cause = _cause(name, value, where[name], alike[name])
        if cause:
            report.filtered[cause] += 1
        else:
            yield located
    if located and (unknown := sorted(unseen - known)):
        raise FeatshardError(
            f"`where` names the column {unknown[0]!r}, which no item has. {suggest(unknown[0], known)}"
        )


def _cause(name: str, value: Any, wanted: Any, alike: set[str]) -> str:
    if value in (None, ""):
        return f"with no `{name}` for `where`"
    if isinstance(wanted, dict) and math.isnan(_number(value)):
        return f"whose `{name}` is no number, as `where` needs"
    if isinstance(value, str) and _loosely(value) in alike:
        return f"whose `{name}` is only spelled otherwise than in `where`"
    return f"outside `where.{name}`"


def _loosely(value: str) -> str:
    return unicodedata.normalize("NFKC", value).casefold().strip(" .")


def _choices(wanted: Any) -> list[Any]:
    return list(wanted) if isinstance(wanted, list | tuple) else [wanted]


def _value(item: Item, name: str, root: str, report: Report) -> Any:
    if item.extra and name in item.extra:
        return item.extra[name]
    own = name if name in _OWN else next((own for own in _OWN if name in report.taken.get(own, ())), None)
    if own == "duration":
        return None if "\0" in item.audio else audio.estimate_duration(item, root)
    return getattr(item, own) if own else None


def _test(wanted: Any) -> Callable[[Any], bool]:
    if isinstance(wanted, dict):
        low, high = float(wanted.get("min", -math.inf)), float(wanted.get("max", math.inf))
        return lambda value: low <= _number(value) <= high
    choices = _choices(wanted)
    texts = {str(choice) for choice in choices if choice is not None and not isinstance(choice, bool)}
    numbers = {float(choice) for choice in choices if type(choice) in (int, float) and abs(choice) < 2**53}
    truths = {word for choice in choices if isinstance(choice, bool) for word in _TRUTHS[choice]}

    def passes(value: Any) -> bool:
        if isinstance(value, list):
            return any(map(passes, value))
        if value is None or value == "":
            return None in choices or "" in choices
        return (
            str(value) in texts
            or str(value).lower() in truths
            or (bool(numbers) and _number(value) in numbers)
        )

    return passes


def _number(value: Any) -> float:
    try:
        return _parsed(value) if isinstance(value, str) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


@functools.lru_cache(1024)
def _parsed(cell: str) -> float:
    """Read a table's cell. A comma before exactly three digits could also group thousands."""
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell):
        raise FeatshardError(f"`where` cannot tell what number {cell!r} is. Write it with a decimal point.")
    return float(cell.replace(",", "."))
