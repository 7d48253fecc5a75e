"""Parquet and Arrow files, and the folders that Hugging Face `datasets` downloads or saves."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from featshard.errors import FeatshardError, ItemError
from featshard.items import Item, with_origin
from featshard.sources.formats import Corpus, Format, Located, Preview, Report, SourceSettings
from featshard.sources.parsing import folders, ids, manifests, records, rows, text
from featshard.sources.parsing.roots import exists
from featshard.sources.parsing.suffixes import media_stem

_ROWS_LOOKED_AT = 10
_SUFFIXES = (".parquet", ".arrow", ".feather")
_SAVED = ("state.json", "dataset_dict.json", "dataset_info.json")
_SHARD_NUMBER = re.compile(r"[-_.]?\d+(-of-\d+)?(-[0-9a-f]{16})?$")
_ONE_OF = re.compile(r"(.+)-\d+-of-(\d+)")
_SPLIT = re.compile(r"(?<![a-z])(train|test|valid|dev|eval|val(?![a-z]))", re.IGNORECASE)


def detect(preview: Preview) -> bool:
    if not preview.path.is_dir():
        if not preview.path.is_file():
            return False
        with preview.path.open("rb") as file:
            return preview.path.suffix in _SUFFIXES or file.read(6).startswith((b"PAR1\x15", b"ARROW1"))
    first = next((folder / name for folder, names in preview.listings for name in _tables(names)), None)
    if first is None or (preview.has_audio and not preview.has_file(_SAVED)):
        return False
    from featshard.sources.parsing import columnar  # pyarrow takes 0.2 s to import

    return columnar.has_audio_column(first, preview.source)


def _tables(names: list[str]) -> list[str]:
    """`map` leaves its results beside the data, as cache-*.arrow."""
    return [name for name in names if name.endswith(_SUFFIXES) and not re.match(r"cache-|metadata\.", name)]


def read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    if not path.is_dir():
        if path.suffix == ".arrow" and path.name not in (
            _listed(path.with_name("state.json"), "_data_files", report) or [path.name]
        ):
            report.note(f"{path} is left from an earlier `save_to_disk`. Give its folder, and not its files")
        return source.root or str(path.parent), _items(path, path.parent, None, source, report)
    files = [folder / name for folder, names in folders.walk(path, report) for name in _tables(names)]
    files = _of_the_last_save(files, path, report)
    if not files:
        raise FeatshardError(f"{path} holds no Parquet or Arrow file. Correct the path or `format`.")
    for file in files:
        report.used(file.with_name("dataset_info.json"))
    splits = {file: _split_of(file.relative_to(path)) for file in files}
    if len(names := sorted(set(splits.values()))) > 1 and "split" not in source.where:
        report.note(
            f"{path} has the splits {', '.join(names):.200}, and all are read. "
            f"To take one, set `where: {{split: {names[-1]}}}`"
        )
    found = (_items(file, path, splits[file], source, report, len(names) > 1) for file in files)
    return source.root or str(path), itertools.chain.from_iterable(found)


def _of_the_last_save(files: list[Path], top: Path, report: Report) -> list[Path]:
    """`save_to_disk` deletes nothing: a folder may hold shards and splits of an earlier dataset."""
    kept: list[Path] = []
    for folder, tables in itertools.groupby(files, lambda file: file.parent):
        splits = _listed(folder.parent / "dataset_dict.json", "splits", report) if folder != top else None
        if splits is None or folder.name in splits:
            names = _listed(folder / "state.json", "_data_files", report)
            kept += tables if names is None else [folder / name for name in names]
    if lost := next((file for file in kept if not file.is_file()), None):
        raise FeatshardError(f"{lost} is missing, though state.json lists it. Copy it there.")
    for file in sorted(set(files) - set(kept)):
        report.used(file)
        report.left_out.add(
            f"{file}: it is left from an earlier `save_to_disk`, and the last does not list it"
        )
    series = Counter((file.parent, m[1], int(m[2])) for file in kept if (m := _ONE_OF.match(file.name)))
    for (folder, name, total), count in series.items():
        if count != total or sum(other[:2] == (folder, name) for other in series) > 1:
            report.note(
                f"{folder} has {count:,} of the {total:,} files {name}-*-of-{total:05d}, and all its "
                "tables are read. If some are missing, or left from another version, correct that"
            )
    return kept


def _listed(path: Path, key: str, report: Report) -> list[str] | None:
    """Return the names that one of `save_to_disk`'s own files lists, if it is there."""
    try:
        entries = records.parse(text.document(path, report)).get(key) if path.is_file() else None
    except ItemError as error:
        raise FeatshardError(f"{path}: {error}. Copy it again.") from None
    if not isinstance(entries, list):
        return None
    return [Path(str(entry.get("filename") if isinstance(entry, dict) else entry)).name for entry in entries]


def _split_of(file: Path) -> str:
    """Find it in `data/train-00000-of-00002.parquet`, `train/data-00000-of-00001.arrow` and the like."""
    stem = _SHARD_NUMBER.sub("", file.stem)
    if file.suffix == ".arrow" and (match := _SPLIT.search(stem)):
        return stem[match.start() :]  # the cache writes NAME-train.arrow
    named = next((name for name in (stem, *reversed(file.parts[:-1])) if _SPLIT.search(name)), None)
    return named or (stem if stem not in ("", "data", "part", "shard") else file.parent.name) or "data"


def _items(
    path: Path, top: Path, split: str | None, source: SourceSettings, report: Report, several: bool = False
) -> Iterator[Located]:
    from featshard.sources.parsing import columnar

    name, prefix = str(path.relative_to(top)), "" if source.root else folders.prefix(path.parent, top)
    held_in = str(path) if source.root else name
    is_cut = bool(source.columns.get("start") or source.columns.get("end"))
    number, has_names = 0, True

    def numbered() -> Iterator[tuple[int, manifests.Row]]:
        nonlocal number, has_names
        found = columnar.read_rows(path, source, report)
        head = list(itertools.islice(found, _ROWS_LOOKED_AT))
        names = {getattr(row.get("audio"), "path", None) for _, row in head}
        has_names = len(names) > 1 or len(head) < _ROWS_LOOKED_AT  # else each clip is called audio.wav
        for number, row in itertools.chain(head, found):
            yield number, {"split": split} | row if split and (several or "split" in source.where) else row

    def convert(row: manifests.Row) -> Item:
        if not isinstance(clip := row.get("audio"), columnar.Clip):
            return beside(manifests.to_item(row))
        if not (clip.cell or clip.path):
            raise ItemError("its row holds no audio")
        row = row | {"audio": held_in if clip.cell else clip.path}
        item = rows.to_item(row) if is_cut else rows.described(row)
        if not clip.cell:
            return beside(item)
        if item.id == ids.UNKNOWN:
            own = has_names and clip.path and clip.path.rpartition("/")[2]
            item.id = (
                folders.composed(media_stem(own) or own)
                if own
                else f"{name.rpartition('.')[0]}-{number - 1:06d}"
            )
            item.id += ids.span(item.start, item.duration) if is_cut else ""
        return with_origin(item, cell=clip.cell)

    def beside(item: Item) -> Item:
        """A relative path starts beside its table or, as in a repository, at the top."""
        if prefix and exists(top / prefix / item.audio):
            item.audio = os.path.join(prefix, item.audio)  # noqa: PTH118
        return item

    return manifests.items_of(path, numbered(), source, report, convert)


FORMAT = Format("parquet", 20, detect, read, aliases=("arrow",))
