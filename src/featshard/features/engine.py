"""Runs one pass on one device: loads its extractor once, and batches by length under a budget."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, TypeVar

from featshard.errors import FeatshardError
from featshard.extractors.base import DeviceError, Example, Extractor, Wait
from featshard.features import hub, pieces
from featshard.features.building import extractor_of
from featshard.features.feature import Feature
from featshard.features.pieces import Result
from featshard.util.streams import InlineExecutor

T = TypeVar("T")
log = logging.getLogger("featshard")


def batches(lengths: Sequence[float], budget: float, padded: bool = False) -> Iterator[list[int]]:
    """Yield places in `lengths`, longest first. A batch's sum stays within the budget, with any padding."""
    batch: list[int] = []
    total = 0.0
    for place in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        cost = max(lengths[batch[0] if padded and batch else place], 1e-3)
        if batch and total + cost > budget * (1 + 1e-9):
            yield batch
            batch, total, cost = [], 0.0, max(lengths[place], 1e-3)
        batch.append(place)
        total += cost
    if batch:
        yield batch


class Engine:
    """Computes a feature, and those that join its pass."""

    def __init__(
        self,
        feature: Feature,
        device: str,
        threads: int = 0,
        extractor: Extractor | None = None,
        model_thread: Executor | None = None,
    ) -> None:
        """With 0 `threads`, the process's own settings are left alone."""
        self.features, self.device, self._threads = [feature], device, threads
        self.extractor, resources = extractor or extractor_of(feature), feature.resources
        self._extractors = [self.extractor]
        self.batch_seconds = feature.common.batch_seconds or self._default_seconds(feature)
        self.itemwise = device == "cpu" and resources.itemwise
        self._model_thread = InlineExecutor() if self.itemwise or not model_thread else model_thread
        self._loading = threading.Lock()
        self._attached: list[Feature] = []
        self.loaded = False
        self.own_threads_seconds = 0.0  # of CPU, that threads of the extractor's own have taken

    @property
    def outputs(self) -> list[Feature]:
        """The features in the order of each input's results."""
        return self.features + self._attached

    def attach(self, member: Feature, reader: Feature) -> bool:
        """Ask the extractor to compute `reader` on its device, from the values that `member` stores."""
        own = self._extractors[self.features.index(member)]
        if member.storage.encoding == "lilcom" or not self.extractor.attach(own, extractor_of(reader)):
            return False
        self._attached.append(reader)
        return True

    def can_take(self, feature: Feature, extractor: Extractor) -> bool:
        return self.extractor.can_join(extractor) and self.features[0].common.inputs == feature.common.inputs

    def take(self, feature: Feature, extractor: Extractor) -> None:
        self.extractor.join(extractor)
        self.features.append(feature)
        self._extractors.append(extractor)
        given = [member.common.batch_seconds for member in self.features if member.common.batch_seconds]
        self.batch_seconds = min(given or map(self._default_seconds, self.features))

    def _default_seconds(self, feature: Feature) -> float:
        resources = feature.resources
        return resources.cpu_batch_seconds if self.device == "cpu" else resources.gpu_batch_seconds

    def load(self) -> None:
        with self._loading:
            if not self.loaded:
                if model := self.features[0].model:
                    hub.require_unchanged(model)
                self._model_thread.submit(self.extractor.load, self.device, self._threads).result()
                self.loaded = True

    def prepare(self, example: Example) -> Any:
        """Return the extractor's input for an item, or raise ItemError."""
        if not self.loaded:
            self.load()
        if example.audio and example.audio.is_long and (blocks := self._in_blocks(example)):
            return blocks
        if example.channels:
            channels = pieces.each_channel(example, self.features[0])
            return pieces.Channels([self.extractor.prepare(channel) for channel in channels])
        return self.extractor.prepare(example)

    def _in_blocks(self, example: Example) -> pieces.Blocks | None:
        clock, reach = self.extractor.output.clock, self.extractor.reach
        if not self.itemwise or reach is None or clock is None or clock.offset is None:
            return None
        is_shared = all(feature.output.clock == clock and not feature.inputs for feature in self.features)
        return pieces.Blocks(example, clock, reach) if is_shared else None

    def start(self, inputs: Sequence[Any], names: Sequence[str]) -> Callable[[], list[list[Result]]]:
        """Start on the inputs. What is returned waits, and gives each input's result for each feature.

        The `names` are for messages.
        """
        if inputs and isinstance(inputs[0], pieces.Channels):
            return self._start_channels(inputs, names)
        seconds = [self.extractor.seconds(value) for value in inputs]
        started: list[tuple[list[int], Wait]] = []
        for batch in batches(seconds, self.batch_seconds, self.extractor.resources.pads):
            started += self._model_thread.submit(self._start_timed, batch, inputs, names).result()

        def wait() -> list[list[Result]]:
            results: list[list[Result]] = [[] for _ in seconds]
            for batch, wait_for_batch in started:
                for arrays in wait_for_batch():
                    for place, array in zip(batch, arrays, strict=True):
                        results[place].append(array)
            return results

        return wait

    def _start_channels(
        self, items: Sequence[pieces.Channels], names: Sequence[str]
    ) -> Callable[[], list[list[Result]]]:
        count = len(items[0].inputs)
        wait_for_all = self.start(
            [value for item in items for value in item.inputs], [name for name in names for _ in range(count)]
        )

        def wait() -> list[list[Result]]:
            results = wait_for_all()
            return [
                pieces.stacked(results[count * place : count * (place + 1)], self.outputs, name)
                for place, name in enumerate(names)
            ]

        return wait

    def compute(self, inputs: Sequence[Any], names: Sequence[str]) -> list[Any]:
        """Return the first feature's array for each input."""
        self.load()
        return [results[0] for results in self.start(inputs, names)()]

    def compute_one(self, value: Any, name: str) -> list[Result]:
        """Compute an item in this thread, and return its result for each feature."""
        if isinstance(value, pieces.Blocks):
            return pieces.in_blocks(
                value, self.features, lambda block: self.compute_one(self.prepare(block), name)
            )
        if isinstance(value, pieces.Channels):
            return pieces.stacked([self.compute_one(one, name) for one in value.inputs], self.features, name)
        ((_, wait),) = self._start([0], [value], [name])
        return [arrays[0] for arrays in wait()]

    def _start_timed(
        self, batch: list[int], inputs: Sequence[Any], names: Sequence[str]
    ) -> list[tuple[list[int], Wait]]:
        before = time.process_time() - time.thread_time()
        started = self._start(batch, inputs, names)
        self.own_threads_seconds += time.process_time() - time.thread_time() - before
        return started

    def _start(
        self, batch: list[int], inputs: Sequence[Any], names: Sequence[str]
    ) -> list[tuple[list[int], Wait]]:
        """Start a batch. One that fails is split: to fit in memory, or to find the item at fault."""
        name = names[batch[0]]
        try:
            return [(batch, self.extractor.start([inputs[place] for place in batch]))]
        except DeviceError:
            raise
        except Exception as error:
            torch = sys.modules.get("torch")
            out_of_memory = torch is not None and isinstance(error, torch.OutOfMemoryError)
            if out_of_memory and len(batch) == 1:
                raise self._too_large(name, inputs[batch[0]]) from error
            if not out_of_memory and len(batch) == 1:
                log.debug("the extractor failed", exc_info=True)
                cause = f"{type(error).__name__}: {error}"
                raise FeatshardError(
                    f"item {name!r}: the extractor failed ({cause}); see the log."
                ) from error
        # Past the `except`, the traceback no longer holds the failed batch's tensors.
        half = len(batch) // 2
        if torch and out_of_memory:
            torch.cuda.empty_cache()
            lengths = [self.extractor.seconds(inputs[place]) for place in batch[:half]]
            fitting = half * lengths[0] if self.extractor.resources.pads else sum(lengths)
            self.batch_seconds = min(self.batch_seconds, fitting)
            log.info("the GPU ran out of memory; batches are now at most %.0f s", self.batch_seconds)
        return self._start(batch[:half], inputs, names) + self._start(batch[half:], inputs, names)

    def _too_large(self, name: str, value: Any) -> FeatshardError:
        return FeatshardError(
            f"item {name!r} ({self.extractor.seconds(value):.0f} s) does not fit in the GPU's memory. "
            "Set `window_seconds` on the feature, cut the item, or use a larger GPU."
        )
