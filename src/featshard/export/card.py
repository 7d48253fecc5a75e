"""The README.md of a Parquet export. Its YAML head tells `datasets` the splits; the rest is for people."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from featshard.errors import FeatshardError
from featshard.util import units

CARD_FILE = "README.md"
_BEGIN, _END = "<!-- `featshard export` rewrites from here -->", "<!-- to here -->"


def updated(
    path: Path,
    info: Mapping[str, Any],
    schema: Any,
    splits: Mapping[str, Mapping[str, Any]],
    as_json: Sequence[str],
    overwrite: bool,
) -> str:
    """Return the card's new text. What a user wrote there, such as a licence, stays."""
    head, body = _parts(path)
    if "configs" in head and _BEGIN not in body and not overwrite:
        raise FeatshardError(
            f"{path} describes another data set. Choose another folder, or pass --overwrite."
        )
    files = [{"split": split, "path": f"{split}/*.parquet"} for split in sorted(splits)]
    head["configs"] = [{"config_name": "default", "data_files": files}]
    head.pop("dataset_info", None)  # `datasets` would hold the new files to its old counts
    head.setdefault("tags", ["speech", "featshard"])
    before, _, rest = body.partition(_BEGIN)
    ours = "\n\n".join([_BEGIN, *_sections(info, schema, splits, as_json), _END])
    after = rest.partition(_END)[2] or "\n"
    head_text = yaml.safe_dump(head, sort_keys=False, allow_unicode=True)
    return f"---\n{head_text}---\n{before.rstrip()}\n\n{ours}{after}"


def _parts(path: Path) -> tuple[dict[str, Any], str]:
    if not path.exists():
        return {}, f"\n# {_escaped(path.resolve().parent.name)}\n\nPrecomputed speech features."
    try:
        text = path.read_text(encoding="utf-8-sig")
        match = re.match(r"---\s*\n(.*?)^---\s*?(\n|\Z)", text, re.S | re.M)
        return (dict(yaml.safe_load(match[1]) or {}), text[match.end() :]) if match else ({}, text)
    except (yaml.YAMLError, ValueError, TypeError):
        raise FeatshardError(
            f"{path} is no UTF-8 text with a YAML mapping at its head. Mend or remove it."
        ) from None


def _sections(
    info: Mapping[str, Any], schema: Any, splits: Mapping[str, Mapping[str, Any]], as_json: Sequence[str]
) -> list[str]:
    counts = [(name, f"{of['items']:,}", units.hours(of["seconds"])) for name, of in sorted(splits.items())]
    features = {name: entry for name, entry in info["features"].items() if name in schema.names}
    columns = [
        (field.name, "JSON text" if field.name in as_json else str(field.type).replace("item: ", ""))
        for field in schema
        if field.name not in features
    ]
    return [
        '```python\nimport datasets\n\nsplits = datasets.load_dataset("THIS FOLDER OR REPOSITORY")\n'
        'splits = splits.with_format("numpy")  # arrays, with time first\n```',
        _table(("split", "items", "length"), counts),
        _table(("column", "type"), columns),
        _table(
            ("feature", "holds", "made by"), [(name, _holds(e), _maker(e)) for name, e in features.items()]
        ),
    ]


def _holds(entry: Mapping[str, Any]) -> str:
    if entry["encoding"] in ("wav", "flac"):
        return f"{entry['encoding']} at {entry['sample_rate']:,} Hz; cast to datasets.Audio() to decode it"
    if entry["encoding"] in ("text", "marks"):
        return "text" if entry["encoding"] == "text" else "time marks: start and end in seconds, label, score"
    shape = ", ".join("frames" if size is None else str(size) for size in entry["shape"])
    shift = f", a frame every {entry['frame_shift'] * 1000:.4g} ms" if entry["frame_shift"] else ""
    return f"{entry['dtype']} ({shape}){shift}"


def _maker(entry: Mapping[str, Any]) -> str:
    parts = [_public(entry["extractor"])]
    if model := entry["model"]:
        parts.append(f"{_public(model['name'])} at {model['revision']}")
    if settings := {key: _public(value) for key, value in entry["settings"].items() if value is not None}:
        parts.append(json.dumps(settings))
    return "; ".join(parts)


def _public(value: Any) -> Any:
    """A card gets published, so it names files without their folders."""
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *([_escaped(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escaped(text: str) -> str:
    """Users' names and settings stay text on the page."""
    return re.sub(r"[\\`*\[\]<>|&$~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))
