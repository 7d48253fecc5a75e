"""The files that a store keeps for its features beside the tars: centroids and tokenizers."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from featshard.format import centroids, tokenizers
from featshard.format.dataset import inputs_in

Entries = Mapping[str, Mapping[str, Any]]  # the features of a `dataset.yaml`
NAME = r"centroids-\w+\.npy|tokenizer-\w+\.zip"


def names_in(entries: Entries, keys: tuple[str, ...] = ("centroids", "tokenizer")) -> set[str]:
    def named(entry: Mapping[str, Any]) -> Iterator[str]:
        yield from (entry[key] for key in keys if key in entry)
        for other in (*inputs_in(entry), *([entry["like"]] if "like" in entry else ())):
            yield from named(other)

    return {name for entry in entries.values() for name in named(entry)}


def lacking(store: Path, entries: Entries) -> list[str]:
    """Return those that are missing or damaged."""

    def is_intact(name: str) -> bool:
        check = tokenizers.is_intact if fnmatchcase(name, tokenizers.PATTERN) else centroids.intact_file
        return bool(check(store / name))

    return [name for name in sorted(names_in(entries)) if not is_intact(name)]
