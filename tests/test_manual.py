"""The manual's links, and its page on reproducing the paper."""

import re
import subprocess

import pandas as pd
import pytest
from conftest import ROOT

from morl_lib.study.project import init

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.py")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r'(?<!")\]\((?!http)([^)]+)\)', page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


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
