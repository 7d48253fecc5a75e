"""Keeps the last few results of a slow function, for threads that ask at the same time."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    def __init__(self, capacity: int, budget: int = 0, size_of: Callable[[T], int] = lambda value: 1) -> None:
        """It keeps `capacity` results, and older ones whose sizes add up to at most `budget`."""
        self._capacity, self._budget, self._size_of = capacity, budget, size_of
        self._forget()
        os.register_at_fork(after_in_child=self._forget)  # another thread may hold a lock, or a file's place

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._slots: dict[Hashable, tuple[threading.Lock, list[T]]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._slots

    def __bool__(self) -> bool:
        return bool(self._slots)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            known = self._slots.pop(key, None)
            making, value = self._slots[key] = known or (threading.Lock(), [])
            if not known:
                self._evict()
        with making:
            if not value:
                value.append(make())
        return value[0]

    def _evict(self) -> None:
        left = self._budget
        for key, (_, value) in list(self._slots.items())[-self._capacity - 1 :: -1]:
            if (size := self._size_of(value[0]) if value else 1) <= left:
                left -= size
            else:
                del self._slots[key]

    def drop(self, key: Hashable) -> None:
        with self._lock:
            self._slots.pop(key, None)
