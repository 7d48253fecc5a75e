"""The file `dataset.yaml`, which describes a finished store."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from featshard.errors import FeatshardError, suggest_path
from featshard.format.fetch import Folder, LocalFolder
from featshard.format.index import require_known_format

DATASET_FILE = "dataset.yaml"
_URL_WAY_OUT = "Check that the URL names one source's folder, and that `featshard push` has finished."


def read_dataset_file(store: Path | Folder) -> dict[str, Any]:
    folder = LocalFolder(store) if isinstance(store, Path) else store
    path = f"{folder.path}/{DATASET_FILE}"
    try:
        dataset = yaml.load(folder.read(DATASET_FILE), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (FileNotFoundError, NotADirectoryError):
        way_out = _URL_WAY_OUT if folder.is_remote else _way_out(folder.path)
        raise FeatshardError(
            f"{folder.path} is not a finished store: it has no {DATASET_FILE}. {way_out}"
        ) from None
    except yaml.YAMLError:
        dataset = None
    if not isinstance(dataset, dict) or "format_version" not in dataset:
        raise FeatshardError(f"{path} is damaged. Run the workflow again to rewrite it.")
    require_known_format(path, dataset["format_version"])
    return dataset


def _way_out(store: Path) -> str:
    if inside := sorted(str(found.parent) for found in store.glob(f"*/{DATASET_FILE}")):
        return f"Open one of: {', '.join(inside)}."
    return suggest_path(store, "Check the path, or finish its run.")


def inputs_in(entry: Mapping[str, Any]) -> list[Any]:
    """Return the entries of the features that a feature is made `from`."""
    named = entry.get("from") or []
    return named if isinstance(named, list) else [named]
