"""Where a job's time goes, and what would help."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

STAGES = ("startup", "decoding", "model", "writing", "waiting")
_ADVICE = {
    "startup": "set `shards_per_job: auto`, so that one start serves several tars",
    "decoding": "give the jobs more threads, or run more jobs at once",
    "writing": "store fewer bytes (`dtype: float16`, fewer `layers`), or use a faster disk",
    "model": "run more jobs at once; for a model, use a GPU, `precision: float16` or earlier `layers`",
    "launching": "the GPU waits for the thread that feeds it; raise `batch_seconds`",
}
_ONE_SHARD = "nothing to change, as one shard needs one start"


class Timing(msgspec.Struct, array_like=True):
    """Seconds spent on one tar. The stages overlap, so they add up to more than `wall`.

    What the features of a job share is divided among them.
    """

    recipe: str = ""
    audio: float = 0.0  # that was computed
    wall: float = 0.0
    startup: float = 0.0
    decoding: float = 0.0  # per thread
    model: float = 0.0  # on the host
    writing: float = 0.0  # with validation
    waiting: float = 0.0  # of a model, for its input
    device: float | None = None  # that a GPU was busy, by its own count


class Stopwatch:
    """Gathers the seconds of all threads of a job."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seconds: Counter[str] = Counter()
        self._lap_start, self._device_before = time.perf_counter(), 0.0
        self.device_seconds: Callable[[], float | None] = lambda: None  # a GPU's busy time so far
        self.processes = 1  # of the job. Each counts its share, so that all add up to the job's own time.

    def start(self, start_up: float = 0.0) -> None:
        """Begin the first lap. All that came before counts as `start_up` seconds."""
        self._seconds, self._lap_start = Counter({"startup": start_up}), time.perf_counter() - start_up
        self._device_before = self.device_seconds() or 0.0

    def add(self, laps: "Laps", threads: int = 1) -> None:
        """Take over the times of one of `threads` threads that work side by side."""
        with self._lock:
            self._seconds.update({stage: spent / threads for stage, spent in laps.seconds.items()})

    def take(self, names: Sequence[str]) -> dict[str, Timing]:
        """Return each feature's share of the time since the last call."""
        with self._lock:
            seconds, self._seconds, now = self._seconds, Counter(), time.perf_counter()
            wall, self._lap_start = (now - self._lap_start) / self.processes, now
            busy = self.device_seconds()
            device = None if busy is None else (busy - self._device_before) / len(names) / self.processes
            self._device_before = busy or 0.0
        seconds = Counter({stage: spent / self.processes for stage, spent in seconds.items()})
        models = sum(seconds[f"model {name}"] for name in names)
        # An input that gets no tar here counts for those that do.
        seconds["model"] = (
            sum(spent for stage, spent in seconds.items() if stage.startswith("model")) - models
        )
        shared = {stage: seconds[stage] / len(names) for stage in STAGES}
        return {
            name: Timing(
                wall=max(0.0, wall - models) / len(names) + min(wall, seconds[f"model {name}"]),
                device=device,
                **shared | {"model": shared["model"] + seconds[f"model {name}"]},  # type: ignore[arg-type]
            )
            for name in names
        }


class Laps:
    """One thread's seconds by stage."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._last = time.perf_counter()

    def end(self, *stages: str) -> None:
        """Divide the time since the last call among the stages. With none, it is not counted."""
        now = time.perf_counter()
        for stage in stages:
            self.seconds[stage] = self.seconds.get(stage, 0.0) + (now - self._last) / len(stages)
        self._last = now


def summarise(timings: Iterable[Timing]) -> dict[str, Any] | None:
    computed = [timing for timing in timings if timing.audio]
    if not computed:
        return None
    seconds = {stage: round(sum(getattr(timing, stage) for timing in computed), 3) for stage in STAGES}
    wall = sum(timing.wall for timing in computed)
    costs = {stage: seconds[stage] for stage in ("startup", "decoding", "model", "writing")}
    busy = None
    if all(timing.device is not None for timing in computed):
        # The host's time in the model is no measure of the device. Its idle time goes to the slowest stage.
        busy = sum(timing.device or 0 for timing in computed)
        host = {"decoding": max(costs["decoding"], seconds["waiting"]), "writing": costs["writing"]}
        host["launching"] = costs["model"] - busy
        idle = wall - costs["startup"] - busy
        costs = {"startup": costs["startup"], "model": busy, max(host, key=host.__getitem__): idle}
    bottleneck = max(costs, key=costs.__getitem__)
    return {
        "seconds": seconds,
        "speed": sum(timing.audio for timing in computed) / wall,
        "device_busy": None if busy is None else min(1.0, busy / wall),
        "bottleneck": bottleneck,
        "advice": _ADVICE[bottleneck] if bottleneck != "startup" or len(computed) > 1 else _ONE_SHARD,
    }
