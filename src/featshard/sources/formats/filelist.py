"""A list with no header: `path|speaker|text` as VITS has it, bare paths, or WeNet's list of tars."""

from pathlib import Path

from featshard.items import Item
from featshard.sources.formats import Corpus, Format, Preview, Report, SourceSettings
from featshard.sources.parsing import fields, manifests, rows, text
from featshard.sources.parsing.roots import exists, rooted
from featshard.sources.parsing.suffixes import is_archive, media_stem


def detect(preview: Preview) -> bool:
    if preview.path.is_dir():
        return (preview.path / "metadata.csv").is_file() and detect(preview.at(preview.path / "metadata.csv"))
    if not preview.lines or preview.layout:
        return False
    first, has_fields = fields.first_field(preview.lines[0]), fields.is_list(preview.lines)
    if has_fields:
        return bool(media_stem(first)) or exists(preview.path.parent / f"{first[:200]}.wav".replace("\0", ""))
    return (bool(media_stem(first)) or is_archive(first)) and not any(mark in first for mark in "\t,;")


def _archives(path: Path, source: SourceSettings, report: Report) -> list[Path]:
    """Return the archives, if the list is one of those."""
    first = Preview(path, source, report).lines[:1]
    if not (first and is_archive(first[0])):
        return []
    tops = (Path(source.root),) if source.root else (path.parent, *path.parent.parents, Path.cwd())
    top = next((top for top in tops if exists(top / first[0])), tops[0])
    return [top / line for _, line in text.lines(path, report)]


def read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    path = path / "metadata.csv" if path.is_dir() else path
    found = fields.read_rows(path, source, report)
    return rooted(source, path.parent, manifests.items_of(path, found, source, report, _item))


def _item(row: manifests.Row) -> Item:
    return rows.to_item(row if media_stem(row["audio"]) else row | {"audio": f"{row['audio']}.wav"})


FORMAT = Format(
    "filelist", 70, detect, read, aliases=("vits", "piper"), detected_at_top=True, archives=_archives
)
