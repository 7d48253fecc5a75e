"""The user's config, checked and frozen. See docs/config.md."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from featshard import extractors
from featshard.config import derived, stores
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
from featshard.sources.globs import leads_somewhere
from featshard.sources.stores.parent import stores_at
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
    cut_by_vad: tuple[str, ...] = ()  # these sources each added a source and a feature: see `derived`
    from_stores: tuple[str, ...] = ()  # features that stores on disk define, as the inputs of others
    _on_disk: dict[str, dict[Path, Any]] = field(default_factory=dict, compare=False, repr=False)

    @property
    def output(self) -> Path:
        return Path(self.run.output).expanduser().absolute()

    def stored_features(self, source: str) -> list[str]:
        """Return the features that get tars in a source's store: the config's, and then its stores' own."""
        names = [name for name, feature in self.features.items() if feature.common.store]
        names += [name for name in self.stores_features(source) if name not in self.features]
        wanted: set[str] = set()
        deciding = [source]  # a source with no `features` has those of its parents
        for name in deciding:
            if chosen := self.sources[name].features:
                wanted.update(chosen, (part for part, one in self.features.items() if one.part_of in chosen))
            elif parents := self.parents(derived.recordings_name(name) if name in self.cut_by_vad else name):
                deciding += [parent for parent in parents if parent not in deciding]
            else:
                wanted.update(set(names) - {*map(derived.vad_name, self.cut_by_vad), *self.from_stores})
                wanted.update(self.stores_features(name))
        return [name for name in names if name in wanted]

    def stores(self, source: str) -> dict[Path, Any]:
        """Return the stores that a source's `path` names, each with the features in its `dataset.yaml`."""
        given = self.sources[source]
        if (found := self._on_disk.get(source)) is None:
            found = {
                path: stores.features_in(path, NAME_PATTERN)
                for path in stores_at(given, self.output / source)
            }
            if all(leads_somewhere(Path(path)) for path in given.paths):  # else a rule may still make one
                self._on_disk[source] = found
        return found

    def stores_features(self, source: str) -> dict[str, tuple[Path, Any]]:
        """Return the features of all stores on disk that a source descends from, with store and entry."""
        found: dict[str, tuple[Path, Any]] = {}
        for other in self.ancestry(source):
            for path, entries in self.stores(other).items():
                found |= {name: (path, entry) for name, entry in entries.items() if name not in found}
        return found

    def ancestry(self, source: str) -> list[str]:
        """Return a source, and then all that it is made from."""
        names = [source]
        for name in names:
            names += [parent for parent in self.parents(name) if parent not in names]
        return names

    def lineage(self, name: str) -> list[str]:
        return lineage(self.features, name) if name in self.features else [name]

    def with_needed(self, names: Iterable[str]) -> dict[str, FeatureConfig]:
        """Return these features and all that they name, in the config's order."""
        needed, waiting = set(), [name for name in names if name in self.features]
        while waiting:
            if (name := waiting.pop()) not in needed:
                needed.add(name)
                waiting += [other for _, other in self.features[name].named]
        return {name: feature for name, feature in self.features.items() if name in needed}

    def parents(self, source: str) -> tuple[str, ...]:
        """Return the sources whose stores this one is made from."""
        return self.sources[source].parents

    def layout(self, source: str) -> tuple[int, float | None, int | None]:
        """See `manifest.Source.layout`."""
        return self.run.shard_size, self.run.shard_hours, self.sources[source].seed


def parse(values: object, path: Path | None = None) -> Config:
    """Check a config that was read from `path`, or given in code."""
    folder = path.absolute().parent if path else Path.cwd()
    try:
        rest = dict(settings.require_mapping(values, "the config"))
        sources, features = rest.pop("sources", None), rest.pop("features", None)
        run = settings.parse(RunSettings, rest, "", ["sources", "features"])
        given = {name: _source(name, entry, folder) for name, entry in _named(sources, "sources").items()}
        derived.check_parents(given)
        entries = dict(_named(features, "features")) if features else {}
        cut_by_vad = tuple(name for name, one in given.items() if one.segments and one.segments.by == "vad")
        for name in cut_by_vad:
            _add_vad_step(name, given, entries)
        config = Config(run, given, {}, (_plain(values), path and path.absolute()), cut_by_vad)
        of_stores = {name: one for source in given for name, one in config.stores_features(source).items()}
        added = stores.named_by(entries, of_stores)
        parsed = parse_features(entries | added, folder)
        from_stores = tuple(name for name, one in parsed.items() if (one.part_of or name) in added)
        config = replace(config, features=parsed, from_stores=from_stores)
        if parsed:
            _named(parsed, "features")  # also those that an entry with several arrays gives
        _check_choices(config)
        _check_fits(config)
        return config
    except FeatshardError as error:
        raise FeatshardError(f"{path or 'config'}: {error}") from None


def _add_vad_step(name: str, sources: dict[str, SourceSettings], features: dict[str, object]) -> None:
    whole, vad = derived.recordings_name(name), derived.vad_name(name)
    if whole in sources or vad in features or not re.fullmatch(NAME_PATTERN, whole):
        raise FeatshardError(
            f"`sources.{name}.segments` adds the source {whole!r} and the feature {vad!r}, "
            "but such a name is taken or too long. Rename the source."
        )
    features[vad] = derived.vad_feature(sources[name])
    sources |= derived.in_two_steps(name, sources[name])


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
        is_awaited = any(config.sources[other].awaited for other in config.ancestry(name))
        if not (is_awaited or config.stored_features(name) or source.features):
            raise FeatshardError(
                "`features` is missing or empty. Add one, as in `fbank: {extractor: fbank}`. "
                f"Only a store needs none, and source {name!r} is no finished store."
            )
        known = stored | (config.stores_features(name).keys() - config.features.keys())
        for chosen in source.features or ():
            if chosen not in known and (chosen in config.features or not is_awaited):
                problem = "has `store: false`" if chosen in config.features else "is no feature"
                raise FeatshardError(
                    f"`sources.{name}.features`: {chosen!r} {problem}. {suggest(chosen, known)}"
                )


def _check_fits(config: Config) -> None:
    needs = {source: set(config.parents(source)) for source in config.sources}
    for name, feature in config.features.items():
        fit = feature.own.fit if isinstance(feature.own, KmeansSettings) else None
        if fit and fit.source is not None and fit.source not in config.sources:
            raise FeatshardError(
                f"`features.{name}.fit.source` is {fit.source!r}, which is no source. "
                f"{suggest(fit.source, config.sources)}"
            )
        if isinstance(feature.own, KmeansSettings) and feature.own.clusters:
            fitted_on = (fit and fit.source) or next(iter(config.sources))
            for source in config.sources.keys() - {fitted_on} if config.parents(fitted_on) else ():
                if any(name in config.lineage(made) for made in config.stored_features(source)):
                    needs[source].add(fitted_on)
            if circle := derived.cycle_in(needs):
                raise FeatshardError(
                    f"`features.{name}` is fitted on {fitted_on!r}, which makes a cycle: "
                    f"{' needs '.join(circle)}. Leave {name!r} out of the `features` of what {fitted_on!r} "
                    "is made from, or set `fit.source`."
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
    top["required"] = ["sources"]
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
