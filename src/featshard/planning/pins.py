"""Makes a config's features as the output already knows them: the same model revisions and recipes."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from featshard.cache import upgrade
from featshard.cache.history import History
from featshard.config import FeatureConfig
from featshard.errors import FeatshardError
from featshard.extractors import is_custom
from featshard.extractors.base import NamedModel
from featshard.extractors.user import observed
from featshard.features import hub
from featshard.features.building import CentroidsOf, make_features
from featshard.features.feature import Feature
from featshard.features.probes import Probed, Probes
from featshard.format.dataset import DATASET_FILE, inputs_in, read_dataset_file


def pinned_features(
    configs: Mapping[str, FeatureConfig],
    output: Path,
    history: History,
    models: dict[tuple[str, str | None, bool], hub.Model],
    stored_recipes: Collection[str],
    centroids_of: CentroidsOf,
    passed_over: tuple[type[FeatshardError], ...],
    probes: Probes,
) -> tuple[dict[str, Feature], dict[str, str]]:
    """Return what `make_features` does. `models` has those that were looked at before."""

    def pin(name: str, feature: FeatureConfig) -> hub.Model | None:
        if not isinstance(own := feature.own, NamedModel):
            return None
        if (key := (own.model, own.revision, own.needs_weights)) not in models:
            models[key] = _pin_model(own, output, history)
        return models[key]

    published = (
        list(entries(output)) if any(is_custom(one.common.extractor) for one in configs.values()) else []
    )
    for entry in published:  # the stores know all that is needed, should the history be lost
        history.aliases |= {entry["also"]: entry["recipe"]} if "also" in entry else {}
        observed.add_all(history.classes, msgspec.convert(entry.get("observed", {}), observed.Observations))
    stored = {*stored_recipes, *(entry["recipe"] for entry in published)}
    while True:
        features, failed = make_features(
            configs, pin, history.aliases, passed_over, centroids_of, probes, history.classes
        )
        if not upgrade.adopt_recipes(features.values(), stored, history.aliases, history.classes):
            break
    for found in filter(None, (feature.dependencies for feature in features.values())):
        observed.add_all(history.classes, {found.key: found.observed})
    history.made_from |= {f.recipe: [i.recipe for i in f.inputs] for f in features.values() if f.inputs}
    return features, failed


def known_probe(output: Path, history: History, key: str) -> Probed | None:
    """A finished store has its probes too, so it needs none again where the history is lost."""
    stored = (entry["probe"] for entry in entries(output) if entry.get("probe", {}).get("key") == key)
    return history.probes.get(key) or next(stored, None)


def learn_from(parents: Collection[Path], output: Path, history: History) -> None:
    """Take over the revisions and probes of stores on disk, so that equal settings find their arrays."""
    for entry in (*entries(output), *_entries_of(parents)) if parents else ():
        if entry["model"] and hub.is_commit(revision := entry["model"]["revision"]):
            used = entry["settings"]
            history.revisions.setdefault(f"{used.get('model')}@{used.get('revision') or ''}", revision)
        if "probe" in entry:
            history.probes.setdefault(entry["probe"]["key"], entry["probe"])


def _pin_model(own: NamedModel, output: Path, history: History) -> hub.Model:
    pin = f"{own.model}@{own.revision or ''}"
    revision = history.revisions.get(pin) or _stored_revision(own, output) or own.revision
    model = hub.resolve(own.model, revision, own.needs_weights)
    if not model.is_local:
        history.revisions[pin] = model.revision
    return model


def _stored_revision(own: NamedModel, output: Path) -> str | None:
    """Return the revision that a finished store of this output used for the model."""
    for entry in entries(output):
        with suppress(KeyError, TypeError):
            used = entry["settings"]
            if (used.get("model"), used.get("revision")) == (own.model, own.revision):
                revision = str(entry["model"]["revision"])
                return revision if hub.is_commit(revision) else None
    return None


def entries(output: Path) -> Iterator[Mapping[str, Any]]:
    return _entries_of([path.parent for path in sorted(output.glob(f"*/{DATASET_FILE}"))])


def _entries_of(stores: Collection[Path]) -> Iterator[Mapping[str, Any]]:
    for store in stores:
        with suppress(FeatshardError, KeyError, AttributeError):
            found = list(read_dataset_file(store)["features"].values())
            for entry in found:
                yield entry
                found += [*inputs_in(entry), *([entry["like"]] if "like" in entry else [])]
