"""Reads the arrays of many items straight into their places, and neighbours with one call."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from featshard.format.encodings import unpack
from featshard.format.fetch import Buffer
from featshard.format.index import Rows
from featshard.format.layout import Layout
from featshard.format.reader import StoreReader

_ROWS_AT_ONCE = 4096
_MOST_ITEMS = 256  # one call fills at most 1,024 buffers
_LOCAL_BYTES = 2 << 20  # of one call; they are then checksummed while still in the processor's cache
_REMOTE_BYTES = 16 << 20
# A gap is read and dropped where that costs less than another call, or another request.
_LOCAL_GAP, _REMOTE_GAP = 16 << 10, 256 << 10
_SMALL_ARRAY = 2 << 20  # behind a URL, it comes whole as soon as a span and the check of its tar would


def chunks(reader: StoreReader, layouts: Sequence[Layout], positions: range, size: int) -> Iterator[Rows]:
    """Split positions into neighbours whose metadata and members take about `size` bytes."""
    for start in range(0, len(positions), _ROWS_AT_ONCE):
        rows, first, total = reader.index.rows(positions[start : start + _ROWS_AT_ONCE]), 0, 0
        for end, row in enumerate(rows, 1):
            total += row.metadata[1] + sum(row.array(layout.column)[1] for layout in layouts)
            if total >= size or end == len(rows):
                yield rows[first:end]
                first, total = end, 0


def read_arrays(reader: StoreReader, layout: Layout, rows: Rows, outs: Sequence[np.ndarray]) -> None:
    """Fill each of `outs`, which are contiguous, with a row's whole array, checked."""
    for part in _coalesced(reader, layout, rows):
        _read_together(reader, layout, rows[part], outs[part])


def whole_arrays(reader: StoreReader, layout: Layout, rows: Rows) -> list[np.ndarray]:
    arrays = [np.empty(layout.shape(frames), layout.dtype) for frames in rows.frames(layout.column)]
    read_arrays(reader, layout, rows, arrays)
    return arrays


def whole_values(reader: StoreReader, layout: Layout, rows: Rows) -> list[Any]:
    """Return what users see of a feature: arrays, strs or lists of marks."""
    return [unpack(array, layout.kind) for array in whole_arrays(reader, layout, rows)]


def read_spans(
    reader: StoreReader, layout: Layout, rows: Rows, firsts: Sequence[int], outs: Sequence[np.ndarray]
) -> None:
    """Fill each of `outs` with a row's frames from its first on."""
    if reader.folder.is_remote and all(size <= _SMALL_ARRAY for _, size, _, _ in rows.arrays(layout.column)):
        for part in _coalesced(reader, layout, rows):
            wholes = whole_arrays(reader, layout, rows[part])
            for first, out, whole in zip(firsts[part], outs[part], wholes, strict=True):
                out[...] = whole[first : first + len(out)]
        return
    for row, first, out in zip(rows, firsts, outs, strict=True):
        out[...] = reader.read_frames(row, layout, first, len(out))


def will_read(reader: StoreReader, layout: Layout, rows: Rows) -> None:
    """Have the system fetch all from the first row to the last at once, if they lie in one tar."""
    first, last = rows.row(0), rows.row(-1)
    if reader.shard_end(first.position) > last.position:
        start, (offset, size, _, _) = first.array(layout.column)[0], last.array(layout.column)
        reader.tar(first.position, layout.name).will_read(start, offset + size - start)


def _coalesced(reader: StoreReader, layout: Layout, rows: Rows) -> Iterator[slice]:
    gap, most = (_REMOTE_GAP, _REMOTE_BYTES) if reader.folder.is_remote else (_LOCAL_GAP, _LOCAL_BYTES)
    first = start = end = shard_end = 0
    for index, (offset, size, _, _) in enumerate(rows.arrays(layout.column)):
        is_near = rows.positions[index] < shard_end and end <= offset <= end + gap
        if not (is_near and index - first < _MOST_ITEMS and offset + size - start <= most):
            if index:
                yield slice(first, index)
            first, start, shard_end = index, offset, reader.shard_end(rows.positions[index])
        end = offset + size
    if rows:
        yield slice(first, len(rows))


def _read_together(reader: StoreReader, layout: Layout, rows: Rows, outs: Sequence[np.ndarray]) -> None:
    """A plain array goes straight to its `out`. All else of a member, its head, goes to a scratch buffer."""
    is_direct = layout.is_plain and outs[0].dtype == layout.dtype
    spans = rows.arrays(layout.column)
    start = end = spans[0][0]
    buffers: list[Buffer] = []
    heads = []
    for (offset, size, _, _), out in zip(spans, outs, strict=True):
        lead = bytearray(offset - end + size - (out.nbytes if is_direct else 0))
        heads.append(memoryview(lead)[offset - end :])
        buffers += (lead, out) if is_direct else (lead,)
        end = offset + size
    is_whole = reader.read_apart(rows.row(0), layout, buffers, start, end - start)

    for index, ((_, _, expected, _), head, out) in enumerate(zip(spans, heads, outs, strict=True)):
        hasher = xxhash.xxh3_64(head)
        if is_direct:
            hasher.update(out.data)
        if not is_whole or hasher.intdigest() != expected:
            out[...] = reader.read_whole(rows.row(index), layout)  # a second try, which names a lasting fault
        elif not is_direct:
            out[...] = layout.encoding.decode(np.frombuffer(head, np.uint8), layout.dtype, out.shape)
