"""Rows of a Parquet or Arrow file. Its audio is not read: a row only says where that lies."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
from pyarrow import parquet

from featshard.audio.tables import PARQUET_MARK, arrow_batches, is_samples, rate_among
from featshard.errors import FeatshardError, ItemError
from featshard.items import Cell
from featshard.sources.archives import limits
from featshard.sources.archives.paths import archive_of
from featshard.sources.columns import ColumnMap, has_audio, plain
from featshard.sources.parsing import manifests
from featshard.sources.parsing.records import Record
from featshard.sources.parsing.roots import exists
from featshard.sources.report import Report
from featshard.sources.settings import SourceSettings

_BULKY = 16 << 10  # bytes a row: a column over this, such as a model's inputs, is not carried
_ROWS_AT_ONCE = 4096
_SAMPLES = ("audio", "wav", "speech", "waveform", "wave", "array", "audio_array", "samples", "signal")
_KEY, _DOCUMENT = "__key__", "json"


class Clip(NamedTuple):
    """The value of a column of audio. With no `cell`, it lies in the file `path`."""

    path: str | None
    cell: Cell | None


def has_audio_column(path: Path, source: SourceSettings) -> bool:
    try:
        with _open(path) as table:
            holds_audio = any(map(_is_audio, table.schema)) or bool(_samples_columns(table.schema))
            return holds_audio or has_audio(table.schema.names, source.columns)
    except FeatshardError:
        return True  # the real reading says what is wrong


def read_rows(path: Path, source: SourceSettings, report: Report) -> Iterator[Record]:
    """Yield each row with its number from 1, and with the standard names for its columns."""
    report.used(path)
    with _open(path) as table:
        clips = _clip_column(table, source, path)
        if clips and is_samples(table.schema.field(clips).type) and not rate_among(table.schema.names, clips):
            raise FeatshardError(
                f"{path}: `{clips}` holds samples, but no column has their rate. "
                "Add one called `sampling_rate`."
            )
        carried = [field.name for field in table.schema if field.name != clips and table.is_light(field)]
        report.unread_columns += [
            name for name in table.schema.names if name not in (clips, *carried, *report.unread_columns)
        ]
        given = source.columns
        if clips:  # a corpus from YouTube has a `channel` of another kind
            given = {"channel": None} | manifests.without_times(given) | {"audio": clips}
        inner = _inner_names(table.schema, carried)
        if inner and "id" not in inner and "id" not in given:
            given = given | {"id": _KEY}
        columns, labels = ColumnMap(given, report), _class_labels(table.schema)
        names = [*carried, *inner, *filter(None, [clips])]
        if not (clips or has_audio(names, given) or "sources" in names):
            raise FeatshardError(
                f"{path} has no column with one clip or path a row; it has "
                f"{', '.join(table.schema.names):.300}. Name that with `columns: {{audio: NAME}}`."
            )
        manifests.check(columns, names, str(path))
        number = 0
        for values in table.batches(carried, clips):
            for name in labels.keys() & values.keys():
                values[name] = [_labelled(value, labels[name]) for value in values[name]]
            if inner:
                documents = [document or {} for document in values.pop(_DOCUMENT)]
                values |= {name: [document.get(name) for document in documents] for name in inner}
            for row in zip(*values.values(), strict=True):
                number += 1
                try:
                    yield number, _with_whole_numbers(columns.rename(dict(zip(values, row, strict=True))))
                except ItemError as error:
                    report.problem(path, number, error)


def _inner_names(schema: Any, carried: list[str]) -> list[str]:
    """The hub turns a WebDataset into Parquet with KEY.json as one column. Here each field is one."""
    if not ({_KEY, _DOCUMENT} <= set(carried) and pa.types.is_struct(kind := schema.field(_DOCUMENT).type)):
        return []
    return [name for name in kind.names if name not in schema.names]


def _with_whole_numbers(row: dict[str, Any]) -> dict[str, Any]:
    """pandas makes floats of a column of numbers that has a gap."""
    for name in ("id", "speaker"):
        if type(value := row.get(name)) is float and (value != value or value.is_integer()):
            row[name] = int(value) if value == value else None
    return row


def _is_bytes(kind: Any) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_audio(field: Any) -> bool:
    if not pa.types.is_struct(field.type):
        return _is_bytes(field.type) and (has_audio([field.name], {}) or "audio" in plain(field.name))
    names = {inner.name for inner in field.type}
    return "bytes" in names or names == {"path"} or bool(_samples_columns(field.type) and rate_among(names))


def _samples_columns(fields: Any) -> list[str]:
    return [field.name for field in fields if is_samples(field.type) and plain(field.name) in _SAMPLES]


def _names_files(table: "_Parquet | _Arrow", folder: Path) -> bool:
    """Say whether the first row has the path of a file that is there."""
    names = [
        field.name for field in table.schema if has_audio([field.name], {}) and not is_samples(field.type)
    ]
    first = next(table.batches(names, None), {}) if names else {}
    paths = (values[0] for values in first.values() if values and isinstance(values[0], str))
    return any(exists(top / path) for path in paths if "\0" not in path for top in (folder, *folder.parents))


def _clip_column(table: "_Parquet | _Arrow", source: SourceSettings, path: Path) -> str | None:
    """Return the column of audio, unless that is one of plain paths."""
    schema = table.schema
    if wanted := source.columns.get("audio"):
        named = (field for field in schema if plain(field.name) == plain(wanted))
        return next((f.name for f in named if _is_audio(f) or _is_bytes(f.type) or is_samples(f.type)), None)
    kinds = {
        name: feature.get("_type") for name, feature in _features(schema).items() if isinstance(feature, dict)
    }
    found = [
        field.name for field in schema if _is_audio(field) and kinds.get(field.name) not in ("Image", "Pdf")
    ]
    if (
        not found
        and (found := _samples_columns(schema))
        and _names_files(table, Path(source.root) if source.root else path.parent)
    ):
        return None
    if len(found) > 1 and "audio" not in found:
        raise FeatshardError(
            f"{path}: both `{found[0]}` and `{found[1]}` hold audio; "
            f"choose with `columns: {{audio: {found[0]}}}`."
        )
    return "audio" if "audio" in found else next(iter(found), None)


def _features(schema: Any) -> dict[str, Any]:
    """Return what `datasets` wrote of the columns."""
    try:
        return dict(json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError, RecursionError):
        return {}


def _class_labels(schema: Any) -> dict[str, list[str]]:
    labels = {}
    for name, feature in _features(schema).items():
        while (
            isinstance(feature, list | dict)
            and feature
            and (isinstance(feature, list) or "feature" in feature)
        ):
            feature = feature[0] if isinstance(feature, list) else feature["feature"]  # a list of labels
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names"):
            labels[name] = list(feature["names"])
    return labels


def _labelled(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_labelled(part, names) for part in value]
    if not isinstance(value, int) or value >= len(names):
        return value
    return names[value] if value >= 0 else None  # test sets hide their labels as -1


def _holds_bytes(kind: Any) -> bool:
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return _is_bytes(kind) or pa.types.is_fixed_size_binary(kind) or any(map(_holds_bytes, inner))


def _values(array: Any) -> list[Any]:
    """Return a column as JSON would hold it: dates and decimals become text."""
    kind = array.type
    if pa.types.is_float32(kind):  # 3.1, and not 3.0999999046
        array = array.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_timestamp(kind):
        array = array.cast(pa.string())
    elif pa.types.is_duration(kind):
        return [value and value.total_seconds() for value in array.to_pylist()]
    found: list[Any] = array.to_pylist()
    is_plain = pa.types.is_string(kind) or pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return found if is_plain else list(msgspec.to_builtins(found, enc_hook=str))


def _paths_of(clips: Any) -> list[str | None]:
    has_paths = pa.types.is_struct(clips.type) and clips.type.get_field_index("path") >= 0
    return (
        clips.flatten()[clips.type.get_field_index("path")].to_pylist() if has_paths else [None] * len(clips)
    )


class _Parquet:
    def __init__(self, source: Any, path: Path) -> None:
        self._file = parquet.ParquetFile(source, pre_buffer=False)
        self.schema, self._metadata = self._file.schema_arrow, self._file.metadata
        self._groups = [self._metadata.row_group(number) for number in range(self._metadata.num_row_groups)]
        self._leaves = [
            self._metadata.schema.column(number).path for number in range(self._metadata.num_columns)
        ]
        limits.check_archive(path, sum(group.total_byte_size for group in self._groups), source.size())
        if self._metadata.num_rows > limits.FREE_TEXT + source.size():
            raise FeatshardError(
                f"{path} has more rows than bytes, as only repeated rows allow. Remove the repeats."
            )

    def is_light(self, field: Any) -> bool:
        numbers = [n for n, leaf in enumerate(self._leaves) if f"{leaf}.".startswith(f"{field.name}.")]
        size = sum(group.column(n).total_uncompressed_size for group in self._groups for n in numbers)
        is_bulky = field.type.num_fields and size > _BULKY * self._metadata.num_rows
        return not (is_bulky or _holds_bytes(field.type) or _is_audio(field))

    def batches(self, names: list[str], clips: str | None) -> Iterator[dict[str, list[Any]]]:
        wanted = names + [f"{clips}.path"] * (f"{clips}.path" in self._leaves)
        for number, group in enumerate(self._groups):
            first, is_held = 0, clips and self._holds_audio(group, clips)
            found: Any = (
                self._file.iter_batches(_ROWS_AT_ONCE, [number], wanted, use_threads=False)
                if wanted
                else [None]
            )
            for batch in found:
                count = group.num_rows if batch is None else batch.num_rows
                values = {name: _values(batch.column(name)) for name in names}
                if clips:
                    paths = _paths_of(batch.column(clips)) if len(wanted) > len(names) else [None] * count
                    cells = (Cell(clips, number, first + row) if is_held else None for row in range(count))
                    values[clips] = list(map(Clip, paths, cells))
                first += count
                yield values

    def _holds_audio(self, group: Any, clips: str) -> bool:
        """Tell from the statistics. Where only some rows hold their audio, a job finds the others by path."""
        if f"{clips}.bytes" not in self._leaves:
            return any(
                leaf != f"{clips}.path" and f"{leaf}.".startswith(f"{clips}.") for leaf in self._leaves
            )
        chunk = group.column(self._leaves.index(f"{clips}.bytes"))
        if chunk.statistics is not None and chunk.statistics.has_null_count:
            return bool(chunk.statistics.null_count < group.num_rows)
        return bool(chunk.total_uncompressed_size > 128 + group.num_rows)  # nulls take next to nothing


class _Arrow:
    def __init__(self, source: Any) -> None:
        self._source = source
        self._first: Any = next(arrow_batches(source), None)
        self.schema = pa.schema([("audio", pa.string())]) if self._first is None else self._first.schema

    def is_light(self, field: Any) -> bool:
        first = self._first
        is_bulky = field.type.num_fields and first and first.column(field.name).nbytes > _BULKY * len(first)
        return not (is_bulky or _holds_bytes(field.type) or _is_audio(field))

    def batches(self, names: list[str], clips: str | None) -> Iterator[dict[str, list[Any]]]:
        for number, batch in enumerate(arrow_batches(self._source)):
            values = {name: _values(batch.column(name)) for name in names}
            if clips:
                column = batch.column(clips)
                inner = (
                    dict(zip(column.type.names, column.flatten(), strict=True))
                    if pa.types.is_struct(column.type)
                    else {"bytes": column}
                )
                samples = (values for values in inner.values() if is_samples(values.type))
                held = next(samples, inner.get("bytes", pa.nulls(len(column)))).is_valid().to_pylist()
                cells = (Cell(clips, number, row) if is_held else None for row, is_held in enumerate(held))
                values[clips] = list(map(Clip, _paths_of(column), cells))
            yield values


@contextmanager
def _open(path: Path) -> Iterator[_Parquet | _Arrow]:
    try:
        with pa.PythonFile(path.open("rb"), "r") if archive_of(path) else pa.OSFile(str(path)) as source:
            start = source.read_at(64, 0) if source.size() else b""
            if start.startswith(b"version https://git-lfs"):
                raise FeatshardError(
                    f"{path} is only a pointer of Git LFS. Fetch the file with `git lfs pull`."
                )
            if start.startswith(PARQUET_MARK) or path.suffix == ".parquet":
                yield _Parquet(source, path)
            else:
                yield _Arrow(source if archive_of(path) else pa.memory_map(str(path)))
    except (pa.ArrowException, OSError, UnicodeError, KeyError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise FeatshardError(
            f"{path} is truncated, or neither Parquet nor Arrow ({error!s:.200}). Copy it again."
        ) from None
