"""Jasper's JSON: a list of `transcript` and `files`. Each file, one for each speed, is an item."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from featshard.errors import ItemError
from featshard.items import Item, Origin
from featshard.sources.formats import Corpus, Format, Preview, Report, SourceSettings
from featshard.sources.parsing import records, rows
from featshard.sources.parsing.roots import rooted

_OWN_KEYS = ("files", "transcript", "original_duration", "original_num_samples")


def detect(preview: Preview) -> bool:
    if preview.path.is_dir():
        return _manifest(preview.path).is_file() and detect(preview.at(_manifest(preview.path)))
    return (
        bool(preview.layout)
        and isinstance(preview.record.get("files"), list)
        and "transcript" in preview.record
    )


def _manifest(path: Path) -> Path:
    return path / "manifest.json" if path.is_dir() else path


def read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    path = _manifest(path)
    report.took(audio="files", text="transcript")
    return rooted(source, path.parent, report.converted(path, _files(path, report), _item))


def _files(path: Path, report: Report) -> Iterator[tuple[int, tuple[dict[str, Any], object]]]:
    for number, record in records.read(path, report):
        files = record.get("files")
        for file in files if files and isinstance(files, list) else [None]:
            yield number, (record, file)


def _item(pair: tuple[dict[str, Any], object]) -> Item:
    record, file = pair
    if not isinstance(file, dict) or not isinstance(file.get("fname"), str):
        raise ItemError('`files` must be a list such as [{"fname": "a.wav"}]')
    name = unicodedata.normalize("NFC", unquote(PurePosixPath(file["fname"]).stem))  # as `export` escapes ids
    carried = {key: value for key, value in record.items() if key not in _OWN_KEYS}
    carried = {
        f"original_{key}" if key in ("id", "duration") else key: value for key, value in carried.items()
    }
    item = rows.to_item(carried | {"id": name, "audio": file["fname"], "text": record.get("transcript")})
    if stated := rows.number(file, "duration"):
        item.origin = Origin(stated=stated)
    return item


FORMAT = Format(
    "jasper", 130, detect, read, has_columns=False, detected_at_top=True, audio_lies_elsewhere=True
)
