"""The user's config, checked and frozen. See docs/config.md."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from featshard import extractors
from featshard.config.features import (
    FeatureConfig,
    FeatureSettings,
    ShardsPerJob,
    lineage,
    parse_feature,
    parse_features,
)
from featshard.config.paths import find_input
from featshard.errors import FeatshardError, suggest
from featshard.extractors.kmeans import KmeansSettings
from featshard.sources import SourceSettings
from featshard.util import settings
from featshard.util.settings import OpenSettings, Settings

# Names become folders, and reach Slurm's command lines.
NAME_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}"
__all__ = ["Config", "FeatureConfig", "FeatureSettings", "RunSettings", "parse", "parse_feature", "schema"]


class RunSettings(Settings, frozen=True, kw_only=True):
    output: Annotated[str, Meta(min_length=1)] = "results"
    shard_size: Annotated[int, Meta(ge=1, le=1_000_000)] = 1000
    shard_hours: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    shards_per_job: ShardsPerJob = 1
    on_error: Literal["fail", "skip"] = "fail"
    max_skipped: Annotated[float, Meta(ge=0, le=1)] = 0.1
    check_audio: bool = True
    keep_days: Annotated[float, Meta(ge=0, le=36_500)] = 14.0
    submit_all: bool = False
    only: str | list[str] = []  # noqa: RUF012 - msgspec copies empty defaults
    redo: str | list[str] = []  # noqa: RUF012

    def __post_init__(self) -> None:
        # One slash too: pathlib makes `s3:/bucket` of `s3://bucket`.
        if re.match(r"[A-Za-z][A-Za-z0-9+.:-]+:/", self.output):
            raise FeatshardError(
                f"`output` is {self.output!r}, but a run writes only to a folder. Give one, "
                "and copy the finished store from there with `featshard push STORE URL`. "
                "`featshard.open(URL)` then reads it in place."
            )


@dataclass(frozen=True)
class Config:
    run: RunSettings
    sources: dict[str, SourceSettings]
    features: dict[str, FeatureConfig]
    given: tuple[Any, Path | None]  # what `parse` made it from

    @property
    def output(self) -> Path:
        return Path(self.run.output).expanduser().absolute()

    def stored_features(self, source: str) -> list[str]:
        """Return the features that get tars in a source's store."""
        chosen = self.sources[source].features
        return [
            name
            for name, feature in self.features.items()
            if feature.common.store and (chosen is None or name in chosen or feature.part_of in chosen)
        ]

    def lineage(self, name: str) -> list[str]:
        return lineage(self.features, name)

    def with_needed(self, names: Iterable[str]) -> dict[str, FeatureConfig]:
        """Return these features and all that they name, in the config's order."""
        needed, waiting = set(), list(names)
        while waiting:
            if (name := waiting.pop()) not in needed:
                needed.add(name)
                waiting += [other for _, other in self.features[name].named]
        return {name: feature for name, feature in self.features.items() if name in needed}

    def parents(self, source: str) -> tuple[str, ...]:
        """Return the sources whose stores this one is made from."""
        return ()

    def layout(self, source: str) -> tuple[int, float | None, int | None]:
        """See `manifest.Source.layout`."""
        return self.run.shard_size, self.run.shard_hours, self.sources[source].seed


def parse(values: object, path: Path | None = None) -> Config:
    """Check a config that was read from `path`, or given in code."""
    folder = path.absolute().parent if path else Path.cwd()
    try:
        rest = dict(settings.require_mapping(values, "the config"))
        sources, features = rest.pop("sources", None), rest.pop("features", None)
        config = Config(
            run=settings.parse(RunSettings, rest, "", ["sources", "features"]),
            sources={
                name: _source(name, entry, folder) for name, entry in _named(sources, "sources").items()
            },
            features=parse_features(_named(features, "features"), folder),
            given=(_plain(values), path and path.absolute()),
        )
        _named(config.features, "features")  # also those that an entry with several arrays gives
        _check_choices(config)
        return config
    except FeatshardError as error:
        raise FeatshardError(f"{path or 'config'}: {error}") from None


def _plain(value: object) -> Any:
    """Return a copy that YAML can hold. Snakemake has its own dicts, and a caller's may have paths."""
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check_choices(config: Config) -> None:
    owners = {feature.part_of or name for name, feature in config.features.items() if feature.common.store}
    stored = owners | {name for name, feature in config.features.items() if feature.common.store}
    for name, source in config.sources.items():
        for chosen in source.features or ():
            if chosen not in stored:
                problem = "has `store: false`" if chosen in config.features else "is no feature"
                raise FeatshardError(
                    f"`sources.{name}.features`: {chosen!r} {problem}. {suggest(chosen, stored)}"
                )
    for name, feature in config.features.items():
        fit = feature.own.fit if isinstance(feature.own, KmeansSettings) else None
        if fit and fit.source is not None and fit.source not in config.sources:
            raise FeatshardError(
                f"`features.{name}.fit.source` is {fit.source!r}, which is no source. "
                f"{suggest(fit.source, config.sources)}"
            )


def _named(entries: object, section: str) -> Mapping[str, object]:
    if not entries:
        example = "train: /data/train" if section == "sources" else "fbank: {extractor: fbank}"
        raise FeatshardError(f"`{section}` is missing or empty. Add one, as in `{example}`.")
    named = {str(name): entry for name, entry in settings.require_mapping(entries, f"`{section}`").items()}
    for name in named:
        if not re.fullmatch(NAME_PATTERN, name):
            raise FeatshardError(
                f"{name!r} under `{section}` cannot name a folder. "
                "Use up to 64 of A-Z, a-z, 0-9, `_`, `-` and `.`, and start with neither `-` nor `.`."
            )
    return named


def _source(name: str, entry: object, folder: Path) -> SourceSettings:
    given = {"path": entry} if isinstance(entry, str | list | tuple) else entry
    source = settings.parse(SourceSettings, given, f"sources.{name}")
    return source.with_paths(lambda path: str(find_input(path, folder)))


def schema() -> dict[str, Any]:
    """Return the config's JSON Schema, for editors. `config/config.schema.json` holds a copy."""

    def schema_of(*kinds: type[Settings]) -> dict[str, Any]:
        parts = [_with_definitions_in_place(msgspec.json.schema(kind)) for kind in kinds]
        return {
            "type": "object",
            "properties": {key: value for part in parts for key, value in part["properties"].items()},
            "required": [key for part in parts for key in part["required"]],
            "additionalProperties": False,
        }

    def named(*choices: dict[str, Any]) -> dict[str, Any]:
        return {
            "type": "object",
            "minProperties": 1,
            "propertyNames": {"pattern": f"^{NAME_PATTERN}$"},
            "additionalProperties": {"anyOf": [{"type": "string"}, *choices]},
        }

    features = []
    for name in extractors.NAMES:
        features.append(schema_of(FeatureSettings, extractors.find(name).Settings))
        features[-1]["properties"]["extractor"] = {"const": name}
        if issubclass(extractors.find(name).Settings, OpenSettings):
            del features[-1]["properties"]["options"]
            features[-1]["additionalProperties"] = True
    features.append(schema_of(FeatureSettings) | {"additionalProperties": True})
    features[-1]["properties"]["extractor"] = {"type": "string", "pattern": ":"}
    features[-1]["properties"]["depends_on"] = {"description": "Files and folders that decide the values."}
    top = schema_of(RunSettings)
    paths = {"type": "array", "items": {"type": "string"}, "minItems": 1}
    top["properties"] |= {"sources": named(schema_of(SourceSettings), paths), "features": named(*features)}
    top["required"] = ["sources", "features"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "featshard config", **top}


def _with_definitions_in_place(part: Any, definitions: Mapping[str, Any] | None = None) -> Any:
    if isinstance(part, list):
        return [_with_definitions_in_place(inner, definitions) for inner in part]
    if not isinstance(part, dict):
        return part
    definitions = definitions or part.get("$defs", {})
    if "$ref" in part:
        return _with_definitions_in_place(definitions[part["$ref"].rpartition("/")[2]], definitions)
    return {key: _with_definitions_in_place(inner, definitions) for key, inner in part.items()}
