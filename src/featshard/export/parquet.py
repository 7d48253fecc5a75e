"""Parquet files with a typed column for each feature, as one split of a Hugging Face data set."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featshard.errors import FeatshardError
from featshard.export import card
from featshard.export.output import report_progress, staged
from featshard.format import sweep
from featshard.format.index import Rows
from featshard.format.layout import Layout
from featshard.format.reader import StoreReader
from featshard.store import Store, reader_of
from featshard.util.files import atomic

GROUP_BYTES = 32 << 20  # of the store's bytes in a row group, which is all that is held in memory
FILE_BYTES = 500 << 20
_LARGEST_VALUE = 2**31 - 2**20  # Parquet counts a page's bytes in 32 bits
_OURS = b"featshard"  # in a file's metadata: its split's counts, for the card
_SCALARS = {"string": pa.string(), "int": pa.int64(), "float": pa.float64(), "bool": pa.bool_()}
_BASE = {"id": pa.string(), "text": pa.string(), "speaker": pa.string(), "duration": pa.float64()}
_MARKS = pa.list_(
    pa.struct({"start": pa.float64(), "end": pa.float64(), "label": pa.string(), "score": pa.float64()})
)
_AUDIO = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def write(store: Store, out: Path, features: Sequence[str], overwrite: bool) -> list[str]:
    reader, split = reader_of(store), _split_name(Path(store.path).resolve().name)
    layouts = list(map(reader.layout, features))
    columns = _column_types(reader)
    as_json = [name for name, kind in columns.items() if kind is None]
    types = {name: kind or pa.string() for name, kind in columns.items()}
    types |= {layout.name: _type_of(layout) for layout in layouts}
    counts = {"items": len(store), "seconds": store.info["seconds"]}
    schema = pa.schema(types, {_OURS: json.dumps(counts), "huggingface": _audio_features(layouts)})
    splits = {split: counts} | _other_splits(out, split, schema)
    text = card.updated(out / card.CARD_FILE, store.info, schema, splits, as_json, overwrite)
    with staged(out, re.escape(split), overwrite) as folder:
        (folder / split).mkdir()
        tables = _tables(reader, layouts, schema, as_json)
        for number, first in enumerate(tables):
            path = folder / split / f"{number:06d}.parquet"
            with path.open("wb") as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
                for table in itertools.chain([first], tables):
                    writer.write_table(table)
                    if file.tell() >= FILE_BYTES:
                        break
    with atomic(out / card.CARD_FILE) as readme:
        readme.write(text.encode())
    notes = [f"It is the split {split!r} of datasets.load_dataset({str(out)!r})"]
    return notes + [f"The column {name!r} has mixed or nested values, and is JSON text" for name in as_json]


def _split_name(source: str) -> str:
    """`datasets` takes only letters, digits and `_`, and keeps `all` for itself."""
    name = re.sub(r"\W", "_", source)
    return "train" if name.lower() == "all" else name


def _other_splits(out: Path, split: str, schema: pa.Schema) -> dict[str, Any]:
    splits = {}
    for path in sorted(out.glob("*/000000.parquet")):
        if (name := path.parent.name) != split and _OURS in ((other := pq.read_schema(path)).metadata or {}):
            differing = [
                column
                for column in dict.fromkeys([*schema.names, *other.names])
                if not (column in schema.names and column in other.names)
                or schema.field(column).type != other.field(column).type
            ]
            if differing:
                raise FeatshardError(
                    f"{out} holds the split {name!r}, whose column {differing[0]!r} is missing or of another "
                    "type on one side, and all splits must agree. Choose another folder, or other --features."
                )
            splits[name] = json.loads(other.metadata[_OURS])
    return splits


def _column_types(reader: StoreReader) -> dict[str, pa.DataType | None]:
    """Return each metadata column's type; None where its values share none.

    The store keeps numbers with gaps, and lists, as JSON. Parquet has types for those.
    """
    columns = reader.info["columns"]
    seen: dict[str, set[tuple[bool, str]]] = {name: set() for name in columns if columns[name] == "json"}
    for rows in sweep.chunks(reader, [], range(len(reader) if seen else 0), GROUP_BYTES):
        for values, (name, kinds) in itertools.product(reader.metadata_of(rows), seen.items()):
            if is_list := isinstance(value := values[name], list):
                kinds.add((True, "empty"))
            kinds.update(
                (is_list, _kind(each)) for each in (value if is_list else [value]) if each is not None
            )
    return _BASE | {
        name: _shared_type(seen[name]) if name in seen else _SCALARS[columns[name]] for name in columns
    }


def _kind(value: object) -> str:
    if type(value) is int and abs(value) > 2**53:  # a float cannot hold it
        return "large int" if -(2**63) <= value < 2**63 else "other"
    return {str: "string", int: "int", float: "float", bool: "bool"}.get(type(value), "other")


def _shared_type(seen: set[tuple[bool, str]]) -> pa.DataType | None:
    in_lists, kinds = {is_list for is_list, _ in seen}, {kind for _, kind in seen} - {"empty"}
    holders = {"string": {"string"}, "bool": {"bool"}, "int": {"int", "large int"}, "float": {"int", "float"}}
    found = next((_SCALARS[name] for name, held in holders.items() if kinds <= held), None)
    if found is None or len(in_lists) > 1:
        return None
    return pa.list_(found) if True in in_lists else found


def _is_audio_file(layout: Layout) -> bool:
    return layout.encoding.suffix in ("wav", "flac")


def _type_of(layout: Layout) -> pa.DataType:
    if not layout.is_array:
        return pa.string() if layout.kind == "text" else _MARKS
    if _is_audio_file(layout):
        return _AUDIO
    kind = pa.from_numpy_dtype(layout.dtype)
    for size in reversed(layout.fixed_shape):
        kind = pa.list_(kind, size)
    return pa.list_(kind) if layout.varies else kind


def _audio_features(layouts: Sequence[Layout]) -> str:
    """With `decode` on, `datasets` could not give a row at all where torchcodec is missing."""
    features = {
        layout.name: {"_type": "Audio", "sampling_rate": layout.sample_rate, "decode": False}
        for layout in filter(_is_audio_file, layouts)
    }
    return json.dumps({"info": {"features": features}})


def _tables(
    reader: StoreReader, layouts: Sequence[Layout], schema: pa.Schema, as_json: Sequence[str]
) -> Iterator[pa.Table]:
    done = 0
    for rows in sweep.chunks(reader, layouts, range(len(reader)), GROUP_BYTES):
        items = reader.metadata_of(rows)
        for item, name in itertools.product(items, as_json):
            item[name] = None if item[name] is None else json.dumps(item[name], ensure_ascii=False)
        columns = {name: [item[name] for item in items] for name in items[0]}
        columns |= {layout.name: _column(reader, layout, rows, columns["id"]) for layout in layouts}
        yield pa.table(columns, schema)
        report_progress(reader, done, done := done + len(rows))


def _column(reader: StoreReader, layout: Layout, rows: Rows, ids: Sequence[str]) -> Any:
    for item_id, size in zip(ids, rows.sizes(layout.column), strict=True):
        if size > _LARGEST_VALUE:
            raise FeatshardError(
                f"{layout.name!r} of item {item_id!r} is over Parquet's limit of 2 GB for a value. "
                "Cut the source into segments, or leave the feature out with --features."
            )
    if not layout.is_array:
        return sweep.whole_values(reader, layout, rows)
    if _is_audio_file(layout):
        return [{"bytes": reader.read_member(row, layout).tobytes(), "path": None} for row in rows]
    column = pa.array(np.concatenate([array.ravel() for array in sweep.whole_arrays(reader, layout, rows)]))
    for size in reversed(layout.fixed_shape):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    if layout.varies:
        column = pa.ListArray.from_arrays(np.cumsum([0, *rows.frames(layout.column)], dtype=np.int32), column)
    return column
