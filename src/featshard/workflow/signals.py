"""Makes SIGTERM and SIGHUP stop a run as Ctrl-C does.

Left to itself, Snakemake dies of SIGHUP with its jobs still queued, and waits for them all after SIGTERM.
"""

import os
import signal
import threading
import time
from contextlib import suppress

import psutil

_ECHO_SECONDS = 5  # a closing terminal sends its signal twice, and the second must not break off the first
_SCRIPTS = ".snakemake/scripts/"


class Stop:
    def __init__(self) -> None:
        self._asked_at: float | None = None

    @property
    def was_asked(self) -> bool:
        return self._asked_at is not None

    def listen(self) -> None:
        if threading.current_thread() is not threading.main_thread():  # Snakemake's API, in a thread
            return
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._interrupt)

    def _interrupt(self, number: int, frame: object) -> None:
        if self._asked_at is not None and time.monotonic() - self._asked_at < _ECHO_SECONDS:
            return
        self._asked_at = time.monotonic()
        if number == signal.SIGHUP:
            _drop_lost_terminal()
        _end_local_jobs()
        raise KeyboardInterrupt


STOP = Stop()


def _end_local_jobs() -> None:
    """End the scripts that this process has started, and those that it is just starting."""

    def sweep() -> None:
        while True:
            for child in psutil.Process().children():
                with suppress(psutil.Error):
                    if any(_SCRIPTS in word for word in child.cmdline()):
                        for process in (*child.children(recursive=True), child):
                            process.terminate()
            time.sleep(0.5)

    threading.Thread(target=sweep, daemon=True).start()


def _drop_lost_terminal() -> None:
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
