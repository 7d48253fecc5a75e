"""Walks a corpus folder in the same order on every machine."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from featshard.errors import FeatshardError
from featshard.format.manifest import MANIFEST_FILE
from featshard.sources.archives.paths import ArchivePath, archive_of
from featshard.sources.parsing.suffixes import audio_stem, media_stem
from featshard.sources.report import Report

_NOT_THE_CORPUS = ("__MACOSX", "lost+found")


def require(path: Path) -> Path:
    if not path.is_dir():
        raise FeatshardError(f"{path} is not a folder. Give the corpus's folder, or another `format`.")
    return path


def walk(top: Path, report: Report) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder with its files' names. Hidden names are left out, and links followed once."""
    seen: set[tuple[int, int]] = set()
    waiting = [top]
    while waiting:
        folder = waiting.pop()
        if not archive_of(folder):
            status = folder.stat()
            if (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
        if folder != top and (folder / MANIFEST_FILE).exists():  # our own output, inside the corpus
            continue
        files, inner = _entries(folder, report)
        yield folder, _in_order(files)
        waiting += [folder / name for name in reversed(_in_order(inner))]


def _in_order(names: list[str]) -> list[str]:
    names = sorted(name for name in names if name[0] != "." and name not in _NOT_THE_CORPUS)
    return names if all(map(str.isascii, names)) else sorted(names, key=composed)


def _entries(folder: Path, report: Report) -> tuple[list[str], list[str]]:
    """Return the names of the files, and those of the folders."""
    found: tuple[list[str], list[str]] = ([], [])
    if isinstance(folder, ArchivePath) and (packed := folder.entries()) is not None:
        for name, is_folder in packed.items():
            found[is_folder].append(name)
        return found
    with os.scandir(folder) as scan:
        for entry in scan:
            try:
                entry.name.encode()
                found[entry.is_dir()].append(entry.name)
            except UnicodeEncodeError:
                if not (report.is_trial or entry.name.startswith(".")):
                    report.problem(folder, 0, f"the name {os.fsencode(entry.name)!r} is not UTF-8; rename it")
            except OSError as error:  # a link to itself
                report.left_out.add(f"{entry.path}: {error.strerror}")
    return found


def names_in(folder: Path) -> list[str]:
    return next(walk(folder, Report(is_trial=True)))[1] if folder.is_dir() else []


def prefix(folder: Path, top: Path) -> str:
    return "" if folder == top else f"{folder.relative_to(top)}/"


def composed(name: str) -> str:
    """Return a name in one normal form: macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name)


def audio_names(names: Iterable[str]) -> dict[str, str]:
    """Return the stem of each file that holds audio. A video counts unless its audio lies beside it."""
    stems, others = {}, []
    for name in names:
        if stem := audio_stem(name):
            stems[name] = composed(stem)
        elif stem := media_stem(name):
            stems[name] = composed(stem)
            others.append(name)
    taken = {stem for name, stem in stems.items() if audio_stem(name)} if others else ()
    for name in others:
        if stems[name] in taken:
            del stems[name]
    return stems


def audio_by_stem(names: Iterable[str]) -> dict[str, str]:
    """Return one file for each stem. Recipes often leave a WAV copy beside each FLAC file."""
    audio: dict[str, str] = {}
    for name, stem in audio_names(names).items():
        if stem not in audio or name.endswith(".flac"):
            audio[stem] = name
    return audio


def audio_in(folder: Path) -> dict[str, str]:
    return audio_by_stem(names_in(folder))
