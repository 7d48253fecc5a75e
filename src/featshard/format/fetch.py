"""The one place where a reader gets bytes: the files of a store's folder, on a disk or behind a URL."""

import errno
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from featshard.errors import ShardError
from featshard.util.files import OpenFile

Buffer = Any  # writable and contiguous: a bytearray, a memoryview or an array
OPEN_AGAIN = "If a run or a push is updating the store, open it again afterwards; else run the workflow."
_ADVICE_SIZE = 1 << 20  # Linux cuts each request down to the device's read-ahead size


class File(Protocol):
    """Bytes by position. Threads and forked workers can share it."""

    path: Any  # for messages: a Path, or a URL with no secret
    modified: int

    @property
    def size(self) -> int: ...

    def read(self, offset: int, size: int) -> bytes: ...

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Fill `buffer`, and return how many bytes the file had for it."""

    def read_apart(self, buffers: Sequence[Buffer], offset: int, size: int) -> bool:
        """Fill the buffers from `size` consecutive bytes, and tell whether the file had as many."""

    def will_read(self, offset: int, size: int) -> None:
        """Say that these bytes are needed soon."""


class Folder(Protocol):
    """A store's folder. A missing file gives FileNotFoundError."""

    path: Any
    is_remote: bool  # each read is a request, and a file can change between two of them

    def open(self, name: str) -> File: ...

    def read(self, name: str) -> bytes: ...


class LocalFolder:
    is_remote = False

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()

    def open(self, name: str) -> "LocalFile":
        return LocalFile(self.path / name)

    def read(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except OSError as error:
            raise _explained(error, self.path / name) from None


class LocalFile(OpenFile):
    """It keeps reading the same bytes when a run replaces the file, or says that it cannot."""

    def __init__(self, path: Path) -> None:
        try:
            super().__init__(path)
        except OSError as error:
            raise _explained(error, path) from None

    @property
    def stable_path(self) -> Path:
        """A name for these very bytes, for libraries that take no open file. It lasts while this is open."""
        return Path(f"/proc/self/fd/{self._descriptor}")

    def read(self, offset: int, size: int) -> bytes:
        try:
            return os.pread(self._descriptor, size, offset)
        except OSError as error:
            raise _explained(error, self.path) from None

    def read_into(self, buffer: memoryview, offset: int) -> int:
        try:
            return super().read_into(buffer, offset)
        except OSError as error:
            raise _explained(error, self.path) from None

    def read_apart(self, buffers: Sequence[Buffer], offset: int, size: int) -> bool:
        try:
            if os.preadv(self._descriptor, buffers, offset) == size:
                return True
        except OSError as error:
            raise _explained(error, self.path) from None
        for buffer in buffers:  # one call reads at most 2 GB
            part = np.frombuffer(buffer, np.uint8).data
            if self.read_into(part, offset) != len(part):
                return False
            offset += len(part)
        return True

    def will_read(self, offset: int, size: int) -> None:
        if hasattr(os, "posix_fadvise"):
            for start in range(offset, offset + size, _ADVICE_SIZE):
                length = min(_ADVICE_SIZE, offset + size - start)
                os.posix_fadvise(self._descriptor, start, length, os.POSIX_FADV_WILLNEED)


class Replaced(ShardError):
    """A file is no longer the one that was opened."""


def changed(path: object) -> ShardError:
    return Replaced(f"{path} has changed since the store was opened. {OPEN_AGAIN}")


def _explained(error: OSError, path: Path) -> Exception:
    """NFS cannot keep a file for its readers when another host replaces it."""
    return changed(path) if error.errno == errno.ESTALE else error
