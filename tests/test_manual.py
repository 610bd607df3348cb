"""The manual's links, the README's code, and the page on reproducing the paper."""

import ast
import inspect
import re
import runpy
import subprocess

import nbformat
import pandas as pd
import pytest
from conftest import ROOT, full

from morl_lib.sql import step
from morl_lib.study.project import init

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.py")]
PAGES += ROOT.glob("outputs/published/*.ipynb")
MOST_TOKENS = 150  # as in the README's example


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


def dead_links(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".ipynb":
        cells = nbformat.reads(text, 4).cells
        text = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    for link in re.findall(r'(?<!")\]\((?!http)([^)]+)\)', text):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert list(dead_links(page)) == []


def test_links_lead_somewhere_in_a_new_project(tmp_path):
    init(tmp_path)
    pages = [tmp_path / "README.md", *tmp_path.glob("docs/*"), *tmp_path.glob("notebooks/*.ipynb")]
    assert [(page.name, link) for page in pages for link in dead_links(page)] == []
    assert "](method.md" in (tmp_path / "docs/README.md").read_text(encoding="utf-8")


def test_the_manual_lists_every_page():
    index = (ROOT / "docs/README.md").read_text(encoding="utf-8")
    pages = {page.name for page in ROOT.glob("docs/*.md")} - {"README.md"}
    assert set(re.findall(r"\]\(([\w-]+\.md)\)", index)) == pages


def code_in_readme():
    page = (ROOT / "README.md").read_text(encoding="utf-8")
    return re.findall(r"```python\n(.*?)```", page, re.S)


def test_the_readme_shows_the_step_that_trains():
    shown, _ = code_in_readme()
    [function] = ast.parse(inspect.getsource(step)).body
    [own] = ast.parse(shown).body
    assert list(map(ast.unparse, own.body)) == list(map(ast.unparse, function.body[1:]))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_real", [False, *full(True)])
def test_the_readmes_example_runs_and_exports_its_prompt(is_real, tiny, tmp_path, monkeypatch):
    """As it is written. The quick test puts a tiny model in the place of the real one."""
    _, example = code_in_readme()
    if not is_real:
        model = f"{tiny('chat')!r}, precision='float32'"  # rounding flips a random model's tokens
        example = example.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', model)
    init(tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(example, names := {})
    result = names["result"]
    assert result.stop_reason == "max_samples"
    generate = runpy.run_path("prompt.py")["generate"]
    if is_real:
        assert generate("The battery died within an hour.") == "battery"
    else:
        validation = result.outputs_where(split="validation")
        scored = validation[validation["prompt"] == result.choose(max_tokens=MOST_TOKENS)]
        assert generate(scored["input"].iloc[0]) == scored["output"].iloc[0]


@pytest.mark.full
def test_the_papermill_loop_gives_table_1_and_figures_5_and_6(tiny, tmp_path):
    """As it is written, but on the tiny models, and for the one seed of their profile."""
    init(tmp_path)
    profile = (ROOT / "params/tiny.yaml").read_text().replace("../outputs/tiny-models", tiny(""))
    (tmp_path / "params/gpu.yaml").write_text(profile)
    page = (ROOT / "docs/reproducing.md").read_text(encoding="utf-8")
    [loop] = [block for block in re.findall(r"```sh\n(.*?)```", page, re.S) if "for " in block]
    command = ["bash", "-e", "-c", loop.replace("in 0 1 2;", "in 0;")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    study = tmp_path / "outputs/gpu"
    rows = pd.read_csv(study / "table1.csv").groupby("task")["method"].agg(set)
    assert rows["style"] & rows["translation"] >= {"average", "product", "hvi", "mgda"}
    assert {"figure5.png", "figure6.png", "report.html"} <= {file.name for file in study.iterdir()}
