"""What `ssl`, `codec` and `text` have in common: the features of one model share one pass through it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from featshard.extractors.base import Computed, Context, Extractor, ModelSettings, Wait
from featshard.extractors.kmeans import Kmeans
from featshard.extractors.neural.network import PINNED_BYTES, Identity, Network

if TYPE_CHECKING:
    from torch import Tensor

    from featshard.extractors.neural.packing import Packing


class Pretrained(Extractor):
    def __init__(
        self, settings: ModelSettings, context: Context, network: Network, layers: list[int]
    ) -> None:
        self.network, self.layers = network, layers
        self._name, self._revision = settings.model, context.model_revision
        self._precision, self._members = settings.precision, [self]
        # For each member's place and set of centroids, the first reader. Units and their runs share one.
        self._labellings: dict[tuple[int, Any], Kmeans] = {}
        self._readers: list[tuple[Kmeans, int]] = []  # with the place of its labelling

    def join(self, other: Self) -> None:
        self._members.append(other)

    def attach(self, member: Extractor, reader: Extractor) -> bool:
        places = [place for place, own in enumerate(self._members) if own is member]
        if not (places and isinstance(reader, Kmeans) and member.output.dtypes[0].startswith("float")):
            return False
        self._labellings.setdefault(key := (places[0], reader.shares), reader)
        self._readers.append((reader, list(self._labellings).index(key)))
        return True

    def load(self, device: str, threads: int) -> None:
        from featshard.extractors.neural import runner, runtime

        runtime.configured_torch(threads)
        self.runner = runner.Runner(
            self.network,
            self._members,
            [runner.Labelling(place, one.centroids()) for (place, _), one in self._labellings.items()],
            runtime.device_of(device),
            self._precision,
            Identity(self._name, self._revision, self.state_folder),
            min(member.resources.gpu_batch_seconds for member in self._members),
        )

    def rows(self, states: dict[int, "Tensor"], packing: "Packing") -> tuple["Tensor", "Packing"]:
        """Return the rows that this feature stores, and their items."""
        raise NotImplementedError

    def stacked(self, states: dict[int, "Tensor"]) -> "Tensor":
        """Return (frames, layers, width), or (frames, width) for one layer."""
        import torch

        chosen = [states[layer] for layer in self.layers]
        return torch.stack(chosen, dim=1) if len(chosen) > 1 else chosen[0]

    def __call__(self, values: Sequence[Any]) -> list[np.ndarray]:
        return self.start(values)()[0]

    def start(self, values: Sequence[Any]) -> Wait:
        wait_for_rows = self._start(values)

        def wait() -> list[Computed]:
            computed = wait_for_rows()
            labels = computed[len(self._members) :]
            stored = [
                arrays if member.output.framed else [array[0] for array in arrays]
                for member, arrays in zip(self._members, computed, strict=False)
            ]
            return stored + [
                [reader.units(array[:, 0]) for array in labels[place]] for reader, place in self._readers
            ]

        return wait

    def _start(self, values: Sequence[Any]) -> Wait:
        return self.runner.start(values)


def pooled(rows: "Tensor", packing: "Packing", pooling: str) -> tuple["Tensor", "Packing"]:
    if pooling == "none":
        return rows, packing
    rows = rows[packing.device_starts[:-1]] if pooling == "cls" else packing.reduce(rows.float(), "mean")
    return rows, type(packing)([1] * len(packing), packing.device)


def gpu_batch_seconds(values_per_second: float, most: float) -> float:
    """Each batch costs the host the same launches, so it is as large as its arrays allow."""
    return float(max(1, int(min(most, 0.95 * PINNED_BYTES / 4 / values_per_second))))
