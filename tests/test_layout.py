"""The library's layers."""

import ast
from graphlib import TopologicalSorter

from conftest import ROOT

LAYERS = [
    "cli",
    "study explore",
    "api profiles",
    "run",
    "sql learners",
    "task prompt export",
    "policy rewards",
    "models data goal",
    "losses methods show base",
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
