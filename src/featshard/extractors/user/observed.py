"""What only running a class can show. Jobs leave it in the output, and later plans go by it."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from featshard.util.files import digest, write_json

CHANGED = "changed"  # in place of a digest: the file had several contents, so it can match none
_SUFFIX = ".observed"


class Observed(msgspec.Struct, omit_defaults=True):
    """Files go by the names that the plan shows."""

    # For each fingerprint, the further files that its arrays were computed with, and their digests.
    used: dict[str, dict[str, str]] = {}
    # The files that the class writes. Each counts as the digest that it had before, or "" if it was absent.
    written: dict[str, str] = {}
    # Those that changed as the class began to work, though Python saw no write: by fingerprint, as `written`.
    suspected: dict[str, dict[str, str]] = {}

    def add(self, other: "Observed") -> None:
        for fingerprint, files in other.used.items():
            known = self.used.setdefault(fingerprint, {})
            for name, value in files.items():
                known[name] = value if known.get(name, value) == value else CHANGED
        self.written = other.written | self.written
        for name, by_fingerprint in other.suspected.items():
            self.suspected[name] = self.suspected.get(name, {}) | by_fingerprint
            if len(self.suspected[name]) > 1:  # in two runs, so it was no edit by chance
                self.written.setdefault(name, list(self.suspected[name].values())[-1])

    def changed_under(self, fingerprint: str) -> list[str]:
        used = self.used.get(fingerprint, {})
        return [name for name, value in used.items() if value == CHANGED and name not in self.written]

    def only(self, fingerprints: Iterable[str]) -> "Observed":
        return Observed({one: self.used[one] for one in fingerprints if self.used.get(one)}, self.written)


Observations = dict[str, Observed]  # by `Dependencies.key`


def add_all(known: Observations, more: Mapping[str, Observed]) -> None:
    for key, observed in more.items():
        if observed != Observed():
            known.setdefault(key, Observed()).add(observed)


def save(state: Path, key: str, observed: Observed) -> None:
    """Call it before the arrays that it concerns are stored. Jobs that saw the same share a file."""
    if not (path := state / f"{digest(key, observed)}{_SUFFIX}").exists():
        write_json(path, {key: observed})


def saved_files(state: Path) -> list[Path]:
    return sorted(state.glob(f"*{_SUFFIX}"))


def add_saved(known: Observations, state: Path) -> None:
    for path in saved_files(state):
        with suppress(FileNotFoundError, msgspec.DecodeError):
            add_all(known, msgspec.json.decode(path.read_bytes(), type=Observations))
