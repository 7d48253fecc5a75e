"""Hands the steps of an epoch to a DataLoader, whose workers read and transform their batches."""

import random
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from featshard.errors import FeatshardError
from featshard.training.batch import Batch
from featshard.training.batch_reader import BatchReader
from featshard.training.order import BatchOrder

Transform = Callable[[Batch], Any]


@dataclass(frozen=True)
class _WorkerStep:
    """One step. Workers that persist learn each epoch's plan from their first task in it."""

    step: int
    seed: Sequence[int]
    share: tuple[BatchOrder, range] | None = None  # all this worker's batches, and their steps
    # Where the main process has read it. Not as tensors: the thread that sent them would hold a lock of
    # PyTorch's, and a worker that any DataLoader forked just then would wait on it for ever.
    batch: Batch | None = None


class _WorkerDataset(torch.utils.data.Dataset):
    def __init__(self, reader: BatchReader, transform: Transform | None) -> None:
        self._reader, self._transform = reader, transform
        self.batches: Generator[Batch, None, None] | None = None

    def __getitem__(self, task: _WorkerStep) -> Any:
        if task.share:
            self.close()
            self.batches = self._reader.read(*task.share, task.seed)
        batch = _as_tensors(task.batch or next(self.batches or iter(())))
        if not self._transform:
            return batch
        with _seeded([*task.seed, task.step]):
            return self._transform(batch)

    def close(self) -> None:
        if self.batches:
            self.batches.close()


class _WorkerSampler:
    """The DataLoader's sampler."""

    current: Iterator[_WorkerStep]

    def __iter__(self) -> Iterator[_WorkerStep]:
        return self.current


class BatchStream:
    """Workers take the steps in turn, and DataLoader asks them in turn: their number changes nothing."""

    def __init__(self, reader: BatchReader, transform: Transform | None, workers: Mapping[str, Any]) -> None:
        self._reader, self._transform, self._workers = reader, transform, workers
        self._kept: Any = None  # the DataLoader, where its workers persist

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchStream, (self._reader, self._transform, self._workers)

    def batches(self, plan: BatchOrder, first: int, seed: Sequence[int]) -> Generator[Any, None, None]:
        loader = self._data_loader() if self._kept is None else self._kept
        if loader.persistent_workers:
            self._kept = loader
        # With a generator of its own, DataLoader draws nothing from the model's.
        loader.generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        loader.sampler.current = tasks = self._tasks(plan, range(first, len(plan)), seed, loader.num_workers)
        with closing(tasks), closing(loader.dataset):
            # With nothing for it to do, DataLoader would only add a tenth of a millisecond to each batch.
            is_idle = not (loader.num_workers or loader.pin_memory)
            for batch in map(loader.dataset.__getitem__, tasks) if is_idle else loader:
                yield batch
                if loader.sampler.current is not tasks:
                    raise FeatshardError(
                        "with `persistent_workers`, a loader serves one `for` at a time. Make another loader."
                    )

    def _data_loader(self) -> Any:
        workers = self._workers
        if self._reader.needs_one_process and not self._transform:
            workers = {"pin_memory": workers["pin_memory"]}
        return torch.utils.data.DataLoader(
            _WorkerDataset(self._reader, self._transform),
            batch_size=None,
            sampler=_WorkerSampler(),
            collate_fn=unchanged,
            generator=torch.Generator(),
            **workers,
        )

    def _tasks(
        self, plan: BatchOrder, steps: range, seed: Sequence[int], workers: int
    ) -> Generator[_WorkerStep, None, None]:
        if workers and self._reader.needs_one_process:
            with closing(self._reader.read(plan.select(slice(steps.start, None)), steps, seed)) as batches:
                for step, batch in zip(steps, batches, strict=True):
                    yield _WorkerStep(step, seed, batch=batch)
            return
        turn = max(1, workers)
        for step in steps[:turn]:
            own = plan.select(slice(step, None, turn))
            yield _WorkerStep(step, seed, (own.packed() if workers else own, range(step, steps.stop, turn)))
        for step in steps[turn:]:
            yield _WorkerStep(step, seed)


def unchanged(batch: Any) -> Any:
    return batch


def _as_tensors(arrays: Batch) -> Batch:
    return {
        name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value
        for name, value in arrays.items()
    }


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
