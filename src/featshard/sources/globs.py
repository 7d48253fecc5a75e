"""Turns a `path` with `*`, `?`, `[...]` or `{000..009}` into the paths that it stands for."""

import glob
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from featshard.errors import FeatshardError
from featshard.sources.parsing.suffixes import is_archive

_MAGIC = re.compile(r"[*?[]")
_RANGE = re.compile(r"(?:\{|_OP_)(\d{1,7})\.\.(\d{1,7})(?:\}|_CL_)")  # as WebDataset and NeMo write it
_MOST_NAMES = 1_000_000


def split(path: str) -> tuple[Path, str]:
    """Return the start of a path that is there as written, and the rest if that is a pattern."""
    given = Path(path)
    if os.path.lexists(given) or not (_MAGIC.search(path) or _RANGE.search(path)):
        return given, ""
    top = next(parent for parent in given.parents if os.path.exists(parent))  # noqa: PTH110 - never raises
    rest = str(given.relative_to(top))
    return (top, rest) if top.is_dir() and (_MAGIC.search(rest) or _RANGE.search(rest)) else (given, "")


def matches(top: Path, pattern: str) -> Iterator[Path]:
    """Yield the matches by name. Each number of a range must have one."""
    for single in _counted_out(pattern):
        names = glob.glob(single, root_dir=top, recursive=True)  # noqa: PTH207 - passes over hidden files
        if not names:
            raise FeatshardError(f"no file matches {top / single}. Correct the source's path.")
        yield from (top / name for name in sorted(names, key=_order))


def any_match(top: Path, pattern: str) -> Path | None:
    found = glob.iglob(_RANGE.sub(r"\1", pattern), root_dir=top, recursive=True)  # noqa: PTH207
    return next((top / name for name in found), None)


def leads_somewhere(path: Path) -> bool:
    """Say whether a path is there, has a match, or goes into an archive that is there."""
    top, pattern = split(str(path))
    if pattern:
        return any_match(top, pattern) is not None
    return path.exists() or any(is_archive(parent.name) and parent.is_file() for parent in path.parents)


def _order(name: str) -> list[str]:
    return unicodedata.normalize("NFC", name).split("/")


def _counted_out(pattern: str) -> Iterator[str]:
    if not (match := _RANGE.search(pattern)):
        yield pattern
        return
    numbers = range(int(match[1]), int(match[2]) + 1)
    if not 0 < len(numbers) <= _MOST_NAMES:
        raise FeatshardError(f"{pattern}: a range counts upwards, through at most {_MOST_NAMES:,} numbers.")
    for number in numbers:
        yield from _counted_out(
            f"{pattern[: match.start()]}{number:0{len(match[1])}d}{pattern[match.end() :]}"
        )
