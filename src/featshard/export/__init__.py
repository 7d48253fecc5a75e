"""Copies of a store in other tools' layouts: one file per format."""

import importlib
from collections.abc import Sequence
from pathlib import Path

from featshard.errors import FeatshardError, plural
from featshard.store import Store, reader_of

_ARRAYS_ONLY = ("jasper", "fairseq")


def export(path: Path, out: Path, kind: str, features: Sequence[str] | None, overwrite: bool) -> str:
    """Write the export, and return what to tell the user."""
    store = Store(path)
    try:
        chosen = reader_of(store).chosen(features)
    except KeyError as error:
        raise FeatshardError(error.args[0]) from None
    if out.resolve().is_relative_to(store.path.resolve()):
        raise FeatshardError(f"{out} lies inside the store, which runs rewrite. Choose a folder outside it.")
    if out.exists() and not out.is_dir():
        raise FeatshardError(f"{out} is a file. Give a folder to export into.")
    unsupported = [
        name for name in chosen if kind in _ARRAYS_ONLY and not reader_of(store).layout(name).is_array
    ]
    reason = f"--format {kind} has no place for text or time marks"
    if unsupported and features:
        raise FeatshardError(f"{reason}, such as {unsupported[0]!r}. Leave it out, or use --format parquet.")
    notes = importlib.import_module(f"{__name__}.{kind}").write(store, out, chosen, overwrite)
    notes += [f"{name} is left out: {reason}" for name in unsupported]
    return "\n".join([f"Exported {plural(len(store), 'item')} to {out}", *notes])
