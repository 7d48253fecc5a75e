"""The `features` section of a config."""

import graphlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, structs

from featshard import extractors
from featshard.config.paths import find_input
from featshard.errors import FeatshardError, suggest
from featshard.extractors.custom import CustomSettings, declared_arrays
from featshard.extractors.per_source import FEATS, OFFSETS
from featshard.extractors.user import loading, options
from featshard.format.encodings import Dtype
from featshard.format.metadata import BASE_COLUMNS
from featshard.util import settings
from featshard.util.settings import OpenSettings, Settings

_STORE_FILES = ("dataset.yaml", "index.bin", "manifest.sqlite", "validation.json")
_TICK_POWER = -5  # as in Lhotse
TICK_POWERS = range(-20, 21)
MAX_CHAIN = 16  # features, each made from the one before
ShardsPerJob = Annotated[int, Meta(ge=1)] | Literal["auto"]


class FeatureSettings(Settings, frozen=True, kw_only=True):
    """The keys that every feature has. Its other keys belong to its extractor."""

    extractor: str
    dtype: Dtype | None = None  # None: float32, and int32 for tokens
    encoding: Literal["npy", "lilcom", "torch"] = "npy"
    tick_power: Annotated[int, Meta(ge=TICK_POWERS[0], le=TICK_POWERS[-1])] = (
        _TICK_POWER  # lilcom rounds to 2 ** tick_power
    )
    device: Literal["auto", "cpu", "cuda"] = "auto"
    batch_seconds: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    shards_per_job: ShardsPerJob | None = None
    source_feats: bool = False
    made_from: str | tuple[str, ...] | None = msgspec.field(default=None, name="from")
    store: bool = True

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.made_from,) if isinstance(self.made_from, str) else self.made_from or ()


@dataclass(frozen=True)
class FeatureConfig:
    common: FeatureSettings
    own: Settings
    # One entry of the config may give several features. The further ones name it, and say which they are.
    part_of: str | None = None
    role: str = ""  # of `source_feats`
    part: str = ""  # of an extractor with several arrays

    def own_values(self) -> dict[str, Any]:
        """Return the extractor's keys as a config would give them."""
        if isinstance(self.own, CustomSettings):
            return dict(options.for_json(self.own.options))
        values = dict(msgspec.to_builtins(self.own))
        further = values.pop("options") if isinstance(self.own, OpenSettings) else {}
        return values | dict(further)

    @property
    def named(self) -> list[tuple[str, str]]:
        """The other features that this one needs, each with the key that names it."""
        like = getattr(self.own, "like", None)
        return [("from", name) for name in self.common.inputs] + ([("like", like)] if like else [])


def lineage(features: Mapping[str, FeatureConfig], name: str) -> list[str]:
    """Return a feature's name, and then those of all that it is computed from."""
    names = [name]
    for made in names:
        names += [other for other in features[made].common.inputs if other not in names]
    return names


def parse_features(entries: Mapping[str, object], folder: Path) -> dict[str, FeatureConfig]:
    features: dict[str, FeatureConfig] = {}
    for owner, entry in entries.items():
        for name, feature in _with_parts(owner, parse_feature(owner, entry, folder)).items():
            if name != owner and (name in entries or name in features):
                raise FeatshardError(f"`features.{owner}` also gives {name!r}. Rename one of the two.")
            features[name] = feature
    for name, feature in list(features.items()):
        if feature.common.source_feats:
            if {FEATS, OFFSETS} & set(features):
                raise FeatshardError(f"`features.{name}`: a store has one {FEATS!r}. Ask for it only once.")
            features |= _with_sources(name, feature)
    _check_references(features)
    return features


def _with_parts(name: str, feature: FeatureConfig) -> dict[str, FeatureConfig]:
    """Each of an extractor's several arrays is a feature, `NAME_PART`."""
    own, common = feature.own, feature.common
    plain = structs.replace(common, dtype=None, encoding="npy", tick_power=_TICK_POWER)
    if not isinstance(own, CustomSettings):
        further = extractors.find(common.extractor).parts(own)
        return {name: feature} | {
            f"{name}_{one}": FeatureConfig(plain, own, name, part=one) for one in further
        }
    try:
        arrays = declared_arrays(loading.load_class(own.target).kind)
    except FeatshardError as error:
        raise FeatshardError(f"`features.{name}`: {error}") from None
    if arrays and common.source_feats:
        raise FeatshardError(f"`features.{name}`: `source_feats` needs a class that returns one array.")
    parts = {}
    for part, array in arrays.items():
        stored = (
            structs.replace(plain, dtype=array.dtype) if array.dtype or array.gives != "array" else common
        )
        parts[f"{name}_{part}"] = replace(feature, common=stored, part_of=name, part=part)
    return parts or {name: feature}


def _with_sources(name: str, feature: FeatureConfig) -> dict[str, FeatureConfig]:
    """`source_feats: true` moves from its feature to two more, with tars of their own."""
    common = structs.replace(feature.common, store=True)
    plain = structs.replace(common, dtype=None, encoding="npy", tick_power=_TICK_POWER, device="cpu")
    return {
        name: FeatureConfig(structs.replace(feature.common, source_feats=False), feature.own),
        FEATS: FeatureConfig(common, feature.own, name, FEATS),
        OFFSETS: FeatureConfig(plain, feature.own, name, OFFSETS),
    }


def _check_references(features: Mapping[str, FeatureConfig]) -> None:
    for name, feature in features.items():
        for key, other in feature.named:
            if other not in features:
                choices = [known for known in features if known != name]
                way_out = suggest(other, choices) if choices else "Add it under `features`."
                if parts := [known for known in choices if features[known].part_of == other]:
                    way_out = f"Choose one of its arrays: {', '.join(parts)}."
                raise FeatshardError(f"`features.{name}.{key}` is {other!r}, which is no feature. {way_out}")
    graph = {name: [other for _, other in feature.named] for name, feature in features.items()}
    depths: dict[str, int] = {}
    try:
        for name in graphlib.TopologicalSorter(graph).static_order():
            depths[name] = 1 + max((depths[other] for other in graph[name]), default=0)
            if depths[name] > MAX_CHAIN:
                raise FeatshardError(
                    f"`features.{name}` ends a chain of over {MAX_CHAIN} features. Shorten it."
                )
    except graphlib.CycleError as error:
        circle = " needs ".join(reversed(error.args[1]))
        raise FeatshardError(f"the features form a cycle: {circle}. Correct `from` or `like`.") from None
    used = {features[other].part_of or other for others in graph.values() for other in others}
    used |= {feature.part_of or "" for feature in features.values() if feature.role}
    for name, feature in ((feature.part_of or name, feature) for name, feature in features.items()):
        if not (feature.common.store or name in used):
            raise FeatshardError(
                f"`features.{name}` has `store: false`, and no feature is made from it. "
                "Name it in another feature's `from`, or remove `store`."
            )


def parse_feature(name: str, entry: object, folder: Path) -> FeatureConfig:
    where = f"features.{name}"
    if name in BASE_COLUMNS or name in _STORE_FILES:
        raise FeatshardError(f"`{where}`: every store has its own {name!r}. Give the feature another name.")
    given = settings.require_mapping({"extractor": entry} if isinstance(entry, str) else entry, f"`{where}`")
    if "extractor" not in given:
        raise FeatshardError(f"`{where}.extractor` is missing. Choose from: {', '.join(extractors.NAMES)}.")
    common_keys = [
        key for key in FeatureSettings.__struct_encode_fields__ if not _is_users(key, given, folder)
    ]
    common = settings.parse(FeatureSettings, {key: given[key] for key in given if key in common_keys}, where)
    kind = extractors.find(common.extractor, f"`{where}.extractor`")
    own = {key: given[key] for key in given if key not in common_keys}
    if extractors.is_custom(common.extractor):
        common = structs.replace(common, extractor=loading.locate(common.extractor, folder))
        values = {"target": common.extractor, "options": own, "folder": str(folder)}
        return FeatureConfig(common, settings.parse(CustomSettings, values, where))
    if issubclass(kind.Settings, OpenSettings):
        declared = own.keys() & set(kind.Settings.__struct_fields__) - {"options"}
        own = {key: own[key] for key in declared} | {"options": {k: own[k] for k in own if k not in declared}}
    for key in set(kind.Settings.locators) - {"revision", "like", "preset"}:
        if isinstance(own.get(key), str) and own[key] and (found := find_input(own[key], folder)).exists():
            own[key] = str(found)
    return FeatureConfig(common, settings.parse(kind.Settings, own, where, common_keys))


def _is_users(key: str, given: Mapping[str, Any], folder: Path) -> bool:
    """A user's class may have had an argument `store` before features had that key."""
    target = given["extractor"]
    if key != "store" or key not in given or not (isinstance(target, str) and extractors.is_custom(target)):
        return False
    kind = loading.load_class(loading.locate(target, folder)).kind
    return not isinstance(given[key], bool) or key in inspect.signature(kind).parameters
