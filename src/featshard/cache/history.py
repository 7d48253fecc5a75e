"""What an output remembers between runs. Losing it costs a reread of tars and audio, and no extraction."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from featshard.cache.timing import Timing
from featshard.format.staging import STATE_FOLDER
from featshard.format.tar import Tar

_HISTORY_FILE = "history.json"


class Note(msgspec.Struct, omit_defaults=True):
    """What a job says of one tar. Times and host names go here, and never into the tar."""

    source: str
    feature: str
    shard: int
    state: Literal["started", "done", "failed", "different"]  # the last: a comparison found other audio
    log: str = ""
    cause: str = ""
    items: list[str] = []
    final: bool = False  # trying again cannot help
    warnings: list[str] = []
    identity: str = ""
    modified: int = 0
    confirmed: str = ""  # the stamps of audio that proved to be the same as the tar's
    timing: Timing | None = None
    progress: tuple[int, float] = (0, 0.0)  # items, and seconds of audio
    times: tuple[float, float] = (0.0, 0.0)  # of the start and of this note


class History(msgspec.Struct):
    reread: dict[str, dict[int, tuple[str, int]]] = {}
    timings: dict[str, dict[int, Timing]] = {}
    revisions: dict[str, str] = {}
    logs: list[str] = []  # of whatever drove the last few runs
    confirmed: dict[str, dict[int, tuple[str, str]]] = {}  # a tar's identity, and stamps that it holds for
    killed: set[str] = set()  # tars whose job died without a word
    # For what featshard 0.1 wrote: each tar's root, by identity, and its names for today's recipes.
    roots: dict[str, str] = {}
    aliases: dict[str, str] = {}

    def learn(self, note: Note) -> None:
        key = f"{note.source}/{note.feature}"
        (self.killed.add if note.state == "started" else self.killed.discard)(f"{key}/{note.shard}")
        if note.state == "done" and note.modified:
            self.reread.setdefault(key, {})[note.shard] = (note.identity, note.modified)
        if note.confirmed:
            self.confirmed.setdefault(key, {})[note.shard] = (note.identity, note.confirmed)
        if note.timing and note.timing.audio:
            self.timings.setdefault(key, {})[note.shard] = note.timing

    def was_killed(self, source: str, feature: str, shard: int) -> bool:
        return f"{source}/{feature}/{shard}" in self.killed

    def confirmed_stamps(self, source: str, feature: str, shard: int, tar: Tar) -> str | None:
        known = self.confirmed.get(f"{source}/{feature}", {}).get(shard)
        return known[1] if known and known[0] == tar.summary.identity else None

    def timings_of(self, recipe: str, source: str | None = None) -> list[Timing]:
        """Return how long tars of this recipe took: those of one source, or of any."""
        return [
            timing
            for key, by_shard in self.timings.items()
            for timing in by_shard.values()
            if timing.recipe == recipe and source in (None, key.partition("/")[0])
        ]

    def was_reread(self, source: str, feature: str, shard: int, tar: Tar) -> bool:
        """Say whether this very file passed validation. A copy of it has another time, and has not."""
        known = self.reread.get(f"{source}/{feature}", {}).get(shard)
        return known == (tar.summary.identity, tar.modified)


def history_path(output: Path) -> Path:
    return output / STATE_FOLDER / _HISTORY_FILE


def run_folders(output: Path) -> list[Path]:
    return sorted((output / STATE_FOLDER).glob("run-*/"), key=os.path.getmtime)


def note_path(run_folder: Path, source: str, feature: str, shard: int) -> Path:
    return run_folder / "notes" / f"{source}+{feature}+{shard:06d}.json"


def fit_note_path(run_folder: Path, feature: str) -> Path:
    return run_folder / "notes" / f"{feature}.fit"


def read_note(path: Path) -> Note | None:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=Note)
    return None


def read_notes(run_folder: Path) -> list[Note]:
    return [note for path in sorted(run_folder.glob("notes/*.json")) if (note := read_note(path))]


def load_history(output: Path) -> History:
    """Return the history, with what the jobs of an unfinished run have noted since."""
    history = History()
    with suppress(FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        history = msgspec.json.decode(history_path(output).read_bytes(), type=History)
    for folder in run_folders(output):
        for note in read_notes(folder):
            history.learn(note)
    return history
