"""`featshard.loader`: checks its arguments, and puts the parts of a loader together."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from featshard.format.address import is_url
from featshard.store import Store, reader_of
from featshard.training.batch_reader import BatchReader
from featshard.training.eligible import EligibleItems
from featshard.training.filtering import Where
from featshard.training.interface import Loader
from featshard.training.options import LoaderOptions, require_count
from featshard.training.schedule import Schedule
from featshard.util.extras import optional

StoreLike = Store | str | os.PathLike[str]


def loader(
    store: StoreLike | Sequence[StoreLike],
    features: str | Sequence[str] | None = None,
    *,
    max_duration: float | None = None,
    max_frames: int | None = None,
    max_samples: int | None = None,
    max_items: int | None = None,
    drop_last: bool = False,
    shuffle: bool = True,
    bucket: bool | None = None,
    seed: int = 0,
    streaming: bool = False,
    buffer_batches: int = 48,
    crop: float | None = None,
    transform: Callable[[dict[str, Any]], Any] | None = None,
    weights: Sequence[float] | None = None,
    duration_range: tuple[float | None, float | None] | None = None,
    where: Where | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    num_workers: int = 0,
    read_threads: int | None = None,
    pin_memory: bool = False,
    prefetch_factor: int | None = None,
    multiprocessing_context: Any = None,
    worker_init_fn: Callable[[int], None] | None = None,
    persistent_workers: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Loader:
    """Return padded batches of one store or several. docs/training.md explains each argument."""
    optional("torch", "torch", "the loader")
    from featshard.training.dataloader import TorchLoader, TrainerDataset
    from featshard.training.workers import BatchStream

    given = [store] if isinstance(store, Store | str | os.PathLike) else store
    stores = [
        each if isinstance(each, Store) else Store(each, storage_options if is_url(each) else None)
        for each in given
    ]
    if not stores:
        raise ValueError("the loader needs a store")
    if weights is not None and len(weights) != len(stores):
        raise ValueError(f"give one weight for each of the {len(stores)} stores, not {len(weights)}")
    require_count("num_workers", num_workers, 0)
    if read_threads is not None:
        require_count("read_threads", read_threads, 1)
    options = LoaderOptions(
        features=reader_of(stores[0]).chosen(features),
        max_duration=max_duration,
        max_frames=max_frames,
        max_samples=max_samples,
        max_items=max_items,
        drop_last=drop_last,
        shuffle=shuffle,
        bucket=shuffle if bucket is None else bucket,
        seed=seed,
        streaming=streaming,
        buffer_batches=buffer_batches,
        crop=crop,
        weights=None if weights is None else tuple(map(float, weights)),
    )
    workers = {
        "num_workers": num_workers,
        "pin_memory": pin_memory,
        "prefetch_factor": prefetch_factor,
        "multiprocessing_context": multiprocessing_context,
        "worker_init_fn": worker_init_fn,
        "persistent_workers": persistent_workers and num_workers > 0,
    }
    eligible = EligibleItems(stores, options, duration_range, where)
    schedule = Schedule(stores, eligible, options, rank, world_size)
    reader = BatchReader(stores, options, eligible.crop, read_threads)
    return TorchLoader(TrainerDataset(schedule, BatchStream(reader, transform, workers)))
