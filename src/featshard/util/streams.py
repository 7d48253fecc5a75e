"""Generators that work ahead in threads, keep the order, and hold little in memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
Stream = Generator[T, None, None]


class InlineExecutor(Executor):
    """Runs each call at once. With one core, a second thread would only contend for the GIL."""

    def submit(self, function: Callable[..., R], /, *arguments: Any, **named: Any) -> Future[R]:
        future: Future[R] = Future()
        try:
            future.set_result(function(*arguments, **named))
        except Exception as error:
            future.set_exception(error)
        return future


class Pool(Executor):
    """Threads whose number can be raised while they work."""

    def __init__(self, threads: int) -> None:
        self._executors: list[Executor] = []
        self.threads = 0
        self.grow(threads)

    def grow(self, threads: int) -> None:
        if threads > self.threads:
            self._executors.append(ThreadPoolExecutor(threads) if threads > 1 else InlineExecutor())
            self.threads = threads

    def submit(self, function: Callable[..., R], /, *arguments: Any, **named: Any) -> Future[R]:
        return self._executors[-1].submit(function, *arguments, **named)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for executor in self._executors:
            executor.shutdown(wait, cancel_futures=cancel_futures)


def ordered_map(
    executor: Executor, function: Callable[[T], R], inputs: Iterable[T], ahead: Callable[[], int]
) -> Stream[R]:
    """Yield results in order, with up to `ahead()` further calls under way."""
    running: deque[Future[R]] = deque()
    try:
        for value in inputs:
            running.append(executor.submit(function, value))
            while len(running) > ahead():
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        for future in running:
            future.cancel()


def parallel_map(function: Callable[[T], R], inputs: Iterable[T], threads: int) -> Stream[R]:
    with ThreadPoolExecutor(threads) as pool:
        yield from ordered_map(pool, function, inputs, lambda: 2 * threads)


def ahead(stream: Stream[T]) -> Stream[T]:
    """Make the next value in another thread while the caller uses this one."""
    with closing(stream), ThreadPoolExecutor(1) as pool:
        upcoming = pool.submit(next, stream, None)
        while (value := upcoming.result()) is not None:
            upcoming = pool.submit(next, stream, None)
            yield value
