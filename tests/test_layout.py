"""The library's layers: the core stands alone, and a run of the paper needs no optimiser."""

import ast
import json
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from conftest import ROOT

import morl_lib
import morl_lib.study

# A line imports only from itself and the lines above it.
LAYERS = ["engine", "methods losses policy lm rewards sql", "runs", "data optimizer", "study"]
DEPTH = {name: depth for depth, line in enumerate(LAYERS) for name in line.split()}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "morl_lib").rglob("*.py")
    if path != ROOT / "morl_lib/__init__.py"
}
# The only imports from a later line. Each is inside the function that needs it.
ON_FIRST_USE = {
    ("morl_lib.runs.hf", "morl_lib.optimizer.classifiers"),
    ("morl_lib.runs.prompt", "morl_lib.optimizer.export"),
    ("morl_lib.runs.prompt", "morl_lib.optimizer.nearest"),
    ("morl_lib.runs.result", "morl_lib.data"),
    ("morl_lib.runs.saving.upgrade", "morl_lib.data.workbooks"),
}
MOST_CORE_LINES = 3000
LIST_MODULES = """
import json, sys
files = {name: m.__file__ for name, m in sys.modules.items() if name.startswith("morl_lib.")}
print(json.dumps(files))
"""


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("morl_lib"):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in FILES else node.module


def layer(module):
    return DEPTH[module.split(".")[1]]


def test_a_module_imports_only_from_its_own_layer_and_earlier_ones():
    trees = {name: ast.parse(path.read_text(encoding="utf-8")) for name, path in FILES.items()}
    at_top = {name: set(imports(tree.body)) for name, tree in trees.items()}
    anywhere = {name: set(imports(ast.walk(tree))) for name, tree in trees.items()}

    def upward(graph):
        return {(a, b) for a, used in graph.items() for b in used if layer(b) > layer(a)}

    assert upward(at_top) == set()
    assert upward(anywhere) == ON_FIRST_USE
    assert set(TopologicalSorter(at_top).static_order()) == set(at_top)


def modules_after(program, directory=ROOT):
    """What a program prints, and the file of each of our modules that it has loaded."""
    command = [sys.executable, "-c", program + LIST_MODULES]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *printed, modules = done.stdout.splitlines()
    return printed, json.loads(modules)


def test_the_manuals_script_trains_a_policy_with_the_core_alone(tiny):
    page = (ROOT / "docs/core.md").read_text(encoding="utf-8")
    [script] = re.findall(r"```python\n(.*?)```", page, re.S)
    assert len(script.splitlines()) <= 40
    for real, small in {
        '"distilbert/distilgpt2"': repr(tiny("causal")),
        '"distilbert/distilroberta-base"': f"{tiny('encoder')!r}, layer=1, baseline=0.3",
        '"distilbert/distilbert-base-uncased-finetuned-sst-2-english"': repr(tiny("sentiment")),
        "range(100)": "range(4)",
    }.items():
        assert real in script
        script = script.replace(real, small)
    script += "print(policy.mlp[2].bias.equal(Policy(NAME).mlp[2].bias))"
    printed, modules = modules_after(script)
    assert printed[-1] == "False"
    assert {layer(name) for name in modules} == {0, 1}
    lines = sum(len(Path(file).read_bytes().splitlines()) for file in modules.values())
    assert lines <= MOST_CORE_LINES


def test_a_run_of_the_paper_and_its_report_load_nothing_of_the_optimiser(tiny, tmp_path):
    program = f"""
from conftest import run_script
study = {{"profile": "tiny", "out": {str(tmp_path)!r}}}
import morl_lib.study
for name in ("paper", "gpu", "quick"):
    morl_lib.study.Study.open(name)
run_script("00_prepare", **study)
run_script("01_train", method="mgda", **study)
for name in ("02_evaluate", "03_pairwise_plots", "04_prompt_tables"):
    run_script(name, **study)
"""
    _, modules = modules_after(program, ROOT / "tests")
    assert (tmp_path / "figure5.png").exists()
    assert [name for name in modules if layer(name) == DEPTH["optimizer"]] == []


@pytest.mark.parametrize("door", [morl_lib, morl_lib.rewards, morl_lib.study])
def test_every_public_name_is_there(door):
    assert [name for name in door.__all__ if getattr(door, name) is None] == []
    assert not hasattr(door, "no_such_name")


def test_type_checkers_know_every_reward():
    stub = (ROOT / "morl_lib/rewards/__init__.pyi").read_text(encoding="utf-8")
    assert re.findall(r"(?m)^(\w+) = ", stub) == morl_lib.rewards.__all__
