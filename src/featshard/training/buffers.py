"""Memory for batches that is used again: touching fresh pages costs more than reading into them.

In a virtual machine whose host takes idle pages back, it costs ten times as much. So one epoch leaves its
buffers to the next, of any loader. Meanwhile the system may take them away, if it runs short.
"""

import math
import mmap
import os
import weakref
from contextlib import suppress

import numpy as np

_HUGE_PAGE = 2 << 20
_SMALLEST = 1 << 20  # malloc reuses smaller blocks by itself
_spare: list["BufferPool"] = []  # at most one
os.register_at_fork(after_in_child=_spare.clear)  # a child would have to copy each page


class _Block:
    def __init__(self, pages: int) -> None:
        self.pages = pages
        # One more, to start on a huge page. What is never touched takes no memory.
        self._mapping = mmap.mmap(-1, (pages + 1) * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        self.advise("MADV_HUGEPAGE")
        start = -np.frombuffer(self._mapping, np.uint8).ctypes.data % _HUGE_PAGE
        self.data = memoryview(self._mapping)[start:]

    def advise(self, advice: str) -> None:
        with suppress(AttributeError, OSError):  # not every system has it
            self._mapping.madvise(getattr(mmap, advice))


class BufferPool:
    """It serves one epoch at a time. A block comes back when the last array or tensor on it is gone."""

    def __init__(self) -> None:
        self._free: dict[int, list[_Block]] = {}  # by their size in huge pages

    @classmethod
    def for_epoch(cls) -> "BufferPool":
        with suppress(IndexError):
            return _spare.pop()
        return cls()

    def hand_on(self) -> None:
        for blocks in list(self._free.values()):
            for block in blocks:
                block.advise("MADV_FREE")
        _spare[:] = [self]

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST:
            return np.empty(shape, dtype)
        block = self._take(-(-size // _HUGE_PAGE))
        # Through a memoryview, so that NumPy gives views this array as their base, and not the block.
        array = np.frombuffer(block.data[:size], dtype)
        weakref.finalize(array, _give_back, weakref.ref(self), block).atexit = False
        return array.reshape(shape)

    def _take(self, pages: int) -> _Block:
        for enough in range(pages, 2 * pages + 1):
            if self._free.get(enough):
                return self._free[enough].pop()
        return _Block(pages)

    def add(self, block: _Block) -> None:
        self._free.setdefault(block.pages, []).append(block)


def _give_back(owner: "weakref.ref[BufferPool]", block: _Block) -> None:
    if (memory := owner()) is not None:
        memory.add(block)
