"""Programs keep working, and stored data keeps opening. Lists here may grow; nothing may leave them."""

import inspect
import json
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import soundfile
import yaml
from helpers import EXAMPLE, ROOT

import featshard
from featshard import config
from featshard.cli import commands
from featshard.inspection.verify import verify

FIXTURE = ROOT / "tests/fixtures/store-v1"
RELEASED = json.loads((ROOT / "tests/fixtures/public-names.json").read_text())


def public_names():
    functions = {name: getattr(featshard, name) for name in ("open", "loader", "run")}
    functions["Store.__init__"] = featshard.Store.__init__
    for kind in (featshard.Store, featshard.Loader):
        functions |= {
            f"{kind.__name__}.{name}": value for name, value in vars(kind).items() if name[0] != "_"
        }
    names = {
        name: list(inspect.signature(f).parameters) if callable(f) else [] for name, f in functions.items()
    }
    names["featshard"] = featshard.__all__
    names |= {kind.__name__: dir(kind) for kind in (featshard.Store, featshard.Loader)}

    (parsers,) = (action.choices for action in commands._parser()._actions if action.choices)
    for name, parser in parsers.items():
        names[f"command {name}"] = [flag for action in parser._actions for flag in action.option_strings]
        names |= {f"{name} --{a.dest}": list(a.choices) for a in parser._actions if a.choices}
    keys = config.schema()["properties"]
    names["config"] = list(keys)
    names["source"] = list(keys["sources"]["additionalProperties"]["anyOf"][1]["properties"])
    for feature in keys["features"]["additionalProperties"]["anyOf"][1:-1]:
        names[f"extractor {feature['properties']['extractor']['const']}"] = list(feature["properties"])
    rules = "\n".join(
        path.read_text() for path in [ROOT / "workflow/Snakefile", *sorted(ROOT.glob("workflow/rules/*"))]
    )
    names["rules"] = re.findall(r"^(?:use rule \w+ as|rule|checkpoint) (\w+)", rules, re.M)
    return names


@pytest.mark.parametrize("group", RELEASED)
def test_released_names_are_still_there(group):
    now = public_names()[group]
    assert set(RELEASED[group]) <= set(now)
    if group in ("open", "loader", "run") or "." in group:  # arguments may be passed by position
        assert now[: len(RELEASED[group])] == RELEASED[group]


def test_a_store_of_format_1_opens_whole(tmp_path):
    store = featshard.open(shutil.copytree(FIXTURE, tmp_path / "train"))
    assert [finding.damage for finding in verify(store.path)] == [None] * 11
    assert [(item["id"], item["text"], item["take"]) for item in store] == [
        ("a.0", "zero", 0),
        ("a.1", "one", 1),
        ("a.2", "two", 2),
    ]
    wave = soundfile.read(EXAMPLE / "1/10/1-10-0000.flac", dtype="float32")[0]
    for number, item in enumerate(store):
        piece = wave[8000 * (number + 1) :][:1600]
        for name in ("wav", "flac"):
            np.testing.assert_array_equal(item[name], piece)
        expected = store.extractor("fbank")(piece, 16_000)
        for name, tolerance in {"fbank": 1e-3, "lilcom": 0.02, "torch": 0.01}.items():
            np.testing.assert_allclose(item[name], expected, atol=tolerance)
    assert store.statistics("fbank")[0].shape == (8,)


@pytest.fixture
def released(project):
    """The fixture as the store of a project, whose audio lies under another root than when it was made."""
    shutil.copytree(FIXTURE, project.store_path)
    project.rows = None
    project.config = yaml.safe_load((FIXTURE.parent / "store-v1.yaml").read_text())
    project.config["sources"]["train"] = {
        "path": str(FIXTURE.parent / "store-v1.jsonl"),
        "root": str(EXAMPLE),
    }
    return project


def made_under(project, root):
    with closing(sqlite3.connect(project.store_path / "manifest.sqlite")) as database, database:
        database.execute("UPDATE source SET value = json_set(value, '$.root', ?)", [str(root)])


def test_a_store_of_format_1_is_not_stale(released):
    made_under(released, EXAMPLE)
    assert released.plan() == {}


def test_released_tars_stay_under_a_new_root_if_a_sample_comes_out_the_same(released):
    before = released.tars()
    assert "a sample is recomputed" in released.forecast()
    released.build()
    assert released.tars() == before
    assert released.plan() == {}

    # From then on their audio is known by its content.
    released.config["features"]["renamed"] = released.config["features"].pop("fbank")
    released.config["sources"]["train"]["root"] = str(shutil.copytree(EXAMPLE, released.folder / "copy"))
    assert set(released.plan().values()) == {"repack"}
    released.build()
    path = released.folder / "copy/1/10/1-10-0000.flac"
    wave = soundfile.read(path, dtype="float32")[0]
    soundfile.write(path, np.append(wave[:16_000], -wave[16_000:]), 16_000)  # the same levels
    released.config["check_audio"] = True
    np.testing.assert_array_equal(released.build()["a.1"]["wav"], -wave[16_000:17_600])


def test_released_tars_stay_if_all_their_audio_was_touched(released):
    root = shutil.copytree(EXAMPLE, released.folder / "copy", copy_function=shutil.copyfile)
    made_under(released, root)
    released.config["sources"]["train"]["root"] = str(root)
    released.config["check_audio"] = True
    before = released.tars()
    assert "a sample is recomputed" in released.forecast()
    released.build()
    assert (released.tars(), released.plan()) == (before, {})


def test_released_tars_are_recomputed_under_the_root_of_a_twin(released):
    twin = shutil.copytree(EXAMPLE, released.folder / "twin")
    wave = soundfile.read(path := twin / "1/10/1-10-0000.flac", dtype="float32")[0]
    soundfile.write(path, -wave[::-1], 16_000)
    released.config["sources"]["train"]["root"] = str(twin)
    store = released.build()
    for number, item in enumerate(store):
        piece = -wave[::-1][8000 * (number + 1) :][:1600]
        np.testing.assert_array_equal(item["wav"], piece)
        np.testing.assert_allclose(item["fbank"], store.extractor("fbank")(piece, 16_000), atol=1e-3)
    assert released.plan() == {}


def test_a_store_of_featshard_0_2_opens_whole_and_is_not_stale(released):
    shutil.rmtree(released.store_path)
    store = featshard.open(shutil.copytree(FIXTURE.with_name("store-v1-0.2"), released.store_path))
    assert not any(finding.damage for finding in verify(store.path))
    assert store.centroids("units").shape == (4, 39)
    wave = soundfile.read(EXAMPLE / "1/10/1-10-0000.flac", dtype="float32")[0]
    for number, item in enumerate(store):
        for name in ("units", "units_runs", "mel", "energy"):
            expected = store.extractor(name)(wave[8000 * (number + 1) :][:1600], 16_000)
            np.testing.assert_allclose(item[name], expected, rtol=1e-3, atol=1e-3)
        assert (len(item["f0"]), item["lfcc"].shape[1]) == (len(item["mel"]), 4)

    released.config["features"] = yaml.safe_load(FIXTURE.with_name("store-v1-0.2.yaml").read_text())[
        "features"
    ]
    before = released.tars()
    released.build()  # its root is another, and its audio the same
    assert released.tars() == before


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.mark.slow
def test_the_python_of_the_readme_and_the_store_page_runs(project):
    project.config = {
        "output": "results",
        "sources": {"example": str(EXAMPLE)},
        "features": {"fbank": "fbank"},
    }
    project.rows = None
    from featshard.runs import direct

    direct.build(project.settings())
    code = "\n".join(blocks("README.md", "python") + blocks("docs/store.md", "python"))
    assert code.count("featshard.open") >= 2
    subprocess.run([sys.executable, "-c", code], cwd=project.folder, check=True)


@pytest.mark.slow
def test_the_configs_in_the_docs_are_valid(tmp_path, monkeypatch):
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    monkeypatch.chdir(tmp_path)
    for code in (code for page in pages for code in blocks(page, "python")):
        if named := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / named[1]).write_text(code)
    examples = [yaml.safe_load(block) for page in pages for block in blocks(page, "yaml")]
    assert len(examples) >= 4
    for example in (one for one in examples if not {"executor", "config"} & set(one)):  # those are profiles
        config.parse({"sources": {"a": "a"}, "features": {"fbank": "fbank"}} | example)
