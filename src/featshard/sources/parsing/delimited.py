"""Rows of a CSV or TSV file, as spreadsheets and scripts write them. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from featshard.errors import FeatshardError
from featshard.sources import columns
from featshard.sources.parsing import text
from featshard.sources.parsing.suffixes import AUDIO_SUFFIXES, audio_stem
from featshard.sources.report import Report

MAX_TITLE_LINES = 50
MAX_EMPTY_ROWS = 1 << 20  # a spreadsheet may save all of its own
_DELIMITERS = "\t,;|"
_MAX_CELL_LINES = 1000
Lines = Iterator[tuple[int, str]]
Cells = Iterator[tuple[int, list[str]]]
_OPEN_QUOTE = re.compile(r'(?:^|\t)"(?:[^"]|"")*+\Z')
_ESCAPED = re.compile(r'"(?:[^"]|"")*+"')
_AUDIO_NAME = re.compile("|".join(rf"\{suffix}\b" for suffix in AUDIO_SUFFIXES), re.IGNORECASE)


class CsvRows:
    def __init__(self, path: Path, given: Mapping[str, str | None], report: Report) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), text.MAX_LINE))
        self._path, self._report = path, report
        self._lines = text.lines(path, report, keep_blanks=True)
        self.line, header_line, self.delimiter, self._header = self._find_header(given)
        self._loose_quotes = self.delimiter == "\t" and '"' not in header_line
        # A header that was typed in capitals names the same columns as one that was not.
        recased = not any(name.islower() for name in self._header)
        names = [name.lower() if recased else name for name in self._header]
        self.names = [name or f"column_{number}" for number, name in enumerate(names, 1)]
        if twice := [name for name in self.names if self.names.count(name) > 1]:
            raise FeatshardError(
                f"{path}, line {self.line}: the column `{twice[0]}` is there twice. Rename one."
            )

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        width, last = len(self.names), self.line
        unnamed = [name for name, typed in zip(self.names, self._header, strict=True) if not typed]
        for number, cells in self._tab_cells() if self._loose_quotes else self._quoted_cells():
            cells = [cell.strip() for cell in cells]
            if not any(cells) or cells == self._header:
                if number - last > (_MAX_CELL_LINES if self._report.is_trial else MAX_EMPTY_ROWS):
                    raise FeatshardError(
                        f"{self._path}, line {number}: over {MAX_EMPTY_ROWS:,} rows in a row are empty, "
                        "or repeat the header. Remove them."
                    )
                continue
            last = number
            if any(cells[width:]):
                self._report.problem(
                    self._path,
                    number,
                    f"it has {len(cells)} cells where the header has {width}; "
                    f"put cells that hold {self.delimiter!r} in double quotes",
                )
                continue
            if any(self._header[len(cells) :]):
                self._report.note(
                    f"{self._path} has rows shorter than its header; their last cells count as empty"
                )
            row = dict(zip(self.names, cells + [""] * width, strict=False))
            for name in unnamed:
                if not row[name]:
                    del row[name]
            yield number, row

    def _find_header(self, given: Mapping[str, str | None]) -> tuple[int, str, str, list[str]]:
        first_line, lone, seen = "", None, []
        for number, line in itertools.islice(self._lines, MAX_TITLE_LINES):
            first_line = first_line or line.strip()
            seen.append(line)
            splits = [(mark, split_line(line, mark)) for mark in _DELIMITERS]
            usable = [(mark, cells) for mark, cells in splits if columns.has_audio(cells, given)]
            # A row of SpeechBrain's has a cell `wav` too, beside its path.
            if usable and not any(audio_stem(cell) for _, cells in usable for cell in cells):
                mark, cells = max(usable, key=lambda split: sum(map(bool, split[1])))
                if sum(map(bool, cells)) > 1:
                    return number, line, mark, cells
                lone = (number, line, mark, cells)  # the only column, or a title such as "Audio"
        if lone:
            self._lines = itertools.islice(
                text.lines(self._path, self._report, keep_blanks=True), lone[0], None
            )
            return lone
        if not first_line:
            raise FeatshardError(f"{self._path} is empty, so it holds no items.")
        raise FeatshardError(
            f"{self._path} is in no format that featshard knows: it is not JSON, and no header names an "
            f"`audio` column (it starts with {first_line!r:.120}). Add a header such as `id,audio,text`, "
            f"or {columns.audio_advice(_first_row(seen))}."
        )

    def _quoted_cells(self) -> Cells:
        numbers: list[int] = []

        def feed() -> Iterator[str]:
            for number, line in self._lines:
                numbers.append(number)
                yield line.rstrip(" \n") + "\n" if line.endswith(('" ', '" \n')) else line

        reader = csv.reader(feed(), delimiter=self.delimiter, skipinitialspace=True, strict=True)
        while True:
            numbers.clear()
            try:
                cells = next(reader)
                if len(numbers) > 1 and any(map(self._holds_a_row, cells)):
                    raise csv.Error("a quoted cell takes in the next row")
            except StopIteration:
                return
            except csv.Error as error:
                cause = f'its quotes do not pair up ({error}); write a quote in a quoted cell as ""'
                self._report.problem(self._path, numbers[0], cause)
            else:
                yield numbers[0], cells

    def _holds_a_row(self, cell: str) -> bool:
        return any(self.delimiter in line and _AUDIO_NAME.search(line) for line in cell.split("\n")[1:])

    def _tab_cells(self) -> Cells:
        """Take quotes as text, as Common Voice does, except where a CSV writer must have added them."""
        width = len(self.names)
        for number, line in self._tab_rows():
            cells = line.rstrip("\n").split("\t")
            if '"' in line:
                if len(cells) != width and len(parsed := split_line(line, "\t")) == width:
                    cells = parsed
                else:
                    cells = [unquoted(cell) for cell in cells]
            yield number, cells

    def _tab_rows(self) -> Lines:
        start, row, is_open = 0, "", False
        for number, line in self._lines:
            fits = len(row) < text.MAX_LINE and number - start < _MAX_CELL_LINES
            if is_open and fits and line.count("\t") < len(self.names) - 1 and not _AUDIO_NAME.search(line):
                row += line
            else:
                if row:
                    yield start, row
                start, row, is_open = number, line, False
            if '"' in line:
                is_open = bool(_OPEN_QUOTE.search(row))
        if row:
            yield start, row


def _first_row(lines: list[str]) -> dict[str, str]:
    """Pair the first line that names an audio file with the line above, as its header."""
    for header, line in itertools.pairwise(filter(str.strip, lines)):
        if _AUDIO_NAME.search(line) and not _AUDIO_NAME.search(header):
            mark = max(_DELIMITERS, key=header.count)
            return dict(zip(split_line(header, mark), split_line(line, mark), strict=False))
    return {}


def unquoted(cell: str) -> str:
    """Remove quotes that only a CSV writer can have added."""
    if _ESCAPED.fullmatch(cell) and ('""' in cell[1:-1] or "\n" in cell):
        return cell[1:-1].replace('""', '"')
    return cell


def split_line(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []


def first(path: Path, given: Mapping[str, str | None], report: Report) -> dict[str, Any]:
    with suppress(FeatshardError):  # the real reading reports it
        return next(iter(CsvRows(path, given, report.trial())), (0, {}))[1]
    return {}
