"""What every parser of time marks returns."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_SILENCES = frozenset(("sil", "sp", "<sil>", "<eps>", "<p:>", "#"))  # as aligners write them


class Interval(NamedTuple):
    line: int  # 0 where the format has no lines
    start: float
    end: float
    text: str = ""
    speaker: str = ""
    recording: str = ""
    channel: str = ""  # as NIST writes it: A or 1, B or 2
    tier: str | None = None  # of a TextGrid; a CTM has one, with no name. In a tier, no text is silence.
    extra: dict[str, Any] | None = None


@dataclass
class Annotation:
    """The content of one file."""

    intervals: list[Interval] = field(default_factory=list)
    problems: list[tuple[int, str]] = field(default_factory=list)  # each line that does not fit, and why
    left_out: Counter[str] = field(default_factory=Counter)  # intervals that are no speech, by cause
    warnings: dict[str, str] = field(default_factory=dict)  # by topic
    tiers: list[str] = field(default_factory=list)


def unless_silence(label: str) -> str:
    return "" if label in _SILENCES else label
