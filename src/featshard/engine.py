"""Runs an extractor on one device: loads it once, and batches by length under a budget."""

import logging
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from featshard import models
from featshard.errors import FeatshardError
from featshard.features import Feature

_CPU_BATCH_SECONDS = 30.0  # larger batches leave the cache
_GPU_BATCH_SECONDS = 240.0
log = logging.getLogger("featshard")


def batches(lengths: Sequence[float], budget: float) -> Iterator[list[int]]:
    """Yield places in `lengths`, longest first. Padded to its longest, a batch stays within the budget."""
    order = sorted(range(len(lengths)), key=lambda place: -lengths[place])
    first = 0
    while first < len(order):
        count = max(1, int(budget / max(lengths[order[first]], 1e-3)))
        yield order[first : first + count]
        first += count


class Engine:
    def __init__(self, feature: Feature, device: str, threads: int) -> None:
        """With 0 `threads`, the process's own settings are left alone."""
        self.feature, self.device, self.threads = feature, device, threads
        default = _CPU_BATCH_SECONDS if device == "cpu" else _GPU_BATCH_SECONDS
        self.batch_seconds = feature.config.common.batch_seconds or default
        self.item_by_item = device == "cpu" and feature.extractor.single_threaded
        self._loading = threading.Lock()
        self._loaded = False

    def load(self) -> None:
        with self._loading:
            if not self._loaded:
                if self.feature.model:
                    models.require_unchanged(self.feature.model)
                if self.item_by_item and self.threads:
                    threadpool_limits(1, "blas")
                self.feature.extractor.load(self.device, self.threads)
                self._loaded = True

    def compute(self, inputs: Sequence[Any], seconds: Sequence[float]) -> list[np.ndarray]:
        """Return one array for each input, in order."""
        self.load()
        arrays: dict[int, np.ndarray] = {}
        for batch in batches(seconds, self.batch_seconds):
            computed = self._compute_batch([inputs[place] for place in batch], seconds[batch[0]])
            arrays.update(zip(batch, computed, strict=True))
        return [arrays[place] for place in range(len(inputs))]

    def _compute_batch(self, inputs: list[Any], longest: float) -> list[np.ndarray]:
        try:
            return self.feature.extractor(inputs)
        except RuntimeError as error:
            torch = sys.modules.get("torch")
            if torch is None or not isinstance(error, torch.OutOfMemoryError):
                raise
        # Past the `except`, the traceback no longer holds the failed batch's tensors.
        torch.cuda.empty_cache()
        if len(inputs) == 1:
            raise FeatshardError(
                f"one item of {longest:.0f} s does not fit in the GPU's memory. "
                "Cut it into segments, or use a larger GPU."
            )
        half = len(inputs) // 2
        self.batch_seconds = min(self.batch_seconds, half * longest)
        log.info("the GPU ran out of memory; batches are now at most %.0f s", self.batch_seconds)
        return self._compute_batch(inputs[:half], longest) + self._compute_batch(inputs[half:], longest)
