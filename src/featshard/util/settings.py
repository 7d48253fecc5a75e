"""Checks a mapping from the config against a settings class, with errors that name the key."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, TypeVar, get_args, get_origin

import msgspec

from featshard.errors import FeatshardError, suggest


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base of all settings. `__post_init__` may raise ValueError for values that do not go together."""

    # Keys that only say where something is. What is found there enters a recipe in their place.
    locators: ClassVar[tuple[str, ...]] = ()


class OpenSettings(Settings, frozen=True, kw_only=True):
    """Settings that take any further key, and hand it on to a library."""

    options: dict[str, Any] = {}


S = TypeVar("S", bound=Settings)


def require_mapping(values: object, where: str) -> Mapping[str, Any]:
    if not isinstance(values, Mapping):
        raise FeatshardError(f"{where} must be a mapping of `key: value`, not {values!r:.60}")
    return values


def parse(kind: type[S], values: object, where: str, other_keys: Iterable[str] = ()) -> S:
    """Return checked settings. `other_keys` are read elsewhere, and count only for suggestions."""
    given = require_mapping(values, where)
    fields = {field.encode_name: field for field in msgspec.structs.fields(kind)}
    prefix = f"{where}." if where else ""
    for key, value in given.items():
        if key not in fields:
            raise FeatshardError(f"unknown key `{prefix}{key}`. {suggest(str(key), [*fields, *other_keys])}")
        for inner in get_args(fields[key].type) if value is not None else ():
            if (
                isinstance(inner, type)
                and issubclass(inner, Settings)
                and not isinstance(value, inner | float | int)
            ):
                parse(inner, value, f"{prefix}{key}")  # for its better messages
        choices = _choices(fields[key].type)
        if choices and value not in choices:
            names = [str(choice) for choice in choices if choice is not None]
            raise FeatshardError(f"`{prefix}{key}` is {value!r}. {suggest(str(value), names)}")
    for name, field in fields.items():
        if field.required and name not in given:
            raise FeatshardError(f"`{prefix}{name}` is missing; add it")
    try:
        return msgspec.convert(given, kind, strict=False)  # YAML reads `1e-3` as text
    except msgspec.ValidationError as error:
        if match := re.fullmatch(r"(.*) - at `\$\.(\w+)(.*)`", str(error)):
            cause = match[1][0].lower() + match[1][1:]
            raise FeatshardError(f"`{prefix}{match[2]}` is {given[match[2]]!r:.60}: {cause}") from None
        raise FeatshardError(f"`{where}`: {error}") from None


def _choices(kind: Any) -> tuple[Any, ...]:
    """Return all values of a type, if it is a Literal or an optional one."""
    if get_origin(kind) is Literal:
        return get_args(kind)
    parts = get_args(kind)
    return (*_choices(parts[0]), None) if parts[1:] == (type(None),) and _choices(parts[0]) else ()


def changed(settings: Settings) -> dict[str, Any]:
    """Return the values that differ from their defaults."""
    values = ((field, getattr(settings, field.name)) for field in msgspec.structs.fields(settings))
    return {field.name: value for field, value in values if value != field.default}
