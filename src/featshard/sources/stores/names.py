"""Checks the columns and features that a source's keys name, against those that its parents have."""

from collections.abc import Collection, Mapping
from typing import Any

from featshard.errors import FeatshardError, suggest
from featshard.sources.selection import STANDARD_COLUMNS
from featshard.sources.settings import SourceSettings
from featshard.sources.stores.parent import is_column

LABELS = ("text", "speaker")  # the columns that a source may set anew


def check(
    source: SourceSettings, of: str, columns: Collection[str], entries: Mapping[str, Mapping[str, Any] | None]
) -> None:
    """`of` names the parents. An entry is None, or has no shape, where only the arrays can tell."""
    if other := [own for own in source.columns if own not in LABELS]:
        raise FeatshardError(
            f"`columns.{other[0]}` is fixed by {of}. A source made from stores can set `text` and `speaker`."
        )
    usable = [name for name, entry in entries.items() if _may_be_column(entry)]
    known = [*STANDARD_COLUMNS, *columns, *usable]
    for name, key in source.named_columns.items():
        if name in entries and name not in known:
            raise FeatshardError(
                f"`{key}` names the feature {name!r} of {of}, but only a feature of one number or of text "
                "acts as a column. Make one `from` it, with a class of your own."
            )
        if name not in known:
            raise FeatshardError(
                f"`{key}` names {name!r}, which is no column and no stored feature of {of}. "
                f"{suggest(name, known)}"
            )
    marks = [name for name, entry in entries.items() if not entry or entry["encoding"] == "marks"]
    if source.segments and (at := source.segments.at) and at not in marks:
        way_out = suggest(at, marks) if marks else "Store such a feature there, as `vad` or `align` gives."
        raise FeatshardError(f"`segments.at` is {at!r}, but {of} has no time marks of that name. {way_out}")


def _may_be_column(entry: Mapping[str, Any] | None) -> bool:
    return entry is None or is_column(entry) or (entry["shape"] is None and entry["encoding"] != "marks")
