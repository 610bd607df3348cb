"""The library's layers, and the places from which version 0.1 imported."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib import import_module

import pytest
from conftest import ROOT

from morl_lib.base.moved import MOVED

LAYERS = [
    "cli",
    "runner",
    "study explore",
    "api profiles",
    "run",
    "sql search compose",
    "learning",
    "task",
    "policy losses methods goal rewards models data files",
    "engine",
    "show base",
]
DEPTH = {name: depth for depth, line in enumerate(LAYERS) for name in line.split()}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "morl_lib").rglob("*.py")
}


def imports(path):
    """Wherever they stand: in a function, or behind a condition."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("morl_lib"):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in FILES else node.module


GRAPH = {name: set(imports(path)) for name, path in FILES.items() if name != "morl_lib"}


def test_no_import_runs_upward_or_in_a_cycle():
    def depth(module):
        return DEPTH[module.split(".")[1]]

    assert [(a, b) for a, below in GRAPH.items() for b in below if depth(b) < depth(a)] == []
    assert set(TopologicalSorter(GRAPH).static_order()) == set(GRAPH)


@pytest.mark.parametrize("old", [name for name, places in MOVED.items() if places])
def test_a_module_that_moved_still_imports(old):
    new = import_module(f"morl_lib.{MOVED[old][0]}")
    public = {name for name in vars(new) if not name.startswith("_")}
    assert set() < public <= set(vars(import_module(f"morl_lib.{old}")))


def test_a_module_is_an_attribute_of_the_package_before_it_is_imported():
    names = "m.store.storage.read_json, m.limits.OBJECTIVES, m.show"
    code = f"import morl_lib as m; {names}; assert not hasattr(m, 'nothing')"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
