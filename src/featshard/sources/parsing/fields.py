"""Lists with `|` between their fields and no header: LJ Speech's, and those of VITS, Piper and their kin."""

import difflib
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from featshard.errors import FeatshardError
from featshard.sources import columns
from featshard.sources.parsing import delimited, text
from featshard.sources.parsing.records import Record
from featshard.sources.parsing.suffixes import media_stem
from featshard.sources.report import Report
from featshard.sources.settings import SourceSettings

_ROWS_LOOKED_AT = 500
_ENOUGH_ROWS = 10  # among which a speaker would have come twice
_LABEL = re.compile(r"[\w.'@#:/()+-]{1,64}( [\w.'()-]{1,32}){0,3}")
_LANGUAGE = re.compile(r"[A-Za-z]{2,3}([-_][A-Za-z]{2,4})?")


def is_list(lines: Sequence[str]) -> bool:
    cells = lines[0].split("|") if lines else []
    return len(cells) > 1 and not cells[0].startswith(("{", "[")) and not columns.has_audio(cells[:2], {})


def read_rows(path: Path, source: SourceSettings, report: Report) -> Iterator[Record]:
    """Yield each line with the standard names for its fields."""
    split = ((number, _cells(line)) for number, line in text.lines(path, report) if line.strip("| "))
    head = list(itertools.islice(split, _ROWS_LOOKED_AT))
    width = max((len(cells) for _, cells in head), key=[len(cells) for _, cells in head].count, default=1)
    names = _chosen(path, width, source) or _guessed(
        [cells for _, cells in head if len(cells) == width], width
    )
    report.took(**{name: f"column_{n}" for n, name in enumerate(names, 1) if name in columns.SYNONYMS})
    like_lj = names in (["audio", "text"], ["audio", "text", "normalized_text"])
    for number, cells in itertools.chain(head, split):
        if like_lj and len(cells) in (2, 3) and cells[0]:  # the third field may be left out
            yield number, dict(zip(("audio", "text", "normalized_text"), cells, strict=False))
        elif len(cells) == width and cells[0]:
            pairs = zip(names, cells, strict=True)
            yield number, {name: cell for name, cell in pairs if cell or not name.startswith("column_")}
        else:
            report.problem(path, number, f"a line must be `{'|'.join(names)}`, as the others are")


def first_field(line: str) -> str:
    return _cells(line)[0]


def _cells(line: str) -> list[str]:
    """Quotes are text, as in LJ Speech, unless a CSV writer must have added them."""
    if line.startswith('"') and (cells := delimited.split_line(line, "|")):
        return cells
    return [delimited.unquoted(cell.strip()) for cell in line.split("|")]


def _chosen(path: Path, width: int, source: SourceSettings) -> list[str] | None:
    if not source.columns:
        return None
    names = [f"column_{number}" for number in range(1, width + 1)]
    owners = {"column_1": "audio"} if "audio" not in source.columns else {}
    for own, name in source.columns.items():
        if name and name not in names:
            raise FeatshardError(
                f"{path} has no header, so `columns.{own}` must be one of {', '.join(names)}."
            )
        owners |= {name: own} if name else {}
    free = [name for name in names if name not in owners]
    if free and "text" not in source.columns:
        owners[free[0] if source.columns.get("speaker", "") is None else free[-1]] = "text"
    return [owners.get(name, name) for name in names]


def _guessed(rows: list[list[str]], width: int) -> list[str]:
    if width <= 2:
        return ["audio", "text"][:width]
    second, third = ([cells[place] for cells in rows] for place in (1, 2))
    has_paths = bool(media_stem(rows[0][0]))
    further = [f"column_{number}" for number in range(4, width + 1)]
    if width > 3 and all(map(_LABEL.fullmatch, second)) and all(map(_LANGUAGE.fullmatch, third)):
        return ["audio", "speaker", "language", "text", *further[1:]]
    if _are_speakers(second, third, has_paths):
        return ["audio", "speaker", "text", *further]
    if _are_speakers(third, second, has_paths):
        return ["audio", "text", "speaker", *further]
    return ["audio", "text", "normalized_text", *further]


def _are_speakers(names: list[str], texts: list[str], has_paths: bool) -> bool:
    """Tell `ann|Good morning.` from a text and its normalised form, such as `7|seven`."""
    pairs = set(zip(names, texts, strict=True))
    odd = sum(not _LABEL.fullmatch(name) for name in names if name)
    if odd > len(names) // 10 or not any(names):
        return False
    if 2 * sum(_alike(name, words) for name, words in pairs) > len(pairs):
        return False
    speakers = len(set(names))
    if len(pairs) > speakers:  # one of them says several things
        return len(set(texts)) >= speakers
    if sum(map(len, texts)) <= sum(map(len, names)):
        return False
    is_sentence = any(re.search(r"[^\w\s'-]|^[A-Z]", words) for words in texts)
    if all(name.isdigit() for name in names):
        return has_paths or (is_sentence and speakers < _ENOUGH_ROWS)
    if is_sentence and all(name.istitle() for name in names):
        return True
    is_name = all(name.isascii() and " " not in name for name in names)
    return has_paths or (is_name and (is_sentence or speakers < _ENOUGH_ROWS))


def _alike(first: str, second: str) -> bool:
    return difflib.SequenceMatcher(None, first.lower()[:200], second.lower()[:200]).ratio() > 0.5
