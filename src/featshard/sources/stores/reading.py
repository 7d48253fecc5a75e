"""Reads the items of stores, one shard at a time. Each item keeps a link to its arrays there."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from featshard.errors import FeatshardError, ItemError, listed, plural
from featshard.format.account import ParentSize
from featshard.format.index import Row
from featshard.format.tar import Entry
from featshard.items import (
    Item,
    Origin,
    Stored,
    audio_files,
    detached,
    joint_key,
    recordings_of,
    stamp_key,
    stamp_of,
)
from featshard.sources import dispatch, recordings, selection
from featshard.sources.archives.gzip_indexes import GzipIndexes
from featshard.sources.report import Corpus, Located, Report
from featshard.sources.segments import cutting, grouping
from featshard.sources.settings import SourceSettings
from featshard.sources.stamps import stamp_keys
from featshard.sources.stores import names
from featshard.sources.stores.parent import Derivation, Parent, is_column

# Keeps a parent's stamp from equalling a file's. Arrays that were computed from a store's copy of the audio
# must not pass for those of the original.
_SALT = 0x5DEECE66D
_AT_ORIGIN, _GONE = "from where it was", "not where it was, so no new feature of audio can be computed"


def read(source: SourceSettings, derivation: Derivation, report: Report) -> Corpus:
    """The features that the source's keys name go along as columns, until `without_features`."""
    parents = derivation.parents
    of = listed(parent.name for parent in parents)
    columns = {name for parent in parents for name in parent.manifest.source.columns}
    names.check(source, of, columns, {n: e for parent in parents for n, e in parent.entries.items()})
    _describe(source, parents, report)
    prefixes = (source.prefix,) if isinstance(source.prefix, str) else source.prefix or [""] * len(parents)
    if len(prefixes) != len(parents):
        raise FeatshardError(f'`prefix` needs one entry for each of {of}. Write "" to keep the ids of one.')
    root = source.root or parents[0].manifest.source.root
    cutter = grouping.Cutter(source.segments, report) if source.segments and source.segments.at else None

    def items() -> Iterator[Located]:
        for number, (parent, prefix) in enumerate(zip(parents, prefixes, strict=True)):
            reader = _ParentReader(parent, number, prefix, source, derivation.features, report)
            found = reader.items(cutter)
            if source.segments and not cutter:
                found = cutting.cut(found, reader.root, Path(reader.root), source.segments, report)
            yield from found if reader.root == root else dispatch.absolute((reader.root, found))
            report.remarks += reader.remarks(len(parents) > 1)
        report.remarks += cutter.remarks() if cutter else []

    return root, items()


def without_features(items: Iterator[Located], source: SourceSettings, of: Derivation) -> Iterator[Located]:
    named = {name for parent in of.parents for name in _feature_columns(parent, source)}
    for located in items:
        if named and (extra := located[0].extra):
            located[0].extra = {name: value for name, value in extra.items() if name not in named} or None
        yield located


def _feature_columns(parent: Parent, source: SourceSettings) -> list[str]:
    return [name for name in source.named_columns if name in parent.entries]


def _describe(source: SourceSettings, parents: Sequence[Parent], report: Report) -> None:
    kind = "source" if source.parents else "store"
    report.formats.append(f"the {kind}{'s' * (len(parents) > 1)} {listed(one.name for one in parents)}")
    report.took(**{own: name for own, name in source.columns.items() if name})
    report.parents = [ParentSize(one.name, len(one.reader), one.reader.info["seconds"]) for one in parents]
    for parent in parents:
        for catalog in parent.manifest.catalogs():
            report.shared(GzipIndexes).add(catalog)
        if parent.manifest.source.channels != parents[0].manifest.source.channels:
            raise FeatshardError(
                f"{parents[0].name} and {parent.name} keep different numbers of channels apart. "
                "Make a source of each with `channel: 0`, and merge those with `from`."
            )
    if not isinstance(source.channel, int):
        report.channels = parents[0].manifest.source.channels


class _ParentReader:
    def __init__(
        self,
        parent: Parent,
        number: int,
        prefix: str,
        source: SourceSettings,
        features: Sequence[str],
        report: Report,
    ) -> None:
        self._parent, self._number, self._prefix = parent, number, prefix
        self._source, self._report = source, report
        self.root = source.root or parent.manifest.source.root
        layouts = parent.reader.layouts
        self._inherited = [layouts[name].column if name in layouts else None for name in features]
        self._columns = [layouts[name] for name in _feature_columns(parent, source)]
        self._places: Counter[str] = Counter()
        has_channels = parent.manifest.source.channels is not None
        self._takes_a_channel = source.channel is not None and not (has_channels and source.channel == "all")
        self._copy_serves = has_channels or source.channel is None  # else its channels are averaged
        self._is_altered = self._takes_a_channel or (source.trim, source.loudness) != (None, None)
        for name in (layout.name for layout in self._columns if not is_column(parent.entries[layout.name])):
            raise FeatshardError(f"the feature {name!r} of {parent.name} is neither one number nor text.")

    def items(self, cutter: grouping.Cutter | None) -> Iterator[Located]:
        parent, source, at = self._parent, self._source, self._source.segments and self._source.segments.at
        if at and at not in parent.entries:
            raise FeatshardError(f"`segments.at` is {at!r}, which {parent.name} lacks. Cut before merging.")
        for shard in range(len(parent.reader.shard_ends)):
            for item, row in self._of_shard(shard):
                self._label(item, row)
                try:
                    if source.changes_audio:
                        item = self._to_change(item)
                    pieces = [item]
                    if cutter and at:
                        marks = parent.reader.read_value(row, parent.reader.layouts[at])
                        pieces = cutter.cut(item, self.root, row.duration, marks, parent.entries[at])
                except ItemError as error:
                    self._report.problem(parent.name, 0, f"item {item.id!r}: {error}")
                    continue
                for piece in pieces:
                    yield piece, parent.name, 0

    def remarks(self, is_merged: bool) -> list[str]:
        subject, total = f"the audio{f' of {self._parent.name}' * is_merged} is", self._places.total()
        return [
            f"{subject} {'read ' * (place != _GONE)}{place}"
            + (f" ({count:,} of {plural(total, 'item')})" if count < total else "")
            for place, count in self._places.items()
        ]

    def _of_shard(self, shard: int) -> Iterator[tuple[Item, Row]]:
        parent, reader = self._parent, self._parent.reader
        table = reader.open_tar((parent.of_audio_alone or parent.present)[0], shard).table()
        by_id = {item.id: item for item in parent.manifest.items(reader.index.header.shards[shard])}
        if any(entry.id not in by_id for entry in table.entries):
            raise FeatshardError(f"{parent.path} was updated while it was read. Run again.")
        items, end = [by_id[entry.id] for entry in table.entries], reader.shard_ends[shard]
        contents = table.contents if table.contents and parent.of_audio_alone else [0] * len(items)
        rows = reader.index.rows(range(end - len(items), end))
        copies: list[tuple[Item, int]] = []
        for place, (item, entry, row, now) in enumerate(
            zip(items, table.entries, rows, self._stamps(items), strict=True)
        ):
            before, then = item.stored, entry.stamp ^ _SALT if item.stored else entry.stamp
            item.stored = stored = Stored(self._number, shard, place, entry.duration, then ^ _SALT)
            item.mark_files = None
            stored.checksums = tuple([0 if n is None else row.array(n)[2] for n in self._inherited])
            if now and now != then:
                stored.content = contents[place]
                if not parent.of_audio_alone:  # then the parent would not notice other audio
                    stored.stamp = now ^ _SALT
            stored.is_gone = not now
            if self._copy_serves and (not now or (self._source.segments and cutting.is_transformed(item))):
                if parent.audio_feature:
                    copies = copies or self._copies(parent.audio_feature, shard)
                    stored.copy, stored.copy_stamp = copies[place]
                elif before and before.copy and before.copy_stamp == stamp_key(stamp_of(before.copy.audio)):
                    stored.copy, stored.copy_stamp = before.copy, before.copy_stamp
            self._count(stored)
            yield item, row

    def _count(self, stored: Stored) -> None:
        if stored.copy:
            self._report.stored_audio[stored.copy.audio] = stored.copy_stamp
            folder = os.path.dirname(stored.copy.audio)  # noqa: PTH120
            self._places[f"from the stored `audio` feature in {folder}"] += 1
        else:
            self._places[_GONE if stored.is_gone else _AT_ORIGIN] += 1

    def _stamps(self, items: Sequence[Item]) -> Iterator[int]:
        """Yield the stamp of each item's audio now; 0 where it cannot be read."""
        files = [[item.audio] if not (item.origin or item.sources) else audio_files(item) for item in items]
        keys = stamp_keys(list(itertools.chain.from_iterable(files)), self.root, {})
        for item, own in zip(items, files, strict=True):
            found = [keys[name] for name in own]
            yield joint_key(found) if all(found) and not self._is_forbidden(item) else 0

    def _is_forbidden(self, item: Item) -> bool:
        if self._parent.allow_commands or not (item.origin or item.sources):
            return False
        return any(recording.is_command for recording in recordings_of(item))

    def _copies(self, feature: str, shard: int) -> list[tuple[Item, int]]:
        tar, channels = self._parent.reader.open_tar(feature, shard), self._parent.manifest.source.channels
        path = os.path.abspath(tar.path)  # noqa: PTH100

        def copy(entry: Entry) -> Item:
            return Item("", path, origin=Origin(member=(entry.offset, entry.size), channels=channels))

        stamp = stamp_key(stamp_of(path))
        return [(copy(entry), stamp) for entry in tar.table().entries]

    def _label(self, item: Item, row: Row) -> None:
        source, reader = self._source, self._parent.reader
        if source.chooses_by_recording:
            recordings.name(item, self.root)
        if self._columns:
            found = {layout.name: reader.read_value(row, layout) for layout in self._columns}
            item.extra = (item.extra or {}) | {name: _plain(value) for name, value in found.items()}
        for own, value in [(own, self._value(item, name)) for own, name in source.columns.items()]:
            if source.columns[own] and (earlier := getattr(item, own)):
                item.extra = (item.extra or {}) | {f"original_{own}": earlier}
            setattr(item, own, value if isinstance(value, str) else selection.as_text(value))
        item.id = self._prefix + item.id

    def _value(self, item: Item, column: str | None) -> Any:
        return column and selection.value_of(item, column, self.root, self._report)

    def _to_change(self, item: Item) -> Item:
        """Return the item as a source that changes its audio needs it."""
        assert item.stored
        if not item.stored.copy and self._is_forbidden(item):
            raise ItemError(
                "its audio comes from a command. To run such commands, set `allow_commands: true`"
            )
        if not (self._is_altered or self._source.segments):
            return item  # only its copies are changed
        item = detached(item)
        if self._takes_a_channel and item.origin and item.origin.channels:
            item.origin = cutting.origin_with(item.origin, channels=None)
        return item


def _plain(value: Any) -> Any:
    return value if isinstance(value, str) else value.item()
