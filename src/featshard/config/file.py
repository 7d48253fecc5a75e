"""Reads a config file strictly: PyYAML would drop the first of two equal keys in silence."""

import warnings
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, SequenceNode
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scanner import Scanner
from yaml.resolver import Resolver

from featshard.errors import FeatshardError, suggest_path
from featshard.sources.parsing import text
from featshard.sources.report import Report

MAX_CHARACTERS = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded


def load(path: Path) -> Any:
    data, yaml = read_text(path), YAML(typ="safe", pure=True)
    yaml.Scanner, yaml.Resolver, yaml.Constructor = _Scanner, _Resolver, _Constructor
    try:
        with warnings.catch_warnings(action="ignore"):
            values = yaml.load(data)
        _check_size(values)
        return values
    except MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        hint = _hint(data.split("\n")[max(0, line - 1) : line + 1])
        cause = f"this is not valid YAML ({error.problem}).{hint}"
        raise FeatshardError(
            f"{path}, line {line + 1}: {error.problem if isinstance(error, DuplicateKeyError) else cause}"
        ) from None
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise FeatshardError(f"{path} cannot be read ({cause}). Save it as YAML in UTF-8.") from None
    except RecursionError:
        raise FeatshardError(f"{path} nests deeper than {MAX_DEPTH} levels. Flatten it.") from None
    except OverflowError:
        raise FeatshardError(
            f"{path} has over {MAX_VALUES:,} values with its aliases expanded. Use fewer."
        ) from None


def read_text(path: Path) -> str:
    if not path.is_file():
        raise FeatshardError(f"{path} is not a file. {suggest_path(path, 'Give the path of a YAML config.')}")
    data = ""
    for block in text.blocks(path, Report()):
        data += block
        if len(data) > MAX_CHARACTERS:
            raise FeatshardError(
                f"{path} is over {MAX_CHARACTERS:,} characters. Is it a manifest, and not the config?"
            )
    return data


def _hint(lines: list[str]) -> str:
    """Name the usual causes that cannot be seen in an editor."""
    if any("\t" in line for line in lines):
        return " Replace its tabs with spaces."
    return " Replace the no-break spaces near it." if any("\xa0" in line for line in lines) else ""


def _check_size(values: object) -> None:
    level, count = [values], 0
    for _ in range(MAX_DEPTH + 1):
        nested = [
            value.values() if isinstance(value, dict) else value
            for value in level
            if isinstance(value, dict | list | tuple)
        ]
        if (count := count + sum(map(len, nested))) > MAX_VALUES:
            raise OverflowError
        level = [value for inner in nested for value in inner]
    if level:
        raise RecursionError


class _Scanner(Scanner):
    """Ends a key at its colon in `{layers:[6], duration:}` and `*name: 1`, as Snakemake's PyYAML does."""

    def fetch_flow_collection_start(self, *arguments: Any, **options: Any) -> None:
        if self.flow_level > MAX_DEPTH:  # the scanner would take seconds to reach Python's own limit
            raise RecursionError
        super().fetch_flow_collection_start(*arguments, **options)

    def scan_plain(self) -> Any:
        token = super().scan_plain()
        return self._before_colon(token) if self.flow_level and self.reader.peek() in ",[]{}" else token

    def scan_anchor(self, TokenClass: Any) -> Any:
        return self._before_colon(super().scan_anchor(TokenClass))

    def _before_colon(self, token: Any) -> Any:
        if token.value.endswith(":") and token.end_mark.index == self.reader.index:
            token.value = token.value[:-1].rstrip()
            self.reader.pointer -= 1
        return token


class _Resolver(VersionedResolver):
    """Types plain values as PyYAML does: `no` is false, and `n` and `1e-3` are text."""

    versioned_resolver = Resolver.yaml_implicit_resolvers
    processing_version = (1, 1)


class _Constructor(SafeConstructor):
    _merged = 0

    def check_mapping_key(self, node: Any, key_node: Any, mapping: Any, key: Any, value: Any) -> bool:
        if key in mapping:
            cause = f"the key {key!r:.100} is given twice. Rename or remove one."
        elif not isinstance(key, str) and str(key) != key_node.value:
            cause = f"YAML does not read the key {key_node.value!s:.100} as text. Put it in quotes."
        else:
            return True
        raise DuplicateKeyError(problem=cause, problem_mark=key_node.start_mark)

    def flatten_mapping(self, node: Any) -> None:
        """Take several `<<`, of which the last wins, and have the keys beside a `<<` checked too."""
        merges = [pair for pair in node.value if pair[0].tag.endswith(":merge")]
        own = [pair for pair in node.value if not pair[0].tag.endswith(":merge")]
        if merges:
            super(SafeConstructor, self).construct_mapping(MappingNode(node.tag, own))
            parts = [
                part for _, one in merges[::-1] for part in (one.value if one.id == "sequence" else [one])
            ]
            for part in (part for part in parts if part.id == "mapping"):
                self.flatten_mapping(part)
                self._merged += len(part.value)
                if self._merged > MAX_VALUES:
                    raise OverflowError
            node.value = [(merges[0][0], SequenceNode("", parts)), *own]
        super().flatten_mapping(node)
