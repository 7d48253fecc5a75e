"""Outputs that the releases' own code has just written keep opening, and turn stale only when they should."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import soundfile
from finished import read_whole
from helpers import RATE, ROOT, Project

import featshard
from featshard import FeatshardError
from featshard.inspection.verify import verify
from featshard.runs import status

RELEASES = {"0.1": "42a77ce", "0.2": "57aed95"}
FILES = {
    "mine.py": """
import importlib, pathlib
import seen
from unseen import A

class Mine:
    sample_rate = 16000
    frame_shift = 0.01

    def __init__(self, model, net, table):
        self.model, self.net = model, net

    def load(self, device):
        from late import B
        data = int(pathlib.Path(self.model).read_text())
        self.sum = seen.S + A + B + importlib.import_module(f"nets.{self.net}").C + data

    def num_frames(self, samples):
        return samples // 160

    def __call__(self, waves):
        return [wave[: len(wave) // 160] + self.sum for wave in waves]

class Parts:
    returns = ["low", "high"]

    def __call__(self, arrays):
        return [{"low": array.min(), "high": array.max()} for array in arrays]
""",
    "seen.py": "S = 1",
    "unseen.py": "A = 1",
    "late.py": "B = 1",
    "nets/small.py": "C = 1",
    "bpe.model": "1",
}
MINE = {"extractor": "mine:Mine", "model": "bpe.model", "net": "small", "table": {"z": 1, "a": [2]}}
FEATURES = {
    "0.1": {"fbank": {"extractor": "fbank", "bins": 8}, "mine": MINE | {"source_feats": True}},
    "0.2": {
        "fbank": {"extractor": "fbank", "bins": 8},
        "mine": MINE | {"source_feats": True},
        "hidden": MINE | {"table": 2, "store": False},
        "parts": {"extractor": "mine:Parts", "from": "hidden"},
        "units": {"extractor": "kmeans", "from": "fbank", "clusters": 2},
    },
}
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("releases")]


class Release:
    def __init__(self, version, folder):
        archive = subprocess.run(["git", "archive", RELEASES[version]], cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.skip("the releases are taken from the repository's history, which this copy lacks")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
            tar.extractall(folder / "release", filter="data")
        for source in folder.glob("release/src/**/*.c") if shutil.which("cc") else ():  # as pip would
            library = source.with_name(f"lib{source.stem}.so")
            subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
        self.version, self.folder, self.project = version, folder, Project(folder / "project")
        self.project.add(6, seconds=0.2).config |= {"shard_size": 3, "features": FEATURES[version]}
        for name, text in FILES.items():
            (path := self.project.folder / name).parent.mkdir(exist_ok=True)
            path.write_text(text)
        self.python("-m", "featshard", "run", self.project.save(), "--cores", "2")
        assert "tracked" not in self.project.open().info["features"]["mine"]  # so it was the release
        shutil.copytree(self.project.folder, folder / "saved", symlinks=True)

    def python(self, *arguments):
        environment = os.environ | {"PYTHONPATH": str(self.folder / "release/src")}
        command = [sys.executable, *arguments]
        done = subprocess.run(
            command, cwd=self.project.folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    return Release(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture
def project(release, monkeypatch):
    """The project as the release left it."""
    shutil.rmtree(folder := release.project.folder)
    shutil.copytree(release.folder / "saved", folder, symlinks=True)
    monkeypatch.chdir(folder)
    release.project.config["features"] = json.loads(json.dumps(FEATURES[release.version]))
    return release.project


def assert_computes_what_it_holds(project):
    store, wave = project.open(), soundfile.read(project.audio(0), dtype="float32")[0]
    for name in store.features:
        np.testing.assert_allclose(store.extractor(name)(wave, RATE), store["u0"][name], atol=1e-3)


def test_its_store_opens_and_stays_as_it_is(project, release):
    before, tars, digest = read_whole(project.store_path), project.tars(), project.open().info["digest"]
    assert not any(finding.damage for finding in verify(project.store_path))
    assert_computes_what_it_holds(project)
    assert status.status(project.settings())["sources"]["train"]["complete"]
    assert (read_whole(project.build()), project.tars(), project.open().info["digest"]) == (
        before,
        tars,
        digest,
    )
    assert not project.record().to_publish
    assert_computes_what_it_holds(project)

    (project.folder / "mine.py").write_text("# a comment" + FILES["mine.py"])
    shutil.rmtree(project.folder / "results/.featshard")
    assert project.plan() == {}
    code = "import featshard; print(featshard.open('results/train')['u5']['mine'].tobytes().hex())"
    assert release.python("-c", code).strip() == before["u5"]["mine"].hex()


@pytest.mark.parametrize("release", ["0.2"], indirect=True)
def test_a_tar_that_was_lost_is_made_again_to_the_byte(project):
    """So a loader's saved state, and a copy in a bucket, still fit the repaired store."""
    lost, digest = project.store_path / "mine/000000.tar", project.open().info["digest"]
    before = lost.read_bytes()
    lost.unlink()
    assert (project.build().info["digest"], lost.read_bytes()) == (digest, before)


@pytest.mark.parametrize("name", [name for name in FILES if name != "mine.py"])
def test_after_one_run_its_class_is_tracked_like_any_other(project, name):
    before = project.build()["u0"]
    (project.folder / name).write_text(FILES[name].replace("1", "2"))
    if len(name) % 2:
        shutil.rmtree(project.folder / "results/.featshard")
    with pytest.raises(FeatshardError, match="another model, centroids or extractor code"):
        project.open().extractor("mine")
    assert not any(tar.startswith(("fbank", "units")) for tar in project.plan())
    after = project.build()["u0"]
    for feature in {"mine", "source_feats", "parts_high"} & before.keys():
        np.testing.assert_allclose(after[feature], before[feature] + 1, atol=1e-5)


def test_its_arrays_are_found_under_a_new_name_and_ruled_out_by_a_redo(project):
    project.config["features"]["renamed"] = project.config["features"].pop("mine") | {"dtype": "float32"}
    assert set(project.plan().values()) == {"repack"}
    project.config["redo"] = "renamed"
    (project.folder / "late.py").write_text("B = 3")
    before = featshard.open(project.store_path)["u0"]["mine"]
    project.build()
    del project.config["redo"]
    project.config["features"]["mine"] = project.config["features"].pop("renamed")
    np.testing.assert_allclose(project.build()["u0"]["mine"], before + 2, atol=1e-5)


def test_it_reads_a_store_of_today(project, release):
    shutil.rmtree(project.folder / "results")
    code = "import featshard; print(featshard.open('results/train')['u5']['mine'].tobytes().hex())"
    assert project.build()["u5"]["mine"].tobytes().hex() == release.python("-c", code).strip()
