"""Walks a corpus folder in the same order on every machine."""

import os
from collections.abc import Iterator
from pathlib import Path

AUDIO_SUFFIXES = frozenset({".flac", ".wav", ".mp3", ".ogg", ".opus", ".m4a", ".sph"})


def walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder with its files' names. Hidden names are left out, and links followed once."""
    seen: set[tuple[int, int]] = set()
    waiting = [top]
    while waiting:
        folder = waiting.pop()
        status = folder.stat()
        if (status.st_dev, status.st_ino) in seen:
            continue
        seen.add((status.st_dev, status.st_ino))
        with os.scandir(folder) as scan:
            entries = sorted((entry.name, entry.is_dir()) for entry in scan if not entry.name.startswith("."))
        yield folder, [name for name, is_folder in entries if not is_folder]
        waiting += [folder / name for name, is_folder in reversed(entries) if is_folder]


def audio_stem(name: str) -> str | None:
    """Return an audio file's name without its suffix; None for other files."""
    stem, dot, suffix = name.rpartition(".")
    return stem if (dot + suffix).lower() in AUDIO_SUFFIXES else None
