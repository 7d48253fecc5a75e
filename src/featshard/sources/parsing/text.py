"""A text file as people save it: gzipped or not, in any encoding, and with any line ending."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

from featshard.errors import FeatshardError
from featshard.sources.archives import limits
from featshard.sources.archives.paths import archive_of
from featshard.sources.report import Report

MAX_LINE = 1 << 20  # characters
MAX_DOCUMENT = 1 << 26  # of a transcript, or of one recording's time marks
_BLOCK = 1 << 16
# Other code pages are too alike to be told apart, so `encoding` names them.
_DETECTED = ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")
_WITH_NO_BOM = ("utf-16-le", "utf-16-be")  # chardet takes any short text with a stray NUL for these
_NOT_IN_ASCII = re.compile(r"[^\0-\x7f]")
_WORD_NOT_IN_ASCII = re.compile(r"\w{0,30}[^\0-\x7f][^\s,;|]{0,30}")
_WORDS_SHOWN = 5
_GARBLED = re.compile(r"[^\0-\x7f]{4}")  # Western text has lone accents
_NAME_IT = "name its encoding on the source, as in `encoding: cp1250`"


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


def blocks(path: Path, report: Report, size: int = _BLOCK) -> Iterator[str]:
    """Yield the text in pieces, whatever the length of its lines."""
    if not report.is_trial:
        report.used(path)
    decoder, blanks = _Decoder(path, report), list[str]()
    for data in raw_blocks(path, size):
        if not (block := decoder.decode(data)).isspace():
            yield from blanks
            yield block
            blanks.clear()
        elif sum(map(len, blanks := [*blanks, block])) > MAX_LINE:
            raise FeatshardError(f"{path} has over {MAX_LINE:,} blank lines or spaces in a row. Remove them.")
    yield from blanks
    yield decoder.decode(b"")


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
    with closing(raw_blocks(path, 512)) as found:
        start = next(found, b"")
    decoded = _Decoder(path, Report(is_trial=True)).decode(start)
    return len(re.findall("[\0-\x08]", decoded)) > 8 or start.startswith(b"PK\3\4")


def raw_blocks(path: Path, size: int) -> Generator[bytes, None, None]:
    """Yield a file's bytes, inflated if it is gzipped."""
    if not path.is_file() and path.exists():
        kind = "a folder" if path.is_dir() else "a pipe or a device"
        raise FeatshardError(f"{path} is {kind}. Give the manifest itself, or another `format`.")
    if (found := archive_of(path)) and (member := found[0].find(found[1])):
        limits.check_text(path, *found[0].sizes(member))
    try:
        with path.open("rb") as file:
            compressed = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            stream, total = gzip.GzipFile(fileobj=file) if compressed else file, 0
            while data := stream.read(size):
                data += stream.read(3) if data[-1] > 127 else b""  # half a character tells no encoding
                if compressed:
                    limits.check_text(path, total := total + len(data), file.tell())
                yield data
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise FeatshardError(f"{path} is truncated or corrupt ({error}). Write or copy it again.") from None


class _Decoder:
    """Without `encoding`, chardet names one from the first block that is not plain ASCII."""

    def __init__(self, path: Path, report: Report) -> None:
        self._path, self._report, self._line = path, report, 1
        self._encoding = report.encoding
        self._decoder: codecs.IncrementalDecoder | None = None
        self._newlines = io.IncrementalNewlineDecoder(None, translate=True)

    def decode(self, data: bytes) -> str:
        is_plain = not self._encoding and data.isascii() and b"\0" not in data
        decoded = self._newlines.decode(data.decode() if is_plain else self._text(data), final=not data)
        decoded = decoded.lstrip("\ufeff") if self._line == 1 else decoded
        if self._encoding == "cp1252" and not (self._report.encoding or self._report.is_trial):
            self._show_words(decoded)
        self._line += decoded.count("\n")
        return decoded

    def _text(self, data: bytes) -> str:
        if self._decoder is None:
            self._encoding = self._encoding or _detected(data)
            errors = "replace" if self._report.is_trial else "strict"
            self._decoder = codecs.getincrementaldecoder(self._encoding)(errors)
        try:
            return self._decoder.decode(data, final=not data)
        except UnicodeError as error:
            before = data[: getattr(error, "start", 0)].decode(str(self._encoding), "replace")
            after = data[getattr(error, "start", 0) :][:100].decode(str(self._encoding), "replace")
            raise self._unreadable(before + after, len(before)) from None

    def _show_words(self, text: str) -> None:
        """A wrong code page decodes without an error, and only a reader of the language can tell."""
        if garbled := _GARBLED.search(text):
            raise self._unreadable(text, garbled.start())
        # A word for each letter: code pages agree on some, such as the ó of Kraków.
        words = {_NOT_IN_ASCII.findall(word)[-1]: word for word in _WORD_NOT_IN_ASCII.findall(text)[::-1]}
        if shown := ", ".join(map(repr, list(words.values())[: -_WORDS_SHOWN - 1 : -1])):
            self._report.note(
                f"{self._path} is not UTF-8, and was read as Windows-1252, which gives words such as "
                f"{shown}. If that is wrong, {_NAME_IT}",
                topic="encoding",
            )

    def _unreadable(self, text: str, at: int) -> FeatshardError:
        word, line = _WORD_NOT_IN_ASCII.search(text, max(0, at - 30)), self._line + text.count("\n", 0, at)
        return FeatshardError(
            f"{self._path}, line {line}: the file is not all in {self._encoding}, which gives "
            f"{word[0] if word else text[at : at + 20]!r}. Save it as UTF-8, or {_NAME_IT}."
        )


def _detected(data: bytes) -> str:
    import chardet

    choices = _WITH_NO_BOM if 0 in data[:2] and any(data[:2]) else _DETECTED
    found = chardet.detect(data, include_encodings=choices, no_match_encoding=choices[0], compat_names=False)
    return found["encoding"] or "utf-8"
