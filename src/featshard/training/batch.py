"""The layout of a batch: its keys, each item's frames, and the padding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from featshard.format import encodings, marks
from featshard.format.layout import Layout
from featshard.format.metadata import BASE_COLUMNS
from featshard.store import Store, reader_of
from featshard.training.buffers import BufferPool
from featshard.training.crop import Crop

Batch = dict[str, Any]


@dataclass
class ReadTargets:
    """Where items' arrays go. Each field has, for each feature, a list with an entry for each item."""

    outs: dict[str, list[np.ndarray]] = field(default_factory=dict)  # the item's part of its batch
    first_frames: dict[str, list[int]] = field(default_factory=dict)  # of the features that are cropped


class Batcher:
    def __init__(self, stores: Sequence[Store], features: Sequence[str], crop: Crop | None) -> None:
        self._crop = crop
        self.layouts = [[reader_of(store).layout(name) for name in features] for store in stores]
        extra = sorted({name for store in stores for name in store.info["columns"]})
        self._columns = [*BASE_COLUMNS, *extra]
        keys = [*self._columns, *features]
        keys += [f"{layout.name}_lengths" for layout in self.layouts[0] if layout.is_array and layout.varies]
        keys += ["crop_start"] * bool(crop) + ["store_index"] * (len(stores) > 1)
        if twice := {key for key in keys if keys.count(key) > 1}:
            raise ValueError(
                f"a batch would hold two things named {min(twice)!r}. Rename the feature or the column."
            )

    def lay_out(
        self,
        stores: Sequence[int],
        frames: Mapping[str, Sequence[int]],
        seed: Sequence[int],
        buffers: BufferPool,
        targets: ReadTargets,
    ) -> Batch:
        """Return an empty batch for items of these stores and lengths, and add their places to `targets`."""
        batch: Batch = dict.fromkeys(self._columns)
        if len(self.layouts) > 1:
            batch["store_index"] = np.array(stores, np.int64)
        if self._crop:
            batch["crop_start"], frames = _cropped(self._crop, frames, seed, targets)
        for layout in self.layouts[0]:
            lengths, outs = frames[layout.name], targets.outs.setdefault(layout.name, [])
            if not layout.is_array:
                batch[layout.name] = [np.empty(length, np.uint8) for length in lengths]
                outs += batch[layout.name]
                continue
            dtype = np.dtype(np.int64) if layout.dtype.kind in "iu" else layout.dtype
            batch[layout.name] = array = buffers.empty((len(stores), *layout.shape(max(lengths))), dtype)
            if layout.varies:
                batch[f"{layout.name}_lengths"] = np.array(lengths, np.int64)
                outs += [array[index, :length] for index, length in enumerate(lengths)]
            else:
                outs += [array[index, ...] for index in range(len(stores))]
        return batch

    def finish(self, batch: Batch, metadata: Sequence[Mapping[str, Any]]) -> Batch:
        """Add the metadata and the padding, and decode text and marks."""
        for name in self._columns:
            batch[name] = [values.get(name) for values in metadata]
        batch["duration"] = np.array(batch["duration"], np.float64)
        if self._crop:
            batch["duration"] = np.minimum(batch["duration"] - batch["crop_start"], self._crop.seconds)
        stores = batch["store_index"].tolist() if len(self.layouts) > 1 else [0] * len(metadata)
        for number, layout in enumerate(self.layouts[0]):
            if not layout.is_array:
                batch[layout.name] = self._unpacked(batch, layout)
            elif layout.varies:
                array = batch[layout.name]
                for index, length in enumerate(batch[f"{layout.name}_lengths"].tolist()):
                    array[index, length:].fill(self.layouts[stores[index]][number].pad_value)
        return batch

    def _unpacked(self, batch: Batch, layout: Layout) -> list[Any]:
        values = [encodings.unpack(data, layout.kind) for data in batch[layout.name]]
        if self._crop and layout.kind == "marks":
            starts = batch["crop_start"].tolist()
            return [marks.within(*pair, self._crop.seconds) for pair in zip(values, starts, strict=True)]
        return values


def _cropped(
    crop: Crop, frames: Mapping[str, Sequence[int]], seed: Sequence[int], targets: ReadTargets
) -> tuple[np.ndarray, Mapping[str, Sequence[int]]]:
    """Return where each item's crop starts, in seconds, and the frames that are left of each feature."""
    items = [dict(zip(frames, lengths, strict=True)) for lengths in zip(*frames.values(), strict=True)]
    chosen = list(map(crop.choose, items, np.random.default_rng(seed).random(len(items))))
    left = dict(frames)
    for name, most in crop.frames.items():
        firsts = [first_frames[name] for _, first_frames in chosen]
        targets.first_frames.setdefault(name, []).extend(firsts)
        left[name] = [min(length - first, most) for length, first in zip(frames[name], firsts, strict=True)]
    return np.array([start for start, _ in chosen], np.float64), left
