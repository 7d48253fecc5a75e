"""Asks the system to read audio files before they are decoded, so that decoding does not wait for a disk."""

import itertools
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from featshard.items import Item, audio_path, recordings_of

_MAX_FILE = 8 << 20  # bytes; a longer recording is often read only in part
_GROUP = 16  # neighbours, of which one is asked whether it is in memory already
_MAX_TOTAL = 512 << 20  # more could be evicted before its turn


@contextmanager
def prefetching(items: Iterable[Item], root: str) -> Iterator[None]:
    stopped = threading.Event()
    if hasattr(os, "posix_fadvise"):
        threading.Thread(target=_advise, args=(items, root, stopped), daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def _advise(items: Iterable[Item], root: str, stopped: threading.Event) -> None:
    left, total = iter(items), 0
    advised: set[tuple[str, int, int]] = set()
    while (group := list(itertools.islice(left, _GROUP))) and not stopped.is_set() and total <= _MAX_TOTAL:
        if all(_is_cached(*place) for place in _places(group[-1:], root)):
            continue
        for place in _places(group, root):
            if place not in advised:
                advised.add(place)
                total += _read_ahead(*place)


def _places(items: Iterable[Item], root: str) -> Iterator[tuple[str, int, int]]:
    found = (recording for item in items for recording in recordings_of(item) if not recording.is_command)
    return ((audio_path(recording, root), *_span(recording)) for recording in found)


def _is_cached(path: str, offset: int, size: int) -> bool:
    """Try its last byte, since planning reads headers. Network file systems decline, and so say no."""
    with suppress(OSError, ValueError, AttributeError):
        if size := min(size, os.stat(path).st_size):  # noqa: PTH116 - pipes have no size
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                return os.preadv(file.fileno(), [bytearray(1)], offset + size - 1, os.RWF_NOWAIT) == 1
    return False


def _read_ahead(path: str, offset: int, size: int) -> int:
    with suppress(OSError, ValueError):  # decoding reports what is wrong with a file
        if 0 < (size := min(size, os.stat(path).st_size)) <= _MAX_FILE:  # noqa: PTH116
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_WILLNEED)
            return size
    return 0


def _span(item: Item) -> tuple[int, int]:
    """Return the offset and the size of the bytes that hold an item, as far as they are known."""
    origin = item.origin
    if origin and origin.zipped:
        return origin.zipped.header, origin.zipped.packed_size
    return origin.member if origin and origin.member and not origin.gzipped else (0, sys.maxsize)
