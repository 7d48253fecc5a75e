"""Captions that show each word several times. A phrase that was really said twice stays."""

import itertools
import re
from dataclasses import dataclass

_TOUCHING = 0.5  # seconds between two cues
_FLASH = 0.05  # YouTube shows each finished line again for 10 ms
_HIGHLIGHT = re.compile(r"<(u|b|font)\b[^<>]*>")
_TAG = re.compile(r"<[^<>]*>")


@dataclass
class Cue:
    line: int
    start: float
    end: float
    lines: list[str]
    starts_afresh: bool  # its text follows a blank line, where scrolling captions have the line before

    @property
    def words(self) -> list[str]:
        return " ".join(self.lines).split()


def without_highlighting(cues: list[Cue]) -> list[Cue]:
    """Join the cues in which Whisper and its kin repeat a sentence, each with the next word underlined."""
    kept: list[Cue] = []
    last_text, last_place = "", None
    for cue in cues:
        marked = " ".join(cue.lines)
        text, spans = _TAG.sub("", marked), [match.start() for match in _HIGHLIGHT.finditer(marked)]
        place = spans[0] if len(spans) == 1 else None
        moves_on = last_place is not None and (not spans or (place or 0) > last_place)
        if moves_on and text == last_text and cue.start - kept[-1].end <= _TOUCHING:
            kept[-1].end, last_place = cue.end, place or last_place
        else:
            kept.append(cue)
            last_text, last_place = text, place
    return kept


def without_scrolling(cues: list[Cue], is_automatic: bool) -> list[Cue]:
    """Keep only the new words of each cue, in a file whose cues mostly start with the end of the last.

    `is_automatic`: it has YouTube's times for single words, and one such cue is proof enough.
    """
    pairs = list(itertools.pairwise(cues))
    repeated = [_repeated_words(before, cue) for before, cue in pairs]
    flashes = sum(count > 0 and _is_flash(cue) for count, (_, cue) in zip(repeated, pairs, strict=True))
    carried = sum(0 < count < len(cue.words) for count, (_, cue) in zip(repeated, pairs, strict=True))
    is_usual = (flashes or carried > 1) and 2 * (flashes + carried) >= len(pairs)
    if not (is_usual or (is_automatic and (flashes or carried))):
        return cues
    for count, (_, cue) in zip(repeated, pairs, strict=True):
        lines = []
        for words in map(str.split, cue.lines):
            lines.append(" ".join(words[max(count, 0) :]))
            count -= len(words)
        cue.lines = list(filter(None, lines))
    return [cue for cue in cues if cue.lines]


def _is_flash(cue: Cue) -> bool:
    return cue.end - cue.start <= _FLASH


def _repeated_words(before: Cue, cue: Cue) -> int:
    """Return how many of a cue's first words ended the cue before. They are whole lines of one of the two."""
    if cue.starts_afresh and not _is_flash(cue):
        return 0
    old, new = before.words, cue.words
    ends = (
        itertools.accumulate(len(line.split()) for line in lines) for lines in (before.lines[::-1], cue.lines)
    )
    counts = sorted({count for count in itertools.chain(*ends) if 0 < count <= len(new)}, reverse=True)[:8]
    counts = [count for count in counts if old[-count:] == new[:count]]
    if counts[:1] == [len(new)] and not _is_flash(cue):
        # All of it was shown: it lingers, unless a pause or a line of its own says that it was said again.
        is_again = len(counts) > 1 and len(cue.lines) > 1
        return counts[1] if is_again else counts[0] * (cue.start - before.end <= _TOUCHING)
    return counts[0] if counts else 0
