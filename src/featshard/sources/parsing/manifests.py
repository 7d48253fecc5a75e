"""What the formats with free columns share: rows from JSON or a table, and items from rows."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from featshard.errors import FeatshardError, ItemError
from featshard.items import Item
from featshard.sources.columns import ColumnMap
from featshard.sources.parsing import delimited, ids, records, rows
from featshard.sources.parsing.roots import exists, rooted
from featshard.sources.report import Corpus, Located, Report, place
from featshard.sources.settings import SourceSettings

Row = dict[str, Any]
PLACEHOLDER = re.compile(r"(?:\$?\{(\w+)\}|\$(\w+))/+")
_DECIMAL_COMMA = re.compile(r"\d+,\d+|\d{1,3}(?:[. \xa0\u202f']\d{3})+,\d+")
_GROUPED = re.compile(r"\d{1,3}(?:[, \xa0\u202f']\d{3})+\.\d+")
_EITHER = re.compile(r"[1-9]\d{0,2},\d{3}")


def read_rows(
    path: Path, source: SourceSettings, report: Report, first_line: int = 0
) -> Iterator[records.Record]:
    """Yield each row, with the standard names for its columns."""
    table = None if records.layout_of(path, report) else delimited.CsvRows(path, source.columns, report)
    columns = ColumnMap(source.columns, report)
    if table or source.columns:
        check(
            columns,
            table.names if table else list(records.first(path, report)),
            place(str(path), table.line if table else 0),
        )
    for number, row in table or records.read(path, report, first_line):
        try:
            row = columns.rename(row)
            for name in ("start", "end", "duration"):
                if isinstance(row.get(name), str):
                    row[name] = _with_point(name, row[name], table.delimiter if table else "")
            yield number, row
        except ItemError as error:
            report.problem(path, number, error)


def check(columns: ColumnMap, names: list[str], where: str) -> None:
    try:
        columns.require(names)
        columns.names_for(tuple(names))
    except ItemError as error:
        raise FeatshardError(f"{where}: {error}") from None


def without_times(given: Mapping[str, str | None]) -> dict[str, str | None]:
    """Return `columns` for clips that are cut already, whose times only say where they came from."""
    return dict(given) if given.get("start") or given.get("end") else {"start": None, "end": None, **given}


def _with_point(name: str, value: str, delimiter: str) -> str:
    if _DECIMAL_COMMA.fullmatch(value):
        if delimiter != ";" and _EITHER.fullmatch(value):
            small, large = value.replace(",", "."), value.replace(",", "")
            raise ItemError(f"`{name}` is {value!r}, which could be {small} or {large}; use a decimal point")
        return re.sub(r"[^\d,]", "", value).replace(",", ".")
    return re.sub(r"[^\d.]", "", value) if _GROUPED.fullmatch(value) else value


def read_items(path: Path, source: SourceSettings, report: Report, first_line: int = 0) -> Iterator[Located]:
    """Yield the items of a manifest in the standard columns."""
    has_ids = first_line > 0 and "id" in records.first(path, report)
    found = read_rows(path, source, report, first_line)
    if not _has_placeholder(path, source, report):
        yield from items_of(path, found, source, report, to_item, has_ids)
        return
    without_placeholder = Placeholders()

    def convert(row: Row) -> Item:
        item = to_item(row)
        item.audio = without_placeholder(item.audio)
        return item

    yield from items_of(path, found, source, report, convert, has_ids)


def to_item(row: Row) -> Item:
    return rows.to_item(flattened(row))


def items_of(
    path: Path,
    found: Iterator[records.Record],
    source: SourceSettings,
    report: Report,
    to_item: Callable[[Row], Item],
    has_ids: bool = False,
) -> Iterator[Located]:
    """Yield the item of each row. Where the rows have no ids, they are made."""
    if (first := next(found, None)) is None:
        return
    has_ids = has_ids or "id" in first[1]
    home = os.path.join(source.root or path.parent, "")  # noqa: PTH118

    def convert(row: Row) -> Item:
        if has_ids or "id" in row:
            return to_item(row)
        item = to_item(row | {"id": ids.UNKNOWN})
        if item.id == ids.UNKNOWN:
            item.id = ids.from_place(item, home, row.get("start") not in (None, ""))
        return item

    items = report.converted(path, itertools.chain([first], found), convert)
    yield from items if has_ids else report.shared(ids.Repeats).numbered(items)


def with_root(path: Path, source: SourceSettings, report: Report, items: Iterator[Located]) -> Corpus:
    if _has_placeholder(path, source, report):
        return rooted(source, path.parent, items)
    return source.root or str(path.parent), items


def _has_placeholder(path: Path, source: SourceSettings, report: Report) -> bool:
    try:
        audio = flattened(next(read_rows(path, source, report.trial()), (0, {}))[1]).get("audio")
    except FeatshardError:
        return False  # the real reading reports it
    match = PLACEHOLDER.match(audio) if isinstance(audio, str) else None
    return bool(match) and not exists(path.parent / (source.root or "") / str(audio))


class Placeholders:
    """Removes a leading `{data_root}/` or `$data_root/`, by any one name."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def __call__(self, audio: str) -> str:
        if not (match := PLACEHOLDER.match(audio)):
            return audio
        self._names.add(match[1] or match[2])
        if len(self._names) > 1:
            raise ItemError(f"`root` cannot stand for each of {sorted(self._names)}; write one of them out")
        return audio[match.end() :]


def flattened(row: Row) -> Row:
    """Take an audio entry apart: SpeechBrain's `file`, `start` and `stop`, or the `path` of `datasets`."""
    if not isinstance(audio := row.get("audio"), dict):
        return row
    if "path" in audio and not audio.get("bytes"):
        return row | {"audio": audio["path"]}
    if unknown := set(audio) - {"file", "start", "stop"}:
        raise ItemError(f"`{min(unknown)}` in the audio's entry is not supported; give one `file`")
    return row | {"audio": audio.get("file"), "start": audio.get("start"), "end": audio.get("stop")}
