"""The reader behind `Store`: rows, metadata and arrays of a store. All that reads one shares it."""

import bisect
import itertools
import math
import operator
import os
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, SupportsIndex

import msgspec
import numpy as np

from featshard.errors import FeatshardError, ShardError, suggest
from featshard.format import encodings, metadata, staging
from featshard.format.address import Address, is_url
from featshard.format.dataset import read_dataset_file
from featshard.format.fetch import OPEN_AGAIN, Buffer, File, Folder, LocalFolder, Replaced, changed
from featshard.format.index import INDEX_FILE, Index, Row, Rows
from featshard.format.layout import Layout
from featshard.format.manifest import MANIFEST_FILE
from featshard.format.remote import RemoteFolder
from featshard.format.remote_index import RemoteIndex
from featshard.format.tar import Tar, tar_path
from featshard.format.validation import VALIDATION_FILE, Validation
from featshard.util.files import checksum

Location = str | os.PathLike[str] | Folder
MAX_OPEN_TARS = 128  # in one process, over all its stores
_opened: deque[tuple["weakref.ref[StoreReader]", tuple[str, int]]] = deque()


class StoreReader:
    """It may be shared by threads, forked, pickled and copied."""

    def __init__(self, location: Location, storage_options: Mapping[str, Any] | None = None) -> None:
        self.folder = _folder_at(location, storage_options)
        self.path = self.folder.path
        read_dataset_file(self.folder)
        try:
            self.index = (RemoteIndex if self.folder.is_remote else Index)(self.folder.open(INDEX_FILE))
        except FileNotFoundError as error:
            raise FeatshardError(
                f"{error.filename} is missing. Run the workflow to rebuild it; if this is a copy, push again."
            ) from None
        dataset = self.index.dataset
        self._columns = dataset["columns"]
        self.layouts = {
            name: Layout(name, column, entry)
            for column, (name, entry) in enumerate(dataset["features"].items())
        }
        self.shard_ends = list(itertools.accumulate(self.index.header.counts))
        self._tars: dict[tuple[str, int], File] = {}

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(self.layouts)

    @property
    def info(self) -> Mapping[str, Any]:
        return self.index.dataset

    @property
    def location(self) -> Location:
        """What opens this store again, in any process."""
        return self.folder if self.folder.is_remote else self.path

    def __len__(self) -> int:
        return self.index.count

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (self.location, self.info["digest"])

    def layout(self, feature: str) -> Layout:
        if feature not in self.layouts:
            raise KeyError(f"{self.path} has no feature {feature!r}. {suggest(feature, self.layouts)}")
        return self.layouts[feature]

    def chosen(self, features: str | Sequence[str] | None) -> tuple[str, ...]:
        if features is None:
            return self.features
        names = [features] if isinstance(features, str) else dict.fromkeys(features)
        return tuple(self.layout(name).name for name in names)

    def lookup(self, key: str | SupportsIndex) -> "StoredItem":
        if isinstance(key, str):
            if (item := self.find(key)) is None:
                raise KeyError(key)
            return item
        position = operator.index(key)
        if not -len(self) <= position < len(self):
            raise IndexError(f"position {position} is outside a store of {len(self):,} items")
        return self.at(position % len(self))

    def at(self, position: int) -> "StoredItem":
        row = self.index.row(position)
        return StoredItem(self, row, self.metadata(row))

    def metadata(self, row: Row) -> dict[str, Any]:
        return metadata.decode(self.index.metadata(row), self._columns)

    def metadata_of(self, rows: Rows) -> list[dict[str, Any]]:
        return [metadata.decode(data, self._columns) for data in self.index.metadata_of(rows)]

    def find(self, item_id: str) -> "StoredItem | None":
        for position in self.index.candidates(item_id):
            if (item := self.at(position)).metadata["id"] == item_id:
                return item
        return None

    def read_file(self, name: str) -> bytes:
        """Return a small file of the store's folder. A missing one gives FileNotFoundError."""
        data = self.folder.read(name)
        if name == MANIFEST_FILE and self.folder.is_remote:
            self._confirm_manifest()
        return data

    def _confirm_manifest(self) -> None:
        """A push sends validation.json before the manifest: while that is old, the manifest is too."""
        with suppress(FileNotFoundError, msgspec.DecodeError):  # a copy that was made by hand may lack it
            listed = msgspec.json.decode(self.folder.read(VALIDATION_FILE), type=Validation).tars
            header = self.index.header
            if {
                name: list(map(tars.get, header.shards)) for name, tars in listed.items()
            } != header.identities:
                raise changed(f"{self.path}/{MANIFEST_FILE}")

    def shard_end(self, position: int) -> int:
        """Return the first position after the shard of this one."""
        return self.shard_ends[bisect.bisect_right(self.shard_ends, position)]

    def lacks(self, feature: str) -> bool:
        """Tell whether this is a copy on a disk that was made without a feature's tars."""
        return not self.folder.is_remote and not any((self.path / feature).rglob("*.tar"))

    def open_tar(self, feature: str, shard_index: int) -> Tar:
        """Open the tar that the index describes, wherever an update has it now, or raise ShardError."""
        try:
            return self._open_public_tar(feature, shard_index)
        except ShardError:
            if self.folder.is_remote:
                raise
            identity = self.index.header.identities[feature][shard_index]
            public, recipe = (
                self.path / self.tar_name(feature, shard_index),
                self.info["features"][feature]["recipe"],
            )
            for path in staging.other_places(public, recipe, identity):
                with suppress(ShardError, OSError):  # a reader may have no right to the output's own folder
                    if (tar := Tar(path)).summary.identity == identity:
                        return tar
            if self.lacks(feature):
                raise ShardError(
                    f"{public.parent} is missing or empty, so this store lacks the feature {feature!r}. "
                    "Copy that folder too, or name the features to read."
                ) from None
            raise

    def _open_public_tar(self, feature: str, shard_index: int) -> Tar:
        name = self.tar_name(feature, shard_index)
        try:
            tar = Tar(self.folder.open(name))
        except FileNotFoundError:
            raise ShardError(f"{self.path}/{name} is missing. {OPEN_AGAIN}") from None
        except Replaced:
            raise
        except ShardError as error:
            raise ShardError(f"{error}. {OPEN_AGAIN}") from None
        if tar.summary.identity != self.index.header.identities[feature][shard_index]:
            raise ShardError(f"{tar.path} has changed since this index was written. {OPEN_AGAIN}")
        return tar

    def tar_name(self, feature: str, shard_index: int) -> str:
        return tar_path(Path(feature), self.index.header.shards[shard_index]).as_posix()

    def tar(self, position: int, feature: str) -> File:
        """Return the file of an item's array.

        Tars are replaced, never edited, so an open one that matched the index once always does.
        Behind a URL nothing stays open, so there each read is checked afterwards.
        """
        shard_index = bisect.bisect_right(self.shard_ends, position)
        if (tar := self._tars.get((feature, shard_index))) is None:
            if self.folder.is_remote:
                tar = self.folder.open(self.tar_name(feature, shard_index))
                return self._tars.setdefault((feature, shard_index), tar)
            self._tars[feature, shard_index] = tar = self.open_tar(feature, shard_index).file
            _opened.append((weakref.ref(self), (feature, shard_index)))
            while len(_opened) > MAX_OPEN_TARS:
                reference, oldest = _opened.popleft()
                if (owner := reference()) is not None:
                    owner._tars.pop(oldest, None)
        return tar

    def read_member(self, row: Row, layout: Layout) -> np.ndarray:
        offset, size, expected, _ = row.array(layout.column)
        data = self._read_bytes(row, layout, offset, size)
        if checksum(data.data) != expected:
            raise self._damaged(row, layout)
        return data

    def read_whole(self, row: Row, layout: Layout) -> np.ndarray:
        data, shape = self.read_member(row, layout), layout.shape(row.frames(layout.column))
        if layout.is_plain:  # spares the general route's calls, which count in a random read
            return np.ndarray(shape, layout.dtype, data, len(data) - math.prod(shape) * layout.dtype.itemsize)
        return layout.encoding.decode(data, layout.dtype, shape)

    def read_value(self, row: Row, layout: Layout) -> Any:
        """Return what users see of a feature: an array, a str or a list of marks."""
        return encodings.unpack(self.read_whole(row, layout), layout.kind)

    def read_apart(self, row: Row, layout: Layout, buffers: Sequence[Buffer], offset: int, size: int) -> bool:
        """Fill the buffers from the tar of `row`, unchecked, and tell whether it had the bytes."""
        try:
            return self.tar(row.position, layout.name).read_apart(buffers, offset, size)
        except FileNotFoundError:  # only behind a URL
            return False

    def read_frames(self, row: Row, layout: Layout, first: int, count: int) -> np.ndarray:
        offset, size, _, frames = row.array(layout.column)
        frame_size = layout.encoding.frame_size(size, layout.dtype, layout.shape(frames))
        if frame_size is None or count == frames:  # compressed, or whole and so checked
            return self.read_whole(row, layout)[first : first + count]
        data = self._read_bytes(
            row, layout, offset + size - (frames - first) * frame_size, count * frame_size
        )
        if self.folder.is_remote:
            self._confirm_tar(row, layout)
        return layout.encoding.decode_frames(data, layout.dtype, layout.shape(count))

    def _confirm_tar(self, row: Row, layout: Layout) -> None:
        """Raise unless the object behind a URL still is the tar that the index describes."""
        shard_index = bisect.bisect_right(self.shard_ends, row.position)
        with suppress(ShardError, FileNotFoundError):  # one request, if its size is known
            identity = Tar(self.tar(row.position, layout.name)).summary.identity
            if identity == self.index.header.identities[layout.name][shard_index]:
                return
        raise changed(self.open_tar(layout.name, shard_index).path)

    def _read_bytes(self, row: Row, layout: Layout, offset: int, size: int) -> np.ndarray:
        data = np.empty(size, np.uint8)
        if not self.read_apart(row, layout, [data], offset, size):
            raise self._damaged(row, layout)
        return data

    def _damaged(self, row: Row, layout: Layout) -> ShardError:
        way_out = "Run `featshard verify` on the store, and then the workflow, to repair it."
        if self.folder.is_remote:
            self._confirm_tar(row, layout)
            way_out = "Copy it again, with `featshard push --verify`."
        return ShardError(
            f"{self.tar(row.position, layout.name).path}: item {self.at(row.position)['id']!r} is damaged. "
            f"{way_out}"
        )


def _folder_at(location: Location, options: Mapping[str, Any] | None) -> Folder:
    if isinstance(location, str) and location.startswith("file:///"):
        return LocalFolder(location.removeprefix("file://"))
    if is_url(location):
        return RemoteFolder(Address(str(location), options))
    if options:
        raise ValueError(f"`storage_options` are for a URL such as s3://bucket/train, and {location} is none")
    return LocalFolder(location) if isinstance(location, str | os.PathLike) else location


def reopen(location: Location, digest: str) -> StoreReader:
    reader = StoreReader(location)
    if reader.info["digest"] != digest:  # positions would mean other items
        raise FeatshardError(f"{reader.path} was updated after it was opened. Open it again.")
    return reader


class StoredItem(Mapping[str, Any]):
    """An item's metadata, and its arrays, which are read at each use."""

    def __init__(self, reader: StoreReader, row: Row, values: dict[str, Any]) -> None:
        self._reader, self.row, self.metadata = reader, row, values

    def __getitem__(self, name: str) -> Any:
        if name in self.metadata:
            return self.metadata[name]
        return self._reader.read_value(self.row, self._reader.layouts[name])

    def __contains__(self, name: object) -> bool:
        return name in self.metadata or name in self._reader.layouts

    def __iter__(self) -> Iterator[str]:
        return itertools.chain(self.metadata, self._reader.features)

    def __len__(self) -> int:
        return len(self.metadata) + len(self._reader.features)

    def __repr__(self) -> str:
        return f"<item {self.metadata}; {', '.join(self._reader.features)}>"
