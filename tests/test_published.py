"""The committed study, as a fresh clone has it."""

import html
import json
import re
import shutil

import nbformat
import pandas as pd
import pytest
from conftest import ROOT, rebuild_report, run_script

from morl_lib import load_run
from morl_lib.runs.saving.storage import read_json, write_json
from morl_lib.study import RULES, plots, write_report
from morl_lib.study.notebook import open_study
from morl_lib.study.pool import load_pool, saved_verdicts
from morl_lib.study.profile import load_profile
from morl_lib.study.project import init
from morl_lib.study.study import Study

PUBLISHED = ROOT / "outputs" / "published"
STUDIES = {"cpu": PUBLISHED, "ablation": PUBLISHED / "ablation", "compose": PUBLISHED / "compose"}
STUDIES |= {name: PUBLISHED / name for name in ("few-shot", "h100", "search")}
TABLES = ["table[1-4].csv", "table[1-4].tex", "findings.csv"]
NOT_COMMITTED = ["texts.parquet", "*.safetensors", "resume"]


def without_images(page):
    return re.sub("<img .*?>", "", page)


@pytest.mark.parametrize("name", STUDIES)
def test_the_tables_follow_from_the_committed_scores(name, tmp_path):
    left_out = shutil.ignore_patterns(*TABLES, *NOT_COMMITTED)
    copy = shutil.copytree(STUDIES[name], tmp_path / name, ignore=left_out)
    study = Study.evaluated(copy)
    rebuild_report(copy)
    rebuilt = [path for pattern in TABLES for path in copy.glob(pattern)]
    assert len(rebuilt) == sum(len(list(STUDIES[name].glob(table))) for table in TABLES) >= 8
    for path in rebuilt:
        assert path.read_bytes() == (STUDIES[name] / path.name).read_bytes(), path.name

    page = (STUDIES[name] / "report.html").read_text(encoding="utf-8")
    copied = {json.loads(html.unescape(text)) for text in re.findall('data-text="(.*?)"', page)}
    prompts = {load_run(study.path(run)).best_prompt for run in study.grid()}
    assert {prompt.export() if prompt.words else prompt for prompt in prompts} - {""} <= copied
    assert "`" not in re.sub('data-text=".*?"|“.*?”', "", page)
    rebuilt_page = (copy / "report.html").read_text(encoding="utf-8")
    assert without_images(rebuilt_page) == without_images(page)
    assert set(re.findall('href="#(.*?)"', page)) == set(re.findall('<h2 id="(.*?)"', page))


@pytest.mark.parametrize("name", STUDIES)
def test_the_params_file_is_the_one_that_was_published(name):
    """Some were trained in int8, which the package no longer has."""
    published, today = (
        profile.model_dump(mode="json", exclude={"tasks": {"__all__": {"training_precision"}}})
        for profile in (Study.evaluated(STUDIES[name]).profile, load_profile(name))
    )
    assert published == today


@pytest.mark.parametrize(("task", "inputs"), [("style", 94), ("translation", 47)])
def test_a_pool_has_every_prompt_on_each_input(task, inputs):
    pool = load_pool(PUBLISHED / "pool")[task]
    scores = pd.read_parquet(PUBLISHED / "pool" / f"{task}.parquet")
    assert pool.rewards.shape == (inputs, 64, 16, 3)
    assert 0 <= pool.rewards.min() < pool.rewards.max() <= 1
    assert scores["prompt"][::16].tolist() == pool.prompts["prompt"].tolist() * inputs
    assert scores["row"].diff().ne(0).sum() == inputs  # each input's outputs stand together


@pytest.mark.parametrize(("task", "least"), [("style", 40_000), ("translation", 20_000)])
def test_every_chosen_prompt_has_fresh_outputs_on_inputs_outside_the_pool(task, least):
    scores = pd.read_parquet(PUBLISHED / "confirmation" / f"{task}.parquet")
    choices = pd.read_parquet(PUBLISHED / "confirmation" / "choices.parquet")
    pool = pd.read_parquet(PUBLISHED / "pool" / f"{task}.parquet")
    assert len(scores) >= least
    assert set(scores["prompt"]) == set(choices["prompt"][choices["task"] == task])
    assert set(scores.groupby("prompt")["row"].nunique()) == {scores["row"].nunique()}
    assert not scores["row"].isin(pool["row"]).any()


def test_the_published_verdicts_follow_from_the_committed_scores(tmp_path):
    """Notebook 07 trains its policies again, and must choose the same prompts and say the same."""
    for name in ("pool", "confirmation"):
        left_out = shutil.ignore_patterns("verdicts.json", "choices.parquet")
        shutil.copytree(PUBLISHED / name, tmp_path / name, ignore=left_out)
    notebook = run_script("07_compare_methods", pool=str(tmp_path / "pool"), save=True)
    for name in ("pool/verdicts.json", "confirmation/verdicts.json"):
        assert read_json(tmp_path / name) == read_json(PUBLISHED / name)
    assert list(saved_verdicts(PUBLISHED / "pool")["claims"]) == [rule.title for rule in RULES]

    manual = (ROOT / "docs/findings.md").read_text(encoding="utf-8")
    manual = manual.replace("`", "")
    rows = [line.split("|")[1:-1] for line in manual.splitlines() if re.match(r"\| \d\. ", line)]
    assert [list(map(str.strip, row)) for row in rows] == notebook["verdicts"].values.tolist()
    assert notebook["headline"]() in manual


def test_the_report_shows_the_confirmation_or_else_the_pool(tmp_path):
    left_out = shutil.ignore_patterns("confirm*", "report-parts")
    copy = shutil.copytree(PUBLISHED, tmp_path / "copy", ignore=left_out)
    study = Study.evaluated(copy)
    page = html.unescape(write_report(study).read_text(encoding="utf-8"))
    for title, claim in saved_verdicts(copy / "pool")["claims"].items():
        assert f"{title}</b> {claim['verdict'].capitalize()}." in page

    row = {"claim": "<i>1</i>", "task": "style", "verdict": "supported"}
    verdicts = {"about": "<b>About</b>", "sentences": ["<u>It holds.</u>"], "table": [row]}
    write_json(copy / "confirmation" / "verdicts.json", verdicts)
    page = write_report(study).read_text(encoding="utf-8")
    assert all(html.escape(part) in page for part in ["<i>1</i>", "<b>About", "<u>It holds."])
    assert "on the pool" not in page


@pytest.fixture(scope="module")
def shown():
    """The names of notebooks 02 and 04, when they show the published study."""
    names = ("02_evaluate", "04_prompt_tables")
    return [run_script(name, overrides=["name=never-run"]) for name in names]


def test_the_report_names_the_runs_that_were_scored_in_another_precision(shown):
    odd = {line["run"] for line in shown[1]["runs"] if line["scored in"] != "bfloat16"}
    assert odd == {"translation/sql-average/seed2", "translation/sql-product/seed1"}


def test_the_headlines_name_the_best_prompt_and_the_doubt(shown):
    evaluation, prompts = (notebook["report"].content for notebook in shown)
    style, translation = evaluation["headlines"].values()
    assert style["finding"].endswith("66.6 for the paper's prompt: a gap that may be luck.")
    assert "from “published: hvi” is -9.0 (-19.2 to +1.1)" in style["details"]
    assert translation["finding"].endswith("57.9 against 66.9 for the instruction: a clear loss.")
    offered = [each["text"] for each in prompts["prompts"].values()]
    assert offered == [" thou WhereasYe WhereasOY", "translate to English:"]

    about, _ = shown[1]["scored_prompts"]("style")
    runs = about["from"][about["offered"].astype(bool) & about["from"].str.contains("seed")]
    best = Study.evaluated(PUBLISHED).best_runs("style").values()
    assert set(runs) == {f"{run.label}, seed {run.seed}" for run in best}


def test_the_ablation_says_what_each_part_adds():
    page = html.unescape((STUDIES["ablation"] / "report.html").read_text(encoding="utf-8"))
    product = pd.read_csv(STUDIES["ablation"] / "table1.csv", index_col="method")["product"]
    [lead] = re.findall('<p class="lead">(.*?)</p>', page)
    found = re.findall(r"Without its (\w+), “small-search” (loses|gains) (\d+\.\d)", lead)
    gains = {part: float(size) * (1 if verb == "loses" else -1) for part, verb, size in found}
    parts = ("scouts", "shortlist", "floor")
    expected = {part: product["small-search"] - product[f"no-{part}"] for part in parts}
    assert gains == pytest.approx(expected, abs=0.06)  # both are rounded


def test_a_copy_is_never_the_bold_best(shown):
    table = shown[0]["shown"]["style"].printed
    bold = {table.rows.columns[column]: table.rows["method"][row] for row, column in table.bold}
    assert (bold["content"], bold["product"]) == ("published: hvi", "published: hvi")


@pytest.mark.parametrize("saved_only", [True, False])
def test_notebooks_show_the_published_study_in_place_of_one_not_yet_run(saved_only, capsys):
    study, may_write = open_study("quick", None, ["name=never-run"], saved_only)
    assert (study.folder, study.profile.name, may_write) == (PUBLISHED, "cpu", False)
    assert "shows the published study" in capsys.readouterr().out


def test_a_project_without_the_published_study_says_how_to_get_it(tmp_path, monkeypatch):
    init(tmp_path)
    monkeypatch.chdir(tmp_path / "notebooks")
    with pytest.raises(
        FileNotFoundError, match=r"Notebook 01 makes one.*files in outputs/published"
    ):
        open_study("quick", None, [])


def test_a_run_with_no_scores_yet_leaves_the_published_study_on_show(tmp_path, monkeypatch, capsys):
    init(tmp_path)
    monkeypatch.chdir(tmp_path / "notebooks")
    write_json(tmp_path / "outputs/quick/style/sql-product/seed0/result.json", {})
    with pytest.raises(FileNotFoundError, match=r"Notebook 02 scores.*files in outputs/published"):
        open_study("quick", None, [])
    shutil.rmtree(tmp_path / "outputs/published")
    (tmp_path / "outputs/published").symlink_to(PUBLISHED)
    study, may_write = open_study("quick", None, [])
    assert (study.profile.name, may_write) == ("cpu", False)
    assert "Notebook 02 scores its runs" in capsys.readouterr().out


def test_a_new_project_has_the_pool_that_notebook_07_reads(tmp_path, monkeypatch):
    init(tmp_path)
    monkeypatch.chdir(tmp_path / "notebooks")
    notebook = run_script("07_compare_methods", seeds=2, steps=25)
    assert notebook["folder"] == tmp_path / "outputs/published/pool"
    assert list(notebook["pools"]) == ["style", "translation"]


def test_a_run_outside_the_grid_is_named(tiny, tmp_path, capsys):
    write_json(tmp_path / "style/sql-product/seed5/result.json", {})
    open_study("tiny", str(tmp_path), [], saved_only=False)
    assert "style/sql-product/seed5 is left out" in capsys.readouterr().out


def test_another_profiles_folder_is_shown_and_not_scored_again(tiny):
    study, may_write = open_study("tiny", str(PUBLISHED), [], saved_only=False)
    assert (study.profile.name, may_write) == ("cpu", False)


def test_a_study_whose_runs_have_lost_their_scores_is_scored_again(tiny, tmp_path):
    shutil.copy(PUBLISHED / "profile.json", tmp_path)
    study, may_write = open_study("tiny", str(tmp_path), [], saved_only=False)
    assert (study.profile.name, may_write) == ("tiny", True)


@pytest.mark.parametrize(
    "mistake",
    [
        ("by_input, x=x, y=y", "by_input, x=y, y=x"),
        ('study.rewards("figure", task)', 'study.rewards("volume", task)'),
        ('"row"], sort=False).mean()', '"row"], sort=False).max()'),
    ],
    ids=["axes", "split", "statistic"],
)
def test_the_text_that_nbval_compares_would_show_a_wrong_figure_5(mistake):
    source = (ROOT / "notebooks/03_pairwise_plots.py").read_text(encoding="utf-8")
    first_cells = source[: source.index("NAMES = ")]
    stored = nbformat.read(ROOT / "tests/notebooks/03_pairwise_plots_published.ipynb", 4)
    outputs = [output for cell in stored.cells for output in cell.get("outputs", [])]
    compared = [output.get("data", {}).get("text/plain") for output in outputs]

    def text_of(cells):
        names = run_script("03_pairwise_plots", (source, cells), overrides=["name=never-run"])
        return plots.plotted_numbers(names["pairwise_figure"]("style")).to_string()

    assert text_of(first_cells) in compared
    assert text_of(first_cells.replace(*mistake)) not in compared
