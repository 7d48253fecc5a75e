"""A class's keyword arguments, exactly as written. JSON would alter `.inf`, dates and numeric keys."""

import inspect
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

DEPENDS_ON = "depends_on"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def to_text(options: Mapping[str, Any]) -> str:
    return yaml.dump(dict(options), Dumper=_Dumper, sort_keys=False, default_flow_style=True).strip()


def from_text(text: str) -> dict[str, Any]:
    return dict(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))


def for_json(value: Any) -> Any:
    """Return a copy in which all that JSON cannot hold is text."""
    if isinstance(value, Mapping):
        return {str(key): for_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | set):
        return [for_json(inner) for inner in (sorted(value, key=ascii) if isinstance(value, set) else value)]
    is_plain = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)


def fit_json(options: Mapping[str, Any]) -> bool:
    return bool(_exact(options) == _exact(for_json(options)))


def arguments_for(kind: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that the class gets: all but `depends_on`, unless it takes that."""
    if DEPENDS_ON not in options or _takes_depends_on(kind):
        return dict(options)
    return {key: value for key, value in options.items() if key != DEPENDS_ON}


def as_seen(kind: type, options: Mapping[str, Any], root: Path) -> list[Any]:
    """Return what the class can tell of its options, for a digest. Only `**kwargs` show their order."""
    named = sorted(options.keys() & _parameters(kind).keys())
    order = [*named, *(key for key in options if key not in named)]
    return [[key, _exact(options[key], root)] for key in order]


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple | set):
        for inner in [*value, *value.values()] if isinstance(value, Mapping) else value:
            yield from strings_in(inner)


def portable(text: str, root: Path) -> str:
    """Return a path within the project in a form that a move of the project leaves alone."""
    return f"<project>/{text.removeprefix(f'{root}/')}" if text.startswith(f"{root}/") else text


def _exact(value: Any, root: Path | None = None) -> Any:
    if isinstance(value, Mapping):
        return ["dict", [[_exact(key, root), _exact(inner, root)] for key, inner in value.items()]]
    if isinstance(value, list | tuple):
        return ["list", [_exact(inner, root) for inner in value]]
    if isinstance(value, set):
        return ["set", sorted(map(ascii, value))]
    return ascii(portable(value, root) if root and isinstance(value, str) else value)


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    with suppress(ValueError, TypeError):  # a compiled class may have no signature
        return inspect.signature(function).parameters
    return {}


def _takes_depends_on(kind: type) -> bool:
    """`**kwargs` alone do not count: they are often handed on to a library, which would refuse the key."""
    parameters = _parameters(kind)
    if DEPENDS_ON in parameters:
        return True
    methods = [value for base in kind.__mro__ for value in vars(base).values() if inspect.isfunction(value)]
    is_open = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    codes = [method.__code__ for method in methods]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    return is_open and any(DEPENDS_ON in (*c.co_consts, *c.co_varnames, *c.co_names) for c in codes)
