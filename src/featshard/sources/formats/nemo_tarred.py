"""NeMo's tarred sets: `audio_N.tar` beside `tarred_audio_manifest.json`, whose rows say `shard_id`."""

import functools
import re
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from featshard.errors import FeatshardError, ItemError
from featshard.items import Item, with_origin
from featshard.sources.archives import tars
from featshard.sources.archives.paths import archive_of
from featshard.sources.formats import Corpus, Format, Preview, Report, SourceSettings
from featshard.sources.parsing import ids, manifests, rows
from featshard.sources.parsing.records import Record
from featshard.sources.parsing.suffixes import media_stem

T = TypeVar("T")
_MANIFESTS = ("tarred_audio_manifest.json", "tarred_audio_manifest.jsonl")
_TAR = re.compile(r"audio_(\d+)\.tar")
_FURTHER_OFFSET = re.compile(r"-sub\d+(?=\.\w+$|$)")


def detect(preview: Preview) -> bool:
    if _TAR.fullmatch(preview.path.name) or preview.path.is_dir():
        return _manifest(preview.path) is not None
    names = set(preview.record) if preview.layout else set()
    is_tarred = "audio_filepath" in names and ("shard_id" in names or preview.path.name in _MANIFESTS)
    return is_tarred and _folder_of_tars(preview.path, preview.source) is not None


def _manifest(path: Path) -> Path | None:
    folder = path.parent if _TAR.fullmatch(path.name) else path
    return (
        next((folder / name for name in _MANIFESTS if (folder / name).is_file()), None)
        if folder.is_dir()
        else path
    )


def _folder_of_tars(manifest: Path, source: SourceSettings) -> Path | None:
    """The manifests of single shards lie a folder below."""
    tried = [manifest.parent / source.root] if source.root else [manifest.parent, manifest.parent.parent]
    return next((folder for folder in tried if any(folder.glob("audio_*.tar"))), None)


def read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    manifest = _manifest(path)
    if manifest is None or (folder := _folder_of_tars(manifest, source)) is None:
        raise FeatshardError(
            f"{path} needs {_MANIFESTS[0]} beside audio_0.tar and the rest. Correct the path or `format`."
        )
    tars_of = report.shared(_Tars)
    if match := _TAR.fullmatch(path.name):
        found = tars_of.rows(manifest, folder, match[1], source, report)
    else:
        found = manifests.read_rows(manifest, source, report)

    @functools.lru_cache(4)
    def members(tar: str) -> dict[str, tuple[int, int]]:
        if not _plain(folder / tar).is_file():
            raise FeatshardError(
                f"{manifest} lists audio in {folder / tar}, which is missing. "
                "Copy it there, or give the tars that you have as `path`."
            )
        report.used(folder / tar)
        return _members(_plain(folder / tar))

    def convert(row: manifests.Row) -> Item:
        tar, item = f"audio_{tars_of.shard(row, folder)}.tar", rows.to_item(row)
        if item.id == ids.UNKNOWN:
            item.id = ids.from_place(item, "", False)
        if (span := _find(item.audio, members(tar))) is None:
            raise ItemError(f"{item.audio!r} is not in {tar}")
        item.audio = tar
        return with_origin(item, member=span)

    return str(folder), manifests.items_of(manifest, found, source, report, convert)


def _find(audio: str, members: Mapping[str, T]) -> T | None:
    """A further offset has no member of its own, and a member may have been transcoded."""
    names = (audio, _FURTHER_OFFSET.sub("", audio))
    return next(
        (members[key] for name in names for key in (name, media_stem(name) or name) if key in members), None
    )


def _members(tar: Path) -> dict[str, tuple[int, int]]:
    listed = tars.members(tar)
    return {media_stem(name) or name: span for name, span in listed.items()} | listed


def _plain(tar: Path) -> Path:
    """Return the tar as a file, also where it was opened as a folder."""
    found = archive_of(tar)
    return Path(tar) if found and found[0].file == str(tar) else tar


class _Tars:
    """What the paths of a source share, where `path` names its tars one by one."""

    def __init__(self) -> None:
        self._manifest: Path | None = None
        self._holders = functools.lru_cache(1)(self._list_all)

    def shard(self, row: manifests.Row, folder: Path) -> str:
        """Older manifests have no `shard_id`."""
        if (given := row.get("shard_id")) is None:
            if (found := _find(str(row.get("audio")), self._holders(folder))) is None:
                raise ItemError(f"{row.get('audio')!r:.200} is in none of the tars in {folder}")
            return found
        if not (number := str(given).removesuffix(".0")).isdigit():
            raise ItemError(f"`shard_id` is {given!r:.60}; it must be the number of its tar")
        return number

    def _list_all(self, folder: Path) -> dict[str, str]:
        found = (_TAR.fullmatch(tar.name) for tar in folder.glob("audio_*.tar"))
        return {name: m[1] for m in found if m for name in _members(_plain(folder / m[0]))}

    def rows(
        self, manifest: Path, folder: Path, shard: str, source: SourceSettings, report: Report
    ) -> Iterator[Record]:
        """Yield one tar's rows. The manifest is read once."""
        if manifest != self._manifest:
            self._manifest, self._database = manifest, sqlite3.connect("", check_same_thread=False)
            self._database.execute("CREATE TABLE rows (shard TEXT, line, row)")
            for line, row in manifests.read_rows(manifest, source, report):
                try:
                    values = (self.shard(row, folder), line, msgspec.json.encode(row))
                    self._database.execute("INSERT INTO rows VALUES (?, ?, ?)", values)
                except ItemError as error:
                    report.problem(manifest, line, error)
            self._database.execute("CREATE INDEX by_shard ON rows (shard)")
        query = "SELECT line, row FROM rows WHERE shard = ? ORDER BY rowid"
        for line, row in self._database.execute(query, [shard]):
            yield line, msgspec.json.decode(row)


FORMAT = Format("nemo_tarred", 50, detect, read, detected_at_top=True, reads_single_tars=True)
