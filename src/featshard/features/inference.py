"""Computes a stored feature for new input, with the store's own settings and model revision."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import structs

from featshard.audio import Audio
from featshard.config import parse_feature
from featshard.errors import FeatshardError, listed
from featshard.extractors import per_source
from featshard.extractors.base import Example
from featshard.extractors.custom import CustomSettings
from featshard.extractors.user import options
from featshard.extractors.user.dependencies import AsStored
from featshard.extractors.user.observed import Observations
from featshard.features import hub, recipe
from featshard.features.building import make_feature
from featshard.features.engine import Engine
from featshard.features.feature import Feature
from featshard.format import centroids, encodings, tokenizers
from featshard.format.dataset import inputs_in
from featshard.items import MarkFile

_PATHS = ("model", "kmeans", "extractor")
ReadFile = Callable[[str], bytes]  # a file of the store, by its name


class StoredExtractor:
    """Call it with a mono waveform and its rate or, for a text feature, with the text.

    A feature that reads more takes the rest by name, as in `text=`, `speaker=` or `marks=`.
    """

    def __init__(
        self, name: str, entry: Mapping[str, Any], device: str, paths: Mapping[str, str], read: ReadFile
    ) -> None:
        if unknown := set(paths) - set(_PATHS):
            raise TypeError(f"extractor() got an unknown argument {unknown.pop()!r}")
        observed = msgspec.convert(entry.get("observed", {}), Observations)
        with ExitStack() as copies:
            self._feature = _restore(name, entry, paths, read, observed, copies)
            self._engines = [
                Engine(feature, "cpu" if feature.resources.gpu == "never" else device)
                for feature in self._feature.lineage.values()
            ]
            for engine in self._engines:
                if (model := engine.features[0].model) and model.copy_name:
                    engine.load()  # while its files are unpacked

    def __call__(self, waveform: Any, sample_rate: int | None = None, **columns: Any) -> Any:
        example = self._example(waveform, sample_rate, columns)
        arrays: dict[str, np.ndarray] = {}
        for engine in self._engines:
            (feature,) = engine.features
            example.arrays = [encodings.unpack(arrays[other.name], other.kind) for other in feature.inputs]
            computed = engine.compute([engine.prepare(example)], ["input"])[0]
            if feature.kind != "array":
                duration = example.audio.duration if example.audio else math.inf
                computed = encodings.pack(computed, feature.kind, duration)
            array = encodings.cast(computed, feature.dtype, feature.output.allow_nan)
            # Through the encoding too: a model trained on the store has seen its rounding.
            arrays[feature.name] = feature.encoding.parse(
                b"".join(feature.encoding.encode(array)), array.dtype
            )
        for remark in example.warnings:
            warnings.warn(f"{self._feature.name}: {remark}", stacklevel=2)
        return encodings.unpack(np.array(arrays[feature.name]), feature.kind)

    def _example(self, first: Any, rate: int | None, columns: Mapping[str, Any]) -> Example:
        feature = self._feature
        wanted = {*feature.columns, *(["text"] if feature.reads_text and feature.reads_audio else [])}
        wanted |= {"marks"} if feature.marks_paths else set()
        if len(set(feature.marks_paths)) > 1:
            raise TypeError(f"{feature.name!r} reads several files of marks, and `marks=` names one")
        if wanted != set(columns):
            raise TypeError(f"{feature.name!r} takes the keyword arguments {sorted(wanted)}")
        if feature.reads_audio:
            file = MarkFile(str(columns["marks"])) if feature.marks_paths else None
            text = columns.get("text", "")
            return Example(_as_audio(first, rate), text=text, columns=columns, mark_file=file)
        if not isinstance(first, str):
            raise TypeError(f"{feature.name!r} is computed from text; pass a string")
        return Example(text=first, columns=columns)


def _restore(
    name: str,
    entry: Mapping[str, Any],
    paths: Mapping[str, str],
    read: ReadFile,
    observed: Observations,
    copies: ExitStack,
) -> Feature:
    """Make a feature from its entry in `dataset.yaml`."""
    inputs = tuple(
        _restore(other["name"], other, paths, read, observed, copies) for other in inputs_in(entry)
    )
    like = (
        _restore(entry["like"]["name"], entry["like"], paths, read, observed, copies)
        if "like" in entry
        else None
    )
    is_chosen = entry["encoding"] in ("npy", "lilcom", "torch")  # the others are the extractor's own
    keys = ("extractor", "dtype", "tick_power", *(["encoding"] if is_chosen else []))
    values = {key: entry[key] for key in keys if key in entry}
    tracked = entry.get("tracked", {})
    exact = options.from_text(tracked["options"]) if "options" in tracked else entry["settings"]
    values |= recipe.restored(entry["extractor"], exact)
    moved = {key: path for key, path in paths.items() if _is_meant(key, path, values)}
    stored_in = Path(tracked.get("folder", Path.cwd()))
    config = parse_feature(name, values | moved, Path.cwd() if "extractor" in moved else stored_in)
    config, model = replace(config, part=entry.get("part", "")), None
    if isinstance(config.own, CustomSettings) and tracked:
        before = {key: options.portable(str(values[key]), stored_in) for key in moved.keys() - {"extractor"}}
        config = replace(
            config, own=structs.replace(config.own, as_stored=AsStored(tracked["module"], before))
        )
    values |= moved
    if config.common.source_feats:
        config = replace(config, role=name if name in per_source.ROLES else per_source.FEATS)
    if "tokenizer" in entry:
        path = copies.enter_context(tokenizers.unpacked(read, entry["tokenizer"]))
        model = hub.Model(values["model"], entry["model"]["revision"], str(path), with_weights=False)
    elif entry["model"]:
        revision = entry["model"]["revision"]
        model = hub.resolve(values["model"], revision if hub.is_commit(revision) else None)
        hub.fetch_for(model, entry["extractor"], values)
    aliases = {entry["also"]: entry["recipe"]} if "also" in entry else {}
    stored = centroids.from_store(read, entry["centroids"]) if "centroids" in entry else None
    feature = make_feature(
        name,
        config,
        model,
        inputs=inputs,
        like=like,
        aliases=aliases,
        centroids=stored,
        probed=entry.get("probe"),
        observed=observed,
    )
    recipes = {feature.recipe, *(() if tracked else feature.released_recipes)}
    if recipes.isdisjoint([entry["recipe"], entry.get("also")]):
        changed = feature.dependencies.changed_since(tracked) if feature.dependencies and tracked else []
        which = f" ({listed(changed)} changed)" if changed else ""
        raise FeatshardError(
            f"feature {name!r} was stored with another model, centroids or extractor code than is found "
            f"now{which}. Pass `model=`, `kmeans=` or `extractor=` with the path of the original."
        )
    return structs.replace(feature, recipe=entry["recipe"])


def _is_meant(key: str, path: str, values: Mapping[str, Any]) -> bool:
    """A feature may be made from another of the user's classes."""
    if key == "extractor":
        return bool(values[key].endswith(f":{path.rpartition(':')[2]}"))
    return bool(values.get(key))


def _as_audio(waveform: Any, rate: int | None) -> Audio:
    if rate is None or rate <= 0:
        raise TypeError("pass the waveform's sample rate as the second argument")
    samples = np.asarray(waveform.detach().cpu() if hasattr(waveform, "detach") else waveform)
    if samples.ndim == 2 and 1 in samples.shape:
        samples = samples.reshape(-1)
    if samples.ndim != 1 or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
        raise ValueError(
            f"the waveform must be mono, as floats in [-1, 1] or int16; it is {samples.dtype} {samples.shape}"
        )
    scale = np.float32(2**-15 if samples.dtype == np.int16 else 1)
    return Audio(samples.astype(np.float32) * scale, int(rate))
