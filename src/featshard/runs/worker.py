"""One job of a run: makes its tars, and notes how each ended."""

import errno
import logging
import os
import socket
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from featshard.cache import contents
from featshard.cache.history import STATE_FOLDER, Note
from featshard.cache.timing import Stopwatch
from featshard.errors import FeatshardError, explain, plural
from featshard.extraction import job
from featshard.extraction.compare import Confirmed
from featshard.extraction.job import Order
from featshard.extraction.passes import Passes
from featshard.extraction.sink import BadItems, Validated
from featshard.extraction.work import MustCompute, ShardWork
from featshard.features.feature import Feature
from featshard.runs import process
from featshard.runs.device_busy import DeviceBusy
from featshard.runs.orders import Job, Orders, Run
from featshard.util import units

_PROGRESS_SECONDS = 2
log = logging.getLogger("featshard")


class Worker:
    def __init__(
        self, run: Run, source: str, orders: Job, threads: int, log_file: Path | None = None
    ) -> None:
        self._run, self._source, self._job, self._threads = run, source, orders, threads
        self._log_file = str(log_file.resolve()) if log_file else ""
        self._features = run.orders.lineage(orders.features)
        self._notes: dict[tuple[int, str], Note] = {}
        self._warnings = _Warnings()
        self._succeeded = True

    def make_tars(self, age: float = 0.0) -> bool:
        """Return whether all are made. One that fails does not stop the others."""
        log.debug("%s on %s, with %s", self._job.rule, socket.gethostname(), plural(self._threads, "thread"))
        started = time.perf_counter() - age
        log.addHandler(self._warnings)
        try:
            for orders in list(self._rounds()):
                self._make(orders, time.perf_counter() - started)
                started = time.perf_counter()
        finally:
            log.removeHandler(self._warnings)
        return self._succeeded

    def _rounds(self) -> Iterator[dict[int, list[Order]]]:
        """Yield what is left to do. After a kill, each feature runs alone: one of them may have caused it."""
        left: dict[int, list[Order]] = {}
        was_killed = False
        for number, orders in self._job.shards.items():
            for order in orders:
                earlier = self._run.read_note(self._source, order.feature, number)
                if earlier and earlier.final:
                    log.error("%s failed, and is not tried again:\n%s", self._label(earlier), earlier.cause)
                    self._succeeded = False
                elif not (earlier and earlier.state == "done"):
                    left.setdefault(number, []).append(order)
                    was_killed |= earlier is not None and earlier.state == "started"
        if not was_killed:
            yield from [left] if left else []
            return
        for name in sorted(self._job.features, key=lambda name: ":" in self._features[name].common.extractor):
            yield {
                number: [order for order in orders if order.feature == name]
                for number, orders in left.items()
            }

    def _make(self, orders: Mapping[int, Sequence[Order]], age: float) -> None:
        began, names = (
            time.perf_counter(),
            {order.feature: None for tars in orders.values() for order in tars},
        )
        computable = [self._features[name] for name in names] if self._job.rule.startswith("extract") else []
        with ExitStack() as exits:
            gpu, problem = find_gpu() if self._job.rule == "extract_gpu" else (None, None)
            on_gpu, state = (
                self._run.orders.on_gpu if gpu else (),
                Path(self._run.orders.output, STATE_FOLDER),
            )
            passes = exits.enter_context(
                closing(Passes(computable, on_gpu, self._threads, state, self._job.needs.stored))
            )
            if problem:
                do_without_gpu(passes, self._run.orders, self._job.features, problem)
            age += time.perf_counter() - began
            clock = (
                Stopwatch(age, exits.enter_context(closing(DeviceBusy(gpu))).seconds)
                if gpu
                else Stopwatch(age)
            )
            target = self._run.target(self._source)
            job.Job(target, self._features, self._run.folder, passes, self).run(orders, self._threads, clock)

    def began(self, shard: int, feature: str) -> None:
        note = self._notes[shard, feature] = Note(self._source, feature, shard, "started", self._log_file)
        note.times = (time.time(), time.time())
        self._run.note(note)

    def progressed(self, shard: ShardWork, items: int, seconds: float) -> None:
        process.end_start_up()  # the model is loaded by now
        for name in shard.sinks:
            note = self._notes[shard.number, name]
            note.progress = (note.progress[0] + items, note.progress[1] + seconds)
            if time.time() - note.times[1] >= _PROGRESS_SECONDS:
                note.times = (note.times[0], time.time())
                with suppress(OSError):  # the tar's own writes report a full disk
                    self._run.note(note)

    def confirmed(self, shard: int, feature: str, outcome: Confirmed) -> None:
        if outcome.contents:
            contents.note(self._run.folder, outcome.tar, outcome.contents)
        note = self._notes[shard, feature]
        note.state, note.identity, note.confirmed = "done", outcome.tar.summary.identity, outcome.stamps
        self._run.note(note)
        log.info("%s: its audio is the same", self._label(note))

    def ended(self, shard: int, feature: str, outcome: Validated | Exception) -> None:
        if not self._run.folder.exists():
            raise FeatshardError("a later run has taken over this output, so this job stops.")
        note = self._notes.setdefault((shard, feature), Note(self._source, feature, shard, "started"))
        note.times, note.warnings = (note.times[0], time.time()), list(self._warnings.said)
        if isinstance(outcome, MustCompute) and self._job.rule == "compare":
            note.state, note.progress = "different", (0, 0.0)
            self._run.note(note)
            log.info("%s: its audio is another, so it is extracted", self._label(note))
            return
        try:
            if isinstance(outcome, Validated):
                self._run.note_done(note, outcome)
                log.info("%s: written and validated (%s)", self._label(note), _contents(outcome, note))
                return
        except OSError as error:
            outcome = error
        assert isinstance(outcome, Exception)
        self._fail(note, outcome)

    def stopped(self) -> None:
        """Note that the job is ending before its tars are made."""
        for note in list(self._notes.values()):
            if note.state == "started":
                note.state, note.cause = (
                    "failed",
                    "  the job was stopped: cancelled, preempted or out of time.",
                )
                with suppress(OSError):
                    self._run.note(note)

    def _fail(self, note: Note, error: Exception) -> None:
        note.state, self._succeeded = "failed", False
        if isinstance(error, BadItems):
            note.cause, note.items, note.final = str(error), error.items, True
        elif _is_lack_of_memory(error):  # by these words, a retry on Slurm asks for more
            log.debug("%s", "".join(traceback.format_exception(error)))
            note.cause = "  the job ran out of memory. Give it more, or lower `batch_seconds`."
        elif isinstance(error, FeatshardError | OSError):
            note.cause = f"  {explain(error)}"
        else:
            log.debug("%s", "".join(traceback.format_exception(error)))
            note.cause = f"  {type(error).__name__}: {error} (the log has the traceback)"
        with suppress(OSError):  # the disk may be full
            self._run.note(note)
        log.error("%s failed:\n%s", self._label(note), note.cause)

    def _label(self, note: Note) -> str:
        return f"{self._source}/{note.feature}/{note.shard:06d}"


class _Warnings(logging.Handler):
    """Gathers a job's warnings for its notes. The run shows each once, at its end."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.said: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            self.said[record.getMessage()] = None


def _is_lack_of_memory(error: BaseException | None) -> bool:
    """Look at the errors behind it too: an extractor's own, and a model's while it loads, come wrapped."""
    if error is None:
        return False
    is_refused = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
    return is_refused or "DefaultCPUAllocator" in str(error) or _is_lack_of_memory(error.__context__)


def _contents(tar: Validated, note: Note) -> str:
    summary = tar.summary
    skipped = f", {summary.skipped} skipped" if summary.skipped else ""
    seconds = note.times[1] - note.times[0]
    return f"{plural(summary.items, 'item')}{skipped}, {units.size(summary.size)}, {seconds:.1f} s"


def do_without_gpu(passes: Passes, orders: Orders, names: list[str], problem: str) -> None:
    for name, feature in orders.lineage(names).items():
        if name in orders.on_gpu and (error := lacking_gpu(feature, problem)):
            passes.forbid(name, error)


def lacking_gpu(feature: Feature, problem: str) -> FeatshardError | None:
    """Return the error for a feature that must have a GPU. Any other runs on CPU, with a warning."""
    if feature.common.device == "cuda":
        return FeatshardError(f"{problem}. Check the driver and PyTorch's CUDA build, or set `device: cpu`.")
    log.warning("%s, so it ran on CPU. `device: cuda` makes this an error.", problem)
    return None


def find_gpu() -> tuple[str | None, str | None]:
    """Return the UUID of the job's GPU, or else why it has none."""
    log.debug("CUDA_VISIBLE_DEVICES=%s", os.environ.get("CUDA_VISIBLE_DEVICES"))
    from featshard.extractors.neural.runtime import torch

    if torch.cuda.is_available():
        return f"GPU-{torch.cuda.get_device_properties(0).uuid}", None
    return (
        None,
        f"the job was given a GPU, but PyTorch {torch.__version__} on {socket.gethostname()} finds none",
    )
