"""The records that pass through a job: a batch of rows, each one item with what is known of it so far."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from featshard.cache.item_audio import ItemAudio
from featshard.cache.reuse import ArrayFinder
from featshard.extraction.writer import Member, ShardWriter
from featshard.features.engine import Engine
from featshard.features.pieces import Result
from featshard.format.tar import Entry, Skip
from featshard.items import Item


class Row(msgspec.Struct, eq=False):
    """A feature's name moves from `pending` through `computed` to `done`, unless its array exists."""

    item: Item
    audio: ItemAudio
    stamp: int = 0
    pending: dict[str, tuple[Entry, int]] = {}  # with the checksum of the input
    inputs: dict[Engine, Any] = {}  # prepared for an extractor
    computed: dict[str, Result] = {}
    done: dict[str, Member | Skip] = {}

    @property
    def duration(self) -> float:
        return self.audio.known_duration or 0.0


class Batch(msgspec.Struct, eq=False):
    """Consecutive items of one shard."""

    writer: ShardWriter
    finders: Mapping[str, ArrayFinder]  # of the writer's features, and of those that they are made from
    rows: Sequence[Row]
    is_last: bool = False

    def with_rows(self, rows: Sequence[Row], is_last: bool = False) -> "Batch":
        return Batch(self.writer, self.finders, rows, is_last)
