"""GigaSpeech's and WenetSpeech's JSON: one document, whose `audios` each have `segments`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from featshard.errors import FeatshardError, ItemError
from featshard.items import Item
from featshard.sources.columns import ColumnMap
from featshard.sources.formats import Corpus, Format, Located, Preview, Report, SourceSettings
from featshard.sources.parsing import rows, text
from featshard.sources.parsing.roots import rooted

_FILES = ("GigaSpeech.json", "WenetSpeech.json")
_START = re.compile(r'\s*\{\s*("[^"]*"\s*:\s*("[^"]*"|[\w.]+)\s*,\s*)*"audios"\s*:\s*\[\s*\{')
_OF_THE_RECORDING = ("aid", "source", "category")


def _document(path: Path) -> Path:
    return next((path / name for name in _FILES if (path / name).is_file()), path) if path.is_dir() else path


def detect(preview: Preview) -> bool:
    start = " ".join(preview.at(_document(preview.path)).lines)
    return bool(_START.match(start)) and '"segments"' in start


def read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    path = _document(path)
    return rooted(source, path.parent, _items(path, source, report))


def _items(path: Path, source: SourceSettings, report: Report) -> Iterator[Located]:
    columns: ColumnMap | None = None
    for number, recording in enumerate(_recordings(path, report), 1):
        segments = recording.get("segments") if isinstance(recording, dict) else None
        if not isinstance(segments, list) or not all(isinstance(segment, dict) for segment in segments):
            report.problem(
                path, 0, f"recording {number} of `audios` must have `path` and a list of `segments`"
            )
            continue
        if not segments:
            report.left_out.add(f"{path}: {recording.get('path')!r} has no segments")
        shared = {name: recording[name] for name in ("path", *_OF_THE_RECORDING) if name in recording}
        report.unread_columns += [
            name for name in recording if name not in ("segments", *shared, *report.unread_columns)
        ][:20]
        for segment in segments:
            usual = {own: name for own, name in (("id", "sid"), ("text", "text_tn")) if name in segment}
            columns = columns or ColumnMap(usual | source.columns, report)
            where = f"{path}, segment {segment.get('sid', number)!s:.100}"
            try:
                yield _item(columns.rename(shared | segment)), where, 0
            except ItemError as error:
                report.problem(where, 0, error)


def _item(row: dict[str, Any]) -> Item:
    return rows.to_item(row | {"speaker": None} if row.get("speaker") == "N/A" else row)


def _recordings(path: Path, report: Report) -> Iterator[Any]:
    import ijson

    found = ijson.sendable_list()
    parser = ijson.items_coro(found, "audios.item", use_float=True)
    try:
        for block in filter(None, text.blocks(path, report)):
            parser.send(block.encode())
            yield from found
            found.clear()
        parser.close()
    except (ijson.JSONError, UnicodeError, OverflowError) as error:
        cause = " ".join(str(error).split())
        raise FeatshardError(
            f"{path} is truncated, or not valid JSON ({cause:.200}). Copy it again."
        ) from None


FORMAT = Format("gigaspeech", 30, detect, read, detected_at_top=True)
