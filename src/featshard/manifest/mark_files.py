"""Finds each item's TextGrid or its lines of a CTM, for `marks`. Their checksum tells a job what to redo.

Nothing is parsed here that a job can parse: this runs on every plan, on one core.
"""

import functools
import math
import os
import sqlite3
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import structs

from featshard.errors import FeatshardError, plural, suggest_path
from featshard.items import Item, MarkFile, Origin, has_unknown_start, is_augmented
from featshard.sources.parsing import folders, text
from featshard.sources.parsing.lookup import scratch_database
from featshard.sources.parsing.suffixes import media_stem
from featshard.sources.report import Located, Report
from featshard.timemarks import nist
from featshard.timemarks.files import is_textgrid, read_textgrid_bytes
from featshard.util.files import checksum

Lines = tuple[tuple[int, str], ...]


class _Entry(NamedTuple):
    """A TextGrid, or one recording of a CTM."""

    name: str  # with its folders under `path`, and with no suffix
    file: str


def attached(
    items: Iterator[Located], root: str, paths: Collection[str], report: Report
) -> Iterator[Located]:
    """Give each item its `mark_files`."""
    for path in paths:
        items = _attached(items, root, path, report)
    return items


def _attached(items: Iterator[Located], root: str, path: str, report: Report) -> Iterator[Located]:
    lacking, first = 0, ""
    with scratch_database() as database:
        index = _Index(database, Path(path), report)
        for item, file, line in items:
            try:
                found = index.of(item, root)
            except ValueError as error:
                report.problem(file, line, f"item {item.id!r}: {error}")
                continue
            if not found.path:
                lacking, first = lacking + 1, first or item.id
            yield structs.replace(item, mark_files=(item.mark_files or {}) | {path: found}), file, line
    if lacking:
        report.note(f"{path} has no marks for {plural(lacking, 'item')}, such as {first!r}")


class _Index:
    def __init__(self, database: sqlite3.Connection, top: Path, report: Report) -> None:
        if not top.exists():
            raise FeatshardError(
                f"the `path` of `marks` is {top}, which does not exist. {suggest_path(top, 'Correct it.')}"
            )
        self._database, self._encoding = database, report.encoding
        database.execute("CREATE TABLE marks (stem TEXT, name BLOB, file BLOB, lines BLOB)")
        database.execute("CREATE TABLE owners (name BLOB PRIMARY KEY, audio BLOB)")
        database.executemany("INSERT INTO marks VALUES (?, ?, ?, ?)", _rows(top, report))
        database.execute("CREATE INDEX by_stem ON marks (stem)")
        if not database.execute("SELECT 1 FROM marks LIMIT 1").fetchone():
            raise FeatshardError(
                f"the `path` of `marks` is {top}, which holds no marks. "
                "Give a .TextGrid or .ctm file, or a folder of them."
            )
        # The pieces and the copies of a recording come in a row.
        self._content = functools.lru_cache(4)(self._read)
        self._times = functools.lru_cache(4)(lambda entry: _times(self._content(entry)[1] or (), entry.name))

    def of(self, item: Item, root: str) -> MarkFile:
        """Look by the item's id, and then by the name of its audio. ValueError: the choice is unclear."""
        origin, audio = item.origin or Origin(), os.path.join(root, item.audio)  # noqa: PTH118
        if has_unknown_start(item):
            return MarkFile(hint=" that fits a store's trimmed copy of it (bring back the original audio)")
        name, start = _original_id(item), None
        entry = self._find(name, audio)
        is_plain_file = not (item.sources or item.is_command or origin.effects or origin.samples)
        if not entry and is_plain_file and not any(origin.place):
            entry = self._find(media_stem(audio) or audio, audio)
            start = item.start if item.start or item.duration is not None else None
        if not entry:
            others = self._with_stem(name) or self._with_stem(media_stem(audio) or audio)
            hint = f" ({others[0].file} has marks for {others[0].name!r}, in other folders)" if others else ""
            return MarkFile(hint=hint)
        self._claim(entry, audio)
        content, lines = self._content(entry)
        if lines and start is not None:
            starts, ends = self._times(entry)
            kept = np.flatnonzero((starts < start + (item.duration or math.inf)) & (ends >= start))
            lines = tuple(lines[place] for place in kept)
            content = _checksum(lines)
        recorded_speed = item.speed * math.prod(value for kind, value in origin.effects if kind == "speed")
        timing = (start, item.speed, recorded_speed)
        return MarkFile(entry.file, content, lines, *timing, item.speaker, item.channel, self._encoding)

    def _with_stem(self, name: str) -> list[_Entry]:
        rows = self._database.execute("SELECT DISTINCT name, file FROM marks WHERE stem = ?", [_stem(name)])
        return [_Entry(*map(os.fsdecode, row)) for row in rows]

    def _find(self, name: str, audio: str) -> _Entry | None:
        """`ann/1` may have the marks of `1` or `train/ann/1`, but never those of `bob/1`."""
        own = _parts(name)
        found = [entry for entry in self._with_stem(name) if all(map(str.__eq__, _parts(entry.name), own))]
        if len(found) > 1:
            folders_of_audio = _parts(audio)[1:]

            def closeness(entry: _Entry) -> tuple[bool, bool, bool]:
                parts = _parts(entry.name)
                is_mirrored = len(parts) > 1 and all(map(str.__eq__, parts[1:], folders_of_audio))
                return parts == own, is_mirrored, is_textgrid(entry.file)

            found.sort(key=closeness, reverse=True)
            if closeness(found[0]) == closeness(found[1]):
                raise ValueError(
                    f"it has marks in both {found[0].file} and {found[1].file}; "
                    "narrow the `path` of `marks` to one file or folder"
                )
        return found[0] if found else None

    def _claim(self, entry: _Entry, audio: str) -> None:
        name, own = os.fsencode(entry.name), os.fsencode(audio)
        if not self._database.execute("INSERT OR IGNORE INTO owners VALUES (?, ?)", [name, own]).rowcount:
            (other,) = self._database.execute("SELECT audio FROM owners WHERE name = ?", [name]).fetchone()
            if other != own:
                raise ValueError(
                    f"the marks of {entry.name!r} in {entry.file} fit both its audio and "
                    f"{os.fsdecode(other)}; name them by the item's whole id"
                )

    def _read(self, entry: _Entry) -> tuple[int, Lines | None]:
        if is_textgrid(entry.file):
            return checksum(read_textgrid_bytes(entry.file)), None
        query = "SELECT lines FROM marks WHERE stem = ? AND name = ? AND file = ? ORDER BY rowid"
        runs = self._database.execute(query, [_stem(entry.name), *map(os.fsencode, entry)])
        lines = tuple(line for (run,) in runs for line in msgspec.msgpack.decode(run, type=Lines))
        return _checksum(lines), lines


def _checksum(lines: Lines) -> int:
    """Not of their numbers, which an edit further up changes."""
    return checksum("\n".join([line for _, line in lines]).encode())


def _original_id(item: Item) -> str:
    """A copy with noise or at another speed has its original's marks."""
    name = item.id.rpartition("-aug")[0] if is_augmented(item) else item.id
    return name.removesuffix(f"-{item.speed}") if item.speed != 1 else name


def _parts(name: str) -> list[str]:
    """Return a name and then its folders, from the nearest."""
    return folders.composed(name).split("/")[::-1]


def _stem(name: str) -> str:
    return _parts(name)[0].encode(errors="backslashreplace").decode()


def _rows(top: Path, report: Report) -> Iterator[tuple[str, bytes, bytes, bytes | None]]:
    listings = folders.walk(top, report.trial()) if top.is_dir() else [(top.parent, [top.name])]
    for folder, names in listings:
        prefix = folders.prefix(folder, top) if top.is_dir() else ""
        for name in names:
            file = folder / name
            if is_textgrid(name):
                stem = name.rpartition(".")[0]
                stem = media_stem(stem) or stem
                yield _stem(stem), os.fsencode(prefix + stem), os.fsencode(file), None
            elif name.lower().removesuffix(".gz").rpartition(".")[2] == "ctm":
                for recording, lines in _runs(file, report):
                    stem = media_stem(recording) or recording
                    yield _stem(stem), os.fsencode(stem), os.fsencode(file), msgspec.msgpack.encode(lines)


def _runs(file: Path, report: Report) -> Iterator[tuple[str, list[tuple[int, str]]]]:
    """Yield the lines in a row that name one recording. Only the first of each run is parsed."""
    recording, head, run = "", "\n", list[tuple[int, str]]()
    for number, line in text.lines(file, report):
        if not line.startswith(head) and "<ALT" not in line:
            parsed = nist.ctm(line)
            for _, cause in parsed.problems:
                report.problem(file, number, cause)
            if not parsed.intervals:
                continue
            first = parsed.intervals[0]
            if run and first.recording != recording:
                yield recording, run
                run = []
            head = line[: len(line) - len(line.split(None, len(first.recording.split()) + 1)[-1])]
            recording = first.recording
        elif "<ALT" in line and line.split()[: len(recording.split())] != recording.split():
            yield from [(recording, run)] * bool(run)
            recording, head, run = line.split()[0], "\n", []
        run.append((number, line))
    if run:
        yield recording, run


def _times(lines: Lines, recording: str) -> tuple[np.ndarray, np.ndarray]:
    """Return where each line starts and ends. One with no times lies everywhere, so that a job sees it."""
    spans, skipped = [], len(recording.split()) + 1
    for _, line in lines:
        try:
            start, duration = map(float, line.replace(",", ".").split()[skipped : skipped + 2])
            spans.append((start, start + duration))
        except ValueError:
            spans.append((-math.inf, math.inf))
    starts, ends = np.array(spans).T
    return starts, ends
