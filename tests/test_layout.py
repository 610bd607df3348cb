"""The library's layers."""

import ast
from graphlib import TopologicalSorter

from conftest import ROOT

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "morl_lib").rglob("*.py")
}


def imports(path):
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("morl_lib"):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in FILES else node.module


GRAPH = {name: set(imports(path)) for name, path in FILES.items() if name != "morl_lib"}


def test_no_import_runs_in_a_cycle():
    assert set(TopologicalSorter(GRAPH).static_order()) == set(GRAPH)
