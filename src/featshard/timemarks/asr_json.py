"""Time marks in JSON, as Whisper and its kin, whisper.cpp, transformers and Libri-Light write them."""

import json
import math
import re
from contextlib import suppress
from typing import Any

from featshard.timemarks import captions
from featshard.timemarks.intervals import Annotation, Interval

_LISTS = ("voice_activity", "segments", "transcription", "chunks")
_HAS_A_LIST = re.compile(rf'"({"|".join(_LISTS)})"\s*:\s*\[\s*[][{{]|\A\s*\[\s*\{{[^{{}}]*"(start|begin)')
_NAMES = {
    "start": ("start", "start_time", "begin", "begin_time", "onset", "offset"),
    "end": ("end", "end_time", "stop", "stop_time", "offset"),
    "text": ("text", "transcript", "transcription", "sentence", "words", "wrd", "txt", "word"),
    "speaker": ("speaker", "speaker_id", "spk", "spk_id", "spkid", "client_id"),
}


def has_marks(content: str) -> bool:
    """Tell such a file from other JSON beside a recording, also where it is broken."""
    return bool(_HAS_A_LIST.search(content))


def parse(content: str, recording: str = "") -> Annotation:
    found = Annotation()
    try:
        document = json.loads(content)
        json.dumps(document, ensure_ascii=False).encode()  # refuses half of a surrogate pair
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", f"{error!s:.100}")
        return Annotation(problems=[(getattr(error, "lineno", 0), f"this is not valid JSON ({cause})")])
    document = document if isinstance(document, dict) else {"segments": document}
    if not (key := next((key for key in _LISTS if isinstance(document.get(key), list)), None)):
        return Annotation(problems=[(0, f"it has none of the lists {', '.join(_LISTS)} at its top")])
    for number, entry in enumerate(document[key], 1):
        try:
            interval = _voice_activity(entry, document) if key == "voice_activity" else _segment(entry)
        except ValueError as error:
            found.problems.append((0, f"entry {number} of `{key}`: {error}"))
            continue
        captions.add_spoken(found, interval, interval.text)
    return found


def _segment(entry: object) -> Interval:
    if not isinstance(entry, dict):
        raise ValueError('it must be like {"start": 0.5, "end": 2.0, "text": "Hello."}')
    named = {re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", key).lower(): value for key, value in entry.items()}
    row = {own: next((named.pop(key) for key in keys if key in named), None) for own, keys in _NAMES.items()}
    if isinstance(offsets := entry.get("offsets"), dict):  # whisper.cpp counts milliseconds
        start, end = (_seconds(name, offsets.get(name)) / 1000 for name in ("from", "to"))
    elif isinstance(pair := entry.get("timestamp"), list) and len(pair) == 2:
        # transformers leaves the last end open where the audio stops in the middle of a word.
        start, end = _seconds("start", pair[0]), math.inf if pair[1] is None else _seconds("end", pair[1])
    elif row["end"] is None and "duration" in named:
        start = _seconds("start", row["start"])
        end = round(start + _seconds("duration", named["duration"]), 6)
    else:
        start, end = _seconds("start", row["start"]), _seconds("end", row["end"])
    if isinstance(text := row["text"], list):  # of words with their own times
        text = " ".join(_segment_word(word) for word in text)
    speaker = "" if row["speaker"] in (None, "?") else str(row["speaker"])
    return Interval(0, start, end, "" if text is None else str(text), speaker)


def _segment_word(word: object) -> str:
    return str(word.get("word") or word.get("text") or "") if isinstance(word, dict) else str(word)


def _voice_activity(span: object, document: dict[str, Any]) -> Interval:
    if not isinstance(span, list) or len(span) != 2:
        raise ValueError("it must be like [0.5, 4.2]")
    book, speaker = document.get("book_meta"), document.get("speaker")
    about = {"snr": document.get("snr"), "book": book.get("id") if isinstance(book, dict) else None}
    extra = {name: value for name, value in about.items() if isinstance(value, str | int | float)}
    return Interval(
        0,
        _seconds("start", span[0]),
        _seconds("end", span[1]),
        speaker="" if speaker is None else str(speaker),
        extra={name: value for name, value in extra.items() if value == value} or None,  # no NaN
    )


def _seconds(name: str, value: object) -> float:
    if value is None:
        raise ValueError(f"`{name}` is missing")
    with suppress(ValueError):
        parts = str(value).replace(",", ".").split(":")  # or H:MM:SS.s
        seconds = sum(float(part) * 60**place for place, part in enumerate(reversed(parts[-3:])))
        if len(parts) <= 3 and 0 <= seconds < 1e10:
            return seconds
    raise ValueError(f"`{name}` is {value!r:.60}; it must be a time in seconds")
