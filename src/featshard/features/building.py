"""From a feature's config to its extractor and its record, and from the record to the extractor again."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from featshard import extractors
from featshard.config import FeatureConfig, parse_feature
from featshard.config.features import TICK_POWERS
from featshard.errors import FeatshardError
from featshard.extractors import per_source
from featshard.extractors.base import Context, Extractor, NeedsProbe
from featshard.extractors.custom import Custom
from featshard.extractors.user import options
from featshard.extractors.user.dependencies import Dependencies
from featshard.extractors.user.observed import Observations
from featshard.features import recipe
from featshard.features.feature import Feature, Storage
from featshard.features.hub import Model
from featshard.features.probes import Probed, Probes, ProbeSpec
from featshard.format.centroids import Centroids
from featshard.util import settings
from featshard.util.files import digest

_KINDS = {"array": "an array", "text": "text", "marks": "time marks"}
Aliases = Mapping[str, str]  # recipe -> the name under which the output already holds its arrays
CentroidsOf = Callable[[str, FeatureConfig, Feature], Centroids | None]  # the last: its input


def make_feature(
    name: str,
    config: FeatureConfig,
    model: Model | None = None,
    *,
    inputs: tuple[Feature, ...] = (),
    like: Feature | None = None,
    aliases: Aliases | None = None,
    centroids: Centroids | None = None,
    probed: Probed | None = None,
    observed: Observations | None = None,
) -> Feature:
    common, extractor = config.common, _build(name, config, model, inputs, like, centroids, probed)
    output = extractor.output
    storage = Storage(
        common.dtype or output.dtypes[0],
        output.encoding or common.encoding,
        common.tick_power if common.encoding == "lilcom" else None,
    )
    if problem := _misfit(config, extractor, storage, inputs):
        raise FeatshardError(f"feature {name!r}: {problem}")

    def recipe_for(stored: Storage, fingerprint: str | None, own: settings.Settings = config.own) -> str:
        if inputs:
            fingerprint = digest(fingerprint, *(other.recipe for other in inputs))
        revision, version = model.revision if model else None, extractor.version
        return recipe.recipe_of(
            common.extractor, version, own, revision, stored.dtype, stored.entry(), fingerprint
        )

    fingerprint, dependencies, released = extractor.fingerprint, None, []
    wrapper = extractor if isinstance(extractor, per_source.PerSource) else None
    if isinstance(custom := wrapper.inner if wrapper else extractor, Custom):
        try:
            dependencies = custom.find_dependencies(observed or {})
        except FeatshardError as error:
            raise FeatshardError(f"feature {name!r}: {error}") from None
        fingerprint, (own, earlier) = digest(fingerprint, dependencies.fingerprint), custom.as_released()
        released = [
            recipe_for(storage, wrapper.fingerprint_with(one) if wrapper else one, own) for one in earlier
        ]

    def named(stored: Storage) -> str:
        return (aliases or {}).get(plain := recipe_for(stored, fingerprint), plain)

    plain, convertible = (
        recipe_for(storage, fingerprint),
        _convertible(extractor, storage, model, common.extractor),
    )
    return Feature(
        name=name,
        common=common,
        settings=recipe.described(common.extractor, config.own_values()),
        role=config.role,
        part=config.part,
        model=model,
        centroids=centroids,
        inputs=inputs,
        like=like,
        input=extractor.input,
        output=output,
        resources=extractor.resources,
        version=extractor.version,
        fingerprint=extractor.fingerprint,
        warnings=tuple(extractor.warnings),
        notes=tuple(extractor.notes),
        probed=probed,
        storage=storage,
        recipe=named(storage),
        also=plain if named(storage) != plain else None,
        convertible={named(other): other for other in convertible},
        other_types=tuple(named(other) for other in _all_storages(extractor) if other != storage),
        dependencies=dependencies,
        released_recipes=tuple(released),
    )


def make_features(
    configs: Mapping[str, FeatureConfig],
    pin: Callable[[str, FeatureConfig], Model | None],
    aliases: Aliases | None = None,
    passed_over: tuple[type[FeatshardError], ...] = (),
    centroids_of: CentroidsOf | None = None,
    probes: Probes | None = None,
    observed: Observations | None = None,
) -> tuple[dict[str, Feature], dict[str, str]]:
    """Return the features, and the cause for each that lacks a probe or met an error in `passed_over`."""
    made: dict[str, Feature] = {}
    failed: dict[str, str] = {}
    passed_over = (NeedsProbe, *passed_over)

    def make(name: str) -> None:
        if name in made or name in failed:
            return
        config = configs[name]
        for _, other in config.named:
            make(other)
            if other in failed:
                failed[name] = f"it needs {other!r}"
                return
        inputs, like = tuple(made[other] for other in config.common.inputs), getattr(config.own, "like", None)
        try:
            model = pin(name, config)
            centroids = centroids_of(name, config, inputs[0]) if centroids_of and inputs else None
            with_probe = partial(
                make_feature,
                name,
                config,
                model,
                inputs=inputs,
                like=like and made[like],
                aliases=aliases,
                centroids=centroids,
                observed=observed,
            )
            try:
                made[name] = with_probe()
            except NeedsProbe as need:
                assert model
                spec = ProbeSpec(need.key, name, config.common.extractor, config.own_values(), model)
                if not (probed := probes and probes.result(spec)):
                    raise
                made[name] = with_probe(probed=probed)
        except passed_over as error:
            failed[name] = str(error)

    for name in configs:
        make(name)
    return {name: made[name] for name in configs if name in made}, failed


def extractor_of(feature: Feature) -> Extractor:
    """Build a feature's extractor again, where it is to compute."""
    values = msgspec.to_builtins(feature.common)
    del values["store"]  # it may be a key of a user's class too
    planned = feature.dependencies
    values |= (
        options.from_text(planned.options)
        if planned
        else recipe.restored(values["extractor"], feature.settings)
    )
    config = replace(parse_feature(feature.name, values, Path.cwd()), role=feature.role, part=feature.part)
    extractor = _build(
        feature.name,
        config,
        feature.model,
        feature.inputs,
        feature.like,
        feature.centroids,
        feature.probed,
        planned,
    )
    if extractor.fingerprint != feature.fingerprint:
        raise FeatshardError(
            f"feature {feature.name!r}: its code or files have changed since the plan was made. Run again."
        )
    extractor.stored_dtype = feature.dtype
    return extractor


def _build(
    name: str,
    config: FeatureConfig,
    model: Model | None,
    inputs: tuple[Feature, ...],
    like: Feature | None,
    centroids: Centroids | None,
    probed: Probed | None,
    dependencies: Dependencies | None = None,
) -> Extractor:
    context = Context(
        Path(model.folder) if model else None,
        tuple(map(extractor_of, inputs)),
        extractor_of(like) if like else None,
        config.part,
        centroids,
        model_revision=model.revision if model else "",
        model_is_local=bool(model and model.is_local),
        probed=probed,
        dependencies=dependencies,
    )
    try:
        extractor = extractors.find(config.common.extractor)(config.own, context)
        return per_source.ROLES[config.role](extractor) if config.role in per_source.ROLES else extractor
    except NeedsProbe:
        raise
    except FeatshardError as error:
        raise FeatshardError(f"feature {name!r}: {error}") from None


def _misfit(
    config: FeatureConfig, extractor: Extractor, storage: Storage, inputs: tuple[Feature, ...]
) -> str | None:
    common, output = config.common, extractor.output
    if output.kind != "array" and (storage.dtype not in output.dtypes or common.encoding != "npy"):
        return f"it gives {output.kind}, and only arrays take `dtype` or `encoding`. Remove that key."
    if storage.dtype not in output.dtypes:
        return f"`dtype: {storage.dtype}` does not suit it. Choose from: {', '.join(output.dtypes)}."
    if output.encoding and common.encoding != "npy":
        return "it takes no `encoding`. Use `format`."
    if common.encoding == "lilcom" and storage.dtype != "float32":
        return f"lilcom compresses float32, not {storage.dtype}. Remove `dtype` or `encoding`."
    if common.encoding == "lilcom" and output.allow_nan:
        return "lilcom cannot hold NaN. Remove `encoding`."
    if common.encoding != "lilcom" and "tick_power" in settings.changed(common):
        return "`tick_power` needs `encoding: lilcom`."
    if common.device == "cuda" and extractor.resources.gpu == "never":
        return "it runs on CPU alone. Remove `device`."
    if common.inputs and not extractor.input.arrays:
        return f"`{common.extractor}` takes no other feature as its input. Remove `from`."
    if len(common.inputs) > extractor.input.arrays:
        return f"`{common.extractor}` takes one feature as its input, and `from` names {len(common.inputs)}."
    for other in inputs:
        if other.kind not in extractor.input.kinds:
            wanted = " or ".join(map(_KINDS.__getitem__, extractor.input.kinds))
            found = f"{other.name!r} gives {_KINDS[other.kind]}"
            return f"`{common.extractor}` takes {wanted}, and {found}. Correct `from`."
    return None


def _all_storages(extractor: Extractor) -> list[Storage]:
    output = extractor.output
    ways = [Storage(dtype, name) for dtype in output.dtypes for name in ("npy", "torch")]
    return [] if output.encoding else ways + [Storage("float32", "lilcom", power) for power in TICK_POWERS]


def _convertible(extractor: Extractor, storage: Storage, model: Model | None, kind: str) -> list[Storage]:
    """Return the ways of storing that lose nothing which `storage` keeps."""
    if extractor.output.encoding:
        return []
    with_torch = bool(model) or extractors.is_custom(kind) or storage.encoding == "torch"  # its jobs have it
    dtypes = [dtype for dtype in extractor.output.dtypes if dtype != "float16" or dtype == storage.dtype]
    ways = [Storage(dtype, name) for dtype in dtypes for name in ("npy", "torch")[: 1 + with_torch]]
    return [way for way in ways if way != storage]
