"""The features of stores on disk, as far as a config needs them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from featshard import extractors
from featshard.errors import FeatshardError
from featshard.format import side_files
from featshard.format.dataset import inputs_in, read_dataset_file
from featshard.sources.stores.parent import is_store

Entry = Mapping[str, Any]  # a feature's part of `dataset.yaml`
CHOSEN_ENCODINGS = ("npy", "lilcom", "torch")  # the others are an extractor's own


def features_in(store: Path, name_pattern: str) -> dict[str, Entry]:
    """Their names become paths, and a store may come from anywhere."""
    entries = read_dataset_file(store).get("features") if is_store(store) else {}
    if not (
        isinstance(entries, dict)
        and all(re.fullmatch(name_pattern, str(name)) for name in entries)
        and all(re.fullmatch(side_files.NAME, str(name)) for name in side_files.names_in(entries))
    ):
        raise FeatshardError(f"{store} lists features that featshard cannot have written. Copy it again.")
    return entries


def needed_by(entry: Entry) -> list[Entry]:
    return [*inputs_in(entry), *([entry["like"]] if "like" in entry else ())]


def runs_code(entry: Entry) -> bool:
    """Say whether making a feature from its entry would run code that is not featshard's."""
    return extractors.is_custom(entry["extractor"]) or bool(entry["settings"].get("trust_remote_code"))


def keys_of(entry: Entry, store: Path) -> dict[str, Any]:
    """Return the keys that give this feature in a config."""
    common = ("extractor", "dtype", "tick_power", *["encoding"] * (entry["encoding"] in CHOSEN_ENCODINGS))
    keys = {key: entry[key] for key in common if key in entry} | entry["settings"]
    if inputs := inputs_in(entry):
        keys["from"] = [other["name"] for other in inputs]
    if keys.get("centroids"):
        keys["centroids"] = str(store / entry["centroids"])
    if keys.get("fit"):
        keys["fit"] = keys["fit"] | {"source": None}
    return keys


def named_by(defined: Mapping[str, object], of_stores: Mapping[str, tuple[Path, Entry]]) -> dict[str, object]:
    """Define the stores' features that the config's own name in `from` or `like`, with all that they need."""
    waiting = [
        (name, *of_stores[name]) for keys in defined.values() for name in _names(keys) if name in of_stores
    ]
    added: dict[str, object] = {}
    for name, store, entry in waiting:
        owner = name.removesuffix(f"_{entry['part']}") if entry.get("part") else name
        if owner in defined or owner in added:
            continue
        if runs_code(entry):
            raise FeatshardError(
                f"a feature is made from {name!r} of {store}, which needs code of its own "
                f"({entry['extractor']}). Code that only a store names is never run: define {owner!r} here."
            )
        if entry.get("part") and owner in of_stores:
            entry = of_stores[owner][1]
        added[owner] = keys_of(entry, store) | {"store": name in of_stores}
        waiting += [(other["name"], store, other) for other in needed_by(entry)]
    return added


def _names(keys: object) -> list[str]:
    named = [keys.get("from"), keys.get("like")] if isinstance(keys, Mapping) else []
    names = [name for one in named for name in (one if isinstance(one, list | tuple) else [one])]
    return [name for name in names if isinstance(name, str)]
