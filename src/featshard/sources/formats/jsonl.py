"""featshard's own format as JSON Lines: one object per line, with `id` and `audio`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from featshard.items import MAX_ITEM_SECONDS, Item
from featshard.sources.formats import Corpus, Format, Located, Preview, Report, SourceSettings
from featshard.sources.parsing import manifests, records, rows, text
from featshard.sources.parsing.roots import rooted


class _PlainRow(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A row that needs no conversion. Checking it in C makes millions of rows several times faster."""

    id: Annotated[str, Meta(min_length=1)]
    audio: Annotated[str, Meta(min_length=1)]
    text: str = ""
    speaker: str = ""
    start: Annotated[float, Meta(ge=0, le=rows.MAX_SECONDS)] = 0.0
    duration: Annotated[float, Meta(gt=0, le=MAX_ITEM_SECONDS)] | None = None
    channel: Annotated[int, Meta(ge=0, le=int(rows.MAX_SECONDS))] | None = None


def detect(preview: Preview) -> bool:
    return preview.layout is not None


def read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    may_be_plain = not source.columns and records.layout_of(path, report) == "lines"
    items = _items(path, source, report) if may_be_plain else manifests.read_items(path, source, report)
    if {"key", "wav"} <= set(records.first(path, report)):  # WeNet's paths start at its recipe's folder
        return rooted(source, path.parent, items)
    return manifests.with_root(path, source, report, items)


def _items(path: Path, source: SourceSettings, report: Report) -> Iterator[Located]:
    decode_plain, file = msgspec.json.Decoder(_PlainRow).decode, str(path)
    report.took(**{name: name for name in records.first(path, report) if name in rows.ITEM_COLUMNS})
    for number, line in text.lines(path, report):
        try:
            row = decode_plain(line)
        except (msgspec.DecodeError, RecursionError):
            break  # the other rows will be like this one
        item = Item(row.id, row.audio, row.text, row.speaker, row.start or 0.0, row.duration, row.channel)
        yield item, file, number
    else:
        return
    yield from manifests.read_items(path, source, report, first_line=number)


FORMAT = Format("jsonl", 170, detect, read, aliases=("json", "wenet"))
