"""What every source format provides."""

from collections import Counter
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
    channel: Annotated[int, Meta(ge=0, le=1000)] | None = None
    min_duration: Annotated[float, Meta(ge=0)] | None = None
    max_duration: Annotated[float, Meta(gt=0)] | None = None
    limit: Annotated[int, Meta(ge=1, le=2**62)] | None = None
    shuffle: bool | Annotated[int, Meta(ge=0, le=2**62)] = False  # a seed; `true` stands for 0
    speeds: Annotated[tuple[Annotated[float, Meta(ge=0.25, le=4)], ...], Meta(min_length=1)] = (1.0,)

    def __post_init__(self) -> None:
        if len(set(self.speeds)) < len(self.speeds):
            raise ValueError("`speeds` has a value twice; remove one")
        if self.max_duration and (self.min_duration or 0) > self.max_duration:
            raise ValueError("`min_duration` is over `max_duration`, which leaves no items")

    @property
    def seed(self) -> int | None:
        if isinstance(self.shuffle, bool):
            return 0 if self.shuffle else None
        return self.shuffle


@dataclass
class Reader:
    root: str  # where relative audio paths start
    items: Iterator[Located]  # in the same order on every machine
    left_out: Problems = field(default_factory=Problems)  # filled while `items` is read
    filtered: Counter[str] = field(default_factory=Counter)  # items left out as asked, by cause


class Format(Protocol):
    def detect(self, path: Path) -> bool: ...

    def read(self, source: SourceSettings, problems: Problems) -> Reader: ...


def place(file: str, line: int) -> str:
    return f"{file}, line {line}" if line else file
