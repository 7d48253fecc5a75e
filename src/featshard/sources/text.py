"""Lines of a text file as people save it: gzipped or not, with a BOM, in UTF-16, with any line ending."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from featshard.errors import FeatshardError, Problems
from featshard.sources.base import place

MAX_LINE = 1 << 20  # characters


def lines(path: Path, problems: Problems) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, stripped, with its number."""
    try:
        with _open(path) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise FeatshardError(
                        f"{path}, line {number} is longer than {MAX_LINE:,} characters. "
                        "Write one item per line."
                    )
                if not line.isascii():
                    line = line.lstrip("\ufeff")  # also in the middle, where files were joined
                    if not _is_unicode(line):
                        problems.add(f"{place(str(path), number)}: is not UTF-8; save the file as UTF-8")
                        continue
                if line := line.strip():
                    yield number, line
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise FeatshardError(f"{path} is truncated or corrupt ({error}). Write or copy it again.") from None


def first_line(path: Path) -> str:
    return next((line for _, line in lines(path, Problems())), "")


def _open(path: Path) -> io.TextIOWrapper:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    raw = cast(IO[bytes], gzip.open(path)) if compressed else path.open("rb")  # noqa: SIM115
    head = raw.read(2)
    raw.seek(0)
    if head in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return io.TextIOWrapper(raw, "utf-16")
    return io.TextIOWrapper(raw, "utf-8", errors="surrogateescape")


def _is_unicode(line: str) -> bool:
    try:
        line.encode()
    except UnicodeEncodeError:
        return False
    return True
