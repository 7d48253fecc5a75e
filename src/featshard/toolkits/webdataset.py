"""A store as a webdataset pipeline: parts of shards, split by node and worker, and then joined samples."""

import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import webdataset
from webdataset.utils import pytorch_worker_info

from featshard.format import sweep
from featshard.format.index import Rows
from featshard.format.reader import StoreReader
from featshard.format.tar import key_of

_CHUNK_BYTES = 8 << 20  # read with one call or request for each feature
_LOCAL_AHEAD, _REMOTE_AHEAD = 1, 8  # chunks
Sample = dict[str, Any]


def pipeline(store: StoreReader, features: Sequence[str], shardshuffle: bool, seed: int) -> Any:
    samples = _Samples(store, features)
    return _Pipeline(_Shares(store.shard_ends, shardshuffle, seed), samples)


class _Pipeline(webdataset.DataPipeline, webdataset.FluidInterface):
    def decode(self, *handlers: Any, **options: Any) -> Any:
        """Change nothing: the samples are decoded already."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the shards, where they are shuffled."""
        self.pipeline[0].epoch = epoch


class _Shares:
    """Yields the spans of positions for this node and worker.

    Splitting by whole shards, as webdataset does, would leave some nodes with more items or with none.
    """

    def __init__(self, shard_ends: Sequence[int], shuffle: bool, seed: int) -> None:
        self._shard_ends, self._shuffle, self._seed = shard_ends, shuffle, seed
        self.epoch = 0
        self._node = pytorch_worker_info()[:2]

    def __getstate__(self) -> dict[str, Any]:
        self._note_node()  # a spawned worker cannot ask torch.distributed
        return vars(self)

    def _note_node(self) -> None:
        if (node := pytorch_worker_info()[:2])[1] > 1:
            self._node = node

    def __call__(self) -> Iterator[range]:
        shards = list(itertools.starmap(range, itertools.pairwise([0, *self._shard_ends])))
        if self._shuffle:
            random.Random(f"{self._seed} {self.epoch}").shuffle(shards)
        self._note_node()
        everything = range(sum(map(len, shards)))
        own = _part(_part(everything, *self._node), *pytorch_worker_info()[2:])
        passed = 0
        for shard in shards:
            if span := shard[max(0, own.start - passed) : max(0, own.stop - passed)]:
                yield span
            passed += len(shard)


def _part(whole: range, number: int, parts: int) -> range:
    return whole[len(whole) * number // parts : len(whole) * (number + 1) // parts]


@dataclass(frozen=True)
class _Samples:
    """The stage that reads. A class and no closure, so that spawned workers can unpickle it."""

    store: StoreReader
    features: Sequence[str]

    def __call__(self, spans: Iterable[range]) -> Iterator[Sample]:
        depth = _REMOTE_AHEAD if self.store.folder.is_remote else _LOCAL_AHEAD
        pool = ThreadPoolExecutor(depth, "featshard-read")
        ahead: deque[Future[list[Sample]]] = deque()
        try:
            for rows in self._chunks(spans):
                ahead.append(pool.submit(self._read, rows))
                if len(ahead) > depth:
                    yield from ahead.popleft().result()
            while ahead:
                yield from ahead.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _chunks(self, spans: Iterable[range]) -> Iterator[Rows]:
        layouts = list(map(self.store.layout, self.features))
        for span in spans:
            yield from sweep.chunks(self.store, layouts, span, _CHUNK_BYTES)

    def _read(self, rows: Rows) -> list[Sample]:
        url = str(self.store.path)
        samples: list[Sample] = [
            {"__key__": key_of(values["id"]), "__url__": url, "json": values, **values}
            for values in self.store.metadata_of(rows)
        ]
        for layout in map(self.store.layout, self.features):
            for sample, value in zip(samples, sweep.whole_values(self.store, layout, rows), strict=True):
                sample[layout.name] = value
        return samples
