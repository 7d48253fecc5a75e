"""Tunes the interpreter and the allocator, in the processes that featshard owns."""

import ctypes
import gc
import sys
import time
from contextlib import suppress
from os import sysconf
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def begin_start_up() -> None:
    """Pause the garbage collector: it finds nothing among imports, and takes a quarter of their time."""
    gc.disable()


def end_start_up() -> None:
    """Collect again, but pass over all that was loaded so far."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()


def prepare_to_exit() -> None:
    """Spare the collections at exit, unless Triton is loaded: it would print pages about leaks."""
    if "triton" in sys.modules:
        gc.unfreeze()
    else:
        gc.freeze()


def keep_freed_memory() -> None:
    """Stop glibc from returning each large array to the system, only to fault it in for the next item."""
    with suppress(AttributeError, OSError):  # other C libraries
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)  # threads' own arenas are trimmed whatever the threshold
        if not mallopt(_M_MMAP_THRESHOLD, 256 << 20):
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that older releases take
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def age() -> float:
    """Return the seconds since this process started; 0 where the system does not say."""
    try:
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    except OSError:
        return 0.0
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / sysconf("SC_CLK_TCK")


def kill_workers() -> None:
    """End the processes that `multiprocessing` has started here, and wait until they can write no more."""
    if multiprocessing := sys.modules.get("multiprocessing"):
        for child in multiprocessing.active_children():
            child.kill()
            child.join()
