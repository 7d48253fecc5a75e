"""Makes a config's features as the output already knows them: the same model revisions and recipes."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from featshard.cache.history import History
from featshard.config import FeatureConfig
from featshard.errors import FeatshardError
from featshard.extractors.base import NamedModel
from featshard.features import hub
from featshard.features.building import CentroidsOf, make_features
from featshard.features.feature import Feature
from featshard.features.probes import Probed, Probes
from featshard.format.dataset import DATASET_FILE, inputs_in, read_dataset_file


def pinned_features(
    configs: Mapping[str, FeatureConfig],
    output: Path,
    history: History,
    models: dict[tuple[str, str | None], hub.Model],
    stored_recipes: Collection[str],
    centroids_of: CentroidsOf,
    passed_over: tuple[type[FeatshardError], ...],
    probes: Probes,
) -> tuple[dict[str, Feature], dict[str, str]]:
    """Return what `make_features` does. `models` has those that were looked at before."""

    def pin(name: str, feature: FeatureConfig) -> hub.Model | None:
        if not isinstance(own := feature.own, NamedModel):
            return None
        if (own.model, own.revision) not in models:
            models[own.model, own.revision] = _pin_model(own, output, history)
        return models[own.model, own.revision]

    while True:
        features, failed = make_features(configs, pin, history.aliases, passed_over, centroids_of, probes)
        if not (found := _new_aliases(features, output, stored_recipes)):
            return features, failed
        history.aliases |= found


def known_probe(output: Path, history: History, key: str) -> Probed | None:
    """A finished store has its probes too, so it needs none again where the history is lost."""
    stored = (entry["probe"] for entry in _entries(output) if entry.get("probe", {}).get("key") == key)
    return history.probes.get(key) or next(stored, None)


def _new_aliases(
    features: Mapping[str, Feature], output: Path, stored_recipes: Collection[str]
) -> dict[str, str]:
    """Find arrays that featshard 0.1 stored for a user's code, whose digest then covered its comments."""
    unknown = [
        f for f in features.values() if f.recipe_by_bytes and not f.also and f.recipe not in stored_recipes
    ]
    published = {e["also"]: e["recipe"] for e in _entries(output) if "also" in e} if unknown else {}
    earlier = {feature.recipe: published.get(feature.recipe, feature.recipe_by_bytes) for feature in unknown}
    return {
        recipe: name for recipe, name in earlier.items() if name and name in stored_recipes and name != recipe
    }


def _pin_model(own: NamedModel, output: Path, history: History) -> hub.Model:
    pin = f"{own.model}@{own.revision or ''}"
    revision = history.revisions.get(pin) or _stored_revision(own, output) or own.revision
    model = hub.resolve(own.model, revision)
    if not model.is_local:
        history.revisions[pin] = model.revision
    return model


def _stored_revision(own: NamedModel, output: Path) -> str | None:
    """Return the revision that a finished store of this output used for the model."""
    for entry in _entries(output):
        with suppress(KeyError, TypeError):
            used = entry["settings"]
            if (used.get("model"), used.get("revision")) == (own.model, own.revision):
                revision = str(entry["model"]["revision"])
                return revision if hub.is_commit(revision) else None
    return None


def _entries(output: Path) -> Iterator[Mapping[str, Any]]:
    for path in sorted(output.glob(f"*/{DATASET_FILE}")):
        with suppress(FeatshardError, KeyError, AttributeError):
            entries = list(read_dataset_file(path.parent)["features"].values())
            for entry in entries:
                yield entry
                entries += inputs_in(entry)
