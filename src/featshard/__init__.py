"""Precomputed speech features in WebDataset shards. Only the names in `__all__` are public."""

import importlib
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from featshard.errors import FeatshardError
from featshard.util.bundle import SNAKEFILE
from featshard.util.installation import missing_packages_explained

if TYPE_CHECKING:
    from featshard.store import Store
    from featshard.training.interface import Loader
    from featshard.training.loader import loader
    from featshard.training.transformers_mixin import TrainerMixin

__all__ = ["SNAKEFILE", "FeatshardError", "Loader", "Store", "TrainerMixin", "loader", "open", "run"]
# Jobs use none of these.
_ON_FIRST_USE = {
    "Store": "store",
    "Loader": "training.interface",
    "loader": "training.loader",
    "TrainerMixin": "training.transformers_mixin",
}


def open(path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> "Store":
    """Open the finished folder of one source, such as `results/train` or `s3://bucket/train`, for reading.

    `storage_options` go to the fsspec client of a URL.
    """
    from featshard.store import Store

    return Store(path, storage_options)


def run(
    config: str | os.PathLike[str] | Mapping[str, Any],
    cores: int | None = None,
    profile: str | os.PathLike[str] | None = None,
    *,
    only: str | Sequence[str] = (),
    redo: str | Sequence[str] = (),
    arguments: Sequence[str] = (),
) -> "dict[str, Store]":
    """Do what `featshard run` does, and return the store of each source. A failure raises FeatshardError.

    `config` is a path or a dict. `profile="slurm"` submits the jobs. `arguments` go to Snakemake.
    """
    with missing_packages_explained("featshard.run"):
        from featshard.workflow import child

    return child.run(config, child.command_line(cores, profile, only, redo, arguments))


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'featshard' has no attribute {name!r}")
    return getattr(importlib.import_module(f"featshard.{_ON_FIRST_USE[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
