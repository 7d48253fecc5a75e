"""A store's features as dynamic items of a SpeechBrain dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from featshard.errors import FeatshardError
from featshard.format.reader import StoreReader


@dataclass(frozen=True)
class _Lookup:
    """A class and no closure, so that spawned workers can unpickle the dataset."""

    store: StoreReader
    feature: str

    def __call__(self, item_id: str) -> Any:
        if (item := self.store.find(item_id)) is None:
            raise FeatshardError(
                f"{self.store.path} has no item {item_id!r}. Extract it, or filter it out of the dataset."
            )
        if not self.store.layout(self.feature).is_array:
            return item[self.feature]
        tensor = torch.from_numpy(item[self.feature])
        return tensor if tensor.is_floating_point() else tensor.long()


def add_items(dataset: Any, store: StoreReader, features: Sequence[str], key: str) -> None:
    for name in features:
        dataset.add_dynamic_item(_Lookup(store, name), takes=key, provides=name)
