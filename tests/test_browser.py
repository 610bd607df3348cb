"""JupyterLab, the explorer and the report, in a Chromium that is on the PATH."""

import os
import re
import shutil
import subprocess
import sys
import time

import nbformat
import pytest
from conftest import ROOT
from playwright.sync_api import expect, sync_playwright
from toys import INPUTS, echo, share_of

from morl_lib import Search, optimize

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not CHROMIUM, reason="needs Chromium"),
]
PATIENCE = 180_000  # milliseconds, for a kernel to import torch on a busy machine
STARTS = ["you you you you you", "the the the the the", "you you the the the"]
CELL = """
import time
from toys import share_of
from morl_lib.study import Explorer

def model(texts):
    time.sleep(600 if texts[0].startswith("slow") else 0)
    return texts

Explorer("runs", model=model, rewards={word: share_of(word) for word in ("you", "the")})
"""


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        arguments = ["--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=arguments)


@pytest.fixture(scope="module")
def lab(tiny, tmp_path_factory):
    """The address of a server with two tasks' runs, and a notebook that explores them."""
    root = tmp_path_factory.mktemp("lab")
    learner = Search(tokenizer=tiny("causal"), candidates=16, finalists=1, shortlist=None)
    for name, template in {"a": "{prompt} {input}", "b": "{input} {prompt}"}.items():
        task = {"model": echo, "rewards": {word: share_of(word) for word in ("you", "the")}}
        task["template"] = template
        options = {"learner": learner, "starting_prompts": STARTS, "max_samples": 100}
        optimize(INPUTS, **task, **options, out=root / "runs" / name)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, root / "explore.ipynb")

    own = {f"JUPYTER_{name}_DIR": str(root / name) for name in ("RUNTIME", "CONFIG", "DATA")}
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--expose-app-in-browser",
    ]
    options += ["--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options],
        cwd=root,
        env=os.environ | own | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])},
        stderr=(log := root / "log").open("w"),
    )
    try:
        while not (found := re.search(r"(http://127\S+/lab)(\?token=\w+)", log.read_text())):
            assert server.poll() is None, log.read_text()
            time.sleep(0.2)
        yield f"{found[1]}/tree/explore.ipynb{found[2]}"
    finally:
        server.terminate()
        server.wait()


def test_the_explorer_keeps_and_clears_its_state(browser, lab):
    page = browser.new_page(viewport={"width": 1280, "height": 720})
    page.set_default_timeout(PATIENCE)
    page.goto(lab)
    expect(page.get_by_text("| Idle")).to_be_visible()
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    prompt, panel = page.get_by_label("prompt", exact=True), page.locator(".jp-OutputArea").first
    attempt = page.get_by_role("button", name="Load the model and try")
    expect(prompt).to_have_value(STARTS[2])

    plot, slider = panel.locator("canvas").first, panel.locator(".widget-slider").last
    boxes = [plot.bounding_box(), slider.bounding_box()]
    height = max(box["y"] + box["height"] for box in boxes) - min(box["y"] for box in boxes)
    assert height < page.locator(".jp-Notebook").bounding_box()["height"]

    page.get_by_label("selected").select_option(index=1)
    expect(prompt).not_to_have_value(STARTS[2])
    prompt.fill("edited")
    attempt.click()
    expect(panel).to_contain_text("“edited”, over")
    page.get_by_label("up", exact=True).select_option(label="product")
    prompt.fill("slow")
    attempt.click()
    expect(panel).to_contain_text("Loading and running")
    assert page.get_by_label("selected").evaluate("box => box.selectedIndex") == 1

    page.evaluate("void jupyterapp.commands.execute('notebook:interrupt-kernel')")
    expect(panel).to_contain_text("Interrupted")
    prompt.fill("again")
    attempt.click()
    expect(panel).to_contain_text("“again”, over")

    page.get_by_label("task", exact=True).select_option(index=1)
    expect(prompt).to_have_value(STARTS[2])
    expect(panel).not_to_contain_text("“again”, over")


def test_the_report_fits_a_phone_and_copies_a_prompt_exactly(browser):
    clipboard = ["clipboard-read", "clipboard-write"]
    page = browser.new_page(viewport={"width": 390, "height": 800}, permissions=clipboard)
    page.goto((ROOT / "outputs/published/report.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    copied = set()
    for button in page.get_by_role("button").all():
        button.click()
        copied.add(page.evaluate("navigator.clipboard.readText()"))
    assert {"\u0652 Ye behold\u064e hath", "translate to English:"} <= copied


@pytest.mark.parametrize("size", [(1280, 720), (390, 800)], ids=["laptop", "phone"])
@pytest.mark.parametrize("study", ["", "ablation", "compose", "few-shot", "h100", "search"])
def test_a_reports_first_screen_has_its_finding_and_a_prompt(browser, study, size):
    width, height = size
    page = browser.new_page(viewport={"width": width, "height": height})
    page.goto((ROOT / "outputs/published" / study / "report.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for part in (page.locator(".lead").last, page.get_by_role("button").first):
        expect(part).to_be_in_viewport(ratio=1, timeout=1000)


def test_a_classifier_that_is_copied_from_its_report_classifies(browser):
    page = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
    page.goto((ROOT / "outputs/published/few-shot/report.html").as_uri())
    page.get_by_role("button").first.click()
    exec(page.evaluate("navigator.clipboard.readText()"), names := {"__name__": "copied"})
    reviews = ["a dull , lifeless mess .", "a warm and wonderful film ."]
    assert list(map(names["generate"], reviews)) == ["0", "1"]
