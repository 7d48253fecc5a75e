"""How one feature's arrays are stored, as its entry in `dataset.yaml` says."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from featshard.format import encodings


class Layout:
    def __init__(self, name: str, column: int, entry: Mapping[str, Any]) -> None:
        self.name, self.column = name, column
        self.dtype = np.dtype(entry["dtype"])
        self.encoding = encodings.encoding_for(entry)
        self.kind = self.encoding.kind
        self.is_array = self.kind == "array"
        shape: Any = entry["shape"] if self.is_array else [None]  # text and marks are read as their bytes
        self.varies = bool(shape) and shape[0] is None
        self.fixed_shape = tuple(shape[self.varies :])
        self.hop: float | None = entry.get("hop")
        self.sample_rate: int | None = entry.get("sample_rate")
        self.frame_shift = self.hop / self.sample_rate if self.hop and self.sample_rate else None
        self.pad_value: float = entry.get("pad_value", 0)
        self.is_plain = entry["encoding"] == "npy"  # the member ends with the array's own bytes

    def shape(self, frames: int) -> tuple[int, ...]:
        return (frames, *self.fixed_shape) if self.varies else self.fixed_shape
