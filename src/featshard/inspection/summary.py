"""A store or an item, in words."""

import difflib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from featshard.errors import FeatshardError, Problems, plural
from featshard.format.encodings import encoding_for
from featshard.format.manifest import open_manifest
from featshard.format.marks import Mark
from featshard.format.validation import VALIDATION_FILE, Remark, Validation, read_validation
from featshard.inspection.survey import present_features
from featshard.store import Store, reader_of
from featshard.util import units

_IDS_SEARCHED = 100_000  # for a near miss
_MARKS_SHOWN = 50


def shape_text(entry: Mapping[str, Any]) -> str:
    if (kind := encoding_for(entry).kind) != "array":
        return "text" if kind == "text" else "time marks"
    return (
        f"{entry['dtype']} ({', '.join('frames' if size is None else str(size) for size in entry['shape'])})"
    )


def missing_text(store: Store) -> str:
    """Return a sentence on the features whose folders were not copied, or nothing."""
    present = present_features(store)
    names = ", ".join(repr(name) for name in store.features if name not in present)
    return f"This copy of the store lacks the tars of {names}." if names else ""


def validation_of(store: Store) -> Validation | None:
    """Reading does not need this file, so a copy may lack it."""
    with suppress(FeatshardError):
        return read_validation(store.path)
    return None


def unlisted_text(store: Store) -> str:
    state = "damaged" if (store.path / VALIDATION_FILE).exists() else "missing"
    skipped = plural(store.info["skipped"], "skipped item")
    return f"{VALIDATION_FILE} is {state}, so the store's warnings and its {skipped} cannot be listed."


def of_store(store: Store, with_source: bool = False) -> str:
    """Describe a store, and how to read it."""
    info = store.info
    shown = os.path.relpath(store.path) if store.path.is_relative_to(Path.cwd()) else str(store.path)
    counts = [plural(len(store), "item"), units.hours(info["seconds"]), plural(info["shards"], "shard")]
    lines = [f"{shown}: {', '.join(counts)}"]
    lines += [
        f"  {name}: {shape_text(entry)}, {units.size(entry['bytes'])}"
        for name, entry in info["features"].items()
    ]
    lines += filter(None, [missing_text(store)])
    if with_source and (manifest := open_manifest(store.path)) and (account := manifest.account()):
        lines += ["Its source:", *(f"  {line}" for line in account.lines())]
        lines += [f"  warning: {warning}" for warning in account.warnings]
    if validation := validation_of(store):
        for remarks, what in ((validation.skipped, "skipped item"), (validation.warnings, "warning")):
            if remarks:
                lines += [
                    f"{plural(len(remarks), what)}, all listed in {VALIDATION_FILE}:",
                    _listing(remarks),
                ]
    else:
        lines.append(unlisted_text(store))
    lines += [
        "Read it in Python:",
        "  import featshard",
        f"  store = featshard.open({shown!r})",
        f"  store[{store[0]['id']!r}][{(present_features(store) or store.features)[0]!r}]",
    ]
    return "\n".join(lines)


def _listing(remarks: Iterable[Remark]) -> str:
    problems = Problems()
    for remark in remarks:
        problems.add(f"item {remark.id!r} ({remark.audio}): {remark.cause}")
    return problems.lines()


def find(store: Store, item_id: str) -> Mapping[str, Any]:
    if item_id in store:
        return store[item_id]
    validation = validation_of(store)
    for skip in validation.skipped if validation else ():
        if skip.id == item_id:
            raise FeatshardError(f"item {item_id!r} was skipped: {skip.cause}")
    ids = [item["id"] for item in itertools.islice(store, _IDS_SEARCHED)]
    close = difflib.get_close_matches(item_id, ids, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Its ids look like {ids[0]!r}."
    if not validation and store.info["skipped"]:
        hint += f" It may have been skipped: {unlisted_text(store)}"
    raise FeatshardError(f"{store.path} has no item {item_id!r}. {hint}")


def of_item(store: Store, item: Mapping[str, Any]) -> str:
    lines = [f"{name}: {_printable(item[name])}" for name in item if name not in store.features]
    for name in present_features(store):
        kind, value = reader_of(store).layout(name).kind, item[name]
        if kind == "marks":
            lines += [f"{name}: {plural(len(value), 'mark')}", *_mark_lines(value)]
        else:
            lines.append(
                f"{name}: {_printable(value) if kind == 'text' else ', '.join(_describe_array(value))}"
            )
    return "\n".join(filter(None, [*lines, missing_text(store)]))


def _printable(value: object) -> str:
    return value if isinstance(value, str) and value.isprintable() else repr(value)


def _mark_lines(marks: Sequence[Mark]) -> Iterator[str]:
    for mark in marks[:_MARKS_SHOWN]:
        score = f", score {mark['score']:.4g}" if "score" in mark else ""
        yield f"  {mark['start']:.3f} to {mark['end']:.3f} s: {mark['label']!r}{score}"
    if len(marks) > _MARKS_SHOWN:
        yield f"  ... and {len(marks) - _MARKS_SHOWN:,} more"


def _describe_array(array: np.ndarray) -> Iterator[str]:
    known = array[~np.isnan(array)]
    yield f"{array.dtype} {array.shape}"
    if known.size:
        yield f"from {known.min():.4g} to {known.max():.4g}, mean {known.mean(dtype=float):.4g}"
    if known.size < array.size:
        yield f"{array.size - known.size:,} NaN"
