"""Errors meant for users: each names the place, the cause and the way out."""

import difflib
import errno
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

SHOWN_PROBLEMS = 20


class FeatshardError(Exception):
    """A problem with the input, the settings or a store. Commands print it without a traceback."""


class ItemError(FeatshardError):
    """One item cannot be used, and trying again will not help. `on_error: skip` leaves it out."""


class ShardError(FeatshardError):
    """A tar is missing, damaged or not the expected one."""


@dataclass
class Problems:
    """Collects problems so that they are reported together, in bounded memory."""

    count: int = 0
    shown: list[str] = field(default_factory=list)

    def add(self, problem: str) -> None:
        self.count += 1
        if self.count <= SHOWN_PROBLEMS:
            self.shown.append(problem)

    def extend(self, other: "Problems") -> None:
        """Take over another collection. Its first problems are shown too, so that no kind is hidden."""
        self.count += other.count
        self.shown += other.shown

    def lines(self) -> str:
        hidden = self.count - len(self.shown)
        more = [f"... and {hidden:,} more"] if hidden else []
        return "\n".join(f"  {line}" for line in self.shown + more)

    def check(self, subject: str, way_out: str = "", kind: type[FeatshardError] = FeatshardError) -> None:
        if self.count:
            raise kind(f"{subject} has {plural(self.count, 'problem')}:\n{self.lines()}\n{way_out}".rstrip())


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[str]) -> str:
    *first, last = names
    return f"{', '.join(first)} and {last}" if first else last


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence with the near miss for `word`, or else with all choices."""
    choices = sorted(known)
    if close := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(choices)}."


def suggest_path(path: Path, otherwise: str) -> str:
    """Return a sentence with an existing path that is spelled like `path`, or else `otherwise`."""
    found = Path()
    for part in path.parts:
        if not os.path.exists(found / part):  # noqa: PTH110 - never raises
            names = os.listdir(found) if os.access(found, os.R_OK) and found.is_dir() else []  # noqa: PTH208
            if not (close := difflib.get_close_matches(part, names, n=1, cutoff=0.7)):
                return otherwise
            part = close[0]
        found /= part
    return otherwise if found == path else f"Did you mean {found}?"


def explain(error: FeatshardError | OSError) -> str:
    """Return the message for an error that is no bug of ours."""
    if not isinstance(error, OSError):
        return str(error)
    where = f"{error.filename}: " if error.filename else ""
    cause = error.strerror or str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"{where}the disk or quota is full ({cause}). "
            "Free some space and run the same command again; finished shards are kept."
        )
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS) and error.filename:
        return f"{where}{cause}. Check who owns it and who may use it (`ls -ld`), or choose another place."
    return f"{where}{cause}"
