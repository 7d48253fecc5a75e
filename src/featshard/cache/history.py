"""What an output remembers between runs. Losing it costs a reread of tars and audio, and no extraction."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from featshard.cache.timing import Timing
from featshard.extractors.user import observed
from featshard.format.staging import STATE_FOLDER
from featshard.format.tar import Tar
from featshard.util.files import write_json

_HISTORY_FILE = "history.json"


class TarStatus(msgspec.Struct, omit_defaults=True):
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
    was_there: bool = False  # the tar was only reread
    confirmed: str = ""  # the stamps of audio that proved to be the same as the tar's
    timing: Timing | None = None
    progress: tuple[int, float] = (0, 0.0)  # items, and seconds of audio
    times: tuple[float, float] = (0.0, 0.0)  # of the start and of the latest news

    @property
    def label(self) -> str:
        return f"{self.source}/{self.feature}/{self.shard:06d}"


class History(msgspec.Struct):
    reread: dict[str, dict[int, tuple[str, int]]] = {}
    timings: dict[str, dict[int, Timing]] = {}
    revisions: dict[str, str] = {}
    logs: list[str] = []  # of whatever drove the last few runs
    confirmed: dict[str, dict[int, tuple[str, str]]] = {}  # a tar's identity, and stamps that it holds for
    killed: set[str] = set()  # tars whose job died without a word
    to_redo: dict[str, set[int]] = {}  # the shards that a redo has not yet made again
    discarded: set[str] = set()  # identities of the tars, and ids of the centroids, that a redo has ruled out
    redone: dict[str, set[str]] = {}  # those that are stale even where they lie, by source and feature
    made_from: dict[str, list[str]] = {}  # for a recipe, those of its inputs
    roots: dict[str, str] = {}  # see `upgrade.root_of`
    aliases: dict[str, str] = {}  # for a recipe, the name that an earlier release gave to the same arrays
    classes: observed.Observations = {}  # what users' classes were seen to import and to write
    probes: dict[str, dict[str, Any]] = {}  # what each probe of a model found, by its key

    def learn(self, status: TarStatus) -> None:
        key, shard = f"{status.source}/{status.feature}", status.shard
        (self.killed.add if status.state == "started" else self.killed.discard)(f"{key}/{shard}")
        if status.state == "done" and status.modified:
            self.reread.setdefault(key, {})[shard] = (status.identity, status.modified)
            if not status.was_there:  # a redo that gives the same bytes has cleared them
                self.discarded.discard(status.identity)
                self.redone.get(key, set()).discard(status.identity)
                self.to_redo.get(key, set()).discard(shard)
        if status.confirmed:
            self.confirmed.setdefault(key, {})[shard] = (status.identity, status.confirmed)
        if status.timing and status.timing.audio:
            self.timings.setdefault(key, {})[shard] = status.timing

    def was_redone(self, source: str, feature: str, tar: Tar) -> bool:
        return tar.summary.identity in self.redone.get(f"{source}/{feature}", ())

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


def status_folder(run_folder: Path) -> Path:
    return run_folder / "notes"


def fit_status_path(run_folder: Path, feature: str) -> Path:
    return status_folder(run_folder) / f"{feature}.fit"


def probe_path(run_folder: Path, key: str) -> Path:
    return status_folder(run_folder) / f"{key}.probe"


def full_disk_mark(run_folder: Path) -> Path:
    """Return an empty file that a job makes where it has no room to say more."""
    return status_folder(run_folder) / "disk-full"


def status_path(run_folder: Path, source: str, feature: str, shard: int) -> Path:
    return status_folder(run_folder) / f"{source}+{feature}+{shard:06d}.json"


def write_status(run_folder: Path, status: TarStatus) -> None:
    # Not synced: a lost one costs a reread.
    write_json(status_path(run_folder, status.source, status.feature, status.shard), status, sync=False)


def read_status(run_folder: Path, source: str, feature: str, shard: int) -> TarStatus | None:
    return status_in(status_path(run_folder, source, feature, shard))


def status_in(path: Path) -> TarStatus | None:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=TarStatus)
    return None


def read_statuses(run_folder: Path) -> list[TarStatus]:
    return [found for path in sorted(status_folder(run_folder).glob("*.json")) if (found := status_in(path))]


def load_history(output: Path) -> History:
    """Return the history, with what the jobs of an unfinished run have reported since."""
    history = History()
    with suppress(FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        history = msgspec.json.decode(history_path(output).read_bytes(), type=History)
    observed.add_saved(history.classes, output / STATE_FOLDER)
    for folder in run_folders(output):
        for status in read_statuses(folder):
            history.learn(status)
        for path in status_folder(folder).glob("*.probe"):
            with suppress(FileNotFoundError, msgspec.DecodeError):
                history.probes[path.stem] = msgspec.json.decode(path.read_bytes())
    return history
