"""Files of time marks, each read by its format's own rules: text in, labelled intervals out."""

from collections.abc import Callable

from featshard.timemarks import asr_json, nist, subtitles, textgrid
from featshard.timemarks.intervals import Annotation, Interval

__all__ = ["MANY_RECORDINGS", "PARSERS", "Annotation", "Interval"]

# By suffix, with those that say most first. Each takes the file's text, and its recording's name if known.
PARSERS: dict[str, Callable[[str, str], Annotation]] = {
    ".stm": nist.stm,
    ".textgrid": textgrid.parse,
    ".vtt": subtitles.parse,
    ".srt": subtitles.parse,
    ".json": asr_json.parse,
    ".rttm": nist.rttm,
    ".ctm": nist.ctm,
}
MANY_RECORDINGS = (".stm", ".rttm", ".ctm")  # each line names its recording
