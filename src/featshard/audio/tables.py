"""Audio that a Parquet or Arrow file holds. The items of a shard share one reading of each row group."""

import io
import re
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import soundfile

from featshard.audio import archives
from featshard.audio.recent import Recent
from featshard.errors import ItemError
from featshard.items import Cell, Origin

PARQUET_MARK, _ARROW_FILE_MARK = b"PAR1", b"ARROW1"
BATCH_BYTES = 2 << 20  # a row group is read in turn, in batches of about this size
# Threads ask for rows only roughly in order, and some items ask twice. So batches are kept for a while:
_KEPT_UNREAD, _KEPT_READ, _KEPT_BATCHES = 128 << 20, 8 << 20, 2

_RATE = "sampl(e|ing)[_ ]?(rate|frequency)|sr|fs"

_tables: Recent["_TableFile"] = Recent(2)
# A job's threads are spread over several small groups. One that is used up makes way at once.
_groups: Recent["_RowGroup"] = Recent(2, _KEPT_UNREAD, lambda group: group.claim())


def read_cell(file: BinaryIO, origin: Origin, cell: Cell) -> bytes | str:
    """Return a row's encoded audio, or the path that it gives in its place. This closes `file`."""
    with file:
        key, path = (archives.identity(file), origin.zipped, origin.member), str(file.name)
    try:
        group = _groups.get(
            (key, cell.column, cell.group),
            lambda: _RowGroup(_tables.get(key, lambda: _TableFile(path, origin)), cell.column, cell.group),
        )
        return _audio_of(group.row(cell.row))
    except (pa.ArrowException, OSError, IndexError, KeyError, StopIteration) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise ItemError(f"its table is damaged ({error!s:.200}); copy it again") from None


def arrow_batches(source: Any) -> Iterator[Any]:
    """Yield the record batches of either kind of Arrow file. From a mapped file, no values are read."""
    if source.read_at(len(_ARROW_FILE_MARK), 0) == _ARROW_FILE_MARK:
        reader = pa.ipc.open_file(source)
        return (reader.get_batch(number) for number in range(reader.num_record_batches))
    source.seek(0)
    return iter(pa.ipc.open_stream(source))


def is_samples(kind: Any) -> bool:
    """Say whether a type is a list of numbers, or of such lists."""
    kind = getattr(kind, "storage_type", kind)  # as of `datasets`' Array2D
    if not hasattr(kind, "value_field"):
        return False
    inner = kind.value_type
    return bool(pa.types.is_floating(inner) or pa.types.is_integer(inner)) or is_samples(inner)


def rate_among(names: Iterable[str], samples: str = "") -> str | None:
    """Return the column or field that has the sample rate of the column `samples`."""
    known = list(names)
    patterns = (f"{re.escape(samples)}[_.]({_RATE})", _RATE)
    return next((name for rate in patterns for name in known if re.fullmatch(rate, name, re.I)), None)


def _audio_of(value: Any) -> bytes | str:
    if value.is_valid and not pa.types.is_struct(value.type):
        return bytes(value.as_py())
    fields = {name: field for name, field in value.items() if field.is_valid} if value.is_valid else {}
    if samples := next((name for name in fields if is_samples(fields[name].type)), None):
        rate = rate_among(fields)
        return _as_wav(
            getattr(fields[samples], "value", fields[samples]).values, rate and fields[rate].as_py()
        )
    for name in ("bytes", "path"):
        if name in fields:
            return fields[name].as_py()
    raise ItemError("its row holds no audio")


def _as_wav(values: Any, rate: Any) -> bytes:
    if not re.fullmatch(r"[1-9]\d{2,5}(\.0)?", str(rate)):
        raise ItemError(f"its sample rate is {rate!r:.40}; it must be a whole number of hertz")
    samples = values.to_numpy(zero_copy_only=False)
    if samples.dtype == object and len({np.shape(row) for row in samples}) == 1:
        samples = np.stack(samples)  # channels, of which there are fewer than samples
        samples = samples.T if len(samples) < samples.shape[-1] else samples
    if samples.ndim > 2 or (samples.dtype.kind != "f" and samples.dtype != "int16"):
        raise ItemError("its samples are no plain list of floats or of int16; write them as floats up to 1")
    is_float, encoded = samples.dtype.kind == "f", io.BytesIO()
    samples = samples.astype(np.float32) if is_float else samples
    soundfile.write(
        encoded, samples, int(float(rate)), format="WAV", subtype="FLOAT" if is_float else "PCM_16"
    )
    return encoded.getvalue()


def _clips(batch: Any, column: str) -> Any:
    """Return a column of audio. Bare samples are paired with their rate, as `datasets` pairs them."""
    if not is_samples((clips := batch.column(column)).type):
        return clips
    rates = batch.column(rate_among(batch.schema.names, column) or "sampling_rate")
    return pa.StructArray.from_arrays([clips, rates], ["array", "sampling_rate"])


class _TableFile:
    def __init__(self, path: str, origin: Origin) -> None:
        self.lock = threading.Lock()
        if origin.zipped or origin.member:
            source = pa.PythonFile(archives.open_inside(open(path, "rb", buffering=0), origin), "r")  # noqa: PTH123, SIM115
        else:
            source = pa.OSFile(path)
        self._parquet = None
        if source.read_at(len(PARQUET_MARK), 0) == PARQUET_MARK:
            from pyarrow import parquet

            self._parquet = parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
        else:
            self._source = source if isinstance(source, pa.PythonFile) else pa.memory_map(path)
            self._arrow, self._next = arrow_batches(self._source), 0

    def rows(self, group: int) -> int | None:
        return self._parquet.metadata.row_group(group).num_rows if self._parquet else None

    def batches(self, column: str, group: int) -> Iterator[Any]:
        if self._parquet is None:
            yield _clips(self._arrow_batch(group), column)
            return
        sizes = self._parquet.metadata.row_group(group)
        rows = max(1, min(sizes.num_rows, sizes.num_rows * BATCH_BYTES // max(1, sizes.total_byte_size)))
        columns = [column, *filter(None, [rate_among(self._parquet.schema_arrow.names, column)])]
        for batch in self._parquet.iter_batches(rows, [group], columns, use_threads=False):
            yield _clips(batch, column)

    def _arrow_batch(self, number: int) -> Any:
        if number < self._next:
            self._arrow, self._next = arrow_batches(self._source), 0
        for batch in self._arrow:
            self._next += 1
            if self._next > number:
                return batch
        raise IndexError(f"it has no batch {number}")


@dataclass
class _Batch:
    first: int
    rows: Any
    size: int
    unread: set[int]


class _RowGroup:
    def __init__(self, table: _TableFile, column: str, number: int) -> None:
        self._table, self._column, self._number = table, column, number
        self._kept: deque[_Batch] = deque()
        self._batches: Iterator[Any] | None = None
        self._end = 0

    def claim(self) -> int:
        """Return its size in the cache: more than there is, if it is used up."""
        kept = tuple(self._kept)
        if self._end == self._table.rows(self._number) and not any(batch.unread for batch in kept):
            return _KEPT_UNREAD + 1
        return max(BATCH_BYTES, sum(batch.size for batch in kept))

    def row(self, row: int) -> Any:
        if (batch := self._holding(row)) is None:  # with no wait for a thread that reads on
            with self._table.lock:
                batch = self._holding(row) or self._read_to(row)
        batch.unread.discard(row)
        return batch.rows[row - batch.first]

    def _holding(self, row: int) -> _Batch | None:
        return next((b for b in reversed(tuple(self._kept)) if b.first <= row < b.first + len(b.rows)), None)

    def _read_to(self, row: int) -> _Batch:
        batches, self._batches, kept = self._batches, None, self._kept  # after a fault, start again
        if batches is None or row < self._end:
            batches, self._end = self._table.batches(self._column, self._number), 0
            kept.clear()
        while row >= self._end:
            first, rows = self._end, next(batches)
            kept.append(_Batch(first, rows, rows.nbytes, set(range(first, first + len(rows)))))
            self._end += len(rows)
            while len(kept) > _KEPT_BATCHES and sum(batch.size for batch in kept) > (
                _KEPT_UNREAD if kept[0].unread else _KEPT_READ
            ):
                kept.popleft()
        self._batches = batches
        return kept[-1]
