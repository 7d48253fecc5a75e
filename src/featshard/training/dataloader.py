"""The loader as trainers expect one: a DataLoader with a dataset and a sampler, which is sharded already.

Lightning tells the epoch to `sampler`. To resume, Accelerate and transformers' `Trainer` build a new
DataLoader from `dataset` and `sampler`, and skip the sampler's first steps.
"""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from featshard.training.interface import Loader
from featshard.training.schedule import Cursor, Schedule
from featshard.training.workers import BatchStream, unchanged


class TrainerDataset(torch.utils.data.Dataset):
    """All that a loader knows. Trainers copy a DataLoader by giving its dataset to a new one."""

    def __init__(self, schedule: Schedule, stream: BatchStream) -> None:
        self.schedule, self._stream = schedule, stream
        self.is_prepared = False  # by Accelerate, whose loaders count the epochs and move the batches

    def __len__(self) -> int:
        return self.schedule.items

    def __getitems__(self, step: "_LazyStep") -> Any:
        return step.batch()

    def batches(self, cursor: Cursor) -> Generator[Any, None, None]:
        """Yield the batches from `cursor` on, and move it along. It is looked at only for the first one."""
        plan, cursor.has_begun = self.schedule.plan(cursor), True
        with closing(self._stream.batches(plan, cursor.step, self.schedule.seed(cursor))) as batches:
            for batch in _as_prepared(batches, len(plan) - cursor.step) if self.is_prepared else batches:
                cursor.step += 1
                yield batch
        if self.is_prepared and cursor is self.schedule.cursor:
            self.schedule.set_epoch(cursor.epoch + 1)


def _as_prepared(batches: Iterator[Any], count: int) -> Iterator[Any]:
    from featshard.training.accelerate_support import as_prepared  # it imports Accelerate

    return as_prepared(batches, count)


class _LazyStep:
    """Stands for each step of an epoch in turn. The steps that a trainer skips are never read."""

    def __init__(self, dataset: TrainerDataset, cursor: Cursor) -> None:
        self._dataset, self._cursor = dataset, cursor
        self._batches: Generator[Any, None, None] | None = None
        self.number = 0

    def batch(self) -> Any:
        if self._batches is None:
            self._cursor.step = self.number
            self._batches = self._dataset.batches(self._cursor)
        return next(self._batches)

    def finish(self) -> None:
        if self._batches is None:
            self._cursor.step = self.number
        next(self._batches or self._dataset.batches(self._cursor), None)


class _Sampler(DistributedSampler, BatchSampler):
    """Lightning adds no sharding to a DistributedSampler, and Accelerate skips steps of a BatchSampler."""

    def __init__(self, dataset: TrainerDataset) -> None:
        self.dataset = dataset

    def set_epoch(self, epoch: int) -> None:
        self.dataset.schedule.follow_trainer(epoch)

    def __len__(self) -> int:
        return self.dataset.schedule.steps_per_epoch()

    def __iter__(self) -> Iterator[_LazyStep]:
        schedule = self.dataset.schedule
        step = _LazyStep(self.dataset, cursor := schedule.begin())
        for _ in range(len(schedule.plan(cursor))):
            yield step
            step.number += 1
        step.finish()


class TorchLoader(Loader, DataLoader):
    """Its own `num_workers` is 0, so that a trainer's copy starts none: they run inside the dataset."""

    use_stateful_dataloader = True  # `Accelerator.save_state` then saves `state_dict()`

    def __init__(self, dataset: TrainerDataset, **ignored: Any) -> None:
        """Lightning passes a sampler and more when it copies a loader to predict."""
        DataLoader.__init__(
            self,
            dataset,
            batch_size=None,
            sampler=_Sampler(dataset),
            collate_fn=unchanged,
            generator=torch.Generator(),
        )
        self._schedule = dataset.schedule

    def __iter__(self) -> Iterator[Any]:
        return self.dataset.batches(self._schedule.begin())

    @property
    def _is_accelerate_prepared(self) -> bool:
        """With this, `Accelerator.prepare` returns the loader itself. It then sets the attribute."""
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        self.dataset.is_prepared = value
