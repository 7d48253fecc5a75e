"""The loader's `where`: it sees an item's metadata, and features of one number, text or marks as columns."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from featshard.errors import suggest
from featshard.format import sweep
from featshard.format.index import Rows
from featshard.format.layout import Layout
from featshard.format.reader import StoreReader

Where = Callable[[Mapping[str, Any]], bool]


def passing(reader: StoreReader, positions: Sequence[int], where: Where) -> np.ndarray:
    """Tell for each of the ascending positions whether `where` keeps its item."""
    rows = reader.index.rows(positions)
    features = _FeatureColumns(reader, rows)
    items = (_Item(values, features, index) for index, values in enumerate(reader.metadata_of(rows)))
    return np.fromiter((bool(where(item)) for item in items), bool, len(rows))


class _FeatureColumns:
    """A feature is read when `where` first asks for it, and then for all these rows at once."""

    def __init__(self, reader: StoreReader, rows: Rows) -> None:
        self._reader, self._rows = reader, rows
        self.names = {
            name
            for name, layout in reader.layouts.items()
            if not layout.is_array or self._is_one_number(layout)
        }
        self._columns: dict[str, list[Any]] = {}

    def _is_one_number(self, layout: Layout) -> bool:
        return all(math.prod(layout.shape(frames)) == 1 for frames in set(self._rows.frames(layout.column)))

    def column(self, name: str) -> list[Any]:
        if name not in self._columns:
            layout = self._reader.layouts[name]
            values = sweep.whole_values(self._reader, layout, self._rows)
            self._columns[name] = [array.item() for array in values] if layout.is_array else values
        return self._columns[name]

    def refusal(self, name: str, columns: Sequence[str]) -> KeyError:
        if name in self._reader.layouts:
            return KeyError(
                f"`where` cannot use {name!r}: only a feature of one number, text or marks acts as a column"
            )
        hint = suggest(str(name), [*columns, *self.names])
        return KeyError(f"`where` asked for {name!r}, which {self._reader.path} does not have. {hint}")


class _Item(dict[str, Any]):
    __slots__ = ("_features", "_index")

    def __init__(self, values: dict[str, Any], features: _FeatureColumns, index: int) -> None:
        super().__init__(values)
        self._features, self._index = features, index

    def __missing__(self, name: str) -> Any:
        if name not in self._features.names:
            raise self._features.refusal(name, list(self))
        return self._features.column(name)[self._index]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._features.names

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 - this is `get`
