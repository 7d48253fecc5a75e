"""A feature from its entry in a store's `dataset.yaml`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from featshard import extractors
from featshard.config import FeatureConfig, FeatureSettings, parse_feature
from featshard.extractors import per_source
from featshard.extractors.records import Clock, Input, Output, Resources
from featshard.features import recipe
from featshard.features.feature import Feature, Storage

_CHOSEN_ENCODINGS = ("npy", "lilcom", "torch")  # the others are an extractor's own
_ANY_RATE = 16_000


def keys_of(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that a config had for it, but for `from`."""
    keys = ("extractor", "dtype", "tick_power", *["encoding"] * (entry["encoding"] in _CHOSEN_ENCODINGS))
    own = recipe.restored(entry["extractor"], entry["settings"])
    return {key: entry[key] for key in keys if key in entry} | own


def config_of(name: str, entry: Mapping[str, Any], keys: Mapping[str, Any]) -> FeatureConfig:
    config = replace(parse_feature(name, keys, Path.cwd()), part=entry.get("part", ""))
    if config.common.source_feats:
        return replace(config, role=name if name in per_source.ROLES else per_source.FEATS)
    return config


def to_repack(name: str, entry: Mapping[str, Any], reads_audio_alone: bool) -> Feature:
    """Return a feature that has no extractor, so no model or code is needed, and none is run."""
    shape, rate, encoding = entry["shape"], entry["sample_rate"] or _ANY_RATE, entry["encoding"]
    framed = bool(shape) and shape[0] is None
    is_declared = shape is not None and not extractors.is_custom(entry["extractor"])
    return Feature(
        name=name,
        common=FeatureSettings(
            extractor=entry["extractor"], encoding=encoding if encoding in _CHOSEN_ENCODINGS else "npy"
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
            encoding=None if encoding in _CHOSEN_ENCODINGS else encoding,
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
