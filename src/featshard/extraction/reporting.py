"""Tells the run how each tar of a job is doing, through status files in the run's folder."""

import errno
import logging
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from featshard.cache import history
from featshard.cache.history import TarStatus
from featshard.cache.target import Target
from featshard.errors import FeatshardError, explain, plural
from featshard.extraction.spec import JobSpec
from featshard.extraction.writer import BadItems, ShardWriter, Validated
from featshard.format.tar import Tar
from featshard.util import process, units

_PROGRESS_SECONDS = 2
log = logging.getLogger("featshard")


class Reporter:
    def __init__(self, job: JobSpec, target: Target, log_file: str) -> None:
        self.under_way: Callable[[], None] | None = None  # called once, when the first batch is written
        self._job, self._target, self._log_file = job, target, log_file
        self._statuses: dict[tuple[int, str], TarStatus] = {}
        self._warnings = _Warnings()
        self.failed: dict[tuple[int, str], bool] = {}  # by shard and feature: whether memory was lacking

    @contextmanager
    def gathering_warnings(self) -> Iterator["Reporter"]:
        log.addHandler(self._warnings)
        try:
            yield self
        finally:
            log.removeHandler(self._warnings)

    def began(self, shard: int, feature: str) -> None:
        status = TarStatus(self._target.source, feature, shard, "started", self._log_file)
        status.times = (time.time(), time.time())
        self._statuses[shard, feature] = status
        self._write(status)

    def progressed(self, writer: ShardWriter, items: int, seconds: float) -> None:
        process.end_start_up()  # the model is loaded by now
        if under_way := self.under_way:
            self.under_way = None
            under_way()
        for name in writer.tars:
            status = self._statuses[writer.number, name]
            status.progress = (status.progress[0] + items, status.progress[1] + seconds)
            if time.time() - status.times[1] >= _PROGRESS_SECONDS:
                status.times = (status.times[0], time.time())
                with suppress(OSError):  # the tar's own writes report a full disk
                    self._write(status)

    def confirmed(self, shard: int, feature: str, tar: Tar, stamps: str) -> None:
        status = self._statuses[shard, feature]
        status.state, status.identity, status.confirmed = "done", tar.summary.identity, stamps
        self._write(status)
        log.info("%s: its audio is the same", status.label)

    def ended(self, shard: int, feature: str, outcome: Validated | Exception) -> None:
        if not self._target.run_folder.exists():
            raise FeatshardError("a later run has taken over this output, so this job stops.")
        status = self._statuses.get((shard, feature)) or TarStatus(
            self._target.source, feature, shard, "started"
        )
        status.times, status.warnings = (status.times[0], time.time()), list(self._warnings.said)
        try:
            if isinstance(outcome, Validated):
                self._write(done(status, outcome))
                log.info("%s: written and validated (%s)", status.label, _contents(outcome, status))
            elif self._job.rule == "compare":  # whatever else is wrong, the job that extracts it says so
                status.state, status.progress = "different", (0, 0.0)
                self._write(status)
                log.info("%s: its audio is another, so it is extracted", status.label)
            else:
                self._fail(status, outcome)
        except OSError as error:
            self._fail(status, error)

    def stopped(self) -> None:
        """Record that the job is ending before its tars are made, those of its other processes too."""
        for shard, tars in self._job.shards.items():
            for tar in tars:
                status = history.read_status(self._target.run_folder, self._target.source, tar.feature, shard)
                if status and status.state == "started":
                    status.state, status.cause = (
                        "failed",
                        "  the job was stopped: cancelled, preempted or out of time.",
                    )
                    with suppress(OSError):
                        self._write(status)

    def _fail(self, status: TarStatus, error: Exception) -> None:
        status.state, self.failed[status.shard, status.feature] = "failed", _is_lack_of_memory(error)
        log.debug("%s", "".join(traceback.format_exception(error)))
        if isinstance(error, BadItems):
            status.cause, status.items, status.final = str(error), error.items, True
        elif _is_lack_of_host_memory(error):  # by these words, a retry on Slurm asks for more
            status.cause = "  the job ran out of memory. Give it more, or lower `batch_seconds`."
        elif isinstance(error, FeatshardError | OSError):
            status.cause = f"  {explain(error)}"
        else:
            status.cause = f"  {type(error).__name__}: {error} (the log has the traceback)"
        try:
            self._write(status)
        except OSError as full:  # the last status would say that the job was killed
            folder = self._target.run_folder
            history.status_path(folder, status.source, status.feature, status.shard).unlink(missing_ok=True)
            if full.errno in (errno.ENOSPC, errno.EDQUOT):
                with suppress(OSError):
                    history.full_disk_mark(folder).touch()
        log.error("%s failed:\n%s", status.label, status.cause)

    def _write(self, status: TarStatus) -> None:
        history.write_status(self._target.run_folder, status)


def done(status: TarStatus, tar: Validated) -> TarStatus:
    status.state, status.timing = "done", tar.timing if tar.timing and tar.timing.audio else status.timing
    status.identity, status.modified = tar.summary.identity, tar.modified
    return status


class _Warnings(logging.Handler):
    """Gathers a job's warnings for its status files. The run shows each once, at its end."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.said: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            self.said[record.getMessage()] = None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An extractor's own errors, and a model's while it loads, come wrapped."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _is_lack_of_host_memory(error: Exception) -> bool:
    return any(
        isinstance(cause, MemoryError)
        or getattr(cause, "errno", None) == errno.ENOMEM
        or "DefaultCPUAllocator" in str(cause)
        for cause in _causes(error)
    )


def _is_lack_of_memory(error: Exception) -> bool:
    on_gpu = getattr(sys.modules.get("torch"), "OutOfMemoryError", ())
    return _is_lack_of_host_memory(error) or any(isinstance(cause, on_gpu) for cause in _causes(error))


def _contents(tar: Validated, status: TarStatus) -> str:
    summary = tar.summary
    skipped = f", {summary.skipped} skipped" if summary.skipped else ""
    seconds = status.times[1] - status.times[0]
    return f"{plural(summary.items, 'item')}{skipped}, {units.size(summary.size)}, {seconds:.1f} s"
