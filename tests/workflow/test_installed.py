"""featshard outside its checkout: installed, read with few libraries, and inside a lab's own workflow."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, assert_tidy


def pip(*arguments):
    subprocess.run(
        [sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps", "--no-build-isolation"], check=True
    )


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_featshard_runs_from_any_folder(project, tmp_path_factory, way):
    target = tmp_path_factory.mktemp("installed")
    if way == "wheel":
        pip("wheel", "--wheel-dir", target, ROOT)
        pip("install", "--target", target, *target.glob("*.whl"))
    elif (ROOT / ".git").exists():
        pip("install", "--target", target, f"git+{ROOT.as_uri()}")
    else:
        pytest.skip("needs a git checkout")
    assert (target / "featshard/extractors/spectral/libmel_kernel.so").exists() == bool(shutil.which("cc"))
    assert (target / "bin/featshard").exists()
    project.add(2).environment["PYTHONPATH"] = str(target)
    assert f"{target}/featshard/_bundle/slurm" in project.run("-n", "--profile", "slurm").text
    assert f"{target}/featshard/_bundle/Snakefile" in project.run().log
    assert len(project.open()) == 2
    assert_tidy(project)


def test_reading_needs_four_libraries(project):
    store, few = project.add(2).build(), project.folder / "few"
    few.mkdir()
    for name in ("featshard", "numpy", "yaml", "msgspec", "xxhash"):
        (few / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
    code = "import sys, featshard; print(featshard.open(sys.argv[1])['u0']['fbank'].shape)"
    shape = subprocess.check_output(
        [sys.executable, "-S", "-c", code, store.path], env={"PYTHONPATH": str(few)}, text=True
    )
    assert shape == "(40, 80)\n"


@pytest.mark.parametrize(
    ("name", "extras"),
    [("base", ""), ("models", "models pitch torchaudio vad tokenizer phonemes quality lilcom")],
)
def test_a_conda_environment_has_all_that_its_jobs_import(name, extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = {
        one for one in project["dependencies"] if not one.startswith(("snakemake", "jinja2", "matplot"))
    }
    needed |= {one for extra in extras.split() for one in project["optional-dependencies"][extra]}
    listed = yaml.safe_load((ROOT / f"envs/{name}.yaml").read_text())["dependencies"][-1]["pip"]
    assert {one.replace(" ", "") for one in listed} == needed


@pytest.mark.skipif(
    not os.environ.get("FEATSHARD_TEST_CONDA"), reason="takes minutes; see docs/contributing.md"
)
def test_the_rules_run_in_conda_environments(project, tiny):
    project.add(2).config["features"]["states"] = {"extractor": "ssl", "model": tiny("hubert")}
    result = project.run("--cores", "2", "--sdm", "conda")
    assert result.text.count("Creating conda environment") == 2
    assert "Activating conda environment" in result.text
    assert project.open()["u1"]["states"].shape[1] == 32
