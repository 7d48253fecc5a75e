"""Bytes in, text out: chardet names the encoding, and TextIOWrapper decodes."""

import io
import re
from collections.abc import Callable, Iterator
from typing import IO

from featshard.errors import FeatshardError

BLOCK = 1 << 16
# Other code pages are too alike to be told apart, so `encoding` names them.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_WORD = re.compile(r"\w{0,30}([^\0-\x7f])[^\s,;|]{0,30}")
_NAME_IT = "name its encoding on the source, as in `encoding: cp1250`"


def decode(
    file: IO[bytes], name: object, encoding: str | None, warn: Callable[[str], None] | None, size: int = BLOCK
) -> Iterator[str]:
    """Yield the text in blocks, with `\\n` for every line ending. Without `warn`, no fault is raised."""
    newlines, line = io.IncrementalNewlineDecoder(None, translate=True), 1
    try:
        for block, used in _blocks(file, encoding, "surrogateescape" if warn else "replace", size):
            block = newlines.decode(block.lstrip("\ufeff") if line == 1 else block)
            if warn and not block.isascii():
                _check(block, f"{name}", line, used, warn if used == "cp1252" and not encoding else None)
            line += block.count("\n")
            yield block
    except UnicodeError as error:
        raise FeatshardError(
            f"{name} cannot be decoded ({error}). Save it as UTF-8, or {_NAME_IT}."
        ) from None
    yield newlines.decode("", final=True)


def _blocks(file: IO[bytes], encoding: str | None, errors: str, size: int) -> Iterator[tuple[str, str]]:
    while not encoding:  # ASCII tells nothing, and the first accent may come after a million lines
        if not (data := file.read(size)):
            return
        if data.isascii() and 0 not in data:
            yield data.decode(), "ascii"
        else:
            encoding = _detect(data := data + file.read(4))  # to the end of a character
            file.seek(-len(data), io.SEEK_CUR)
    with io.TextIOWrapper(file, encoding, errors, newline="") as text:
        while block := text.read(size):
            yield block, encoding


def _detect(data: bytes) -> str:
    import chardet

    found = chardet.detect(data, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    # It names none for UTF-16 with no BOM that is very short, or mostly Chinese.
    return found or {0: "utf-16-be", 1: "utf-16-le"}.get(data.find(0), "utf-8")


def _check(block: str, name: str, line: int, encoding: str, warn: Callable[[str], None] | None) -> None:
    """A wrong code page decodes with no error. Western text has lone accents, which its reader can judge."""
    if fault := re.search("[\udc80-\udcff]" + r"|[^\0-\x7f]{4}" * bool(warn), block):
        word = _WORD.search(block, max(0, fault.start() - 30)) or fault
        shown = re.sub("[\udc80-\udcff]", "\ufffd", word[0])
        line += block.count("\n", 0, fault.start())
        raise FeatshardError(
            f"{name}, line {line}: the file is not all in {encoding}, which gives {shown!r}. "
            f"Save it as UTF-8, or {_NAME_IT}."
        )
    if warn:
        words = {word[1]: repr(word[0]) for word in _WORD.finditer(block)}  # one for each letter
        warn(
            f"{name} is not UTF-8, and was read as Windows-1252, which gives words such as "
            f"{', '.join(list(words.values())[:5])}. If that is wrong, {_NAME_IT}"
        )
