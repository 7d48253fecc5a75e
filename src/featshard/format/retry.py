"""Which failures of a request are worth another try, and how long to wait for it."""

import concurrent.futures.thread  # noqa: F401 - its exit hook must be registered before ours, to run after it
import errno
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from featshard.errors import FeatshardError
from featshard.util.extras import optional
from featshard.util.units import span

LIMIT_VARIABLE = "FEATSHARD_RETRY_SECONDS"
_LIMIT_SECONDS = 600
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 20.0  # seconds; it is random, and doubles with each try on average
_TRIES_FOR_A_NEW_SERVER = 8  # one that has never answered is more likely mistyped than down
_WARN_AFTER_SECONDS, _WARN_EVERY_SECONDS = 10, 60
_POLL_SECONDS = 0.2
_TRANSIENT_STATUSES = {408, 425, 429, *range(500, 600)} - {501, 505, 507}
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
T = TypeVar("T")
_next_warning = 0.0

# Python waits for a pool's threads before it runs `atexit`, so a pause would hold up Ctrl-C for minutes.
_exiting: list[bool] = []
getattr(threading, "_register_atexit", lambda *_: None)(_exiting.append, True)


class GaveUp(Exception):
    def __init__(self, error: Exception, tries: int, seconds: float) -> None:
        self.error, self.tries, self.seconds = error, tries, seconds


def with_retries(request: Callable[[], T], describe: Callable[[Exception], str], is_new_server: bool) -> T:
    """Return `request()`, or raise GaveUp. `describe` words a failure for the warning about a long wait."""
    tenacity, limit = optional("tenacity", "remote", "a store behind a URL"), _limit()
    backoff = tenacity.wait_random_exponential(2 * _FIRST_PAUSE, _LONGEST_PAUSE)

    def pause(state: Any) -> float:
        asked = retry_after(state.outcome.exception())
        return float(min(asked + backoff(state), max(0, limit - state.seconds_since_start)))

    def must_stop(state: Any) -> bool:
        is_silent = is_new_server and status_of(state.outcome.exception()) is None
        return state.seconds_since_start >= limit or (
            is_silent and state.attempt_number >= _TRIES_FOR_A_NEW_SERVER
        )

    def warn(state: Any) -> None:
        if state.seconds_since_start + state.next_action.sleep > _WARN_AFTER_SECONDS:
            _warn_now_and_then(
                f"{describe(state.outcome.exception())}. Trying again for up to {span(limit)}."
            )

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        wait=pause,
        stop=must_stop,
        before_sleep=warn,
        sleep=lambda seconds: _wait(Future(), seconds),
        reraise=True,
    )
    started = time.monotonic()
    try:
        return retrying(request)
    except Exception as error:  # each client has its own kinds
        raise GaveUp(error, retrying.statistics["attempt_number"], time.monotonic() - started) from None


def _warn_now_and_then(text: str) -> None:
    """Many threads meet one outage, each of them many times."""
    global _next_warning
    if time.monotonic() >= _next_warning:
        _next_warning = time.monotonic() + _WARN_EVERY_SECONDS
        logging.getLogger("featshard").warning(text)


def _limit() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or str(_LIMIT_SECONDS)
    with suppress(ValueError):
        if (seconds := float(text)) >= 0:
            return seconds
    raise FeatshardError(f"{LIMIT_VARIABLE} is {text!r}. Set it to a number of seconds, such as 600.")


def with_deadline(request: Callable[[], T], seconds: float) -> T:
    """Return `request()`, or abandon it to its thread. Many clients have no timeout of their own."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(request())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="featshard-request", daemon=True).start()
    if not _wait(result, seconds):
        raise TimeoutError
    return result.result()


def _wait(result: Future[Any], seconds: float) -> bool:
    end = time.monotonic() + seconds
    while not result.done() and (left := end - time.monotonic()) > 0:
        wait([result], min(left, _POLL_SECONDS))
        if _exiting and threading.current_thread() is not threading.main_thread():
            raise CancelledError
    return result.done()


def cause_of(error: BaseException) -> BaseException:
    """Over HTTP, fsspec reports any failure to get a file's size as a missing file."""
    inner = error.__cause__
    is_from_aiohttp = type(inner).__module__.startswith("aiohttp") or isinstance(inner, TimeoutError)
    return inner if inner and type(error) is FileNotFoundError and is_from_aiohttp else error


def _reply(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """Return the HTTP status and headers that a client noted, in this error or in the one behind it."""
    for each in (error, error.__cause__):
        if isinstance(response := getattr(each, "response", each), dict):  # botocore
            noted = response.get("ResponseMetadata", {})
            return noted.get("HTTPStatusCode"), noted.get("HTTPHeaders", {})
        for name in ("status", "status_code"):  # aiohttp; httpx and requests
            if isinstance(status := getattr(response, name, None), int):
                return status, getattr(response, "headers", None) or {}
    return None, {}


def status_of(error: BaseException) -> int | None:
    return _reply(error)[0]


def retry_after(error: BaseException) -> float:
    """Return the seconds that a `Retry-After` header asks for, as a number or as a date; else 0."""
    from email.utils import parsedate_to_datetime  # slow to import, and local stores never need it

    text = _reply(error)[1].get("retry-after", "").strip()
    with suppress(ValueError):
        return int(text) if text.isdigit() else max(0, parsedate_to_datetime(text).timestamp() - time.time())
    return 0


def is_missing(error: BaseException) -> bool:
    return isinstance(cause_of(error), FileNotFoundError | NotADirectoryError) or status_of(error) == 404


def is_transient(error: BaseException) -> bool:
    if status := status_of(error):
        return status in _TRANSIENT_STATUSES
    if isinstance(error, json.JSONDecodeError):  # a listing that was cut short
        return True
    if getattr(error, "errno", None) in NO_ROOM:
        return False
    permanent = (PermissionError, ValueError, TypeError, LookupError, ImportError, NotImplementedError)
    is_about_keys = "Credentials" in type(error).__name__
    is_ours = isinstance(error, FeatshardError | CancelledError) or not isinstance(error, Exception)
    return not (is_ours or is_about_keys or is_missing(error) or isinstance(cause_of(error), permanent))
