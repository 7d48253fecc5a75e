"""SRT and WebVTT. The cues are found here; `captions` and `repeats` reduce them to what was said."""

import re

from featshard.timemarks import captions, repeats
from featshard.timemarks.intervals import Annotation
from featshard.timemarks.repeats import Cue

_CLOCK = r"(?:(\d{1,4}):(?=[0-5]?\d:))?(\d{1,3}):([0-5]?\d)(?:[,.](?!1000\b)(\d{1,9}))?"
_TIMES = re.compile(rf"{_CLOCK}\s*-->\s*{_CLOCK}(?:\s++(?!.*-->).*)?")
# Also with a damaged arrow, or none, so that such a line is refused and does not become text.
_MEANT_AS_TIMES = re.compile(
    r"-?[\d:]{3}.*-->|(?=.*-->).*\d:\d\d[:,.]\d|[\d:]+:\d+[,.]\d{3}\W+[\d:]+:\d|\d+:\d+:\d+[,.]\d{3}\W*$"
)
_NO_CUE = re.compile(r"(NOTE|STYLE|REGION|WEBVTT)(\s|$)")
_EXAMPLE = "`00:00:01,000 --> 00:00:02,500`"


def parse(content: str, recording: str = "") -> Annotation:
    found = Annotation()
    cues = _cues([line.lstrip("\ufeff") for line in content.split("\n")], found)
    cues = repeats.without_highlighting(cues)
    for cue in cues:
        cue.lines = captions.without_markup(cue.lines)
    captions.add_cues(found, repeats.without_scrolling(cues, is_automatic="><c>" in content))
    return found


def _cues(lines: list[str], found: Annotation) -> list[Cue]:
    filled = [place for place, line in enumerate(lines) if line.strip()]
    timed = [rank for rank, place in enumerate(filled) if _MEANT_AS_TIMES.match(lines[place].strip())]
    is_vtt = any(
        lines[place].lstrip().startswith("WEBVTT") for place in filled[: timed[0] if timed else None]
    )
    if filled and not timed and not is_vtt:
        found.problems.append((filled[0] + 1, f"it has no times such as {_EXAMPLE}"))
    head = filled[: timed[0]] if timed else []
    is_numbered = bool(head) and lines[head[-1]].strip().isdigit()
    if lost := [place for place in head[:-1] if lines[place].strip().isdigit() and not is_vtt]:
        found.problems.append((lost[0] + 1, f"this cue has no times such as {_EXAMPLE}"))
    cues, seen = [], set()
    for rank, following in zip(timed, [*timed[1:], len(filled)], strict=False):
        first, body = filled[rank], filled[rank + 1 : following]
        if body and following < len(filled):  # its last line may be the next cue's number or name
            last = body[-1]
            is_name = not lines[last - 1].strip() and filled[following] == last + 1
            is_number = lines[last].strip().isdigit() and (is_numbered or is_name)
            body, is_numbered = body[:-1] if is_name or is_number else body, is_number
        if not (times := _TIMES.fullmatch(lines[first].strip())):
            found.problems.append((first + 1, f"its times must be like {_EXAMPLE}"))
            continue
        start, end = _seconds(*times.groups()[:4]), _seconds(*times.groups()[4:])
        text = _text_lines(lines, body, is_vtt, found)
        if (
            key := (start, end, *text)
        ) not in seen:  # joined pieces of a stream repeat the cues at their ends
            seen.add(key)
            cues.append(Cue(first + 1, start, end, text, starts_afresh=first + 1 not in body[:1]))
    return cues


def _text_lines(lines: list[str], places: list[int], is_vtt: bool, found: Annotation) -> list[str]:
    """In WebVTT, an empty line ends the text. SRT's players go on, up to the next cue's number."""
    text, is_skipped = list[str](), False
    for place in places:
        line = lines[place].strip()
        if not lines[place - 1].strip():
            is_skipped = bool(_NO_CUE.match(line)) if is_vtt else is_skipped
            if text and not is_skipped and (not lines[place - 1] if is_vtt else line.isdigit()):
                found.problems.append((place + 1, f"this cue has no times such as {_EXAMPLE}"))
                break
        if not is_skipped:
            text.append(line)
    return text


def _seconds(hours: str | None, minutes: str, seconds: str, fraction: str | None) -> float:
    return round(3600 * int(hours or 0) + 60 * int(minutes) + int(seconds) + float(f"0.{fraction or 0}"), 6)
