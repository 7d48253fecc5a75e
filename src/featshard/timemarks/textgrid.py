"""Praat's TextGrid in its text forms: long, short and chronological."""

import functools
import re
from collections.abc import Iterator

from featshard.errors import suggest
from featshard.timemarks.intervals import Annotation, Interval, unless_silence

# Praat reads only the texts, numbers and flags that stand free, which makes the long and short forms one.
_VALUE = re.compile(r'"((?:[^"]|"")*+)"|![^\n]*|(?<![^\s=])([-+]?[\d.][^\s"!]*|<exists>|<absent>|")')
# The kinds of tier, from the best to the worst for an utterance. Any other name is a speaker's.
_KINDS = (
    r"(utterance|sentence|transcript(ion)?|text|ortho(graphy)?|phrase|segment|speech|ipu|turn)s?|utts?|ort",
    None,
    r"words?|tokens?|ort-mau",
    r"(phone(me)?|syllable|tone|comment|note|translation|break|event|noise)s?|gloss|ipa|pos|misc|(kan-)?mau",
)


class _Values:
    """The file's values in turn. ValueError says what was found in place of the one that is due."""

    def __init__(self, content: str) -> None:
        self._content, self._counted, self.line = content, 0, 1
        self._matches = (match for match in _VALUE.finditer(content) if match.lastindex)
        self.upcoming = next(self._matches, None)

    def take(self, group: int, wanted: str, form: str = "(?s).*") -> str:
        if (match := self.upcoming) is None:
            raise ValueError(f"it is truncated: {wanted} must follow")
        self.line += self._content.count("\n", self._counted, match.start())
        self._counted, self.upcoming = match.start(), next(self._matches, None)
        if match[group] is None or not re.fullmatch(form, match[group]):
            raise ValueError(f"it has {match[0]:.40} where {wanted} is due")
        return match[group]

    def text(self) -> str:
        return " ".join(self.take(1, "a text in quotes").replace('""', '"').split())

    def time(self) -> float:
        return float(self.take(2, "a time", r"[-+]?(\d{1,9}(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?"))

    def count(self) -> int:
        return int(self.take(2, "a count", r"\d{1,9}"))

    def tier(self) -> tuple[bool, str]:
        """Return whether a tier has intervals, and its name."""
        kind, name = self.take(1, "a tier's class", "IntervalTier|TextTier"), self.text()
        self.time(), self.time()
        return kind == "IntervalTier", name

    def entry(self, has_intervals: bool, tier: str) -> Iterator[Interval]:
        start, end, label = self.time(), self.time() if has_intervals else None, self.text()
        if end is not None:
            yield Interval(
                self.line, start, end, unless_silence(label), _speaker_and_rank(tier)[0], tier=tier
            )


def parse(content: str, recording: str = "") -> Annotation:
    """Return the intervals of all tiers, silences included."""
    found, values, tiers = Annotation(), _Values(content), []
    try:
        wanted = 'the header "ooTextFile" (save a binary TextGrid as a text file)'
        is_chronological = "chron" in values.take(1, wanted, "ooTextFile.*|Praat chronological TextGrid.*")
        if not is_chronological:
            values.take(1, 'the class "TextGrid"', "TextGrid")
        values.time(), values.time()
        has_tiers = not values.upcoming or values.upcoming[0][0] != "<" or values.take(2, "") == "<exists>"
        for _ in range(values.count() if has_tiers else 0):
            tiers.append(values.tier())
            for _ in range(0 if is_chronological else values.count()):
                found.intervals += values.entry(*tiers[-1])
        while is_chronological and values.upcoming:
            if not 0 < (number := values.count()) <= len(tiers):
                raise ValueError(f"it has no tier {number}")
            found.intervals += values.entry(*tiers[number - 1])
        if values.upcoming:
            values.take(1, "the end of the file, going by its sizes,", "(?!)")
    except ValueError as error:
        return Annotation(problems=[(values.line, str(error))])
    found.tiers = [name for has_intervals, name in tiers if has_intervals]
    return found


def choose_tiers(grid: Annotation, wanted: str | None) -> None:
    """Keep the tiers of one name or else, for each speaker, the one that comes nearest to utterances."""
    if wanted:
        chosen = [name for name in grid.tiers if wanted in (name, name.rpartition(" - ")[2])]
        if not chosen:
            grid.problems.append((0, f"it has no tier {wanted!r}. {suggest(wanted, grid.tiers)}"))
    else:
        spoken = {interval.tier for interval in grid.intervals if interval.text}
        kinds = {name: _speaker_and_rank(name) for name in grid.tiers if name in spoken}
        best = min((rank for _, rank in kinds.values()), default=0)
        # Two tiers of one speaker, such as `sentence` and `ort`, would give each word twice.
        firsts = {speaker: name for name, (speaker, rank) in reversed(kinds.items()) if rank == best}
        chosen = [name for name in kinds if name in firsts.values()]
        if others := [name for name in kinds if name not in chosen]:
            grid.warnings["tiers"] = (
                f"the tier {chosen[0]!r} is read, and not {others[0]!r}. To choose, set `segments.tier`"
            )
    grid.intervals = [interval for interval in grid.intervals if interval.tier in chosen]


@functools.lru_cache(64)
def _speaker_and_rank(tier: str) -> tuple[str, int]:
    """The Montreal Forced Aligner writes `ann - words`, and others `ann_words`."""
    for rank, kind in enumerate(_KINDS):
        if kind and (match := re.fullmatch(rf"(?:(.*?)(?: - |[-_]))??(?:{kind})", tier, re.IGNORECASE)):
            return match[1] or "", rank
    return tier, _KINDS.index(None)
