"""Reads one item's tier from its TextGrid, or from its lines of a CTM."""

import functools
import io
from collections.abc import Callable
from pathlib import Path

from featshard.errors import FeatshardError, ItemError, suggest
from featshard.items import MarkFile
from featshard.timemarks import nist, textgrid
from featshard.timemarks.intervals import Annotation, Interval
from featshard.util.files import checksum
from featshard.util.text import decode

MAX_BYTES = 1 << 26  # of a TextGrid


def is_textgrid(name: str) -> bool:
    return name.lower().endswith(".textgrid")


def read_textgrid_bytes(path: str) -> bytes:
    if Path(path).stat().st_size > MAX_BYTES:
        raise FeatshardError(f"{path} is larger than {MAX_BYTES >> 20} MB, the limit. Split it.")
    return Path(path).read_bytes()


def read_tier(file: MarkFile, tier: str | None, warnings: list[str]) -> list[Interval]:
    """Return the intervals in the order of their starts, or raise ItemError."""
    if not is_textgrid(file.path):
        found = _ctm(file)
    else:  # with no checksum, the file may have changed since it was cached
        found = (_textgrid if file.checksum else _textgrid.__wrapped__)(
            file.path, file.checksum, file.encoding
        )
    if found.problems:
        raise ItemError(f"{file.path}, line {found.problems[0][0]}: {found.problems[0][1]}")
    warnings += found.warnings.values()
    intervals = _of_tier(found, file, tier) if is_textgrid(file.path) else _of_channel(found.intervals, file)
    for interval in intervals:
        if interval.end < interval.start:
            raise ItemError(f"{file.path}, line {interval.line}: it ends before its start; correct it")
    return sorted(intervals, key=lambda interval: interval.start)


def _parsed(parse: Callable[[str], Annotation], data: bytes, path: str, encoding: str | None) -> Annotation:
    warnings: list[str] = []
    try:
        found = parse("".join(decode(io.BytesIO(data), path, encoding, warnings.append)))
    except FeatshardError as error:
        raise ItemError(str(error)) from None
    found.warnings |= {"encoding": warnings[0]} if warnings else {}
    return found


@functools.lru_cache(4)  # the pieces of a recording come in a row
def _textgrid(path: str, expected: int, encoding: str | None) -> Annotation:
    data = read_textgrid_bytes(path)
    if expected and checksum(data) != expected:
        raise FeatshardError(f"{path} has changed since the plan was made. Run again.")
    return _parsed(textgrid.parse, data, path, encoding)


def _ctm(file: MarkFile) -> Annotation:
    if file.lines is None:
        return _parsed(nist.ctm, Path(file.path).read_bytes(), file.path, file.encoding)
    found, numbers = nist.ctm("\n".join(line for _, line in file.lines)), [n for n, _ in file.lines]
    found.problems = [(numbers[line - 1], cause) for line, cause in found.problems]
    found.intervals = [one._replace(line=numbers[one.line - 1]) for one in found.intervals]
    return found


def _of_tier(grid: Annotation, file: MarkFile, wanted: str | None) -> list[Interval]:
    """For a recording of several speakers, the Montreal Forced Aligner writes `ann - words`."""
    kinds = list(dict.fromkeys(name.rpartition(" - ")[2] for name in grid.tiers))
    if not kinds:
        raise ItemError(f"{file.path} has no tier of intervals; align the item again")
    if wanted is None and len(kinds) > 1:
        raise ItemError(f"{file.path} has the tiers {', '.join(map(repr, kinds))}; choose one with `tier`")
    wanted = kinds[0] if wanted is None else wanted
    names = [name for name in grid.tiers if wanted in (name, name.rpartition(" - ")[2])]
    if not names:
        raise ItemError(f"{file.path} has no tier {wanted!r}. {suggest(wanted, kinds)}")
    if len(set(names)) < len(names):
        raise ItemError(f"{file.path} has two tiers {wanted!r}; rename one")
    names = [name for name in names if name == f"{file.speaker} - {wanted}"] or names
    # One speaker's silence is another's turn.
    return [one for one in grid.intervals if one.tier in names and (one.text or len(names) == 1)]


def _of_channel(intervals: list[Interval], file: MarkFile) -> list[Interval]:
    if len(names := sorted({one.recording for one in intervals})) > 1:
        raise ItemError(
            f"{file.path}: the lines of {names[0]!r} and {names[1]!r} cannot be told apart; "
            "give each a file of its own"
        )
    channels = {one.channel for one in intervals}
    if file.channel is None or channels <= {"1"} or not channels <= set(nist.CHANNELS):
        return intervals
    return [one for one in intervals if nist.CHANNELS[one.channel] == file.channel]
