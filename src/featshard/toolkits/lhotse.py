"""A store as a lazy Lhotse CutSet. Importing this module lets Lhotse read the arrays of such cuts."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

import numpy as np
from lhotse import AudioSource, CutSet, Features, MonoCut, Recording, SupervisionSegment
from lhotse.array import Array, TemporalArray, seconds_to_frames
from lhotse.features.io import FeaturesReader, register_reader
from lhotse.lazy import Dillable, LazyIteratorChain
from lhotse.supervision import AlignmentItem
from lhotse.utils import compute_num_frames

from featshard.errors import FeatshardError
from featshard.format.layout import Layout
from featshard.format.marks import Mark
from featshard.format.reader import Location, StoredItem, StoreReader

__all__: list[str] = []

_STORAGE = "featshard"
# Lhotse looks a `type` up to mix features.
_TYPES = {"fbank": "kaldi-fbank", "mfcc": "kaldi-mfcc", "whisper_mel": "whisper-fbank"}
_stores: dict[str, StoreReader] = {}
_locations: dict[str, Location] = {}  # of the stores behind URLs, whose cuts name no credentials


class _StorePath(str):
    """Unpickling one imports this module, so a spawned worker that gets a cut also has the reader."""

    def __getstate__(self) -> Location | None:
        return _locations.get(self)

    def __setstate__(self, location: Location) -> None:
        _locations.setdefault(str(self), location)


def _find(path: str, key: str) -> tuple[StoreReader, StoredItem, Layout]:
    """Look a key up. It holds the id and no offset, so that saved cuts outlive a store's growth."""
    name, recipe, item_id = key.split("/", 2)
    if path not in _stores:
        _stores[path] = StoreReader(_locations.get(path, path))
    store = _stores[path]
    item = store.find(item_id)
    if item is None or store.info["features"].get(name, {}).get("recipe") != recipe:
        raise FeatshardError(
            f"{path} no longer holds {name!r} of {item_id!r} as the cut describes it. Call `to_lhotse` again."
        )
    return store, item, store.layout(name)


def _read(path: str, key: str, first: int, end: int | None) -> np.ndarray:
    store, item, layout = _find(path, key)
    if layout.varies:
        first, end, _ = slice(first, end).indices(item.row.frames(layout.column))
        array = store.read_frames(item.row, layout, first, max(0, end - first))
    else:
        array = np.atleast_1d(store.read_whole(item.row, layout))  # Lhotse slices every array
    # Lhotse mixes in the array's own type, and torch can do little with uint16.
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)


@register_reader
class _LhotseReader(FeaturesReader):
    name = _STORAGE

    def __init__(self, storage_path: str, *args: Any, **kwargs: Any) -> None:
        self._path = str(storage_path)

    def read(
        self, key: str, left_offset_frames: int = 0, right_offset_frames: int | None = None
    ) -> np.ndarray:
        return _read(self._path, key, left_offset_frames, right_offset_frames)


class _StoredAudio(AudioSource):
    def load_audio(self, offset: float = 0.0, duration: float | None = None, **_: Any) -> np.ndarray:
        path, _separator, key = self.source.partition("\0")
        rate = _find(path, key)[2].sample_rate or 0
        first = round(offset * rate)
        return _read(path, key, first, None if duration is None else first + round(duration * rate))[None]

    @property
    def format(self) -> str:
        return "wav"


class _Cuts(Dillable):
    """Makes each item's cut when it is asked for."""

    def __init__(self, store: StoreReader, features: Sequence[str]) -> None:
        self.store, self._path = store, _StorePath(store.path)
        self._texts = [name for name in features if store.layout(name).kind == "text"]
        self._marks = [name for name in features if store.layout(name).kind == "marks"]
        layouts = [layout for layout in map(store.layout, features) if layout.is_array]
        self._entries = store.info["features"]
        audio = [layout for layout in layouts if self._entries[layout.name]["extractor"] == "audio"]
        matrices = [
            layout
            for layout in layouts
            if layout.varies and len(layout.fixed_shape) == 1 and isinstance(layout.hop, int)
        ]
        matrices = [layout for layout in matrices if layout not in audio]
        floats = [layout for layout in matrices if layout.dtype.kind == "f"]
        audio = [layout for layout in audio if not layout.fixed_shape]  # a MonoCut has one channel
        self.recording = audio[0] if audio else None
        # A valid cut has features or a recording, so tokens stand in where there is nothing else.
        self.main = next(iter(floats or ([] if audio else matrices)), None)
        self.custom = [layout for layout in layouts if layout not in (self.recording, *floats[:1])]
        for layout in self.custom:
            if hasattr(MonoCut, layout.name) or layout.name in {field.name for field in fields(MonoCut)}:
                raise FeatshardError(
                    f"Lhotse's cuts have their own {layout.name!r}. Rename that feature, or leave it out."
                )

    def __len__(self) -> int:
        return len(self.store)

    def __add__(self, other: Any) -> LazyIteratorChain:
        return LazyIteratorChain(self, other)

    def __iter__(self) -> Iterator[MonoCut]:
        return map(self.cut, map(self.store.at, range(len(self.store))))

    def cut(self, item: StoredItem) -> MonoCut:
        extra = item.metadata | {name: item[name] for name in self._texts}
        item_id, text, speaker, duration = map(extra.pop, ("id", "text", "speaker", "duration"))
        features = self._features(item, self.main) if self.main else None
        duration = features.duration if features else duration
        supervision = SupervisionSegment(
            item_id, item_id, 0.0, duration, text=text, speaker=speaker or None,
            language=extra.pop("language", None) or None, gender=extra.pop("gender", None) or None,
            custom=extra or None, alignment={name: _alignment(item[name]) for name in self._marks} or None,
        )  # fmt: skip
        return MonoCut(
            id=item_id,
            start=0.0,
            duration=duration,
            channel=0,
            supervisions=[supervision],
            features=features,
            recording=self._recording(item, self.recording) if self.recording else None,
            custom={layout.name: self._array(item, layout, duration) for layout in self.custom} or None,
        )

    def _key(self, item: StoredItem, layout: Layout) -> str:
        return f"{layout.name}/{self._entries[layout.name]['recipe']}/{item['id']}"

    def _features(self, item: StoredItem, layout: Layout) -> Features:
        frames, duration = item.row.frames(layout.column), item.row.duration
        if compute_num_frames(duration, layout.frame_shift, layout.sample_rate) != frames:
            # Lhotse counts frames from the duration, and would repeat or drop one to match.
            duration = frames * (layout.frame_shift or 0)
        extractor = self._entries[layout.name]["extractor"]
        return Features(
            type=_TYPES.get(extractor, extractor),
            num_frames=frames,
            num_features=layout.fixed_shape[0],
            frame_shift=layout.frame_shift,
            sampling_rate=layout.sample_rate,
            start=0.0,
            duration=duration,
            storage_type=_STORAGE,
            storage_path=self._path,
            storage_key=self._key(item, layout),
            recording_id=item["id"],
            channels=0,
        )

    def _recording(self, item: StoredItem, layout: Layout) -> Recording:
        samples, rate = item.row.frames(layout.column), layout.sample_rate or 1
        source = _StoredAudio(_STORAGE, [0], f"{self._path}\0{self._key(item, layout)}")
        return Recording(item["id"], [source], rate, samples, samples / rate)

    def _array(self, item: StoredItem, layout: Layout, duration: float) -> Array | TemporalArray:
        frames, shift = item.row.frames(layout.column), layout.frame_shift
        # Lhotse's validation compares the shape with an array's, so it must be a tuple.
        array = Array(_STORAGE, self._path, self._key(item, layout), layout.shape(frames) or (1,))
        if not (shift and layout.varies):
            return array
        if seconds_to_frames(duration, shift) < frames:
            shift = duration / frames  # or Lhotse would drop the last frame
        return TemporalArray(array, temporal_dim=0, frame_shift=shift, start=0.0)


def _alignment(marks: Sequence[Mark]) -> list[AlignmentItem]:
    return [
        AlignmentItem(mark["label"], mark["start"], round(mark["end"] - mark["start"], 9), mark.get("score"))
        for mark in marks
    ]


def _cut_set(store: StoreReader, features: Sequence[str]) -> CutSet:
    _stores[str(store.path)] = store  # one opened earlier may be out of date
    if store.folder.is_remote:
        _locations[store.path] = store.location
    return CutSet(_Cuts(store, features))
