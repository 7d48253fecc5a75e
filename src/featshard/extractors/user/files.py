"""The data files of a class: those that its options name, and all in `depends_on`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from featshard.errors import FeatshardError
from featshard.extractors.user import options, syntax
from featshard.format.staging import STATE_FOLDER

MAX_FILES = 100_000
_LARGE = 1 << 20  # bytes. A smaller file is read each time, since two quick edits can get one time.
Stamp = tuple[int, int, int]


class DataFiles:
    """A relative path is looked for in each of `folders`, since only the class knows which it opens."""

    def __init__(self, given: Mapping[str, Any], folders: Sequence[Path], root: Path) -> None:
        self._folders, self._root = list(dict.fromkeys(folders)), root
        self.listed = list(options.strings_in(given.get(options.DEPENDS_ON)))
        self._named = sorted(set(options.strings_in(list(given.values()))))

    def find(self) -> dict[Path, str]:
        """Return each file with its name."""
        found = {}
        for text in self._named:
            name = options.portable(text, self._root)
            for place in self._places(text):
                if place.is_file():
                    found[place] = name
                elif text in self.listed:
                    for path in _files_in(place):
                        found[path] = f"{name.rstrip('/')}/{path.relative_to(place)}"
                        if len(found) > MAX_FILES:
                            raise FeatshardError(
                                f"`depends_on` covers over {MAX_FILES:,} files, with those in {place}. "
                                "List only what decides the values, or one file that stands for the rest."
                            )
        return found

    def missing(self) -> list[str]:
        return [text for text in self.listed if not self._places(text)]

    def untracked_folders(self) -> list[str]:
        listed = [place for text in self.listed for place in self._places(text)]
        return [
            text
            for text in self._named
            if any(p.is_dir() and not any(map(p.is_relative_to, listed)) for p in self._places(text))
        ]

    def _places(self, text: str) -> list[Path]:
        given = os.path.expanduser(text)  # noqa: PTH111 - pathlib raises for an unknown user
        places = dict.fromkeys(folder / given for folder in self._folders if text)
        return [place for place in places if os.path.exists(place)]  # noqa: PTH110 - it takes any text


def _files_in(top: Path) -> Iterator[Path]:
    """Leave out what changes by itself: tools' hidden folders, bytecode, and featshard's outputs."""
    visited = set()
    for folder, inner, names in os.walk(top, followlinks=True):
        if (real := os.path.realpath(folder)) in visited or STATE_FOLDER in inner:
            inner[:], names = [], []
        visited.add(real)
        inner[:] = sorted(name for name in inner if not name.startswith(".") and name != "__pycache__")
        yield from filter(Path.is_file, (Path(folder, name) for name in sorted(names)))


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def digest_of(path: Path, stamp: Stamp) -> str:
    return _remembered(path, stamp) if stamp[0] > _LARGE else syntax.syntax_digest(path)


@lru_cache(MAX_FILES)
def _remembered(path: Path, stamp: Stamp) -> str:
    return syntax.syntax_digest(path)
