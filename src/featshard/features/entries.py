"""A feature from its entry in a store's `dataset.yaml`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from featshard import extractors
from featshard.config import FeatureConfig, FeatureSettings, parse_feature, stores
from featshard.extractors import per_source
from featshard.extractors.records import Clock, Input, Output, Resources
from featshard.features import hub, recipe
from featshard.features.feature import Feature, Storage

_ANY_RATE = 16_000


def to_compute(name: str, entry: Mapping[str, Any], store: Path) -> FeatureConfig:
    """Return the config that a store's feature was made with, with its model's revision and its centroids."""
    keys = recipe.restored(entry["extractor"], stores.keys_of(entry, store))
    if entry["model"] and hub.is_commit(entry["model"]["revision"]):
        keys["revision"] = entry["model"]["revision"]
    if "centroids" in entry:
        keys |= {"clusters": None, "fit": None, "centroids": str(store / entry["centroids"])}
    config, part = parse_feature(name, keys, Path.cwd()), entry.get("part", "")
    if config.common.source_feats:
        return replace(config, role=name if name in per_source.ROLES else per_source.FEATS)
    return replace(config, part=part, part_of=name.removesuffix(f"_{part}")) if part else config


def to_repack(name: str, entry: Mapping[str, Any], reads_audio_alone: bool) -> Feature:
    """Return a feature that has no extractor, so no model or code is needed, and none is run."""
    shape, rate, encoding = entry["shape"], entry["sample_rate"] or _ANY_RATE, entry["encoding"]
    framed = bool(shape) and shape[0] is None
    is_declared = shape is not None and not extractors.is_custom(entry["extractor"])
    return Feature(
        name=name,
        common=FeatureSettings(
            extractor=entry["extractor"], encoding=encoding if encoding in stores.CHOSEN_ENCODINGS else "npy"
        ),
        settings={},
        role="",
        part="",
        model=None,
        centroids=None,
        inputs=(),
        like=None,
        input=Input(sample_rate=rate, text=not reads_audio_alone),
        output=Output(
            frame_shape=tuple(shape[framed:]) if is_declared else None,
            framed=framed,
            clock=Clock(rate, entry["hop"], slack=None) if entry["hop"] else None,
            encoding=None if encoding in stores.CHOSEN_ENCODINGS else encoding,
            allow_nan=True,
        ),
        resources=Resources(gpu="never", itemwise=True),
        version=entry["extractor_version"],
        fingerprint=None,
        warnings=(),
        storage=Storage(entry["dtype"], encoding, entry.get("tick_power")),
        recipe=entry["recipe"],
        convertible={},
        entry={key: value for key, value in entry.items() if key != "bytes"},
    )
