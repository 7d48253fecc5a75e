"""Lhotse's manifests: cuts, Shar, or recordings with supervisions."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from featshard.errors import FeatshardError, ItemError
from featshard.items import Item
from featshard.sources.formats import Corpus, Format, Located, Preview, Report, SourceSettings
from featshard.sources.formats.lhotse.cuts import Converter
from featshard.sources.parsing import records, text
from featshard.sources.parsing.lookup import Lookup, scratch_database
from featshard.sources.parsing.roots import rooted
from featshard.sources.report import place

_JSON = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
_KINDS = ("cuts", "supervisions", "recordings")


def detect(preview: Preview) -> bool:
    if preview.path.is_dir():
        return bool(_manifests(preview.path, preview.report))
    return bool(preview.layout and _kind(preview.record))


def _kind(record: dict[str, Any]) -> str | None:
    if "audio" in record or "audio_filepath" in record:
        return None
    if "tracks" in record or "supervisions" in record or str(record.get("type")).endswith("Cut"):
        return "cuts"
    if "sources" in record and "sampling_rate" in record and "num_samples" in record:
        return "recordings"
    return "supervisions" if "recording_id" in record and not {"path", "wav", "file"} & set(record) else None


def _manifests(folder: Path, report: Report, named: bool = True) -> dict[Path, str]:
    patterns = [f"*{kind}*.json*" for kind in _KINDS] if named else ["*.json*"]  # there may be millions
    found = {path for pattern in patterns for path in folder.glob(pattern) if not path.name.startswith(".")}
    paths = [path for path in sorted(found) if path.name.endswith(_JSON) and path.is_file()]
    kinds = {path: _kind(records.first(path, report)) for path in paths if not text.is_binary(path)}
    return {path: kind for path, kind in kinds.items() if kind}


def read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    paths = _choose(path, report) if path.is_dir() else [path]
    kind = _kind(records.first(paths[0], report)) or "cuts"
    report.took(
        audio="recording", start="start", duration="duration", text="supervisions", speaker="supervisions"
    )
    if kind == "cuts":
        items = _cuts(paths, source, report)
    elif kind == "supervisions":
        items = _supervisions(paths[0], _recordings_for(paths[0], report), source, report)
    elif supervisions := _sibling(paths[0], "recordings", "supervisions"):
        items = _supervisions(supervisions, paths[0], source, report)
    else:
        report.note(f"no supervisions lie beside {paths[0]}, so each recording is one item, with no text")
        convert = Converter(paths[0], source).recording
        items = report.converted(paths[0], records.read(paths[0], report), convert)
    return rooted(source, paths[0].parent, items)


def _choose(folder: Path, report: Report) -> list[Path]:
    found = _manifests(folder, report) or _manifests(folder, report, named=False)
    for wanted in _KINDS:
        paths = [path for path, kind in found.items() if kind == wanted]
        sets = {
            re.sub(r"\.\d+\.json", ".json", path.name) if wanted == "cuts" else path.name for path in paths
        }
        if len(sets) > 1:
            raise FeatshardError(
                f"{folder} holds several sets of {wanted} ({', '.join(sorted(sets)):.300}). "
                "Give one of these files as the source."
            )
        if paths:
            return paths
    raise FeatshardError(f"{folder} holds no cuts or recordings of Lhotse. Correct the path or `format`.")


def _sibling(path: Path, kind: str, other_kind: str) -> Path | None:
    if kind not in path.name:
        return None
    stem = path.name.replace(kind, other_kind).rpartition(".json")[0]
    return next((found for end in _JSON if (found := path.with_name(stem + end)).is_file()), None)


def _recordings_for(supervisions: Path, report: Report) -> Path:
    if named := _sibling(supervisions, "supervisions", "recordings"):
        return named
    found = [
        path for path, kind in _manifests(supervisions.parent, report, False).items() if kind == "recordings"
    ]
    if len(found) != 1:
        raise FeatshardError(
            f"{supervisions} holds supervisions, which need their recordings. "
            "Put those beside it, with `recordings` for `supervisions` in the name."
        )
    return found[0]


def _cuts(paths: list[Path], source: SourceSettings, report: Report) -> Iterator[Located]:
    for path in paths:
        yield from report.converted(path, records.read(path, report), Converter(path, source).cut)


def _supervisions(path: Path, recordings: Path, source: SourceSettings, report: Report) -> Iterator[Located]:
    converter = Converter(path, source)
    with scratch_database() as database:
        rows = (
            (number, str(record.get("id")), msgspec.json.encode(record).decode())
            for number, record in records.read(recordings, report)
        )
        lookup = Lookup(database, recordings, rows, report)

        def convert(record: dict[str, Any]) -> Item:
            if (found := lookup.get(str(record.get("recording_id")))) is None:
                raise ItemError(f"the recording {record.get('recording_id')!r} is not in {recordings.name}")
            return converter.supervision(record, msgspec.json.decode(found))

        yield from report.converted(path, records.read(path, report), convert)
        for number, key in lookup.unused():
            report.left_out.add(f"{place(str(recordings), number)}: {key!r} has no supervision")


FORMAT = Format(
    "lhotse",
    40,
    detect,
    read,
    aliases=("shar",),
    has_columns=False,
    detected_at_top=True,
    redundant_files=("archive", "manifest"),
    audio_lies_elsewhere=True,
    durations_cut=True,
)
