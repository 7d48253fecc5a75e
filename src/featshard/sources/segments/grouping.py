"""Cuts items at the marks of a stored feature: joins marks across short pauses, and pads the ends.

Times here are whole milliseconds from the item's start, as in the pieces' ids.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from featshard import audio
from featshard.errors import ItemError, plural
from featshard.extractors.raw import vad
from featshard.format.marks import Mark
from featshard.items import Item
from featshard.sources.parsing import ids
from featshard.sources.report import Report
from featshard.sources.segments.cutting import origin_with, require_plain
from featshard.sources.settings import SegmentSettings
from featshard.util import units

PAUSE, PAD = 1.0, 0.1  # seconds, unless the config says otherwise
_SENTENCE_END = re.compile(r"[.!?\u2026\u3002\uff01\uff1f\u061f\u0964]\W*$")
_SENTENCE_WORTH = 300  # milliseconds that the end of a sentence adds to a pause, in choosing a cut
_PER_MILLISECOND = vad.RATE // 1000


class Span(NamedTuple):
    start: int
    end: int
    label: str = ""


def joined(spans: Sequence[Span], pause: int, most: int) -> Iterator[Span]:
    """Join spans, which are sorted by their starts, across pauses and up to a length of `most`."""
    run, end = list[Span](), 0
    for span in spans:
        if run and span.start - end >= pause:
            yield from _of_run(run, end, most)
            run = []
        run.append(span)
        end = max(end, span.end)
    yield from _of_run(run, end, most)


def _of_run(spans: Sequence[Span], run_end: int, most: int) -> Iterator[Span]:
    """Cut at the best pause among those that leave neither side short."""
    first = 0
    while first < len(spans):
        start, end, last, cuts = spans[first].start, spans[first].end, first + 1, []
        while last < len(spans):
            gap, rest = spans[last].start - end, run_end - spans[last].start
            worth = gap + _SENTENCE_WORTH * bool(_SENTENCE_END.search(spans[last - 1].label))
            cuts.append((gap >= 0, 4 * rest >= most, 2 * (end - start) >= most, worth, last, end))
            if max(end, spans[last].end) - start > most:
                *_, last, end = max(cuts)
                break
            end, last = max(end, spans[last].end), last + 1
        yield Span(start, end, " ".join(span.label for span in spans[first:last] if span.label))
        first = last


def padded(pieces: Sequence[Span], pad: int, most: int, total: int) -> Iterator[Span]:
    """Widen each piece, to at most the middle of a pause and a length of `most`."""
    middles = [(before.end + after.start) // 2 for before, after in itertools.pairwise(pieces)]
    for piece, (low, high) in zip(pieces, itertools.pairwise([0, *middles, total]), strict=False):
        room = max(0, min(pad, (most - (piece.end - piece.start)) // 2))
        start, end = (
            min(piece.start, max(low, piece.start - room)),
            max(piece.end, min(high, piece.end + room)),
        )
        yield Span(start, min(end, start + most), piece.label)


class Cutter:
    def __init__(self, settings: SegmentSettings, report: Report) -> None:
        self._name, self._report, self._most = settings.at, report, int(settings.longest * 1000 + 1e-6)
        self._pause = round(1000 * (PAUSE if settings.pause is None else settings.pause))
        self._pad = round(1000 * (PAD if settings.pad is None else settings.pad))
        self._seconds = self._kept = 0.0
        self._split = self._without_text = 0

    def cut(
        self, item: Item, root: str, seconds: float, marks: Sequence[Mark], entry: Mapping[str, Any]
    ) -> list[Item]:
        """Return the pieces. `entry` is that of the marks' feature in `dataset.yaml`."""
        require_plain(item)
        total, to_piece = math.floor(seconds * 1000 + 1e-6), _piece_maker(item, root)
        marks = [mark for mark in marks if mark["label"].strip()]  # the others are silence
        are_words = entry["extractor"] == "align" or any(mark["label"] != "speech" for mark in marks)
        spans = []
        for mark in marks:
            start, end = (min(total, round(mark[key] * 1000)) for key in ("start", "end"))
            span = Span(start, end, mark["label"].strip() * are_words)
            is_long = end - start > self._most + 1  # a rounding error is cut off instead
            spans += self._parts(span, to_piece(span), root) if is_long else [span]
        groups = list(joined(sorted(spans, key=lambda span: span.start), self._pause, self._most))
        found = [span for span in padded(groups, self._pad, self._most, total) if span.end > span.start]
        if len(found) < len(groups):
            self._report.left_out.add(f"item {item.id!r}: a mark of `{self._name}` has no length")
        if not marks:
            self._report.filtered[f"with no marks in `{self._name}`"] += 1
        self._seconds += seconds
        self._kept += sum(span.end - span.start for span in found) / 1000
        if not are_words and len(found) == 1:  # it holds all that is said
            found = [found[0]._replace(label=item.text)]
        self._without_text += bool(item.text and not are_words and len(found) > 1)
        return list(map(to_piece, found))

    def _parts(self, span: Span, whole: Item, root: str) -> list[Span]:
        """Split a mark that is too long, at its quietest points."""
        self._split += bool(span.label)
        try:
            cuts = _quietest_points(audio.load(whole, root), span, self._most)
        except ItemError:  # a job says why
            cuts = []
        if not cuts:
            count = math.ceil((span.end - span.start) / self._most)
            cuts = [span.start + (span.end - span.start) * step // count for step in range(1, count)]
        return list(itertools.starmap(Span, itertools.pairwise([span.start, *cuts, span.end])))

    def remarks(self) -> list[str]:
        if self._split:
            self._report.note(
                f"{plural(self._split, 'mark')} of `{self._name}` lasted longer than `segments.max`. "
                "Each was split, and its label is in no piece's text"
            )
        if self._without_text:
            self._report.note(
                f"the text of {plural(self._without_text, 'item')} is in none of their pieces. "
                "To keep it, cut at the marks of an `align` feature"
            )
        lost = max(0.0, self._seconds - self._kept)
        return [
            f"cut at `{self._name}`: {units.hours(lost)} of {units.hours(self._seconds)} of audio "
            f"({lost / (self._seconds or 1):.0%}) is left out"
        ]


def _quietest_points(sound: audio.Audio, span: Span, most: int) -> list[int]:
    """Cut as `vad` does under its own `max`."""
    if most * _PER_MILLISECOND < vad.RATE // 4:
        return []
    lead = span.start * _PER_MILLISECOND % vad.FRAME
    rest, powers = np.zeros(lead, np.float32), []
    for block in sound.blocks_at(vad.RATE):
        rest = np.concatenate([rest, block.mean(1) if block.ndim > 1 else block])
        frames, rest = np.split(rest, [len(rest) - len(rest) % vad.FRAME])
        powers.append(frames.reshape(-1, vad.FRAME).var(1))
    samples = (lead, lead + (span.end - span.start) * _PER_MILLISECOND)
    parts = list(vad.split(samples, np.concatenate(powers), most * _PER_MILLISECOND))
    return [span.start + (start - lead) // _PER_MILLISECOND for start, _ in parts[1:]]


def _piece_maker(item: Item, root: str) -> Callable[[Span], Item]:
    offset = item.start
    if item.origin and item.origin.samples and item.origin.samples[0]:
        if (layout := audio.stated_layout(item, root)) is None:
            raise ItemError(f"its audio, {item.audio}, cannot be read")
        offset = item.origin.samples[0] / layout[0]
    origin = origin_with(item.origin, stated=None, samples=None)
    extra = {name: value for name, value in (item.extra or {}).items() if name != "supervisions"} or None

    def piece(span: Span) -> Item:
        start, duration = span.start / 1000, (span.end - span.start) / 1000
        return structs.replace(
            item,
            id=item.id + ids.span(start, duration),
            text=span.label,
            start=round(offset + start, 9),
            duration=duration,
            origin=origin,
            extra=extra,
        )

    return piece
