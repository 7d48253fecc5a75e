"""What detection looks at. Each part is read once, and only if a format asks for it."""

import itertools
from functools import cached_property
from pathlib import Path
from typing import Any

from featshard.sources.parsing import delimited, folders, records, text
from featshard.sources.parsing.suffixes import audio_stem
from featshard.sources.report import Report
from featshard.sources.settings import SourceSettings

_FOLDERS_LOOKED_AT = 300


class Preview:
    def __init__(self, path: Path, source: SourceSettings, report: Report) -> None:
        self.path, self.source, self.report = path, source, report.trial()

    def at(self, path: Path) -> "Preview":
        return Preview(path, self.source, self.report)

    @cached_property
    def listings(self) -> list[tuple[Path, list[str]]]:
        """The first folders with their files' names; none where the source is a file."""
        if not self.path.is_dir():
            return []
        return list(itertools.islice(folders.walk(self.path, self.report), _FOLDERS_LOOKED_AT))

    def has_file(self, ending: str | tuple[str, ...]) -> bool:
        return any(name.endswith(ending) for _, names in self.listings for name in names)

    @cached_property
    def has_audio(self) -> bool:
        return any(audio_stem(name) for _, names in self.listings for name in names)

    @cached_property
    def lines(self) -> list[str]:
        """The first lines that are not blank."""
        start = text.head(self.path, self.report, 1 << 16) if self.is_text else ""
        return [line.strip() for line in start.split("\n")[:200] if line.strip()]

    @cached_property
    def is_text(self) -> bool:
        return self.path.is_file() and not text.is_binary(self.path)

    @cached_property
    def layout(self) -> records.Layout | None:
        """How the file's JSON is laid out; None if it is no JSON."""
        return records.layout_of(self.path, self.report) if self.is_text else None

    @cached_property
    def record(self) -> dict[str, Any]:
        """The first JSON object, or the first row of a table."""
        if self.layout:
            return records.first(self.path, self.report)
        return delimited.first(self.path, self.source.columns, self.report) if self.is_text else {}
