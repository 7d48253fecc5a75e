"""A feature as data. Validation and the index know no more of it, and never build its extractor."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from featshard import audio
from featshard.config import FeatureSettings
from featshard.extractors.records import Input, Output, Resources
from featshard.extractors.user.dependencies import Dependencies
from featshard.features.hub import Model
from featshard.format import encodings, moments
from featshard.format.centroids import Centroids
from featshard.format.manifest import Shard
from featshard.format.tar import Digests
from featshard.items import Item, input_key, mark_file
from featshard.util.files import checksum, digest


class Storage(msgspec.Struct, frozen=True):
    dtype: str
    encoding: str
    tick_power: int | None = None

    def entry(self) -> dict[str, Any]:
        """Return the keys that `dataset.yaml` and the recipe have for the encoding."""
        return {"encoding": self.encoding} | (
            {} if self.tick_power is None else {"tick_power": self.tick_power}
        )


class Feature(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    name: str
    common: FeatureSettings
    settings: dict[str, Any]  # the extractor's own, as `dataset.yaml` gives them
    role: str  # see `FeatureConfig.role`
    part: str
    model: Model | None
    centroids: Centroids | None
    inputs: "tuple[Feature, ...]"  # what `from` names
    like: "Feature | None"
    input: Input
    output: Output
    resources: Resources
    version: int
    fingerprint: str | None
    warnings: tuple[str, ...]
    notes: tuple[str, ...] = ()
    probed: dict[str, Any] | None = None
    storage: Storage
    recipe: str
    # Other recipes whose arrays give this feature's exactly, once they are cast and encoded.
    convertible: dict[str, Storage]
    other_types: tuple[str, ...] = ()  # the recipes of these values in every other dtype and encoding
    dependencies: Dependencies | None = None  # of a user's class
    released_recipes: tuple[str, ...] = ()  # of such a class; see `upgrade.adopt_recipes`
    also: str | None = None  # what the recipe would be called, had the output not known it by that name
    entry: dict[str, Any] | None = None  # of a store's feature that the config lacks; it is only repacked

    @cached_property
    def dtype(self) -> str:
        return self.storage.dtype

    @cached_property
    def kind(self) -> encodings.Kind:
        return self.output.kind

    @cached_property
    def has_moments(self) -> bool:
        return self.dtype.startswith("float") and not self.output.encoding

    @cached_property
    def encoding(self) -> encodings.Encoding:
        return self.encoding_of(self.storage)

    def encoding_of(self, storage: Storage) -> encodings.Encoding:
        return encodings.encoding_for(
            storage.entry() | {"sample_rate": self.input.sample_rate, "shape": self.output.shape}
        )

    def with_channels(self, channels: int | None) -> "Feature":
        """Return the feature as a source with `channel: all` stores it."""
        if self.entry or not (channels and self.reads_audio):
            return self
        return msgspec.structs.replace(self, output=self.output.with_channels(channels))

    @cached_property
    def recipes(self) -> frozenset[str]:
        """Those whose arrays this feature can take."""
        return frozenset([self.recipe, *self.convertible])

    @cached_property
    def lineage(self) -> "dict[str, Feature]":
        """This feature and all that it is computed from, each after its inputs."""
        return with_inputs(self.inputs) | {self.name: self}

    @cached_property
    def reads_audio(self) -> bool:
        return any(feature.input.sample_rate for feature in self.lineage.values())

    @cached_property
    def reads_text(self) -> bool:
        return any(feature.input.text for feature in self.lineage.values())

    @cached_property
    def reads_sources(self) -> bool:
        """Whether it reads the sources of a mixture, in place of the mix."""
        return any(feature.input.per_source for feature in self.lineage.values())

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(name for feature in reversed(self.lineage.values()) for name in feature.input.columns)

    @cached_property
    def marks_paths(self) -> tuple[str, ...]:
        return tuple(path for feature in self.lineage.values() if (path := feature.input.marks_path))

    @cached_property
    def reads_only_audio(self) -> bool:
        return not (self.columns or self.reads_text or self.marks_paths)

    def key(self, item: Item) -> int:
        """Return a checksum of what this feature reads of an item. Audio counts by its place."""
        if not (self.columns or self.marks_paths) and self.reads_audio != self.reads_text:
            return input_key(item, "audio" if self.reads_audio else "text")
        return self.key_with(item, input_key(item, "audio") if self.reads_audio else 0)

    def key_with(self, item: Item, audio_key: int) -> int:
        """Join a checksum of an item's audio with all else that this feature reads of it."""
        if self.reads_only_audio:
            return audio_key
        others = [item.text if self.reads_text else None, *(column(item, name) for name in self.columns)]
        others += [mark_file(item, path).key for path in self.marks_paths]
        return checksum(msgspec.json.encode([audio_key, others], order="sorted"))

    def digests(self, shard: Shard, stamps: str) -> Digests:
        if self.columns or self.reads_audio == self.reads_text:
            inputs = shard.metadata
        else:
            inputs = shard.audio if self.reads_audio else shard.text
        others = [shard.marks.get(path) for path in self.marks_paths]
        others += [shard.inherited[self.name]] if self.name in shard.inherited else []
        return Digests(self.recipe, digest(self.recipe, inputs, *others), shard.metadata, stamps)

    def sums(self, arrays: Sequence[np.ndarray]) -> list[moments.Sums]:
        output = self.output
        if output.frame_shape is None:  # a user's extractor
            return moments.sums_of(
                arrays, output.clock is not None or any(array.ndim > 1 for array in arrays)
            )
        return moments.sums_of(arrays, output.framed)

    def describe(self) -> dict[str, Any]:
        """Return the feature's entry in `dataset.yaml`."""
        if self.entry:
            return dict(self.entry)
        clock, shape, units = self.output.clock, self.output.shape, self.centroids
        inputs = [{"name": other.name} | other.describe() for other in self.inputs]
        return {
            "dtype": self.dtype,
            "shape": None if shape is None else list(shape),
            **self.storage.entry(),
            "member": f"KEY.{self.encoding.suffix}",
            "frame_shift": clock.hop / clock.sample_rate if clock else None,
            "hop": clock and clock.hop,
            "sample_rate": clock.sample_rate if clock else self.input.sample_rate,
            "pad_value": self.output.pad_value,
            "extractor": self.common.extractor,
            "extractor_version": self.version,
            "settings": self.settings | ({"source_feats": True} if self.input.per_source else {}),
            "model": self.model and {"name": self.model.name, "revision": self.model.revision},
            "resampler": audio.RESAMPLER if self.input.sample_rate else None,
            "recipe": self.recipe,
            **({"probe": self.probed} if self.probed else {}),
            **({"also": self.also} if self.also else {}),
            **({"tracked": self.dependencies.entry()} if self.dependencies else {}),
            **({"tokenizer": self.model.copy_name} if self.model and self.model.copy_name else {}),
            **({"part": self.part} if self.part else {}),
            **({"centroids": units.file_name, "clusters": units.clusters} if units else {}),
            **({"from": inputs if len(inputs) > 1 else inputs[0]} if inputs else {}),
            **({"like": {"name": self.like.name} | self.like.describe()} if self.like else {}),
        }


def with_inputs(features: Iterable[Feature]) -> dict[str, Feature]:
    """Return these features and all that they are computed from, each after its inputs."""
    return {name: made for feature in features for name, made in feature.lineage.items()}


def column(item: Item, name: str) -> Any:
    """Return an item's value in a column; None where it has none."""
    return getattr(item, name) if name in ("id", "text", "speaker") else (item.extra or {}).get(name)
