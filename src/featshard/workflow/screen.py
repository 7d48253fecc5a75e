"""Chooses which of Snakemake's messages reach the screen. Its log file still gets all of them.

`featshard run` shows only its warnings and errors. Under `snakemake`, progress lines replace the text about
each job. A workflow that imports this one is left alone.
"""

import errno
import logging
import os
import sys
from collections.abc import Callable

from snakemake.logging import logger
from snakemake_interface_logger_plugins.common import LogEvent

from featshard.workflow.internals import Mode

_OF_A_JOB = (
    LogEvent.JOB_INFO,
    LogEvent.JOB_STARTED,
    LogEvent.JOB_FINISHED,
    LogEvent.JOB_ERROR,
    LogEvent.PROGRESS,
)
_CHATTER = (
    "Select jobs to execute",
    "Job ",
    "Trying to restart job",
    "Updating checkpoint dependencies",
    "SLURM run ID",
    "MinJobAge ",
    "Exception in run_job",
    "Cleaning up SLURM",
    # The plugin's guess always fails, on a fault in its `sacct` call. Slurm then takes the default account.
    "No SLURM account given",
    "No account was given",
    "Unable to guess SLURM account",
)
# The run's last words say the same, with the cause.
_OF_A_FAILURE = ("RuleException", "Exiting because a job", "At least one job did not", "Complete log")
_FULL = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT)]


class Screen:
    def __init__(self, mode: Mode, *, is_ours: bool) -> None:
        self._filters = not (mode.verbose or mode.is_imported)
        self.is_quiet = is_ours and self._filters
        self._is_dry_run = bool({"-n", "--dry-run", "--dryrun"} & set(sys.argv))
        self.make_room: Callable[[], None] = lambda: None  # called before each message
        self.full_disk: OSError | None = None  # what Snakemake met in its own files
        for handler in logger.handlers:
            if isinstance(handler, logging.StreamHandler) and not isinstance(handler, logging.FileHandler):
                handler.addFilter(self._lets_through)

    def say(self, text: str) -> None:
        self.make_room()
        print(text, file=sys.stderr, flush=True)

    def _lets_through(self, record: logging.LogRecord) -> bool:
        is_traceback_of_full_disk = self._note_full_disk(record)
        if self._filters and (is_traceback_of_full_disk or self._is_noise(record)):
            return False
        self.make_room()
        return True

    def _note_full_disk(self, record: logging.LogRecord) -> bool:
        cause = next((cause for cause in _FULL if cause in str(record.msg)), None)
        if cause is None or record.levelno < logging.ERROR:
            return False
        self.full_disk = OSError(errno.ENOSPC, cause, os.path.abspath(".snakemake"))  # noqa: PTH100
        return True

    def _is_noise(self, record: logging.LogRecord) -> bool:
        event, text = getattr(record, "event", None), str(record.msg)
        if event in _OF_A_JOB:
            return not (event == LogEvent.JOB_ERROR and "--show-failed-logs" in sys.argv)
        if event is None and text.startswith(_CHATTER):
            return True
        if record.levelno >= logging.WARNING and event != LogEvent.RUN_INFO:
            return any(words in text[:60] for words in _OF_A_FAILURE[: None if self.is_quiet else 1])
        if self._is_dry_run and event in (LogEvent.RUN_INFO, LogEvent.WORKFLOW_STARTED):
            return bool(event == LogEvent.WORKFLOW_STARTED)
        return self.is_quiet and not text.startswith("Nothing to be done")
