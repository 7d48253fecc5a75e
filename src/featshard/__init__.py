"""Precomputed speech features in WebDataset shards. Only the names in `__all__` are public."""

import os

from featshard.bundle import SNAKEFILE
from featshard.errors import FeatshardError
from featshard.store import Store
from featshard.training.loader import Loader, loader

__all__ = ["SNAKEFILE", "FeatshardError", "Loader", "Store", "loader", "open"]


def open(path: str | os.PathLike[str]) -> Store:
    """Open the finished folder of one source, such as `results/train`, for reading."""
    return Store(path)
