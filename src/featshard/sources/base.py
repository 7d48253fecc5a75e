"""What every source format provides."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Protocol

from msgspec import Meta

from featshard.errors import Problems
from featshard.items import Item
from featshard.settings import Settings

Located = tuple[Item, str, int]  # an item, with the file and line that describe it (0: no line)


class SourceSettings(Settings, frozen=True, kw_only=True):
    path: Annotated[str, Meta(min_length=1)]
    root: str | None = None
    format: str | None = None
    limit: Annotated[int, Meta(ge=1)] | None = None


@dataclass
class Reader:
    root: str  # where relative audio paths start
    items: Iterator[Located]  # in the same order on every machine
    left_out: Problems = field(default_factory=Problems)  # filled while `items` is read


class Format(Protocol):
    def detect(self, path: Path) -> bool: ...

    def read(self, source: SourceSettings, problems: Problems) -> Reader: ...


def place(file: str, line: int) -> str:
    return f"{file}, line {line}" if line else file
