"""What every source format provides: its items, and all else that it has to say."""

import itertools
import os
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from featshard.errors import SHOWN_PROBLEMS, FeatshardError, ItemError, Problems
from featshard.format.account import ParentSize
from featshard.items import Item

Located = tuple[Item, str, int]  # an item, with the file and line that describe it (0: no line)
Corpus = tuple[str, Iterator[Located]]  # where relative audio paths start, and the items
R = TypeVar("R")
MAX_PROBLEMS = 100_000


@dataclass
class Report:
    """It fills while the items are read."""

    problems: Problems = field(default_factory=Problems)
    encoding: str | None = None  # the source's
    is_trial: bool = False  # of detection, which leaves faults of an encoding to the real reading
    left_out: Problems = field(default_factory=Problems)  # audio or text that belongs to no item
    filtered: Counter[str] = field(default_factory=Counter)  # items left out as asked, by cause
    notes: list[str] = field(default_factory=list)
    formats: list[str] = field(default_factory=list)
    taken: dict[str, list[str]] = field(default_factory=dict)  # where each standard column came from
    unread_columns: list[str] = field(default_factory=list)
    unread_files: Counter[str] = field(default_factory=Counter)  # by suffix
    used_files: "array[int]" = field(default_factory=lambda: array("q"))  # the `file_hash` of each
    stored_columns: Collection[str] = ()  # those that the source's store carries already
    cuts_at_marks: bool = False
    durations_cut: bool = False  # as the format says
    channels: int | None = None  # that `channel: all` keeps apart
    parents: list[ParentSize] = field(default_factory=list)  # the stores that the source is made from
    remarks: list[str] = field(default_factory=list)  # see `Account.remarks`
    stored_audio: dict[str, int] = field(default_factory=dict)  # their tars that are read, with stamps
    _topics: set[str] = field(default_factory=set)
    _shared: dict[object, Any] = field(default_factory=dict)

    def trial(self) -> "Report":
        return Report(encoding=self.encoding, is_trial=True)

    def shared(self, kind: Callable[[], R]) -> R:
        """Return the one object of this kind that all paths of a source use."""
        if kind not in self._shared:
            self._shared[kind] = kind()
        found: R = self._shared[kind]
        return found

    def share(self, kind: Callable[[], R], other: "Report") -> None:
        """Use the other report's object of this kind."""
        self._shared[kind] = other.shared(kind)

    def problem(self, file: Path | str, line: int, cause: object) -> None:
        self.problems.add(f"{place(str(file), line)}: {cause}")
        if self.problems.count >= (SHOWN_PROBLEMS if self.is_trial else MAX_PROBLEMS):
            raise FeatshardError(
                f"{file}: reading stopped at {self.problems.count:,} problems:\n{self.problems.lines()}"
            )

    def note(self, note: str, topic: str = "") -> None:
        """Add a warning. Of those with one `topic`, the first stands for all."""
        if (topic or note) not in self._topics and (topic or len(self.notes) < SHOWN_PROBLEMS):
            self._topics.add(topic or note)
            self.notes.append(note)

    def took(self, **names: str) -> None:
        for own, name in names.items():
            if name not in (known := self.taken.setdefault(own, [])) and len(known) < SHOWN_PROBLEMS:
                known.append(name)

    def used(self, file: Path | str) -> None:
        self.used_files.append(file_hash(str(file)))

    def converted(
        self, path: Path, rows: Iterable[tuple[int, R]], convert: Callable[[R], Item]
    ) -> Iterator[Located]:
        """Yield the item of each numbered row. A row that `convert` refuses becomes a problem."""
        file = str(path)
        for number, row in rows:
            try:
                yield convert(row), file, number
            except ItemError as error:
                self.problem(file, number, error)


def file_hash(path: str) -> int:
    """Return one number for all spellings of a path. It holds within this process."""
    if not path.isascii() or "./" in path or "//" in path or "\\" in path:
        path = unicodedata.normalize("NFC", os.path.normpath(path.replace("\\", "/")))
    return hash(path)


def not_among(hashes: np.ndarray, folder: Path, names: list[str]) -> Iterator[str]:
    """Yield the files of a folder whose `file_hash` is not among the sorted `hashes`."""
    prefix = f"{folder}/"
    own = np.array([file_hash(prefix + name) for name in names], np.int64)
    found = hashes[np.searchsorted(hashes, own).clip(max=len(hashes) - 1)] if len(hashes) else ~own
    return itertools.compress(names, (found != own).tolist())


def place(file: str, line: int) -> str:
    unit = "row" if file.endswith((".parquet", ".arrow", ".feather")) else "line"
    return f"{file}, {unit} {line}" if line else file
