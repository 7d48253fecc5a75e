"""A store's folder behind an fsspec URL: ranged reads, retried, over connections of this process."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from featshard.errors import FeatshardError
from featshard.format import retry
from featshard.format.address import Address
from featshard.format.fetch import Buffer
from featshard.format.signed import SignedReads
from featshard.util import units
from featshard.util.extras import optional

_STALL_SECONDS = 20  # with no byte from an HTTP server; the clients of S3 and the hub have such a limit too
_DEADLINE_SECONDS, _SLOWEST_BYTES_PER_SECOND = 60, 50_000  # for a whole read, with any client
_PAST_THE_END = 416
_CHECK_SETTINGS = "Check the URL, `storage_options` and the credentials."
T = TypeVar("T")


class _Connection(NamedTuple):
    client: Any  # an fsspec file system
    root: str  # the client's path of the folder
    signed: SignedReads | None


class RemoteFolder:
    is_remote = True

    def __init__(self, address: Address, has_answered: bool = False) -> None:
        self._address, self.path = address, address.shown
        self._has_answered = has_answered
        # A forked worker keeps its parent's client: collecting it would close the parent's sockets.
        self._connections: dict[int, _Connection] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFolder, (self._address, self._has_answered)

    def __repr__(self) -> str:
        return f"<RemoteFolder {self.path}>"

    def open(self, name: str) -> "RemoteFile":
        return RemoteFile(self, name)

    def read(self, name: str) -> bytes:
        return self.request(name, _whole_file)

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        """Return these bytes; fewer only where the file ends."""
        _, root, signed = self._connection()
        with suppress(TimeoutError):
            path = self._address.join(root, name)
            if signed and (data := _timed(size, lambda: signed.read(path, offset, size))):
                return data
        return self.request(name, lambda client, path: self._range(client, path, offset, size))

    def _range(self, client: Any, path: str, offset: int, size: int) -> bytes:
        # Synchronous clients, such as the hub's, open a file for this, and would read megabytes ahead.
        options = {} if client.async_impl else {"cache_type": "none"}
        try:
            data = bytes(
                _timed(size, lambda: client.cat_file(path, start=offset, end=offset + size, **options))
            )
        except Exception as error:
            if retry.status_of(error) != _PAST_THE_END:
                raise
            data = b""
        if len(data) == size:
            return data
        client.invalidate_cache(path)
        total = _size(client, path)  # only it tells a file that ends here from a reply that was cut short
        if len(data) == total:
            if offset or total > size:
                warnings.warn(
                    f"the server of {self.path} ignores ranges, so each read fetches a whole file. "
                    "Use a server that answers Range requests.",
                    stacklevel=1,
                )
            return data[offset : offset + size]
        if total is not None and len(data) == min(size, max(0, total - offset)):
            return data
        raise ConnectionError("the server sent another number of bytes than was asked for")

    def request(self, name: str, call: Callable[[Any, str], T], action: str = "read") -> T:
        """Return `call(client, path of the file)`. Transient errors are retried."""
        client, root, _ = self._connection()
        path = self._address.join(root, name)
        try:
            result = retry.with_retries(
                lambda: call(client, path),
                lambda error: f"{self.path} cannot be {action} just now: {self._cause_text(error)}",
                is_new_server=not self._has_answered,
            )
        except retry.GaveUp as failure:
            explained = self._explained(failure, f"{self.path}/{name}".rstrip("/"), action)
        else:
            self._has_answered = True
            return result
        raise explained  # here it has no context, whose text could hold a secret

    def _connection(self) -> _Connection:
        if (found := self._connections.get(os.getpid())) is not None:
            return found
        fsspec = optional("fsspec", "remote", "a store behind a URL")
        try:
            client, root = fsspec.url_to_fs(
                self._address.url, **{"skip_instance_cache": True, **self._address.options}
            )
            _limit_stalls(client)
            return self._connections.setdefault(
                os.getpid(), _Connection(client, root, SignedReads.of(client))
            )
        except Exception as error:
            is_missing = isinstance(error, ImportError)
            way_out = "The `remote` extra covers S3 and HTTP." if is_missing else _CHECK_SETTINGS
            cause = self._address.scrub(str(error)).rstrip(".")
        raise FeatshardError(f"{self.path} cannot be opened: {cause}. {way_out}")

    def _cause_text(self, error: Exception) -> str:
        cause, status = retry.cause_of(error), retry.status_of(error)
        if isinstance(cause, TimeoutError):
            return "the server stopped answering"
        if status and (retry.is_transient(error) or hasattr(cause, "status")):  # aiohttp's text is the URL
            return f"HTTP status {status}"
        return self._address.scrub(str(cause) or type(cause).__name__).rstrip(".")

    def _explained(self, failure: retry.GaveUp, where: str, action: str) -> Exception:
        error, cause = failure.error, self._cause_text(failure.error)
        if retry.is_missing(error):
            return FileNotFoundError(2, "No such file", where)
        if isinstance(error, FeatshardError):
            return error
        if getattr(error, "errno", None) in retry.NO_ROOM:
            return FeatshardError(f"{where} could not be {action}: {cause}. Make room, and try again.")
        if retry.is_transient(error):
            return FeatshardError(
                f"{where} could not be {action} in {failure.tries} tries over {units.span(failure.seconds)}: "
                f"{cause}. Check the URL, the server and the network. "
                f"{retry.LIMIT_VARIABLE} sets how long to try."
            )
        if isinstance(error, PermissionError) or retry.status_of(error) in (401, 403):
            return FeatshardError(
                f"{where} may not be {action}: {cause}. Check the credentials, in `storage_options` or in "
                "the environment, and the URL."
            )
        return FeatshardError(f"{where} could not be {action}: {cause}. {_CHECK_SETTINGS}")


def _limit_stalls(client: Any) -> None:
    """By default aiohttp waits five minutes for a silent server, and gives a long download no more."""
    if type(client).__name__ == "HTTPFileSystem" and "timeout" not in client.client_kwargs:
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=_STALL_SECONDS, sock_read=_STALL_SECONDS)
        client.client_kwargs = {**client.client_kwargs, "timeout": timeout}


def _timed(size: int, read: Callable[[], T]) -> T:
    return retry.with_deadline(read, _DEADLINE_SECONDS + size / _SLOWEST_BYTES_PER_SECOND)


def _size(client: Any, path: str) -> int | None:
    if (size := _timed(0, lambda: client.size(path))) == 0:  # no file of a store is empty
        raise ConnectionError("the server says that the file is empty")
    return size


def _whole_file(client: Any, path: str) -> bytes:
    size = _size(client, path)
    data = bytes(_timed(size or 0, lambda: client.cat_file(path)))
    if size not in (None, len(data)):
        client.invalidate_cache(path)
        raise ConnectionError("the server sent another number of bytes than the file has")
    return data


class RemoteFile:
    """Making one asks the server nothing."""

    modified = 0

    def __init__(self, folder: RemoteFolder, name: str, size: int | None = None) -> None:
        self._folder, self._name = folder, name
        self.path = f"{folder.path}/{name}"
        self._size = size

    @property
    def size(self) -> int:
        if self._size is None:
            self._size = self._folder.request(self._name, _size)
        if self._size is None:
            raise FeatshardError(f"the server does not tell the size of {self.path}. Serve it uncompressed.")
        return self._size

    def read(self, offset: int, size: int) -> bytes:
        return self._folder.read_range(self._name, offset, size) if size else b""

    def read_into(self, buffer: memoryview, offset: int) -> int:
        data = self.read(offset, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read_apart(self, buffers: Sequence[Buffer], offset: int, size: int) -> bool:
        data = np.frombuffer(self.read(offset, size), np.uint8)
        if len(data) != size:
            return False
        for buffer in buffers:
            part = np.frombuffer(buffer, np.uint8)
            part[:], data = data[: len(part)], data[len(part) :]
        return True

    def will_read(self, offset: int, size: int) -> None:
        pass
