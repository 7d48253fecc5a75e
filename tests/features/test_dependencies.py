"""The recipe of a user's class covers all that the class can see, and nothing else."""

import datetime
import math
import os
import py_compile
import shutil
import sys

import numpy as np
import pytest
import yaml
from helpers import RATE, Project, assert_tidy, speech

from featshard import FeatshardError
from featshard.extractors.user import files

CLASS = """
import importlib, os, pathlib, pickle, runpy, sys
HERE = pathlib.Path(__file__).parent
{top}

class Mine:
    sample_rate = 16000

    def __init__(self, {arguments}):
        vars(self).update(locals())
        {init}

    def load(self, device):
        {load}

    def __call__(self, waves):
        {call}
        return [[{value}] for wave in waves]
"""
BOTH = {"mine/0": "extract", "mine/1": "extract"}


@pytest.fixture
def project(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(sys, "path", [*sys.path])
    project.add(4, seconds=0.1).config["shard_size"] = 2
    return project


def write(project, name, text):
    (path := project.folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def use(project, value="self.gain", options=None, file="mine.py", **parts):
    options = options or {}
    plain = {"top": "", "arguments": ", ".join(sorted(options.keys() - {"depends_on"}))}
    write(
        project,
        file,
        CLASS.format(**plain | dict.fromkeys(["init", "load", "call"], "pass") | parts, value=value),
    )
    target = file.removesuffix(".py").replace("/", ".")
    project.config["features"] = {"mine": {"extractor": f"{target}:Mine", **options}}


def values(project, name="mine"):
    return {float(item[name][0]) for item in project.build()}


IMPORTS = {
    "a constant": ("params.py", {"top": "from params import G", "init": "self.gain = G"}),
    "a star": ("params.py", {"top": "from params import *", "init": "self.gain = G"}),
    "in load": ("params.py", {"load": "import params; self.gain = params.G"}),
    "in a call": ("params.py", {"call": "from params import G; self.gain = G"}),
    "through another": ("params.py", {"load": "from between import G; self.gain = G"}),
    "a folder": ("nets/params.py", {"load": "from nets import params; self.gain = params.G"}),
    "by name": ("params.py", {"load": "self.gain = importlib.import_module('params').G"}),
    "a computed name": ("params.py", {"load": "self.gain = importlib.import_module('smarap'[::-1]).G"}),
    "a path": ("nets/params.py", {"load": "self.gain = runpy.run_path(HERE / 'nets/params.py')['G']"}),
    "text": ("params.py", {"load": "exec((HERE / 'params.py').read_text(), globals()); self.gain = G"}),
    "a pickle": ("params.py", {"load": "self.gain = pickle.loads(b'cparams\\nG\\n.')"}),
    "sys.path": (
        "lib/inner.py",
        {"load": "sys.path.append(str(HERE / 'lib')); from inner import G; self.gain = G"},
    ),
    "outside": (
        "../lib/outer.py",
        {"top": "sys.path.append(str(HERE / '../lib')); from outer import G", "init": "self.gain = G"},
    ),
}


@pytest.mark.parametrize("way", IMPORTS)
def test_an_own_file_counts_however_and_whenever_it_is_imported(tmp_path, monkeypatch, way):
    monkeypatch.setattr(sys, "path", [*sys.path])
    project, (name, parts) = Project(tmp_path / "project").add(4, seconds=0.1), IMPORTS[way]
    project.config["shard_size"] = 2
    use(project, **parts)
    write(project, "between.py", "from params import G")
    write(project, "unused.py", "G = 0")
    py_compile.compile(path := write(project, name, "G = 1"))
    assert values(project) == {1}
    assert name in project.forecast().partition("mine is redone when these change")[2]

    write(project, "unused.py", "G = 9")
    write(project, name, "G = 1  # a comment")
    assert project.plan() == {}
    py_compile.compile(write(project, name, "G = 1"))
    status = path.stat()
    os.utime(
        write(project, name, "G = 2"), ns=(status.st_atime_ns, status.st_mtime_ns)
    )  # as its bytecode says
    with pytest.raises(FeatshardError, match="another model, centroids or extractor code"):
        project.open().extractor("mine")
    assert values(project) == {2}
    assert project.open().extractor("mine")(speech(0.1), RATE).tolist() == [2]
    write(project, name, "G = 1")
    assert set(project.plan().values()) == {"repack"}

    shutil.rmtree(project.folder / "results/.featshard")
    write(project, name, "G = 2")
    assert project.plan() == {}
    write(project, name, "G = 3")
    assert project.plan() == BOTH
    sys.modules.pop("outer", None)


def test_files_that_never_run_do_not_count(project):
    write(project, "train.py", "A = 1")
    use(project, "1", top="from typing import TYPE_CHECKING\nif TYPE_CHECKING: import train")
    (path := project.folder / "mine.py").write_text(
        path.read_text() + "if __name__ == '__main__': import train"
    )
    project.build()
    write(project, "train.py", "A = 2")
    assert project.plan() == {}


def test_a_file_that_another_class_has_imported_first_counts_too(project):
    write(project, "params.py", "G = 1")
    write(project, "other.py", "G = 1")
    use(project, "G + other.G", file="first.py", top="import other; from params import G")
    first = project.config["features"]["mine"]
    use(project, options={"net": "params"}, load="self.gain = importlib.import_module(self.net).G")
    project.config["features"]["first"] = first
    project.build()
    write(project, "other.py", "G = 2")
    assert set(project.plan()) == {"first/0", "first/1"}
    write(project, "params.py", "G = 2")
    assert (values(project), values(project, "first")) == ({2}, {4})


def test_two_modules_of_a_package_have_their_own_recipes(project):
    write(project, "feats/__init__.py", "from . import small, large")
    write(project, "feats/util.py", "")
    for size, value in (("large", "2"), ("small", "1")):
        use(project, value, file=f"feats/{size}.py", top="import feats.util")
    assert values(project) == {1}
    project.config["features"]["mine"]["extractor"] = "feats.large:Mine"
    assert values(project) == {2}


def test_classes_in_two_folders_each_get_their_own_file_of_one_name(project):
    features = {}
    for gain, folder in enumerate(["a", "b"], 1):
        write(project, f"{folder}/params.py", f"G = {gain}")
        use(project, file=f"{folder}/mine.py", call="from params import G; self.gain = G")
        features[folder] = project.config["features"]["mine"]
    project.config["features"] = features
    assert (values(project, "a"), values(project, "b")) == ({1}, {2})


READS_MODEL = "self.gain = int((HERE / self.model).read_text())"


@pytest.mark.parametrize("absolute", [False, True])
def test_a_file_that_an_option_names_counts_by_its_content(project, absolute):
    path = write(project, "bpe.model", "1")
    use(project, options={"model": str(path) if absolute else path.name}, load=READS_MODEL)
    assert values(project) == {1}
    os.utime(path, (1, 1))
    assert project.plan() == {}
    os.utime(write(project, "bpe.model", "2"), (1, 1))
    assert "bpe.model changed" in project.forecast()
    with pytest.raises(FeatshardError, match=r"bpe.model changed"):
        project.open().extractor("mine")
    assert project.open().extractor("mine", model=str(write(project, "old/it", "1")))(speech(0.1), RATE) == [
        1
    ]
    assert values(project) == {2}


def test_depends_on_covers_files_and_folders_and_the_plan_points_to_it(project):
    write(project, "tables/deep/gain", "1")
    use(
        project, options={"tables": "tables"}, load="self.gain = int((HERE / 'tables/deep/gain').read_text())"
    )
    assert (
        "does not track the folder tables: list what decides its values in `depends_on`" in project.forecast()
    )
    project.config["features"]["mine"]["depends_on"] = ["tables", "stats"]
    with pytest.raises(FeatshardError, match="`depends_on` lists 'stats', which is not in"):
        project.plan()
    write(project, "stats", "")
    assert "when these change: mine.py, stats and tables/\n" in project.forecast()
    assert "does not track" not in project.forecast()
    for name, text in [("tables/deep/gain", "2"), ("tables/new", ""), ("stats", "more")]:
        project.build()
        write(project, "tables/.git/index", name)
        assert project.plan() == {}
        write(project, name, text)
        assert project.plan() == BOTH
    assert values(project) == {2}


def test_depends_on_is_checked(project, monkeypatch):
    use(project, "1", {"depends_on": {"a": 1}})
    with pytest.raises(FeatshardError, match="Give a list of files and folders"):
        project.plan()
    monkeypatch.setattr(files, "MAX_FILES", 3)
    use(project, "1", {"depends_on": "audio"})
    with pytest.raises(FeatshardError, match="covers over 3 files"):
        project.plan()


@pytest.mark.parametrize(
    ("arguments", "value", "expected"),
    [
        ("depends_on", "len(self.depends_on)", 1),
        ("**more", "len(self.more['depends_on'])", 1),
        ("**more", "len(self.more)", 0),
    ],
)
def test_a_class_that_takes_depends_on_gets_it(project, arguments, value, expected):
    write(project, "stats", "1")
    use(project, value, {"depends_on": ["stats"]}, arguments=arguments)
    assert values(project) == {expected}
    write(project, "stats", "2")
    assert project.plan() == BOTH


WRITES = {
    "appended": {"call": "print(os.urandom(4), file=open(self.log, 'a'))"},
    "buffered": {"load": "sys.held = open(self.log, 'w')", "call": "print(os.urandom(4), file=sys.held)"},
    "renamed": {"call": "pathlib.Path('new').write_bytes(os.urandom(4)); os.replace('new', self.log)"},
    "when made": {"init": "print(os.urandom(4), file=open(self.log, 'a'))"},
}


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("way", WRITES)
def test_a_file_that_the_class_writes_does_not_count(project, monkeypatch, way, exists):
    monkeypatch.setattr(sys, "held", None, raising=False)
    if exists:
        write(project, "calls.log", "earlier")
    use(project, "1", {"log": "calls.log"}, **WRITES[way])
    project.build()
    sys.held = None
    assert project.plan() == {}
    assert "mine writes these itself, so they do not count: calls.log" in project.forecast()
    assert not project.record().to_publish
    assert_tidy(project)
    (project.folder / "calls.log").unlink()
    shutil.rmtree(project.folder / "results/.featshard")
    assert project.plan() == {}


def test_a_cache_within_depends_on_does_not_count(project):
    write(project, "model/weights", "1")
    use(project, "1", {"depends_on": "model"}, call="(HERE / 'model' / os.urandom(4).hex()).write_text('')")
    project.build()
    assert project.plan() == {}
    write(project, "model/weights", "2")
    assert project.plan() == BOTH


def test_a_file_that_is_written_past_python_costs_one_more_run(project):
    use(project, "1", {"log": "calls.log"}, call="os.system(f'echo {os.urandom(4).hex()} >> {self.log}')")
    project.build()
    project.build()
    assert project.plan() == {}


@pytest.mark.slow
def test_arrays_from_a_file_that_was_edited_during_the_run_are_never_taken_for_current(project):
    write(project, "bpe.model", "1")
    edit = write(project, "edit", "echo 2 > bpe.model; rm edit")
    use(
        project,
        options={"model": "bpe.model"},
        load=READS_MODEL,
        call="os.path.exists('edit') and os.system('sh edit')",
    )
    assert "bpe.model changed while 'mine' was computed" in project.run("--cores", "1").text
    assert ({int(item["mine"][0]) for item in project.open()}, edit.exists()) == ({1, 2}, False)
    write(project, "bpe.model", "1")
    assert values(project) == {1}
    assert project.plan() == {}


def test_code_that_is_edited_during_the_run_fails_it(project):
    write(project, "params.py", "G = 1")
    use(project, load="os.system('echo G = 2 > params.py'); from params import G; self.gain = G")
    with pytest.raises(FeatshardError, match=r"its code has changed since the plan was made .*params.py"):
        project.build()
    assert values(project) == {2}


OPTIONS = {
    "top": math.inf,
    "table": {"z": [-math.inf, None, True, 1, 1.0, "1"], 3: b"\x00", "a": datetime.date(2020, 1, 2)},
    "big": 2**70,
}


@pytest.mark.parametrize("through", ["build", pytest.param("run", marks=pytest.mark.slow)])
def test_the_class_gets_its_options_as_they_were_written(project, through):
    use(project, "repr(self.given)", OPTIONS, arguments="**given", init="Mine.gives = 'text'")
    path = project.folder / "mine.py"
    path.write_text(path.read_text().replace("[[repr(self.given)] for", "[repr(self.given) for"))
    getattr(project, through)()
    store = project.open()
    assert store[0]["mine"] == store.extractor("mine")(speech(0.1), RATE) == repr(OPTIONS)
    assert not project.record().to_publish


@pytest.mark.parametrize(
    ("arguments", "before", "after", "is_same"),
    [
        ("a", "{a: {z: 1, a: 2}}", "{a: {a: 2, z: 1}}", False),
        ("**more", "{z: 1, a: 2}", "{a: 2, z: 1}", False),
        ("a, z", "{z: 1, a: 2}", "{a: 2, z: 1}", True),
        ("a", "{a: .inf}", "{a: null}", False),
        ("a", "{a: .inf}", "{a: -.inf}", False),
        ("a", "{a: .nan}", "{a: .nan}", True),
        ("a", "{a: 1}", "{a: 1.0}", False),
        ("a", "{a: {1: x}}", "{a: {'1': x}}", False),
        ("a", "{a: 2020-01-02}", "{a: '2020-01-02'}", False),
    ],
)
def test_options_count_as_the_class_sees_them(project, arguments, before, after, is_same):
    recipes = set()
    for options in (before, after):
        use(project, "1", yaml.safe_load(options), arguments=arguments)
        recipes.add(project.record().features["mine"].recipe)
    assert len(recipes) == 2 - is_same


def test_a_move_of_the_whole_project_costs_nothing(project, tmp_path_factory, monkeypatch):
    write(project, "params.py", "G = 1")
    write(project, "tables/one", "1")
    options = {"model": str(write(project, "bpe.model", "1")), "depends_on": ["tables"]}
    use(project, "self.gain + importlib.import_module('smarap'[::-1]).G", options, load=READS_MODEL)
    project.build()
    project.folder = shutil.copytree(project.folder, tmp_path_factory.mktemp("to") / "it")
    monkeypatch.chdir(project.folder)
    project.config["features"]["mine"]["model"] = str(project.folder / "bpe.model")
    assert "extract" not in project.plan().values()
    assert values(project) == {2}
    write(project, "params.py", "G = 2")
    assert values(project) == {3}

    renamed = shutil.copy(project.folder / "mine.py", project.folder / "renamed.py")
    np.testing.assert_array_equal(
        project.open().extractor("mine", extractor=f"{renamed}:Mine")(speech(0.1), RATE), [3]
    )
