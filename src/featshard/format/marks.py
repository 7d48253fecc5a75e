"""Time marks: labelled spans of an item, such as its words or its stretches of speech."""

import math
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from typing import NotRequired, TypedDict

from featshard.errors import ItemError

_FORM = "Give a list of dicts with `start` and `end` in seconds, `label`, and perhaps `score`"
OVERHANG = 1.0  # seconds that a mark may pass its item's end, as a model's last frames do
_DIGITS = 9  # of shifted times, so that 0.3 - 0.1 reads 0.2


class Mark(TypedDict):
    start: float
    end: float
    label: str
    score: NotRequired[float]


def checked(marks: object, duration: float = math.inf) -> list[Mark]:
    """Return the marks with plain floats and their keys in one order, or raise ItemError."""
    if isinstance(marks, str | bytes) or not isinstance(marks, Sequence):
        raise ItemError(f"the marks are {reprlib.repr(marks)}, which is no list. {_FORM}")
    for number, mark in enumerate(marks):
        if problem := _problem(mark):
            raise ItemError(f"mark {number}, {reprlib.repr(mark)}, {problem}. {_FORM}")
        if mark["end"] > duration + OVERHANG:
            raise ItemError(
                f"mark {number}, {reprlib.repr(mark)}, ends after the item, which lasts {duration:.3f} s. "
                "Give times in seconds, from the start of the item and not of its recording"
            )
    return list(map(_plain, marks))


def _problem(mark: object) -> str | None:
    if not isinstance(mark, Mapping):
        return "is no dict"
    if missing := [key for key in ("start", "end", "label") if key not in mark]:
        return f"has no `{missing[0]}`"
    if unknown := [key for key in mark if key not in Mark.__annotations__]:
        return f"has the key {unknown[0]!r}, which marks cannot store"
    if not isinstance(mark["label"], str):
        return "has a `label` that is no str"
    for key in ("start", "end") if mark.get("score") is None else ("start", "end", "score"):
        value = mark[key]
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
            return f"has {reprlib.repr(value)} as its `{key}`, which is no finite number"
    if mark["start"] < 0:
        return "starts before the item does"
    return "ends before it starts" if mark["end"] < mark["start"] else None


def _plain(mark: Mark) -> Mark:
    plain = Mark(start=float(mark["start"]), end=float(mark["end"]), label=str(mark["label"]))
    if mark.get("score") is not None:
        plain["score"] = float(mark["score"])
    return plain


def within(marks: Sequence[Mark], start: float, duration: float) -> list[Mark]:
    """Return the marks that overlap a span, cut to it and timed from its start."""
    found, duration = [], round(duration, _DIGITS)
    for mark in marks:
        first, last = round(mark["start"] - start, _DIGITS), round(mark["end"] - start, _DIGITS)
        if first < duration and (last > 0 or first == 0):  # a mark of no length belongs to one span only
            found.append(mark | {"start": max(first, 0.0), "end": min(last, duration)})
    return found
