"""What runs in the DataLoader's workers: read their share of the steps, and transform each batch."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import torch

from featshard.training.order import Plan
from featshard.training.reading import Batch, BatchReader

Transform = Callable[[Batch], Any]


class Steps(torch.utils.data.IterableDataset):
    """Workers take the steps in turn, and DataLoader asks them in turn: their number changes nothing."""

    def __init__(
        self, reader: BatchReader, plan: Plan, first: int, seed: Sequence[int], transform: Transform | None
    ) -> None:
        self._reader, self._plan, self._first = reader, plan, first
        self._seed, self._transform = seed, transform

    def __iter__(self) -> Iterator[Any]:
        worker = torch.utils.data.get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        steps = range(self._first + number, len(self._plan), workers)
        with closing(self._reader.read(self._plan, steps, self._seed)) as batches:
            for step, arrays in zip(steps, batches, strict=True):
                batch = {
                    name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value
                    for name, value in arrays.items()
                }
                if self._transform:
                    with _seeded([*self._seed, step]):
                        batch = self._transform(batch)
                yield batch


def unchanged(batch: Any) -> Any:
    return batch


@contextmanager
def _seeded(seed: Sequence[int]) -> Iterator[None]:
    """Seed the global generators for one batch, and put them back: with no workers they are the model's."""
    first, second, third = np.random.SeedSequence(seed, spawn_key=[1]).generate_state(3).tolist()
    before = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(first)
    np.random.seed(second)
    torch.default_generator.manual_seed(third)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        torch.set_rng_state(before[2])
