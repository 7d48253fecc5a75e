import compileall
import functools
import gc
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from helpers import ROOT, SHARED, Project
from hypothesis import settings

from featshard.format import sums_kernel

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=12)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in parallel
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # a job's idle threads would spin on the others' cores
COMPILING = pytest.StashKey()


class WithoutPyTorch:
    """Skips the test, or the file, that imports it."""

    def find_spec(self, name, path, target=None):
        if name in ("torch", "transformers", "lhotse", "speechbrain", "datasets", "librosa"):
            pytest.skip(f"`--quick` leaves out {name}", allow_module_level=True)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip what needs PyTorch or a run of Snakemake")


def pytest_configure(config):
    if config.getoption("--quick"):
        settings.load_profile("quick")
        sys.meta_path.insert(0, WithoutPyTorch())
        Project.start = lambda *_, **__: pytest.skip("`--quick` starts no command")


def pytest_sessionstart(session):
    """Under PYTHONDONTWRITEBYTECODE, each of the tests' many processes would compile the package anew."""
    compileall.compile_dir(ROOT / "src", quiet=2)
    config = session.config
    if config.pluginmanager.has_plugin("dsession") and not config.getoption("--quick"):
        # The peers import librosa with no lock, so its cache must be whole before the workers start.
        code = "from featshard.extractors.librosa_import import import_pyin; import_pyin()"
        config.stash[COMPILING] = subprocess.Popen([sys.executable, "-c", code])


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(node):
    if compiling := node.config.stash.get(COMPILING, None):
        compiling.wait()


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk PyTorch's modules, and copy their pages in a fork


@pytest.fixture
def project(tmp_path: Path) -> Iterator[Project]:
    yield (project := Project(tmp_path))
    for process in project.started:  # a test that fails leaves no run, and so no job in the queue
        process.terminate()


@pytest.fixture(scope="session")
def sums_are_compiled():
    if not shutil.which(os.environ.get("CC", "cc")):
        pytest.skip("there is no C compiler to build the kernel")
    assert sums_kernel.LIBRARY.exists(), "the kernel was not built; install featshard again"
    if not {"avx2", "fma"} <= set(Path("/proc/cpuinfo").read_text().split()):
        pytest.skip("the kernel needs AVX2")


@pytest.fixture(scope="session")
def shared_data() -> Path:
    if not SHARED.is_dir():
        pytest.skip("real recordings are not bundled; they are looked for in ../shared/data")
    return SHARED


def pytest_runtest_setup(item):
    # Hypothesis asks every module for its file, and SpeechBrain's lazy ones then fail to import.
    for name in [name for name in sys.modules if name.startswith("speechbrain.")]:
        if type(sys.modules[name]).__module__ == "speechbrain.utils.importutils":
            del sys.modules[name]
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Return a function from a name in `tiny_models.CONFIGS` to that model's folder."""

    @functools.cache
    def folder_of(name):
        import tiny_models

        return str(tiny_models.save(name, tmp_path_factory.mktemp(name)))

    return folder_of


class Disk:
    def __init__(self, path):
        self.path = path

    def remount(self, options):
        subprocess.run(["mount", "-o", f"remount,{options}", self.path], check=True)


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 1 MB."""
    path = tmp_path / "disk"
    path.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", path], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    yield Disk(path)
    subprocess.run(["umount", "--lazy", path], check=True)
