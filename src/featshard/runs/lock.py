"""One run at a time for each output. The system drops a lock when its process dies, however it dies.

These are `fcntl` locks, which reach across hosts on GPFS, where `flock` does not. They belong to a process,
and end when it closes any descriptor of the file. So a process never opens a lock file that it holds.
"""

import errno
import fcntl
import os
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

from featshard.cache import upgrade
from featshard.errors import FeatshardError
from featshard.format.staging import STATE_FOLDER

_TAKEN = (errno.EACCES, errno.EAGAIN)
_held: dict[Path, int] = {}  # this process's locks, with their descriptors
_guard = threading.Lock()
os.register_at_fork(after_in_child=_held.clear)


def acquire(output: Path) -> None:
    path = _lock_path(output)
    path.parent.mkdir(parents=True, exist_ok=True)
    holder = f"process {os.getpid()} on {socket.gethostname()}"
    with _guard:
        if path in _held:
            raise _refusal(output, holder)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            if upgrade.is_locked_by_0_1(descriptor):
                raise BlockingIOError(errno.EAGAIN, "locked")
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in _TAKEN:
                os.close(descriptor)
                raise _refusal(output, path.read_text().strip()) from None
            warning = f"{output} cannot be locked ({error.strerror}); a second run would stop this one"
            print(f"warning: {warning}", file=sys.stderr)
        _held[path] = descriptor
    with suppress(OSError):  # the disk may be full
        os.ftruncate(descriptor, os.write(descriptor, f"{holder}\n".encode()))


def release(output: Path) -> None:
    with _guard:
        os.close(_held.pop(_lock_path(output)))


def is_held(output: Path) -> bool:
    with _guard:
        return _lock_path(output) in _held or is_locked(_lock_path(output))


def mark_as_in_use(descriptor: int) -> None:
    """Let other processes tell with `is_locked` that this one lives: a job does so with its log."""
    with suppress(OSError):
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def is_locked(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return error.errno in _TAKEN
    return False


def _lock_path(output: Path) -> Path:
    return output.resolve() / STATE_FOLDER / "lock"


def _refusal(output: Path, holder: str) -> FeatshardError:
    return FeatshardError(
        f"another run ({holder}) is writing to {output}, which is locked. "
        "Wait for it to end, stop it, or choose another `output`."
    )
