"""Reads a config file strictly: YAML's usual loaders drop the first of two equal keys in silence."""

from pathlib import Path
from typing import Any

import yaml

from featshard.errors import FeatshardError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded


def load(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (FileNotFoundError, IsADirectoryError):
        raise FeatshardError(f"{path} is not a file. Give the path of a YAML config.") from None
    if len(data) > MAX_BYTES:
        raise FeatshardError(f"{path} is over {MAX_BYTES:,} bytes. Is it a manifest, and not the config?")
    try:
        if (node := yaml.compose(data, yaml.SafeLoader)) is not None:
            _check(node, path)
        return yaml.safe_load(data)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise FeatshardError(f"{path}{line}: this is not valid YAML ({error.problem}).") from None
    except (yaml.YAMLError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise FeatshardError(f"{path} cannot be read ({cause}). Save it as YAML in UTF-8.") from None
    except RecursionError:
        raise FeatshardError(f"{path} nests deeper than {MAX_DEPTH} levels. Flatten it.") from None


def _check(root: yaml.Node, path: Path) -> None:
    waiting = [(root, 0)]
    for _ in range(MAX_VALUES):
        if not waiting:
            return
        node, depth = waiting.pop()
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.MappingNode):
            seen: set[str] = set()
            for key, value in node.value:
                if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                    _check_key(key, seen, path)
                    seen.add(key.value)
                waiting += [(key, depth + 1), (value, depth + 1)]
        elif isinstance(node, yaml.SequenceNode):
            waiting += [(child, depth + 1) for child in node.value]
    raise FeatshardError(f"{path} has over {MAX_VALUES:,} values with its aliases expanded. Use fewer.")


def _check_key(key: yaml.ScalarNode, seen: set[str], path: Path) -> None:
    where = f"{path}, line {key.start_mark.line + 1}"
    if key.value in seen:
        raise FeatshardError(f"{where}: the key {key.value!r} is given twice. Rename or remove one.")
    if not key.tag.endswith(":str") and str(yaml.safe_load(key.value)) != key.value:
        raise FeatshardError(f"{where}: YAML does not read the key {key.value} as text. Put it in quotes.")
