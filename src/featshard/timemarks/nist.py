"""NIST's STM, RTTM and CTM, as its scoring toolkit SCTK defines them.

Fields are separated by white space, and yet tools write a recording's name as it is, spaces and all.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from featshard.timemarks.intervals import Annotation, Interval, unless_silence

CHANNELS = {"A": 0, "1": 0, "B": 1, "2": 1}
_NUMBER = re.compile(r"[-+]?(\d{1,9}([.,]\d*)?|\.\d+)([eE][-+]?\d{1,2})?")
_USUAL_CHANNEL = re.compile(r"\d{1,2}|[A-H]|<NA>")
_ABSENT = ("<NA>", "NA")
_MOST_WORDS_IN_A_NAME = 40
_NOT_SCORED = ("ignore_time_segment_in_scoring", "inter_segment_gap")
_OTHER_RTTM_TYPES = re.compile(
    "SPKR-INFO|SEGMENT|NOSCORE|NO_RT_METADATA|LEXEME|NON-LEX|NON-SPEECH|FILLER|EDIT|IP|SU|CB|A/P"
)
_ALTERNATION = re.compile(r"\{([^{}/]*)/[^{}]*\}")
_MOST_ALTERNATIONS_NESTED = 32


class _Layout(NamedTuple):
    usage: str
    before_times: int  # the fields between the name and the two times, of which the first is the channel
    fits: Callable[[list[str]], bool]  # is asked of the fields after the times


class _Line(NamedTuple):
    recording: str
    before: list[str]
    times: tuple[float, float]
    after: list[str]


def _is_value(field: str) -> bool:
    return field in _ABSENT or bool(_NUMBER.fullmatch(field))


def _fits_rttm(after: list[str]) -> bool:
    """The speaker may have spaces too. Only a confidence and a time follow."""
    last = after[after.index("<NA>", 3) :] if "<NA>" in after[3:] else []
    return len(after) > 2 and not any(map(_NUMBER.fullmatch, after[:2])) and all(map(_is_value, last))


_STM = _Layout("recording channel speaker start end <label> text", 2, lambda after: True)
_RTTM = _Layout("SPEAKER recording channel start duration <NA> <NA> speaker <NA> <NA>", 1, _fits_rttm)
_CTM = _Layout(
    "recording channel start duration word confidence",
    1,
    lambda after: 0 < len(after) <= 4 and all(map(_is_value, after[1:2])),  # a type and a speaker may follow
)


def stm(content: str, recording: str = "") -> Annotation:
    found = Annotation()
    for number, fields in _lines(content):
        if not (line := _split(number, fields, _STM, recording, found)):
            continue
        (channel, speaker), words, extra = line.before, line.after, None
        if words and re.fullmatch(r"<(?!unk>|sil>)[^<>]*>", words[0], re.IGNORECASE):
            extra, words = {"label": words[0][1:-1]}, words[1:]
        if " ".join(words).lower() in _NOT_SCORED or speaker.lower() in _NOT_SCORED:
            found.left_out["that the STM marks as not to be scored"] += 1
        else:
            text = _stm_words(words, line.recording)
            found.intervals.append(
                Interval(number, *line.times, text, speaker, line.recording, channel, extra=extra)
            )
    return found


def _stm_words(words: list[str], recording: str) -> str:
    """Take the first of `{ um / uh / @ }`, and `(uh)`, which scoring may pass over, as `uh`.

    TED-LIUM adds `<sil>`, a pronunciation's number as in `the(2)`, and the utterance's id at the end.
    """
    text = " ".join(words[:-1] if words and words[-1].startswith(f"({recording}-") else words)
    for _ in range(_MOST_ALTERNATIONS_NESTED if "{" in text else 0):
        text = _ALTERNATION.sub(lambda match: "".join(re.split(r"(?<!\S)@(?!\S)", match[1])), text)
    bare = (re.sub(r"^\(([^()]+)\)$|(?<=\w)\(\d\)$", r"\1", word) for word in text.split())
    return " ".join(word for word in bare if word != "<sil>")


def rttm(content: str, recording: str = "") -> Annotation:
    found = Annotation()
    for number, (kind, *fields) in _lines(content):
        if _OTHER_RTTM_TYPES.fullmatch(kind.upper()):
            continue
        if not (line := _split(number, fields if kind.upper() == "SPEAKER" else [], _RTTM, recording, found)):
            continue
        (start, duration), (word, _, *name) = line.times, line.after
        for _ in range(2):
            name = name[:-1] if len(name) > 1 and _is_value(name[-1]) else name
        text, speaker = (" ".join(part for part in parts if part != "<NA>") for parts in ([word], name))
        found.intervals.append(
            Interval(number, start, round(start + duration, 6), text, speaker, line.recording, line.before[0])
        )
    return found


def ctm(content: str, recording: str = "") -> Annotation:
    """Return one tier of words or phones. Of alternatives, the first is taken."""
    found, is_alternative = Annotation(), False
    for number, fields in _lines(content):
        if tag := next((field for field in fields if field in ("<ALT_BEGIN>", "<ALT>", "<ALT_END>")), None):
            is_alternative = tag == "<ALT>"
        elif not is_alternative and (line := _split(number, fields, _CTM, recording, found)):
            (start, duration), (word, score, _, speaker) = line.times, [*line.after, "NA", "NA", "NA"][:4]
            found.intervals.append(
                Interval(
                    number,
                    start,
                    round(start + duration, 6),
                    unless_silence(word),
                    "" if speaker in _ABSENT else speaker,
                    line.recording,
                    line.before[0],
                    tier="",
                    extra=None if score in _ABSENT else {"score": _number(score)},
                )
            )
    if is_alternative:
        found.problems.append((number, "the file ends before <ALT_END>"))
    return found


def _lines(content: str) -> Iterator[tuple[int, list[str]]]:
    split = enumerate((line.lstrip("\ufeff").split() for line in content.split("\n")), 1)
    return ((number, fields) for number, fields in split if fields and not fields[0].startswith((";;", "#")))


def _split(
    number: int, fields: list[str], layout: _Layout, recording: str, found: Annotation
) -> _Line | None:
    """Find where the recording's name ends, or note that the line does not fit."""
    name = recording.split()
    is_known = len(name) > 1 and fields[: len(name)] == name
    fitting = []
    for size in [len(name)] if is_known else range(1, min(len(fields), _MOST_WORDS_IN_A_NAME)):
        at = size + layout.before_times
        before, times, after = fields[size:at], fields[at : at + 2], fields[at + 2 :]
        if len(times) < 2 or not all(map(_NUMBER.fullmatch, times)) or not layout.fits(after):
            continue
        # A time in the place of the channel or speaker means that a field is missing, or is one too many.
        signs = (_USUAL_CHANNEL.fullmatch(before[0]), not _has_fraction(before[-1]))
        if any(signs) if size == 1 or is_known else all(signs) and fields[:1] != name:
            fitting.append((" ".join(fields[:size]), before, times, after))
    # In `talk 2 1 0 0.5 2.5 yes`, the times may be 0 and 0.5, or 0.5 and 2.5.
    if len(fitting) > 1 and not _has_fraction(fitting[0][2][0]) and all(map(_has_fraction, fitting[1][2])):
        cause = f"its recording could be {fitting[0][0]!r} or {fitting[1][0]!r}; use names with no spaces"
    elif not fitting:
        cause = f"a line must be `{layout.usage}`, with its times in seconds"
    else:
        own_name, before, times, after = fitting[0]
        start, second = map(_number, times)
        if start >= 0 and second >= (start if layout is _STM else 0):
            return _Line(own_name, before, (start, second), after)
        cause = f"its times are {times[0]} and {times[1]}, so it starts before 0 or ends before its start"
    found.problems.append((number, cause))
    return None


def _has_fraction(field: str) -> bool:
    return bool(_NUMBER.fullmatch(field)) and not field.isdigit()


def _number(field: str) -> float:
    return float(field.replace(",", "."))
