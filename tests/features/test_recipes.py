"""Recipes notice every change of values, and those of released stores stay.

`fixtures/recipes/released.jsonl` holds what featshard 0.1 wrote to `dataset.yaml` for each config.
"""

import json
import shutil

import msgspec
import pytest
from helpers import ROOT

from featshard import config, extractors
from featshard.features import hub, recipe
from featshard.features.building import make_features
from featshard.util.settings import Settings

FOLDER = ROOT / "tests/fixtures/recipes"
RELEASED = [json.loads(line) for line in (FOLDER / "released.jsonl").read_text().splitlines()]


def features_of(entry, folder=FOLDER):
    parsed = config.parse({"sources": {"a": "a"}, "features": {"it": entry}}, folder / "config.yaml")
    return make_features(
        parsed.features, lambda _, it: hub.resolve(it.own.model, None) if hasattr(it.own, "model") else None
    )[0]


@pytest.mark.parametrize("case", RELEASED, ids=lambda case: "-".join(map(str, case["config"].values())))
def test_released_features_keep_their_recipes_and_entries(case):
    for name, feature in features_of(case["config"]).items():
        entry = feature.describe() | {"recipe": [feature.recipe, *feature.released_recipes][-1]}
        entry.pop("tracked", None)
        assert json.loads(json.dumps(entry).replace(f"{FOLDER}/", "")) == case["entries"][name]


def recipe_with(own, extractor="fbank"):
    return recipe.recipe_of(extractor, 1, own, None, "float32", {"encoding": "npy"}, None)


def test_a_changed_default_gives_another_recipe():
    released = extractors.find("fbank").Settings

    class Later(released, frozen=True, kw_only=True):
        bins: int = 64

    assert recipe_with(Later()) == recipe_with(released(bins=64)) != recipe_with(released())


def test_no_setting_is_passed_over_for_its_name():
    class Own(Settings, frozen=True, kw_only=True):
        target: float = -23.0
        model: str = "a"

    assert len({recipe_with(own, "new") for own in (Own(), Own(target=-20), Own(model="b"))}) == 3


def test_a_feature_travels_to_its_job_unchanged():
    for case in RELEASED:
        for feature in features_of(case["config"]).values():
            copy = msgspec.json.decode(msgspec.json.encode(feature), type=type(feature))
            assert (copy, json.dumps(copy.describe())) == (feature, json.dumps(feature.describe()))


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("class Mine:", "# a comment\n\n\nclass Mine:  # another", True),
        ("Its bytes", "No bytes", True),
        ("[wave[::160] for wave in waves]", "[\n            wave[::160]\n  for wave in (waves)]", True),
        ("::160", "::161", False),
        ("::160", "160::", False),
        ("version = 3", "version = '3.0'", False),
        ("= 0.01", "= 0.02", False),
    ],
)
def test_a_users_code_counts_by_its_syntax(tmp_path, old, new, is_same):
    path = tmp_path / "mine.py"
    shutil.copy(FOLDER / "mine.py", path)
    path.write_text(path.read_text().replace(old, new))
    recipes = {features_of("mine:Mine", folder)["it"].recipe for folder in (FOLDER, tmp_path)}
    assert len(recipes) == 2 - is_same
