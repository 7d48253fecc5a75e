"""The frames of a batch's items, end to end in one matrix."""

import itertools
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featshard.extractors.neural import transfer

QUERY_TILE = 64


def few_sizes(size: int) -> int:
    """Round up by at most an eighth. cuDNN and cuFFT plan anew for each size that they have not seen."""
    step = 1 << max(0, size.bit_length() - 4)
    return -(-size // step) * step


class Packing:
    """The host works out all tables, so nothing waits for the device. Each is sent when first needed."""

    def __init__(self, counts: Any, device: torch.device, key_counts: Any = None) -> None:
        """Attention looks at the first `key_counts` frames of each item; by default at all."""
        self.counts, self.device = np.asarray(counts, np.int64), device
        self.key_counts = self.counts if key_counts is None else np.asarray(key_counts, np.int64)
        self.starts = np.concatenate([[0], np.cumsum(self.counts)])  # and the end of the last

    def __len__(self) -> int:
        return len(self.counts)

    def send(self, values: Any) -> Tensor:
        return transfer.table(values, self.device)

    @cached_property
    def places(self) -> np.ndarray:
        """Each frame's number within its item."""
        return np.arange(self.starts[-1]) - np.repeat(self.starts[:-1], self.counts)

    def rows_from(self, firsts: Any) -> Tensor:
        """Return where each frame lies in another layout, in which the items start at `firsts`."""
        return self.send(self.places + np.repeat(firsts, self.counts))

    @cached_property
    def owners(self) -> Tensor:
        return self.send(np.repeat(np.arange(len(self)), self.counts))

    @cached_property
    def device_places(self) -> Tensor:
        return self.send(self.places)

    @cached_property
    def device_starts(self) -> Tensor:
        return self.send(self.starts)

    @cached_property
    def device_counts(self) -> Tensor:
        return self.send(self.counts)

    @cached_property
    def device_key_counts(self) -> Tensor:
        return self.send(self.key_counts)

    def reduce(self, rows: Tensor, how: str = "sum") -> Tensor:
        """Reduce each item's rows. Unlike `index_add_`, this repeats exactly."""
        return torch.segment_reduce(rows, how, offsets=self.device_starts, unsafe=True)

    @cached_property
    def tiles(self) -> tuple[Tensor, Tensor]:
        """The item and the first frame of each tile of queries."""
        tiles = Packing(-(-self.counts // QUERY_TILE), self.device)
        return tiles.owners, self.send(tiles.places * QUERY_TILE)

    @cached_property
    def groups(self) -> list[tuple[slice, "Packing"]]:
        """Runs of items that padding at most doubles, with their rows. A batch's budget counts no padding."""
        firsts, longest, total = [0], 0, 0
        for item, count in enumerate(self.counts.tolist()):
            longest, total = max(longest, count), total + count
            if longest * (item + 1 - firsts[-1]) > 2 * total:
                firsts.append(item)
                longest = total = count
        return [
            (
                slice(self.starts[first], self.starts[end]),
                Packing(self.counts[first:end], self.device, self.key_counts[first:end]),
            )
            for first, end in itertools.pairwise([*firsts, len(self)])
        ]

    def by_group(self, step: Callable[[slice, "Packing"], Tensor]) -> Tensor:
        """Run a step that pads on each group's rows, and join the results."""
        parts = [step(rows, group) for rows, group in self.groups]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    @cached_property
    def _padding(self) -> tuple[Tensor, Tensor]:
        longest = int(self.counts.max())
        own = np.minimum(np.arange(longest), self.counts[:, None] - 1)
        return self.send(self.starts[:-1, None] + own), self.rows_from(np.arange(len(self)) * longest)

    @cached_property
    def even(self) -> bool:
        return bool((self.counts == self.counts[0]).all())

    def pad(self, rows: Tensor) -> Tensor:
        """Return (items, longest, ...). An item repeats its own last frame, so that it sees no other."""
        return rows.unflatten(0, (len(self), -1)) if self.even else rows[self._padding[0]]

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1) if self.even else padded.flatten(0, 1)[self._padding[1]]

    @cached_property
    def key_mask(self) -> Tensor | None:
        """Of the padded form: (items, 1, 1, longest), or None where every frame is a key."""
        longest = int(self.counts.max())
        if self.key_counts.min() == longest:
            return None
        return torch.arange(longest, device=self.device) < self.device_key_counts[:, None, None, None]
