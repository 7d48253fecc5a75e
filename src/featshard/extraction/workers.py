"""Further processes of one job. Each takes whole shards, so that one interpreter's lock caps no job.

They are forked before anything is loaded, since CUDA and OpenMP do not survive a fork. They then sleep until
the first process has seen what a worker takes, and only as many wake as there are cores and memory for.
"""

import ctypes
import logging
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

_PR_SET_PDEATHSIG = 1
_NEXT = "next"
# From what it is woken with, and the shards that it may take, to what it has to report.
Work = Callable[[Any, Iterator[int]], Any]
log = logging.getLogger("featshard")


class Workers:
    def __init__(self, shards: Iterable[int], further: int, work: Work) -> None:
        self._left, self._lock = deque(shards), threading.Lock()
        self._asleep: list[tuple[Any, Connection]] = []
        self._servers: list[threading.Thread] = []
        self._busy: set[int] = set()  # the processes that have taken a shard
        self._reports: list[Any] = []
        self._is_ending = False
        for _ in range(further):
            ours, theirs = multiprocessing.Pipe()
            child = multiprocessing.get_context("fork").Process(
                target=_child, args=(theirs, work, os.getpid())
            )
            try:
                child.start()
            except OSError:  # a limit on processes or memory
                break
            theirs.close()
            self._asleep.append((child, ours))
        self._children = [child for child, _ in self._asleep]

    def shards(self) -> Iterator[int]:
        """Yield those that no other process has taken."""
        return iter(lambda: self._take(os.getpid()), None)

    def wake(self, count: int, message: Any) -> int:
        """Start up to `count` workers, dismiss the others, and return how many were started."""
        count = min(count, len(self._left))
        for child, connection in self._asleep[:count]:
            self._servers.append(
                threading.Thread(target=self._serve, args=(child, connection, message), daemon=True)
            )
            self._servers[-1].start()
        for child, _ in self._asleep[count:]:
            child.kill()
        self._asleep = []
        return len(self._servers)

    def join(self) -> list[Any]:
        """Call it once no shard is left. Return the reports of the workers that took any."""
        for child in self._children:
            if child.pid not in self._busy:  # it is still loading
                child.kill()
        for server in self._servers:
            server.join()
        return self._reports

    def close(self) -> None:
        self._is_ending = True
        for child in self._children:
            child.kill()
            child.join()

    def _take(self, pid: int) -> int | None:
        with self._lock:
            if not self._left:
                return None
            self._busy.add(pid)
            return self._left.popleft()

    def _serve(self, child: Any, connection: Connection, message: Any) -> None:
        try:
            connection.send(message)
            while (said := connection.recv()) == _NEXT:
                connection.send(self._take(child.pid))
            self._reports.append(said)
        except (EOFError, OSError):
            child.join()
            if child.pid in self._busy and not self._is_ending:  # the job ends as it would in one process
                code = child.exitcode or 1
                if code < 0:
                    os.kill(os.getpid(), -code)
                    threading.Event().wait(5)  # for the signal's handler
                os._exit(abs(code))


def _child(connection: Connection, work: Work, parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # no worker outlives its job
    if os.getppid() != parent:
        return
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)

    def next_shard() -> int | None:
        connection.send(_NEXT)
        shard: int | None = connection.recv()
        return shard

    with suppress(EOFError):
        message = connection.recv()
        try:
            connection.send(work(message, iter(next_shard, None)))
        except Exception as error:
            log.error("%s", error)
            log.debug("a worker failed", exc_info=True)
            os._exit(1)
