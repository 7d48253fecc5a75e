"""Time marks as their tools write them: SRT, WebVTT, RTTM, STM and JSON."""

import html
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from featshard.errors import ItemError
from featshard.sources.columns import Columns
from featshard.sources.parsing import records, rows, text
from featshard.sources.report import Report


class Mark(NamedTuple):
    line: int
    start: float
    end: float
    text: str = ""
    speaker: str = ""
    recording: str = ""  # where the file covers several
    channel: str = ""  # as NIST writes it: A or 1, B or 2
    extra: dict[str, Any] | None = None


_CLOCK = r"(?:(\d{1,4}):)?(\d{1,2}):(\d{1,2})(?:[,.](\d{1,6}))?"
_TIMES = re.compile(rf"{_CLOCK}\s*-->\s*{_CLOCK}(?:\s.*)?")
_VOICE = re.compile(r"<v(?:\.[^\s>]*)?\s+([^>]+)>")
_MARKUP = re.compile(
    r"</?(?:[biuvc]|font|ruby|rt|lang|span)(?:[.\s][^<>]*)?>|<[\d:.]+>|\{\\[^{}]*\}", re.IGNORECASE
)
_NOT_SPEECH = ("ignore_time_segment_in_scoring", "inter_segment_gap")
_RTTM_TYPES = re.compile(r"[A-Z]+([-_/][A-Z]+)*")


def subtitles(path: Path, report: Report) -> Iterator[Mark]:
    """Read SRT or WebVTT."""
    lines = [line.strip() for _, line in text.lines(path, report, keep_blanks=True)]
    starts = [place for place, line in enumerate(lines) if "-->" in line and re.match(r"-?[\d:]{3}", line)]
    if not starts and any(lines) and not any(line.startswith("WEBVTT") for line in lines):
        report.problem(path, 0, "it has no times such as `00:00:01,000 --> 00:00:02,500`")
    for first, following in zip(starts, [*starts[1:], len(lines)], strict=False):
        if not (times := _TIMES.fullmatch(lines[first])):
            report.problem(path, first + 1, "its times must be like `00:00:01,000 --> 00:00:02,500`")
            continue
        words = " ".join(_cue_text(lines[first + 1 : following], following < len(lines)))
        voices = set(_VOICE.findall(words))
        speaker = html.unescape(voices.pop().strip()) if len(voices) == 1 else ""
        words = " ".join(html.unescape(_MARKUP.sub("", words)).split())
        yield Mark(first + 1, _seconds(*times.groups()[:4]), _seconds(*times.groups()[4:]), words, speaker)


def _cue_text(lines: list[str], another_follows: bool) -> Iterator[str]:
    """Take the lines up to the next cue's number or name, without WebVTT's comments."""
    if another_follows and lines and (lines[-1].isdigit() or (len(lines) > 1 and not lines[-2])):
        lines = lines[:-1]
    is_comment, is_new = False, False
    for line in lines:
        if is_new and line:
            is_comment = bool(re.match(r"(NOTE|STYLE|REGION|WEBVTT)(\s|$)", line))
        is_new = not line
        if not is_comment:
            yield line


def _seconds(hours: str | None, minutes: str, seconds: str, fraction: str | None) -> float:
    return round(3600 * int(hours or 0) + 60 * int(minutes) + int(seconds) + float(f"0.{fraction or 0}"), 6)


def rttm(path: Path, report: Report) -> Iterator[Mark]:
    for number, fields in _nist_lines(path, report):
        try:
            if fields[0].upper() != "SPEAKER" and _RTTM_TYPES.fullmatch(fields[0]):
                continue  # words, and facts about speakers
            if len(fields) < 8 or fields[0].upper() != "SPEAKER":
                raise ItemError("a line must be `SPEAKER recording channel start duration <NA> <NA> speaker`")
            start, duration = _numbers(start=fields[3], duration=fields[4])
            words, speaker = ("" if field == "<NA>" else field for field in (fields[5], fields[7]))
            yield Mark(number, start, round(start + duration, 6), words, speaker, fields[1], fields[2])
        except ItemError as error:
            report.problem(path, number, error)


def stm(path: Path, report: Report) -> Iterator[Mark]:
    for number, fields in _nist_lines(path, report):
        try:
            if len(fields) < 5:
                raise ItemError("a line must be `recording channel speaker start end <label> text`")
            start, end = _numbers(start=fields[3], end=fields[4])
        except ItemError as error:
            report.problem(path, number, error)
            continue
        has_label = len(fields) > 5 and re.fullmatch(r"<[^<>]*,[^<>]*>|<(NA|[oO]|)>", fields[5])
        words = " ".join(fields[6 if has_label else 5 :])
        if words.lower() in _NOT_SPEECH or fields[2].lower() in _NOT_SPEECH:
            report.filtered["that the STM marks as not to be scored"] += 1
        else:
            label = {"label": fields[5][1:-1]} if has_label else None
            yield Mark(number, start, end, words, fields[2], fields[0], fields[1], label)


def _nist_lines(path: Path, report: Report) -> Iterator[tuple[int, list[str]]]:
    return (
        (number, line.split())
        for number, line in text.lines(path, report)
        if not line.startswith((";;", "#"))
    )


def _numbers(**cells: Any) -> list[float]:
    if missing := [name for name, cell in cells.items() if cell in (None, "")]:
        raise ItemError(f"`{missing[0]}` is missing")
    points = {name: cell.replace(",", ".") if isinstance(cell, str) else cell for name, cell in cells.items()}
    return [rows.number(points, name) or 0.0 for name in cells]


def from_json(path: Path, report: Report) -> Iterator[Mark]:
    """Read Libri-Light's `voice_activity`, or `segments` as Whisper writes them."""
    try:
        document = records.parse(text.document(path, report))
        if "voice_activity" in document:
            yield from _voice_activity(document)
        elif isinstance(segments := document.get("segments"), list):
            columns = Columns({"id": None, "audio": None}, report.trial())
            for segment in segments:
                row = columns.rename(segment) if isinstance(segment, dict) else {}
                start, end = _numbers(start=row.get("start"), end=row.get("end"))
                yield Mark(0, start, end, str(row.get("text") or "").strip(), str(row.get("speaker", "")))
        else:
            raise ItemError("it has neither `voice_activity` nor `segments`")
    except ItemError as error:
        report.problem(path, 0, error)


def _voice_activity(document: dict[str, Any]) -> Iterator[Mark]:
    spans, book = document["voice_activity"], document.get("book_meta")
    if not isinstance(spans, list) or not all(isinstance(span, list) and len(span) == 2 for span in spans):
        raise ItemError("`voice_activity` must be a list such as [[0.5, 4.2], [5.0, 9.1]]")
    about = {"snr": document.get("snr"), "book": book.get("id") if isinstance(book, dict) else None}
    speaker, extra = document.get("speaker"), rows.extra_columns(about)
    for span in spans:
        start, end = _numbers(start=span[0], end=span[1])
        yield Mark(0, start, end, "", "" if speaker is None else str(speaker), extra=extra)
