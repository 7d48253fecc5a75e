"""Cuts each item at its time marks, or into even pieces."""

import copy
import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from msgspec import structs

from featshard import audio
from featshard.errors import ItemError, plural
from featshard.items import MAX_ITEM_SECONDS, Item, Origin
from featshard.sources.archives import placing
from featshard.sources.archives.paths import archive_of
from featshard.sources.parsing import ids
from featshard.sources.report import Located, Report, place
from featshard.sources.segments.sidecars import Sidecars
from featshard.sources.settings import SegmentSettings
from featshard.timemarks import Interval
from featshard.timemarks.nist import CHANNELS

_WARNINGS = {
    "split": "longer than `segments.max`, so each was split, and its pieces have no text",
    "overlong": "past the end of the audio, and so cut short there",
}


def cut(
    items: Iterator[Located], root: str, path: Path, settings: SegmentSettings, report: Report
) -> Iterator[Located]:
    cutter = _Cutter(root, settings, report)
    sidecars = Sidecars(path, settings, report) if settings.by == "sidecar" else None
    for item, file, line in items:
        try:
            require_plain(item)
            if sidecars:
                yield from cutter.at_marks(item, sidecars)
            else:
                yield from ((piece, file, line) for piece in cutter.evenly(item))
        except ItemError as error:
            report.problem(file, line, f"item {item.id!r}: {error}")
    if sidecars:
        sidecars.report_the_rest()
    for kind, count in cutter.counts.items():
        report.note(
            f"{plural(count, 'segment')} {'was' if count == 1 else 'were'} {_WARNINGS[kind]}", topic=kind
        )


def is_transformed(item: Item) -> bool:
    """Say whether the item's time is not simply that of one file."""
    origin = item.origin or Origin()
    changes = (item.sources, origin.averaged, origin.effects, origin.augmentation, origin.trim)
    return item.speed != 1 or any(changes)


def require_plain(item: Item) -> None:
    if is_transformed(item):
        raise ItemError(
            "it is mixed or transformed, which `segments` cannot cut. "
            "Store it with the `audio` extractor, and cut in a source made `from` that one"
        )


class _Cutter:
    def __init__(self, root: str, settings: SegmentSettings, report: Report) -> None:
        self._root, self._settings, self._report = root, settings, report
        self.counts: Counter[str] = Counter()

    def evenly(self, item: Item) -> list[Item]:
        if (length := self._length(item)) is None:
            return [item]  # a job reports why it cannot be read
        total, rate = length
        first, count = (
            round(item.start * rate),
            None if item.duration is None else round(item.duration * rate),
        )
        if item.origin and item.origin.samples:
            first, end = item.origin.samples
            count = end and end - first
        count = min(count or total, total - first)
        most = self._settings.longest
        if count <= most * rate:
            return [item]
        return list(self._pieces(item, first, count, rate, most))

    def at_marks(self, item: Item, sidecars: Sidecars) -> Iterator[Located]:
        if item.start or (item.origin and (item.origin.samples or item.origin.cell)) or item.is_command:
            raise ItemError("`segments: {by: sidecar}` needs items that are whole files; use `by: time`")
        if (found := sidecars.of(os.path.join(self._root, item.audio))) is None:  # noqa: PTH118
            return
        file, marks = found
        self._note_columns(file, marks)
        total, rate = self._length(item) or (None, 1000)
        channels = self._channels(item, marks)
        seen: Counter[str] = Counter()
        for mark in sorted(marks, key=lambda mark: (mark.start, mark.end)):
            end = min(mark.end, mark.start + MAX_ITEM_SECONDS if total is None else total / rate)
            if mark.end < mark.start or mark.start < 0:
                self._report.problem(
                    file, mark.line, f"it ends at {mark.end:g} s, before its start at {mark.start:g} s"
                )
            elif round((end - mark.start) * rate) <= 0:
                cause = "has no length" if end == mark.end else "starts after the audio's end"
                self._report.left_out.add(
                    f"{place(str(file), mark.line)}: the mark at {mark.start:g} s {cause}"
                )
            else:
                self.counts.update(["overlong"] * (end + 0.001 < mark.end < math.inf))
                for piece in self._of_mark(
                    item, mark._replace(end=end), rate, channels.get(mark.channel, item.channel)
                ):
                    seen[piece.id] += 1
                    piece.id += f"~{seen[piece.id]}" if seen[piece.id] > 1 else ""
                    yield piece, str(file), mark.line

    def _of_mark(self, item: Item, mark: Interval, rate: int, channel: int | None) -> Iterator[Item]:
        extra = (item.extra or {}) | (mark.extra or {})
        described = structs.replace(
            item, text=mark.text, speaker=mark.speaker or item.speaker, channel=channel, extra=extra or None
        )
        seconds, most = round(mark.end - mark.start, 9), self._settings.longest
        if seconds <= most:
            yield _piece(described, mark.start, seconds)
        else:
            yield from self._pieces(described, round(mark.start * rate), round(seconds * rate), rate, most)

    def _pieces(self, item: Item, first: int, count: int, rate: int, most: float) -> Iterator[Item]:
        """Cut at whole samples, so that the pieces join with none lost or doubled."""
        self.counts.update(["split"] * bool(item.text))
        number = math.ceil(count / max(1, int(most * rate)))
        extra = {name: value for name, value in (item.extra or {}).items() if name != "supervisions"}
        blank = structs.replace(item, text="", extra=extra or None)
        for start, end in itertools.pairwise(first + count * step // number for step in range(number + 1)):
            yield _piece(blank, start / rate, (end - start) / rate)

    def _note_columns(self, file: Path, marks: list[Interval]) -> None:
        kind = f"*{file.suffix}" if file.suffix else file.name
        told = [own for own in ("text", "speaker") if any(getattr(mark, own) for mark in marks)]
        self._report.took(**dict.fromkeys(("start", "end", *told), kind))

    def _channels(self, item: Item, marks: list[Interval]) -> dict[str, int]:
        """Most files say `1` throughout, and mean all of the audio. A call has a side on each channel."""
        names = {mark.channel for mark in marks}
        if item.channel is not None or not names <= set(CHANNELS) or names == {"1"}:
            return {}
        layout = audio.stated_layout(*self._placed(item))
        return CHANNELS if layout and layout[1] > 1 else {}

    def _length(self, item: Item) -> tuple[int, int] | None:
        if item.is_command:
            if (seconds := audio.estimate_duration(item, self._root)) is None:
                raise ItemError("it comes from a command, so its duration is unknown; add `reco2dur`")
            return int((item.start + seconds) * 1000), 1000
        try:
            return audio.recording_length(*self._placed(item))
        except (ItemError, ValueError):
            return None

    def _placed(self, item: Item) -> tuple[Item, str]:
        if not archive_of(self._root):
            return item, self._root
        return placing.place(copy.copy(item), self._root), placing.real_folder(self._root)


def _piece(item: Item, start: float, duration: float) -> Item:
    return structs.replace(
        item,
        id=item.id + ids.span(start, duration),
        start=start,
        duration=duration,
        origin=origin_with(item.origin, stated=None, samples=None),
    )


def origin_with(origin: Origin | None, **fields: None) -> Origin | None:
    """Return an origin with some fields cleared, or None if that leaves nothing."""
    cleared = origin and structs.replace(origin, **fields)
    return None if cleared == Origin() else cleared
