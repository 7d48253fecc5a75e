"""A source's `where` and `portion`: steps that choose items by their columns, whatever format gave them."""

import bisect
import functools
import itertools
import math
import re
import unicodedata
from array import array
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from featshard import audio
from featshard.errors import FeatshardError, plural, suggest, suggest_path
from featshard.items import Item
from featshard.sources.parsing import text
from featshard.sources.parsing.suffixes import media_stem
from featshard.sources.recordings import original_id, recording_of
from featshard.sources.report import Located, Report
from featshard.sources.settings import PortionSettings

STANDARD_COLUMNS = ("id", "text", "speaker", "duration", "start", "channel", "recording")
# YAML reads the language `no` as false, and a table holds truth as text.
_TRUTHS = {True: ("true", "yes", "on", "1"), False: ("false", "no", "off", "0")}
Test = Callable[[Any], bool]


def portion(
    items: Iterator[Located], root: str, settings: PortionSettings, report: Report
) -> Iterator[Located]:
    """Keep the items whose value hashes into the range. Stores rely on this hash: it must never change."""
    low, high = (round(bound * 2**64) for bound in settings.bounds)
    by, known, has_value, located = settings.by, set(STANDARD_COLUMNS), False, None
    for located in items:
        value = as_text(value_of(item := located[0], by, root, report))
        has_value = has_value or bool(value)
        if not value:
            known.update(item.extra or ())
            report.note(
                f"items such as {item.id!r} have no `{by}`, so `portion` takes all or none of them", by
            )
        key = original_id(value) if _is_standard("id", by, report) else value
        if low <= xxhash.xxh3_64_intdigest(key.encode("utf-8", "surrogatepass"), settings.seed) < high:
            yield located
        else:
            report.filtered["outside `portion`"] += 1
    if located and not has_value:
        raise FeatshardError(
            f"`portion.by` is {by!r}, which no item has. {suggest(by, _printable(known - {by}))}"
        )


def matching(
    items: Iterator[Located], root: str, where: Mapping[str, Any], report: Report
) -> Iterator[Located]:
    lists: list[_ValuesInFile] = []
    tests = {name: _test(wanted, lists, report) for name, wanted in where.items()}
    alike = {name: {_loosely(str(choice)) for choice in _choices(wanted)} for name, wanted in where.items()}
    unseen, known, located = set(where), set(STANDARD_COLUMNS), None
    for located in items:
        item, cause = located[0], None
        if unseen and item.extra:
            known.update(item.extra)
        for name, passes in tests.items():
            if cause and name not in unseen and not lists:
                continue
            value = value_of(item, name, root, report)
            if value is not None:
                unseen.discard(name)
            elif name == "duration":
                continue  # an unreadable file goes on, to be reported with its cause
            if not passes(_with_other_names(value, item, name, report)):
                cause = cause or _cause(name, value, where[name], alike[name])
        if cause:
            report.filtered[cause] += 1
        else:
            yield located
    if located and (unknown := sorted(unseen - known)):
        way_out = suggest(unknown[0], _printable(known))
        raise FeatshardError(f"`where` names the column {unknown[0]!r}, which no item has. {way_out}")
    for listed in lists:
        listed.report_the_rest()


def _with_other_names(value: Any, item: Item, name: str, report: Report) -> Any:
    """A copy also goes by its original's id, and a recording by its file's name."""
    if _is_standard("id", name, report) and (original := original_id(item.id)) != value:
        return [value, original]
    if name == "recording" and name not in (item.extra or ()) and media_stem(item.audio):
        return [value, f"{value}.{item.audio.rpartition('.')[2]}"]
    return value


def _printable(names: set[str]) -> list[str]:
    return [name for name in names if name.isprintable()]


def _cause(name: str, value: Any, wanted: Any, alike: set[str]) -> str:
    if value in (None, ""):
        return f"with no `{name}` for `where`"
    if isinstance(wanted, dict) and wanted.keys() & {"min", "max"} and math.isnan(_number(value)):
        return f"whose `{name}` is no number, as `where` needs"
    if isinstance(value, str) and _loosely(value) in alike:
        return f"whose `{name}` is only spelled otherwise than in `where`"
    return f"outside `where.{name}`"


def _loosely(value: str) -> str:
    return unicodedata.normalize("NFKC", value).casefold().strip(" .")


def _choices(wanted: Any) -> list[Any]:
    return list(wanted) if isinstance(wanted, list | tuple) else [wanted]


def _is_standard(column: str, name: str, report: Report) -> bool:
    """A standard column also goes by the name that it has in the manifest."""
    return name == column or name in report.taken.get(column, ())


def value_of(item: Item, name: str, root: str, report: Report) -> Any:
    if item.extra and name in item.extra:
        return item.extra[name]
    column = (
        name
        if name in STANDARD_COLUMNS
        else next((c for c in STANDARD_COLUMNS if _is_standard(c, name, report)), None)
    )
    if column == "duration":
        return None if "\0" in item.audio else audio.estimate_duration(item, root)
    if column == "recording":
        return recording_of(item, root)
    return getattr(item, column) if column else None


def as_text(value: Any) -> str:
    """Spell a value in one way, whether JSON, Parquet or a table held it."""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return "" if value is None else unicodedata.normalize("NFC", str(value))


def _test(wanted: Any, lists: "list[_ValuesInFile]", report: Report) -> Test:
    if not isinstance(wanted, dict):
        return _of_any(_is_among(_choices(wanted)))
    tests: list[Test] = []
    if "in_file" in wanted:
        lists.append(_ValuesInFile(Path(wanted["in_file"]), report))
        tests.append(_of_any(lists[-1].has))
    if "not" in wanted:
        is_unwanted = _test(wanted["not"], lists, report)
        tests.append(lambda value: not is_unwanted(value))
    if wanted.keys() & {"min", "max"}:
        low, high = float(wanted.get("min", -math.inf)), float(wanted.get("max", math.inf))
        tests.append(lambda value: low <= _number(value) <= high)
    return tests[0] if len(tests) == 1 else lambda value: all(test(value) for test in tests)


def _of_any(test: Test) -> Test:
    """A column of lists passes if any entry does."""

    def passes(value: Any) -> bool:
        return any(map(passes, value)) if isinstance(value, list) else test(value)

    return passes


def _is_among(choices: list[Any]) -> Test:
    texts = {str(choice) for choice in choices if choice is not None and not isinstance(choice, bool)}
    numbers = {float(choice) for choice in choices if type(choice) in (int, float) and abs(choice) < 2**53}
    truths = {word for choice in choices if isinstance(choice, bool) for word in _TRUTHS[choice]}

    def passes(value: Any) -> bool:
        if value is None or value == "":
            return None in choices or "" in choices
        return (
            str(value) in texts
            or str(value).lower() in truths
            or (bool(numbers) and _number(value) in numbers)
        )

    return passes


class _ValuesInFile:
    """The lines of a file, held as sorted hashes: there may be millions."""

    def __init__(self, path: Path, report: Report) -> None:
        if not path.is_file():
            way_out = suggest_path(path, "Give a text file with one value on each line.")
            raise FeatshardError(f"`in_file` is {path}, which is not a file. {way_out}")
        self._path, self._report = path, report
        hashes = np.fromiter((hash(as_text(line)) for _, line in text.lines(path, report)), np.int64)
        self._hashes = array("q", np.unique(hashes).tobytes())
        self._is_met = bytearray(len(self._hashes))

    def _place(self, value: Any) -> int | None:
        place = bisect.bisect_left(self._hashes, key := hash(as_text(value)))
        return place if place < len(self._hashes) and self._hashes[place] == key else None

    def has(self, value: Any) -> bool:
        if (place := self._place(value)) is not None:
            self._is_met[place] = True
        return place is not None

    def report_the_rest(self) -> None:
        """A value that no item has may be misspelled, which under `not` lets its items through."""
        lines = text.lines(self._path, self._report) if (count := self._is_met.count(0)) else iter(())
        unmet = (pair for pair in lines if not self._is_met[self._place(pair[1]) or 0])
        for number, line in itertools.islice(unmet, 1):
            self._report.note(
                f"no item has {plural(count, 'value')} that {self._path} lists, "
                f"such as {line!r:.60} on line {number}"
            )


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
