"""One module for each layout of a corpus. Each ends with a `FORMAT`, by which it is found."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from featshard.errors import FeatshardError, suggest
from featshard.sources.archives.paths import archive_of
from featshard.sources.preview import Preview
from featshard.sources.report import Corpus, Located, Report
from featshard.sources.settings import SourceSettings

__all__ = ["Corpus", "Format", "Located", "Preview", "Report", "SourceSettings"]


@dataclass(frozen=True)
class Format:
    name: str
    order: int  # detection tries the lowest first, so a special case goes before the general one
    detect: Callable[[Preview], bool]
    read: Callable[[Path, SourceSettings, Report], Corpus]
    aliases: tuple[str, ...] = ()
    has_columns: bool = True  # which the source's `columns` may name
    detected_at_top: bool = False  # and not at any depth, so an archive's wrapping folders are tried in turn
    is_a_tar: bool = False  # whatever its name, where `format` says so
    # The archives that a path stands for, if any. Each is then read in its own format.
    archives: Callable[[Path, SourceSettings, Report], list[Path]] | None = None
    # These spare the user idle warnings:
    redundant_files: tuple[str, ...] = ()  # the kinds, in `unread_files`, that repeat what was read
    audio_lies_elsewhere: bool = False  # its folder may be a whole project's, so only the top is counted
    reads_single_tars: bool = False  # a tar is one shard, with its manifest outside
    durations_cut: bool = False  # a `duration` is meant to cut its file, also with no `start`


@functools.cache
def all_formats() -> list[Format]:
    modules = (
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    )
    return sorted((module.FORMAT for module in modules), key=lambda found: (found.order, found.name))


def named_formats(source: SourceSettings) -> list[Format]:
    """Return the one that `format` names, or without that key all."""
    return [found for found in all_formats() if source.format in (None, found.name, *found.aliases)]


def format_of(path: Path, source: SourceSettings, report: Report) -> tuple[Format, Path]:
    """Return a path's format, and the path to read it at: an archive often wraps its corpus in a folder."""
    if not (choices := named_formats(source)):
        way_out = suggest(str(source.format), [found.name for found in all_formats()])
        raise FeatshardError(f"{path}: no format {source.format!r}. {way_out}")
    for inner in _wrapping_folders(path):
        preview = Preview(inner, source, report)
        if found := next((one for one in choices if one.detected_at_top and one.detect(preview)), None):
            return found, inner
    preview = Preview(path, source, report)
    return next(found for found in choices if source.format or found.detect(preview)), path


def _wrapping_folders(path: Path) -> Iterator[Path]:
    """In an archive, yield a folder and those below it, as long as each is the only one."""
    while archive_of(path) and path.is_dir():
        yield path
        inner = [below for below in path.glob("[!.]*/") if below.name != "__MACOSX"]
        if len(inner) != 1:
            return
        path = inner[0]
