"""What a source made of all that it read. `init` and the plan print it, and the store keeps it."""

from typing import Any

import msgspec

from featshard.errors import plural

_SHOWN = 12


class ParentSize(msgspec.Struct):
    """A store that a source was made from, as it was then."""

    name: str  # of the source, or the store's path
    items: int
    seconds: float


class Account(msgspec.Struct, omit_defaults=True):
    format: str
    items: int
    with_text: int
    with_speaker: int
    taken: dict[str, str]  # for each own column, the column or the files that it came from
    sample: dict[str, Any]  # the first item
    carried: list[str] = []
    unread_columns: list[str] = []
    unread_files: dict[str, int] = {}  # by suffix
    left_out: int = 0  # files, rows and marks that belong to no item
    filtered: dict[str, int] = {}  # items left out as asked, by cause
    warnings: list[str] = []
    is_partial: bool = False  # `limit` ended the reading, so no files were counted
    parents: list[ParentSize] = []
    remarks: list[str] = []  # where their audio is read, and how much of it a cut has left out

    def lines(self) -> list[str]:
        """Return all but the warnings, in words."""
        taken = [f"{own} from {name}" for own, name in self.taken.items()]
        unread = [plural(count, f"{suffix} file") for suffix, count in self.unread_files.items()]
        unread += [f"the column `{name}`" for name in self.unread_columns]
        unread += ["all that follows `limit`"] * self.is_partial
        sample = ", ".join(f"{name} {value!r}" for name, value in self.sample.items())
        return [
            f"read as {self.format}" + (f": {', '.join(taken)}" if taken else ""),
            f"of {plural(self.items, 'item')}, {self.with_text:,} {'has' if self.with_text == 1 else 'have'} "
            f"text and {self.with_speaker:,} a speaker",
            *([f"carried columns: {_some(self.carried)}"] if self.carried else []),
            *(self.remarks if self.parents else [f"left unread: {_some(unread) or 'nothing'}"]),
            f"first item: {sample}",
        ]


def _some(names: list[str]) -> str:
    return ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")
