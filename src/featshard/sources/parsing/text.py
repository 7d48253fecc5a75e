"""A text file as people save it: gzipped or not, in any encoding, and with any line ending."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from featshard.errors import FeatshardError
from featshard.sources.archives import limits
from featshard.sources.archives.paths import archive_of
from featshard.sources.report import Report
from featshard.util.text import BLOCK, decode

MAX_LINE = 1 << 20  # characters
MAX_DOCUMENT = 1 << 26  # of a transcript, or of one recording's time marks


def lines(path: Path, report: Report, keep_blanks: bool = False) -> Iterator[tuple[int, str]]:
    """Yield each line with its number: stripped and not blank, or with `keep_blanks` as it is."""
    first, rest = 1, ""
    for block in blocks(path, report):
        found = (rest + block).replace("\n\ufeff", "\n").split("\n")  # a BOM also where files were joined
        if len(found[0]) > MAX_LINE:
            raise FeatshardError(
                f"{path}, line {first} is longer than {MAX_LINE:,} characters. Write one item per line."
            )
        rest = found.pop().lstrip("\ufeff")
        if keep_blanks:
            yield from ((number, line + "\n") for number, line in enumerate(found, first))
        else:
            yield from [pair for pair in enumerate(map(str.strip, found), first) if pair[1]]
        first += len(found)
    if last := rest if keep_blanks else rest.strip():
        yield first, last


def blocks(path: Path, report: Report, size: int = BLOCK) -> Iterator[str]:
    """Yield the text in pieces, whatever the length of its lines."""
    if not path.is_file() and path.exists():
        kind = "a folder" if path.is_dir() else "a pipe or a device"
        raise FeatshardError(f"{path} is {kind}. Give the manifest itself, or another `format`.")
    if (found := archive_of(path)) and (member := found[0].find(found[1])):
        limits.check_text(path, *found[0].sizes(member))
    report.used(path)
    warn, blanks = None if report.is_trial else partial(report.note, topic="encoding"), ""
    try:
        with path.open("rb") as file:
            is_gzipped = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            stream: Any = gzip.GzipFile(fileobj=file) if is_gzipped else file
            for block in decode(stream, path, report.encoding, warn, size):
                if is_gzipped and not stream.closed:
                    limits.check_text(path, stream.tell(), file.tell())
                if not block.isspace():
                    yield blanks + block
                    blanks = ""
                elif len(blanks := blanks + block) > MAX_LINE:
                    raise FeatshardError(
                        f"{path} has over {MAX_LINE:,} blank lines or spaces in a row. Remove them."
                    )
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise FeatshardError(f"{path} is truncated or corrupt ({error}). Write or copy it again.") from None
    yield blanks


def head(path: Path, report: Report, size: int = MAX_LINE) -> str:
    """Return the start of a file, for detection. Faults of its encoding wait for the real reading."""
    found = ""
    for block in blocks(path, report.trial()):
        if len(found := found + block) >= size:
            break
    return found[:size]


def whole(path: Path, report: Report) -> str:
    """Return a transcript's file as one line."""
    return " ".join(filter(None, map(str.strip, document(path, report).split("\n"))))


def document(path: Path, report: Report, most: float = MAX_DOCUMENT) -> str:
    found = io.StringIO()
    for block in blocks(path, report):
        if found.write(block) and found.tell() > most:
            raise FeatshardError(f"{path} is longer than {most:,} characters, the limit. Split it.")
    return found.getvalue()


def is_binary(path: Path) -> bool:
    start = next(blocks(path, Report(is_trial=True), 512))
    return len(re.findall("[\0-\x08]", start)) > 8 or start.startswith("PK\3\4")
