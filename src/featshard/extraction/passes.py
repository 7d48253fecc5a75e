"""The engines of one job. Features of one model share one, and each is loaded when it is first needed."""

import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from featshard.cache.timing import Laps, Stopwatch
from featshard.features.building import extractor_of
from featshard.features.engine import Engine
from featshard.features.feature import Feature

_WINDOW_BYTES = 512 << 20  # of the arrays that one window of items gives


class Passes:
    def __init__(
        self,
        features: Sequence[Feature],
        on_gpu: Collection[str],
        threads: int,
        state: Path | None = None,
        stored: Collection[str] = (),
    ) -> None:
        """`features` may be computed, and so may their inputs. Those in `stored` should lie in tars."""
        # OpenMP keeps a team for each thread that calls it. With more teams than one, its threads
        # outnumber the cores, and sleep between operations.
        self._model_thread = ThreadPoolExecutor(1)
        self._loading, self._state = threading.Lock(), state
        self._failed: dict[str, Exception] = {}
        self._engine_of: dict[str, Engine] = {}
        self.engines: list[Engine] = []  # each after those whose arrays it reads
        ordered = {other.name: other for feature in features for other in reversed(list(feature.lineage()))}
        for name, feature in ordered.items():
            try:
                self._add(feature, "cuda" if name in on_gpu else "cpu", threads)
            except Exception as error:  # it is that feature's alone
                self._failed[name] = error
        self._expected = [e for e in self.engines if any(f.name not in stored for f in e.features)]
        if self.engines and self.all_itemwise:
            from threadpoolctl import threadpool_limits

            threadpool_limits(1, "blas")

    def _add(self, feature: Feature, device: str, threads: int) -> None:
        extractor = extractor_of(feature)
        extractor.state_folder = self._state
        engine = next(
            (e for e in self.engines if e.device == device and e.can_take(feature, extractor)), None
        )
        if engine:
            engine.take(feature, extractor)
        else:
            self.engines.append(engine := Engine(feature, device, threads, extractor, self._model_thread))
        self._engine_of[feature.name] = engine

    @property
    def all_itemwise(self) -> bool:
        return all(engine.itemwise for engine in self._expected)

    def forbid(self, name: str, error: Exception) -> None:
        self._failed[name] = error

    def can_compute(self, feature: Feature) -> bool:
        return feature.name in self._engine_of or feature.name in self._failed

    def loaded_engine(self, feature: Feature, clock: Stopwatch, laps: Laps) -> Engine:
        engine = self._engine_of.get(feature.name)
        if engine and not engine.loaded:
            laps.end("decoding")
            with self._loading:
                if not engine.loaded and feature.name not in self._failed:
                    self._load(engine, clock)
            laps.end(None)
        if engine is None or feature.name in self._failed:
            raise self._failed[feature.name]
        return engine

    def _load(self, engine: Engine, clock: Stopwatch) -> None:
        laps = Laps()
        try:
            engine.load()
        except Exception as error:
            self._failed |= {member.name: error for member in engine.features}
        laps.end("startup")
        clock.add(laps)

    def window_seconds(self) -> float:
        """Return how much audio to gather, so that batches can be sorted by length."""
        return max((_window_seconds(engine) for engine in self._expected if not engine.itemwise), default=0.0)

    def close(self) -> None:
        self._model_thread.shutdown()


def _window_seconds(engine: Engine) -> float:
    bytes_per_second = sum(
        feature.output.expected_frames("", 1.0) * np.prod(feature.output.frame_shape or ()) * 4
        for feature in engine.features
    )
    fitting = _WINDOW_BYTES / max(1.0, float(bytes_per_second)) // engine.batch_seconds
    return engine.batch_seconds * max(1, min(engine.features[0].resources.batches_per_window, fitting))
