"""Paths that lead into an archive, such as `corpus.zip/wavs/a.wav`. Formats use them like any other."""

import errno
import fnmatch
import os
import weakref
from collections.abc import Iterator
from pathlib import Path, PosixPath
from typing import Any

from featshard.sources.archives.archive import Archive
from featshard.sources.parsing.suffixes import is_archive
from featshard.sources.report import Report

_KEPT = 3  # a source's `root`, the archive being read, and one that holds it
_mounted: "weakref.WeakValueDictionary[str, Archive]" = weakref.WeakValueDictionary()


def archive_of(path: Path | str) -> tuple[Archive, str] | None:
    """Return the innermost open archive that a path leads into, and the name within it."""
    if not _mounted or (isinstance(path, Path) and not isinstance(path, ArchivePath)):
        return None
    text = str(path)
    end = len(text)
    while end > 0:
        if archive := _mounted.get(text[:end]):
            return archive, text[end + 1 :]
        end = text.rfind("/", 0, end)
    return None


class Mounts:
    """The archives that a source has open."""

    def __init__(self) -> None:
        self._open: dict[str, Archive] = {}

    def at(self, path: Path, report: Report, is_tar: bool = False) -> Path:
        """Open the archives along a path, so that each acts as a folder. `is_tar`: whatever its name."""
        found, outer = Path(path), None
        for step in reversed([found, *found.parents]):
            if not (is_archive(step.name) or (is_tar and step is found)):
                continue
            member = outer.find(str(step)[len(outer.path) + 1 :]) if outer else None
            if member or os.path.isfile(step):  # noqa: PTH113
                outer = self._mount(
                    ArchivePath(step) if member else step,
                    report,
                    (outer, member) if outer and member else None,
                )
        return ArchivePath(found) if outer else found

    def _mount(self, path: Path, report: Report, outer: tuple[Archive, str] | None) -> Archive:
        name = str(path)
        if (archive := self._open.pop(name, None)) is None:
            _mounted.pop(name, None)
            archive = Archive(path, report, outer)
        self._open[name] = _mounted[name] = archive
        if len(self._open) > _KEPT:
            del self._open[next(iter(self._open))]
        return archive


class ArchivePath(PosixPath):
    """Above its archive, it is an ordinary path."""

    def entries(self) -> dict[str, bool] | None:
        """Return a folder's names, and whether each is a folder; None if it is no folder of an archive."""
        found = archive_of(self)
        return found[0].folders.get(found[1]) if found else None

    def is_dir(self) -> bool:
        return self.entries() is not None if archive_of(self) else super().is_dir()

    def is_file(self) -> bool:
        found = archive_of(self)
        return bool(found[1] and found[0].find(found[1])) if found else super().is_file()

    def exists(self) -> bool:
        return self.is_dir() or self.is_file()

    def open(self, mode: str = "rb", *others: Any, **named: Any) -> Any:
        if not (found := archive_of(self)):
            return super().open(mode, *others, **named)
        if member := found[0].find(found[1]):
            return found[0].open(member)
        code = errno.EISDIR if self.is_dir() else errno.ENOENT
        raise OSError(code, os.strerror(code), str(self))

    def glob(self, pattern: str) -> Iterator[Path]:  # type: ignore[override]
        """Match the names of one folder. A final `/` asks for folders."""
        if not archive_of(self):
            return super().glob(pattern)
        entries = self.entries() or {}
        names = fnmatch.filter(entries, pattern.removesuffix("/"))
        return (self / name for name in names if entries[name] or not pattern.endswith("/"))
