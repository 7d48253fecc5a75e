"""The public face of a store: items by id, position or time."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

from featshard.format import centroids, marks, tokenizers
from featshard.format.reader import Location, StoreReader, reopen
from featshard.format.statistics import mean_and_variance
from featshard.util.extras import optional
from featshard.util.installation import missing_packages_explained

if TYPE_CHECKING:
    from featshard.audio.spans import AudioSpan, SourceItems


class Store:
    """The items of one source. It may be shared by threads, forked, pickled and copied."""

    def __init__(
        self, path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self._reader = StoreReader(path, storage_options)
        self.path = self._reader.path  # a Path; or the URL, as text with no login and no query

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the stored features."""
        return self._reader.features

    @property
    def info(self) -> Mapping[str, Any]:
        """What `dataset.yaml` said when the store was opened."""
        return self._reader.info

    def __len__(self) -> int:
        return len(self._reader)

    def __contains__(self, item_id: object) -> bool:
        return isinstance(item_id, str) and self._reader.find(item_id) is not None

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        return map(self._reader.at, range(len(self)))

    def __getitem__(self, key: str | SupportsIndex) -> Mapping[str, Any]:
        """Return an item by id or position. Its arrays are read when they are used."""
        return self._reader.lookup(key)

    def read(
        self, key: str | SupportsIndex, feature: str, start: float = 0.0, duration: float | None = None
    ) -> Any:
        """Return an item's frames from `start` for `duration` seconds, or up to its end if that is sooner.

        Marks are cut to that span, and timed from its start.
        """
        item = self._reader.lookup(key)
        layout = self._reader.layout(feature)
        if start == 0 and duration is None:
            return self._reader.read_value(item.row, layout)
        hop, rate = layout.hop or 0, layout.sample_rate or 0
        if not (hop and rate) and layout.kind != "marks":
            raise ValueError(f"{feature!r} has no time axis, so it cannot be read by `start` and `duration`")
        if not 0 <= start <= item.row.duration or not (duration is None or 0 <= duration < math.inf):
            raise ValueError(
                f"start={start}, duration={duration} lies outside {item['id']!r}, "
                f"which lasts {item.row.duration:.3f} s"
            )
        if layout.kind == "marks":
            return marks.within(item[feature], start, math.inf if duration is None else duration)
        frames = item.row.frames(layout.column)
        first = min(frames, int((round(start * rate) + hop // 2) // hop))
        count = frames if duration is None else int((round(duration * rate) + hop // 2) // hop)
        return self._reader.read_frames(item.row, layout, first, min(count, frames - first))

    def read_sources(self, ids: Sequence[str], offsets: Sequence[float], feature: str) -> dict[str, Any]:
        """Return the features of a mixture's sources, which start at `offsets` seconds into it.

        They are ordered by start and then speaker. `source_feats` is their arrays, concatenated,
        `source_feat_offsets` the first row of each, and `source_ids` their ids.
        """
        layout = self._reader.layout(feature)
        if not layout.is_array:
            raise ValueError(f"{feature!r} holds {layout.kind}, and only arrays can be concatenated")
        if isinstance(ids, str) or len(ids) == 0 or len(ids) != len(offsets):
            raise ValueError(f"give a list of ids and one offset for each; got {ids!r} and {offsets!r}")
        if not all(map(math.isfinite, offsets)):
            raise ValueError(f"the offsets must be seconds; got {offsets!r}")
        starts = sorted(
            zip(map(float, offsets), map(self._reader.lookup, ids), strict=True),
            key=lambda source: (source[0], source[1]["speaker"]),
        )
        arrays = [self._reader.read_whole(item.row, layout) for _, item in starts]
        if not layout.varies:
            arrays = [array[None] for array in arrays]
        return {
            "source_ids": [item["id"] for _, item in starts],
            "source_feats": np.concatenate(arrays),
            "source_feat_offsets": np.cumsum([0, *map(len, arrays[:-1])], dtype=np.int64),
        }

    def locate(self, key: str | SupportsIndex) -> "AudioSpan":
        """Return the file that an item's audio came from, and its `start` and `duration` there."""
        return self._source_items.span(self._reader.lookup(key))

    @cached_property
    def _source_items(self) -> "SourceItems":
        with missing_packages_explained("`locate`"):
            from featshard.audio.spans import SourceItems

        return SourceItems(self._reader)

    def statistics(self, feature: str, ignore: float | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and variance over all frames, each shaped like one frame. No array is read.

        `ignore` leaves out NaN and one value, such as the 0 of unvoiced frames. It reads all the arrays.
        """
        return mean_and_variance([self._reader], feature, ignore, [1])

    def extractor(self, feature: str, device: str = "cpu", **paths: str) -> Callable[..., np.ndarray]:
        """Return a function that computes `feature` for a new `(waveform, sample_rate)`, or a text.

        `model=`, `kmeans=` and `extractor=` say where those files lie now. They must be unchanged.
        """
        with missing_packages_explained("`extractor`"):
            from featshard.features.inference import StoredExtractor

        entry = self.info["features"][self._reader.layout(feature).name]
        return StoredExtractor(feature, entry, device, paths, self._reader.read_file)

    def centroids(self, feature: str) -> np.ndarray:
        """Return the centroids of a `kmeans` feature, as `(clusters, dim)`. Unit n stands for row n."""
        entry = self.info["features"][self._reader.layout(feature).name]
        if "centroids" not in entry:
            raise ValueError(f"{feature!r} has no centroids: its extractor is not `kmeans`")
        return centroids.from_store(self._reader.read_file, entry["centroids"]).read()

    def tokenizer(self, feature: str) -> tokenizers.Tokenizer:
        """Return the store's copy of a `tokenizer` feature's model, with `encode`, `decode` and a length."""
        entry = self.info["features"][self._reader.layout(feature).name]
        if "tokenizer" not in entry:
            raise ValueError(f"{feature!r} has no tokenizer: its extractor is not `tokenizer`")
        with tokenizers.unpacked(self._reader.read_file, entry["tokenizer"]) as path:
            return tokenizers.load(path)

    def to_lhotse(self, features: str | Sequence[str] | None = None) -> Any:
        """Return a lazy Lhotse `CutSet` that reads its arrays from this store. See docs/toolkits.md."""
        optional("lhotse", "lhotse", "to_lhotse")
        from featshard.toolkits.lhotse import _cut_set

        return _cut_set(self._reader, self._reader.chosen(features))

    def to_webdataset(
        self, features: str | Sequence[str] | None = None, *, shardshuffle: bool = False, seed: int = 0
    ) -> Any:
        """Return a webdataset pipeline that joins these features, decoded. See docs/toolkits.md."""
        optional("webdataset", "webdataset", "to_webdataset")
        from featshard.toolkits.webdataset import pipeline

        return pipeline(self._reader, self._reader.chosen(features), shardshuffle, seed)

    def add_to_speechbrain(
        self, dataset: Any, features: str | Sequence[str] | None = None, *, key: str = "id"
    ) -> None:
        """Add features to a `DynamicItemDataset` as dynamic items. Its field `key` holds the item's id."""
        optional("torch", "speechbrain", "add_to_speechbrain")
        from featshard.toolkits.speechbrain import add_items

        add_items(dataset, self._reader, self._reader.chosen(features), key)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._reader.location, self.info["digest"])

    def __repr__(self) -> str:
        return f"<Store {self.path}: {len(self):,} items; {', '.join(self.features)}>"


def reader_of(store: Store) -> StoreReader:
    """For featshard's own packages. Users have no need of it."""
    return store._reader


def _reopen(path: Location, digest: str) -> Store:
    """Pickles name this function."""
    store = Store.__new__(Store)
    store._reader = reopen(path, digest)
    store.path = store._reader.path
    return store
