"""SpeechBrain's JSON and CSV. `start` and `stop` count samples, and `duration` only describes the file."""

import re
from pathlib import Path
from typing import Any

from featshard.errors import ItemError
from featshard.items import MAX_ITEM_SECONDS, Item, with_origin
from featshard.sources.columns import plain
from featshard.sources.formats import Corpus, Format, Preview, Report, SourceSettings
from featshard.sources.parsing import manifests, records, rows
from featshard.sources.parsing.roots import rooted

_MOST_SAMPLES = 1e12
_SHORTEST = 160  # samples; a smaller `start` or span must have been meant as seconds
_MOST_SECONDS = 4000  # a whole number over this, as a `length`, counts samples


def detect(preview: Preview) -> bool:
    if preview.layout:
        return preview.layout == "keyed"
    row = {plain(name): cell for name, cell in preview.record.items()}
    audio = plain(preview.source.columns.get("audio") or "wav")
    if not {"id", audio} <= set(row):
        return False
    if manifests.PLACEHOLDER.match(row[audio]) or f"{audio}_format" in row:
        return True
    described = "duration" in row and not {"start", "offset", "end"} & set(row)
    has_times = any(preview.source.columns.get(own) for own in ("start", "end")) or "end_time" in row
    return "wav" in row and ((described and not has_times) or {"start", "stop"} <= set(row))


def read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    other_format = "json" if records.layout_of(path, report) else "csv"
    without_placeholder = manifests.Placeholders()

    def convert(row: dict[str, Any]) -> Item:
        item = _item(manifests.flattened(row), other_format, source, report)
        item.audio = without_placeholder(item.audio)
        return item

    return rooted(
        source, path.parent, report.converted(path, manifests.read_rows(path, source, report), convert)
    )


def _item(row: dict[str, Any], other_format: str, source: SourceSettings, report: Report) -> Item:
    advice = f"if its times are in seconds, set `format: {other_format}`"
    first, stop = _samples(row, "start", advice), _samples(row, "end", advice)
    if stop and stop < first:
        raise ItemError(f"`stop` is {stop}, before `start` at {first}")
    if 0 < max(first, stop) < _SHORTEST or 0 < stop - first < _SHORTEST:
        raise ItemError(
            f"SpeechBrain counts samples, so it starts at sample {first} "
            f"and stops at {stop or 'the end'}; {advice}"
        )
    length = "duration" if "duration" in row else "length"
    set_aside = source.columns.get("duration", "") is None
    stated = None if first or stop or set_aside else rows.number(row, length, _MOST_SAMPLES)
    if (
        stated
        and stated.is_integer()
        and stated > (_MOST_SECONDS if length == "length" else MAX_ITEM_SECONDS)
    ):
        report.note(f"`{length}` is too large for seconds, so it is carried as `num_samples`")
        row, stated = {"num_samples": int(stated)} | row, None
    item = rows.to_item(row | dict.fromkeys(("start", "end", length)))
    if first or stop:  # as in SpeechBrain, a `stop` that equals `start` means the end of the file
        return with_origin(item, samples=(first, stop if stop > first else None))
    return with_origin(item, stated=stated) if stated else item


def _samples(row: dict[str, Any], name: str, advice: str) -> int:
    value = row.get(name)
    if not (match := re.fullmatch(r"(\d{1,15})(\.00?)?", str(value or 0))):
        raise ItemError(
            f"`{'stop' if name == 'end' else name}` is {value!r:.60}, "
            f"but SpeechBrain counts samples, in plain digits; {advice}"
        )
    return int(match[1])


FORMAT = Format("speechbrain", 150, detect, read)
