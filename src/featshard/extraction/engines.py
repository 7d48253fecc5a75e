"""The engines of one process. Features of one model share one, and each is loaded when it is first needed."""

import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from featshard.cache.timing import Laps, Stopwatch
from featshard.errors import FeatshardError
from featshard.extraction.batch import Batch
from featshard.features.building import extractor_of
from featshard.features.engine import Engine
from featshard.features.feature import Feature, with_inputs

_WINDOW_BYTES = 512 << 20  # of the arrays that one window of items gives


class MustCompute(FeatshardError):
    """A job that runs no extractor lacks an array."""


class Engines:
    def __init__(
        self,
        features: Sequence[Feature] = (),
        on_gpu: Collection[str] = (),
        threads: int = 1,
        state: Path | None = None,
        stored: Collection[str] = (),
        refused: Mapping[str, Exception] | None = None,
    ) -> None:
        """`features` may be computed, and so may their inputs. Those in `stored` should lie in tars."""
        # OpenMP keeps a team for each thread that calls it. With more teams than one, its threads
        # outnumber the cores, and sleep between operations.
        self._model_thread = ThreadPoolExecutor(1)
        self._loading, self._state, self.clock = threading.Lock(), state, Stopwatch()
        self._failed = dict(refused or {})
        self._cpu_when_loaded = time.process_time()
        self._engine_of: dict[str, Engine] = {}
        self.in_order: list[Engine] = []  # each after those whose arrays it reads
        for name, feature in with_inputs(sorted(features, key=lambda one: not one.resources.leads)).items():
            try:
                if name not in self._failed:
                    self._add(feature, "cuda" if name in on_gpu else "cpu", threads)
            except Exception as error:  # it is that feature's alone
                self._failed[name] = error
        self.has_gpu = False
        self._attached = [engine for engine in self.in_order if self._attach(engine)]
        self._expected = [e for e in self.in_order if any(f.name not in stored for f in e.features)]
        if self.in_order and all(engine.itemwise for engine in self._expected):
            from threadpoolctl import threadpool_limits

            threadpool_limits(1, "blas")

    def _add(self, feature: Feature, device: str, threads: int) -> None:
        extractor = extractor_of(feature)
        extractor.state_folder = self._state
        engine = next(
            (e for e in self.in_order if e.device == device and e.can_take(feature, extractor)), None
        )
        if engine:
            engine.take(feature, extractor)
        else:
            self.in_order.append(engine := Engine(feature, device, threads, extractor, self._model_thread))
        self._engine_of[feature.name] = engine

    def _attach(self, engine: Engine) -> bool:
        """Have the pass that computes an engine's input on a GPU give that engine's arrays too, if it can."""
        inputs = engine.features[0].inputs
        if len(inputs) != 1 or not (maker := self._engine_of.get(inputs[0].name)):
            return False
        is_on_gpu = maker.device == engine.device != "cpu"
        return is_on_gpu and all(maker.attach(inputs[0], feature) for feature in engine.features)

    def is_attached(self, engine: Engine) -> bool:
        return engine in self._attached

    def raise_for(self, name: str) -> None:
        if error := self._failed.get(name):
            raise error

    def cores_in_use(self) -> int:
        """Return how many cores the extractors' own threads keep busy, going by the batches so far."""
        spent = time.process_time() - self._cpu_when_loaded
        others = sum(engine.own_threads_seconds for engine in self.in_order)
        return max(1, round(spent / max(1e-3, spent - others)))

    def needed_by(self, batch: Batch, laps: Laps) -> Iterator[Engine]:
        """Yield the loaded engines of the pending features. A feature with none fails its tars."""
        pending = {name for row in batch.rows for name in row.pending}
        for feature in batch.writer.features:
            if feature.name in pending and (
                feature.name not in self._engine_of or feature.name in self._failed
            ):
                changed = MustCompute(
                    "an audio file or a tar has changed since the plan was made. Run again."
                )
                _fail(batch, feature, self._failed.get(feature.name, changed))
        for engine in self.in_order:
            is_needed = not self.is_attached(engine) and any(one.name in pending for one in engine.features)
            if is_needed and self.load(engine, batch, laps):
                yield engine

    def load(self, engine: Engine, batch: Batch, laps: Laps) -> bool:
        """Say whether the engine is ready. If it cannot be loaded, the batch's tars that need it fail."""
        if not engine.loaded:
            laps.end("decoding")
            self._try_to_load(engine)
            laps.end()
        for feature in () if engine.loaded else engine.features:
            if any(feature.name in row.pending for row in batch.rows):
                _fail(batch, feature, self._failed[feature.name])
        return engine.loaded

    def load_all(self) -> bool:
        """Load what the job expects to need, ahead of its first batch. Say whether all of it is ready."""
        for engine in self._expected:
            if not self.is_attached(engine):
                self._try_to_load(engine)
        return not self._failed

    def _try_to_load(self, engine: Engine) -> None:
        with self._loading:
            if engine.loaded or all(feature.name in self._failed for feature in engine.features):
                return
            laps = Laps()
            try:
                engine.load()
            except Exception as error:
                self._failed |= {member.name: error for member in engine.features}
            laps.end("startup")
            self.clock.add(laps)
            self._cpu_when_loaded = time.process_time()

    def window_seconds(self) -> float:
        """Return how much audio to gather, so that batches can be sorted by length."""
        batching = [e for e in self._expected if not (e.itemwise or self.is_attached(e))]
        return max(map(_window_seconds, batching), default=0.0)

    def close(self) -> None:
        self._model_thread.shutdown()


def _fail(batch: Batch, feature: Feature, error: Exception) -> None:
    batch.writer.fail(feature, error)
    for row in batch.rows:
        row.pending.pop(feature.name, None)


def _window_seconds(engine: Engine) -> float:
    bytes_per_second = sum(
        feature.output.expected_frames("", 1.0) * np.prod(feature.output.frame_shape or ()) * 4
        for feature in engine.features
    )
    fitting = _WINDOW_BYTES / max(1.0, float(bytes_per_second)) // engine.batch_seconds
    return engine.batch_seconds * max(1, min(engine.features[0].resources.batches_per_window, fitting))
