"""JSON objects one at a time, from JSON Lines, from a list, or from an object keyed by id."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

import msgspec

from featshard.errors import FeatshardError, ItemError
from featshard.sources.parsing import text
from featshard.sources.parsing.rows import MAX_NESTING
from featshard.sources.report import Report
from featshard.util.text import BLOCK

Layout = Literal["lines", "list", "keyed", "indented"]
Record = tuple[int, dict[str, Any]]  # with the line where it starts
_TOO_DEEP = f"it nests deeper than {MAX_NESTING} levels; flatten it"
_NOT_AN_OBJECT = 'each item must be one JSON object, such as {"id": "a", "audio": "a.wav"}'
_TOO_LONG = f"an item is longer than {text.MAX_LINE:,} characters, or its quotes do not pair up"
_MOST_LEVELS = 200  # `rows` names the column that is over MAX_NESTING
_STEPS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_NAN = "-0E-999"  # stands for NaN on its way through ijson
_STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_UP_TO_A_COMMA = re.compile(rf'(?:,?(?:{_STRING}|[^",]++)*+(?=,))*+')
_LAX = re.compile(rf"{_STRING}|\xa0|NaN|-?Infinity|,(?=\s*+[]}}])")
_HALF_A_PAIR = re.compile(r'^"(?:[^\\]|\\ud[89ab]..\\ud[c-f]..|\\(?!ud[89a-f]).)*+\\ud', re.IGNORECASE)
_MAY_BE_LAX = re.compile(r"\xa0|NaN|Infinity|,\s*+[]}]|\\u[dD]")


def _constant(name: str) -> float | str:
    """Accept what Python writes, though JSON lacks it. The columns that need a number refuse both."""
    return math.nan if name == "NaN" else name


def layout_of(path: Path, report: Report) -> Layout | None:
    start = text.head(path, report).lstrip()
    if re.match(r"\[\s*[\[\]{]", start):
        return "list"
    if not start.startswith("{"):
        return "lines" if ".jsonl" in path.suffixes else None
    if re.match(r'\{\s*"(?:[^"\\]|\\.)*"\s*:\s*\{', start):
        try:
            if all(isinstance(value, dict) for value in json.JSONDecoder().raw_decode(start)[0].values()):
                return "keyed"
        except (ValueError, RecursionError):
            if ".jsonl" not in path.suffixes:
                return "keyed"
    return "indented" if re.match(r"\{[ \t]*\n", start) else "lines"


def read(path: Path, report: Report, first_line: int = 0) -> Iterator[Record]:
    """Yield the objects. JSON Lines can be taken up at `first_line`."""
    layout = layout_of(path, report)
    if layout not in (None, "lines"):
        for number, key, value in _values(path, report, depth=int(layout != "indented")):
            if isinstance(value, dict):
                yield number, value | {"id": key} if layout == "keyed" else value
            else:
                report.problem(path, number, _NOT_AN_OBJECT)
        return
    for number, line in text.lines(path, report):
        try:
            if number >= first_line:
                yield number, parse(line)
        except ItemError as error:
            report.problem(path, number, error)


def first(path: Path, report: Report) -> dict[str, Any]:
    with suppress(FeatshardError):  # the real reading reports it
        return next(read(path, report.trial()), (0, {}))[1]
    return {}


def parse(line: str | bytes) -> dict[str, Any]:
    try:
        try:
            row = msgspec.json.decode(line)
        except msgspec.DecodeError:
            row = json.loads(line, parse_constant=_constant)
            msgspec.json.encode(row)  # refuses half of a surrogate pair
    except json.JSONDecodeError as error:
        at = f"line {error.lineno}, " * (error.lineno > 1) + f"column {error.colno}"
        raise ItemError(f"this is not one whole JSON object ({error.msg}: {at})") from None
    except ValueError as error:
        raise ItemError(f"this is not valid JSON ({error!s:.100})") from None
    except RecursionError:
        raise ItemError(_TOO_DEEP) from None
    if not isinstance(row, dict):
        raise ItemError(_NOT_AN_OBJECT)
    return row


def _values(path: Path, report: Report, depth: int) -> Iterator[tuple[int, Any, Any]]:
    """Yield each value that lies `depth` brackets deep, after its line and its key."""
    import ijson

    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)  # files may have been joined
    builder, key, level, line, first_line, size = None, None, 0, 1, 1, 0
    try:
        for piece in _strict_json(text.blocks(path, report)):
            parser.send(piece.encode())
            for event, value in events:
                if builder is None and level == depth and event not in ("map_key", "end_map", "end_array"):
                    builder, first_line, size = ijson.ObjectBuilder(), line, 0
                if event in _STEPS and (level := level + _STEPS[event]) > _MOST_LEVELS:
                    raise ValueError(_TOO_DEEP)
                if builder is None:
                    key = value
                    continue
                builder.event(
                    event, float(str(value).replace(_NAN, "nan")) if type(value) is Decimal else value
                )
                if level == depth:
                    yield first_line, key, builder.value
                    builder = None
            events.clear()
            line, size = line + (piece[-1] == "\n"), size + len(piece)
            if builder and size > text.MAX_LINE + 2 * BLOCK:
                raise ValueError(_TOO_LONG)
        parser.close()
    except (ijson.JSONError, ValueError, ArithmeticError, SystemError) as error:  # the last for a huge number
        said = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        cause = (
            said
            if said in (_TOO_DEEP, _TOO_LONG)
            else f"this is not valid JSON ({said.splitlines()[0]:.100})"
        )
        raise FeatshardError(f"{path}, line {line}: {cause}. Correct the file, or write it again.") from None


def _strict_json(blocks: Iterable[str]) -> Iterator[str]:
    """Yield at most a line at a time, without what ijson refuses: NaN, a last comma, a no-break space."""
    rest = ""
    for block in itertools.chain(filter(None, blocks), [""]):
        if len(rest) > text.MAX_LINE:
            raise ValueError(_TOO_LONG)
        whole = rest + block
        end = _UP_TO_A_COMMA.match(whole).end() if block else len(whole)  # type: ignore[union-attr]
        whole, rest = whole[:end], whole[end:]
        yield from re.findall(r".+\n?|\n", _LAX.sub(_strict, whole) if _MAY_BE_LAX.search(whole) else whole)


def _strict(match: re.Match[str]) -> str:
    if _HALF_A_PAIR.search(match[0]):
        return '"\\?"'  # which ijson refuses, where it would turn the half into a `?`
    return {"NaN": _NAN, ",": "", "\xa0": " "}.get(
        match[0], match[0] if match[0][0] == '"' else f'"{match[0]}"'
    )
