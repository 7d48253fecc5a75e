"""Precomputed speech features in WebDataset shards. Only the names in `__all__` are public."""

import os

from featshard.errors import FeatshardError
from featshard.store import Store

__all__ = ["FeatshardError", "Store", "open"]


def open(path: str | os.PathLike[str]) -> Store:
    """Open the finished folder of one source, such as `results/train`, for reading."""
    return Store(path)
