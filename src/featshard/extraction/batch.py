"""The records that pass through a job: a batch of rows, each one item with what is known of it so far."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from featshard.cache.item_audio import ItemAudio
from featshard.cache.reuse import ArrayFinder
from featshard.extraction.writer import Member, ShardWriter
from featshard.features.engine import Engine
from featshard.features.pieces import Result
from featshard.format.tar import Entry, Skip
from featshard.items import Item


@dataclass(slots=True)
class Row:
    """A feature's name moves from `pending` through `computed` to `done`, unless its array exists."""

    item: Item
    audio: ItemAudio
    stamp: int = 0
    pending: dict[str, tuple[Entry, int]] = field(default_factory=dict)  # with the checksum of the input
    inputs: dict[Engine, Any] = field(default_factory=dict)  # prepared for an extractor
    computed: dict[str, Result] = field(default_factory=dict)
    done: dict[str, Member | Skip] = field(default_factory=dict)

    @property
    def duration(self) -> float:
        return self.audio.known_duration or 0.0


@dataclass(slots=True)
class Batch:
    """Consecutive items of one shard."""

    writer: ShardWriter
    finders: Mapping[str, ArrayFinder]  # of the writer's features, and of those that they are made from
    rows: Sequence[Row]
    is_last: bool = False

    def with_rows(self, rows: Sequence[Row], is_last: bool = False) -> "Batch":
        return Batch(self.writer, self.finders, rows, is_last)
