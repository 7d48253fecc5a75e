"""Imports go one way, those inside functions too. docs/architecture.md gives the order."""

import ast
import graphlib

import pytest
from helpers import ROOT

PACKAGE = ROOT / "src/featshard"
LAYERS = [
    {"cli"},
    {"workflow"},
    {"runs"},
    {"training", "export", "inspection"},
    {"store"},
    {"planning"},
    {"publishing"},
    {"kmeans"},
    {"extraction"},
    {"cache", "manifest"},
    {"features"},
    {"config"},
    {"sources"},
    {"extractors"},
    {"audio", "timemarks", "toolkits"},
    {"format"},
    {"items"},
    {"util"},
    {"errors"},
]
PATHS = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported_by(code):
    names = set()
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "relative imports would hide from this test"
            inner = [f"{node.module}.{name.name}" for name in node.names]
            names |= {name if name in PATHS else node.module for name in inner}
        elif isinstance(node, ast.Import):
            names |= {name.name for name in node.names}
    return names


IMPORTS = {module: imported_by(path.read_text()) for module, path in PATHS.items()}


def test_an_import_inside_a_function_is_seen():
    assert imported_by("def f():\n    from featshard import store") == {"featshard.store"}


def test_there_is_no_cycle():
    graph = {module: names & set(PATHS) for module, names in IMPORTS.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" <- ".join(error.args[1]))


def test_a_package_imports_only_those_below_it():
    depth = {name: place for place, layer in enumerate(LAYERS) for name in layer}
    upward = [
        f"{module} imports {name}"
        for module, names in IMPORTS.items()
        if module not in ("featshard", "featshard.__main__")
        for name in names & set(PATHS)
        for own, other in [(module.split(".")[1], name.partition(".")[2].partition(".")[0])]
        if own != other and depth.get(other, -1) <= depth[own]
    ]
    assert upward == []


def test_only_the_workflow_package_imports_snakemake():
    knowing = [module for module, names in IMPORTS.items() if any(n.startswith("snakemake") for n in names)]
    assert knowing and all(module.startswith("featshard.workflow.") for module in knowing)


def test_few_modules_lie_at_the_top():
    assert len(list(PACKAGE.glob("*.py"))) <= 8
