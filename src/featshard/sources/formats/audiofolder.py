"""Hugging Face's audiofolder: a `metadata.csv` or `metadata.jsonl` with `file_name`, in any folder."""

import os
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from featshard import audio
from featshard.audio.decode import END_TOLERANCE, exact_length
from featshard.errors import ItemError
from featshard.items import Item, with_origin
from featshard.sources.formats import Corpus, Format, Located, Preview, Report, SourceSettings
from featshard.sources.parsing import folders, manifests
from featshard.sources.parsing.suffixes import audio_stem
from featshard.sources.report import file_hash, not_among

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.tsv", "metadata.parquet")


def detect(preview: Preview) -> bool:
    if preview.path.name in _METADATA[:3]:
        return "file_name" in preview.record
    return any(name in names for _, names in preview.listings for name in _METADATA)


def read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    if path.name in _METADATA and path.is_file():
        return source.root or str(path.parent), _listed(path, path.parent, source, report)
    return source.root or str(path), _items(folders.require(path), source, report)


def _items(top: Path, source: SourceSettings, report: Report) -> Iterator[Located]:
    listed = array("q")
    for folder, names in folders.walk(top, report):
        if name := next((name for name in _METADATA if name in names), None):
            for located in _listed(folder / name, top, source, report):
                listed.append(file_hash(os.path.join(top, located[0].audio)))  # noqa: PTH118
                yield located
    known = np.sort(np.frombuffer(listed, np.int64))
    for folder, names in folders.walk(top, report.trial()) if len(known) else ():
        for name in not_among(known, folder, [name for name in names if audio_stem(name)]):
            report.left_out.add(f"{folder / name}: no metadata file lists it")


def _listed(path: Path, top: Path, source: SourceSettings, report: Report) -> Iterator[Located]:
    prefix, root = folders.prefix(path.parent, top), source.root or str(top)

    def convert(row: manifests.Row) -> Item:
        item = manifests.to_item(row)
        item.audio = os.path.join(prefix, item.audio)  # noqa: PTH118
        only_describes = (
            item.duration
            and not item.sources
            and all(row.get(name) in (None, "") for name in ("start", "end"))
        )
        if only_describes and not _spans_its_file(item, root):
            with_origin(item, stated=item.duration).duration = None
        return item

    if path.suffix == ".parquet":
        from featshard.sources.parsing import columnar

        found = columnar.read_rows(path, source, report)
    else:
        found = manifests.read_rows(path, source, report)
    return manifests.items_of(path, found, source, report, convert)


def _spans_its_file(item: Item, root: str) -> bool:
    """An item that its `duration` gives whole keeps it, since stores hold a digest of it."""
    whole, seconds = Item(item.id, item.audio), item.duration or 0
    try:
        if exact := exact_length(whole, root):
            count, rate = exact
            return count <= audio.num_samples(seconds, rate) <= count + END_TOLERANCE * rate
    except (ItemError, OSError, ValueError):
        return False
    stated = audio.estimate_duration(whole, root)  # a lossy file's header may count its padding
    return stated is not None and seconds != round(seconds, 1) and abs(stated - seconds) < 2 * END_TOLERANCE


FORMAT = Format("audiofolder", 80, detect, read)
