"""A Python that has only requirements-reading.txt, and what those packages depend on."""

import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distribution

import pytest
from helpers import ROOT, Project
from packaging.requirements import Requirement

LISTED = [line for line in (ROOT / "requirements-reading.txt").read_text().splitlines() if line[0] != "#"]


def link(site, requirement):
    """Put an installed package into `site`, as pip would, but with no download."""
    installed = distribution(Requirement(requirement).name)
    for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(installed.locate_file(top))
    for inner in map(Requirement, installed.requires or ()):
        if not inner.marker or inner.marker.evaluate({"extra": ""}):
            link(site, inner.name)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("reading")).add(8)
    project.config["features"]["audio"] = {"extractor": "audio", "format": "flac"}
    return project.build()


@pytest.fixture
def python(store, tmp_path):
    """Return a function that runs that Python, with further packages, in a folder with a store `train`."""
    (site := tmp_path / "site").mkdir()
    shutil.copytree(store.path, tmp_path / "train")

    def run(*arguments, adding=()):
        for requirement in (*LISTED, *adding):
            link(site, requirement)
        environment = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{ROOT / 'src'}"}
        command = [sys.executable, "-S", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode, done.stdout + done.stderr

    return run


def test_the_list_keeps_to_the_versions_of_the_full_install():
    assert set(LISTED) < set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("show train", "8 items"),
        ("show train u3", "fbank: float"),
        ("verify train", "5 files"),
        ("push train copy", "Sent"),
        ("export train out --format kaldi", "Exported 8 items"),
    ],
)
def test_commands_that_only_read_work(python, command, said):
    code, text = python("-m", "featshard", *command.split())
    assert code == 0 and said in text, text


@pytest.mark.parametrize("command", ["run config.yaml", "init train", "report train page.html"])
def test_other_commands_say_what_to_install(python, tmp_path, command):
    shutil.copy(ROOT / "config/config.yaml", tmp_path / ("config.yaml" if "run" in command else "unused"))
    code, text = python("-m", "featshard", *command.split())
    assert code == 1 and "is not installed" in text and "`pip install .`" in text, text


def test_a_store_opens_and_what_needs_more_says_so(python):
    code = """
import featshard
store = featshard.open("train")
print(store["u3"]["fbank"].ndim, len(store.statistics("fbank", ignore=0)))
for call in (lambda: store.extractor("fbank"), lambda: store.locate(0), lambda: featshard.run("config.yaml")):
    try:
        call()
    except featshard.FeatshardError as error:
        print(error)
"""
    _, text = python("-c", code)
    assert text.startswith("2 2\n") and text.count("`pip install .`") == 3, text


def test_the_loader_needs_only_torch_beside_it(python):
    pytest.importorskip("torch")
    code = "import featshard; print(len(list(featshard.loader('train', max_items=4, num_workers=1))))"
    assert python("-c", code, adding=["torch"]) == (0, "2\n")
