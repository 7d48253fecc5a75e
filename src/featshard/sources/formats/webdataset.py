"""Audio in a tar, gzipped or not, as WebDataset has it: `KEY.mp3` with `KEY.json` or `KEY.txt`."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from featshard.errors import FeatshardError, ItemError
from featshard.items import Item
from featshard.sources.archives.archive import Archive
from featshard.sources.archives.paths import ArchivePath, archive_of
from featshard.sources.columns import ColumnMap
from featshard.sources.formats import Corpus, Format, Located, Preview, Report, SourceSettings
from featshard.sources.formats import folder as audio_folder
from featshard.sources.parsing import folders, manifests, records, rows, text
from featshard.sources.parsing.suffixes import TRANSCRIPTS, audio_stem, is_archive, media_stem


def _tar_at(path: Path) -> Archive | None:
    found = archive_of(path)
    return found[0] if found and not found[1] and not found[0].is_zip else None


def detect(preview: Preview) -> bool:
    has_archives = any(is_archive(name) for _, names in preview.listings for name in names)
    return bool(_tar_at(preview.path)) or (has_archives and not preview.has_audio)


def _archives(path: Path, source: SourceSettings, report: Report) -> list[Path]:
    """Return the archives of a folder, or of an archive that holds no audio itself."""
    if (tar := _tar_at(path)) and any(map(audio_stem, tar.members)):
        return []
    listings = folders.walk(path, report) if path.is_dir() else ()
    return [folder / name for folder, names in listings for name in names if is_archive(name)]


def read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    if not (found := archive_of(path)) or found[1]:
        raise FeatshardError(f"{path} is no tar, and holds none. Correct the path or `format`.")
    # The member is the whole item, so its sidecar's times and paths only say where it once came from.
    given = manifests.without_times(source.columns) | {"audio": None, "channel": None}
    is_cut = bool(given.get("start") or given.get("end"))
    return str(path), _items(found[0], ColumnMap(given, report), is_cut, report)


def _items(tar: Archive, columns: ColumnMap, is_cut: bool, report: Report) -> Iterator[Located]:
    names = [name for name in tar.members if not _is_hidden(name)]
    with_audio = {_key(name) for name in names if audio_stem(name)}
    keys = set()
    for member in names:
        stem = audio_stem(member) or (_key(member) not in with_audio and media_stem(member))
        if not stem:
            continue
        keys.add(_key(member))
        try:
            row = _sidecars(tar, (stem, _key(member)), columns, report)
            row = {"id": stem} | row | {"audio": f"{tar.path}/{member}"}
            yield _item(row, is_cut), f"{tar.path}:{member}", 0
        except ItemError as error:
            report.problem(f"{tar.path}:{member}", 0, error)
    orphans = (name for name in names if name.endswith((".json", *TRANSCRIPTS)) and _key(name) not in keys)
    for key in dict.fromkeys(map(_key, orphans)):
        report.left_out.add(f"{tar.path}:{key} has no audio")


def _is_hidden(member: str) -> bool:
    name = member.rpartition("/")[2]
    return name.startswith(".") or (name.startswith("__") and name.endswith("__"))


def _key(member: str) -> str:
    folder, slash, name = member.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _sidecars(tar: Archive, stems: tuple[str, str], columns: ColumnMap, report: Report) -> dict[str, Any]:
    def content(suffix: str) -> str:
        name = next((stem + suffix for stem in stems if stem + suffix in tar.members), None)
        if name is None:
            return ""
        if tar.sizes(name)[0] > text.MAX_LINE:
            raise ItemError(f"its {suffix} is longer than {text.MAX_LINE:,} bytes")
        report.used(path := f"{tar.path}/{name}")
        with suppress(UnicodeError):  # WebDataset has UTF-8; a packed folder may have what any file has
            if not report.encoding:
                return tar.read(name).decode("utf-8-sig")
        return text.document(ArchivePath(path), report)

    row = columns.rename(records.parse(found)) if (found := content(".json")) else {}
    for suffix in TRANSCRIPTS:
        if not row.get("text") and (found := content(suffix)):
            row["text"] = found.strip() if suffix == ".txt" else audio_folder.spoken(found, suffix)
            report.took(text=f"*{suffix}")
    return row


def _item(row: dict[str, Any], is_cut: bool) -> Item:
    row = row | {"sources": None, "original_sources": row.get("sources")}
    return rows.to_item(row) if is_cut else rows.described(row)


FORMAT = Format("webdataset", 140, detect, read, aliases=("tar",), is_a_tar=True, archives=_archives)
