"""An index behind a URL. It is fetched in pages, which are kept, so that a lookup takes few requests."""

import sys
from collections.abc import Callable

from featshard.errors import FeatshardError
from featshard.format.fetch import File, changed
from featshard.format.index import FOOTER, Index

_PAGE_SIZE = 16 << 10
_KEPT_PAGES = 4096  # of the rows, and as many of the metadata
_TABLE_PAGE_SIZE = 4 << 20  # the table of ids is kept whole, once it has been fetched


class RemoteIndex(Index):
    """An object can be replaced between two requests, so the footer is checked after each fetch.

    Metadata needs no such check, since the rows hold its checksums.
    """

    def __init__(self, file: File) -> None:
        super().__init__(file)
        header, end = self.header, file.size
        self._read_metadata = _Pages(file.read, 0, header.rows, _PAGE_SIZE, _KEPT_PAGES).read
        self._read_rows = _Pages(self._fetch, header.rows, header.slots, _PAGE_SIZE, _KEPT_PAGES).read
        self._read_table = _Pages(self._fetch, header.slots, end, _TABLE_PAGE_SIZE, sys.maxsize).read

    def _fetch(self, offset: int, size: int) -> bytes:
        data = self._file.read(offset, size)
        if self._was_replaced():
            raise changed(self._file.path)
        return data

    def _was_replaced(self) -> bool:
        return self._file.read(self._file.size - FOOTER.size, FOOTER.size) != self._footer

    def _damaged(self) -> FeatshardError:
        return changed(self._file.path) if self._footer and self._was_replaced() else super()._damaged()


class _Pages:
    """A section of a file. Threads share it with no lock, which a fork could leave held."""

    def __init__(
        self, fetch: Callable[[int, int], bytes], start: int, end: int, size: int, kept: int
    ) -> None:
        self._fetch, self._start, self._end, self._size, self._kept = fetch, start, end, size, kept
        self._pages: dict[int, bytes] = {}

    def read(self, offset: int, size: int) -> bytes:
        first, skip = divmod(offset - self._start, self._size)
        numbers = range(first, first + -(-(skip + size) // self._size))
        pages = [self._pages.get(number, b"") for number in numbers]
        if len(pages) == 1 and pages[0]:
            return pages[0][skip : skip + size]
        if all(pages):
            return b"".join(pages)[skip : skip + size]
        start = offset - skip
        wanted = max(0, min(len(numbers) * self._size, self._end - start))
        data = self._fetch(start, wanted)
        if len(data) == wanted:
            if len(self._pages) >= self._kept:
                self._pages.clear()
            for index, number in enumerate(numbers):
                self._pages[number] = data[index * self._size : (index + 1) * self._size]
        return data[skip : skip + size]
