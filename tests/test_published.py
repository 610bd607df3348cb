"""The committed study, as a fresh clone has it."""

import html
import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from conftest import ROOT

from morl_lib.runs.saving.storage import write_json
from morl_lib.study import RULES, claims, report
from morl_lib.study.notebook import open_study
from morl_lib.study.pool import load_pool, saved_verdicts
from morl_lib.study.profile import load_profile
from morl_lib.study.project import init
from morl_lib.study.report import precisions, write_findings, write_report, write_tables
from morl_lib.study.study import Study
from morl_lib.study.summary import summarise, without_counts
from morl_lib.study.tables import printed_table1

PUBLISHED = ROOT / "outputs" / "published"
STUDIES = {"cpu": PUBLISHED, "ablation": PUBLISHED / "ablation", "compose": PUBLISHED / "compose"}
STUDIES["few-shot"] = PUBLISHED / "few-shot"
TABLES = ["table[1-4].csv", "table[1-4].tex", "findings.csv"]
NOT_COMMITTED = ["texts.parquet", "*.safetensors", "resume"]


@pytest.mark.parametrize("name", STUDIES)
def test_the_tables_follow_from_the_committed_scores(name, tmp_path):
    left_out = shutil.ignore_patterns(*TABLES, *NOT_COMMITTED)
    copy = shutil.copytree(STUDIES[name], tmp_path / name, ignore=left_out)
    study = Study.evaluated(copy)
    write_tables(study)
    write_findings(study)
    rebuilt = [path for pattern in TABLES for path in copy.glob(pattern)]
    assert len(rebuilt) == sum(len(list(STUDIES[name].glob(table))) for table in TABLES) >= 8
    for path in rebuilt:
        assert path.read_bytes() == (STUDIES[name] / path.name).read_bytes(), path.name

    page = (STUDIES[name] / "report.html").read_text(encoding="utf-8")
    copied = {json.loads(html.unescape(text)) for text in re.findall('data-text="(.*?)"', page)}
    assert {study.summary(run)["best_prompt"] for run in study.grid()} - {""} < copied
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


def test_the_pools_verdicts_are_current():
    assert list(saved_verdicts(PUBLISHED / "pool")["claims"]) == [rule.title for rule in RULES]


def test_the_report_leads_with_the_confirmation_or_else_shows_the_pool(tmp_path, monkeypatch):
    copy = shutil.copytree(PUBLISHED, tmp_path / "copy", ignore=shutil.ignore_patterns("confirm*"))
    study = Study.evaluated(copy)
    # Only the page is made again.
    monkeypatch.setattr(report, "write_figures", lambda *_: {"products": {}})
    monkeypatch.setattr(report, "write_tables", lambda _: {})
    findings = {"claims": claims(study)}
    monkeypatch.setattr(report, "write_findings", lambda _: findings)
    on_pool = [claim["answer"] for claim in saved_verdicts(copy / "pool")["claims"].values()]

    page = html.unescape(write_report(study).read_text(encoding="utf-8"))
    assert all(without_counts(answer) in page for answer in on_pool)
    assert not re.search(r"\(\d+ undecided", page)

    row = {"claim": "<i>1</i>", "task": "style", "verdict": "supported"}
    verdicts = {"about": "<b>About</b>", "sentences": ["<u>It holds.</u>"], "table": [row]}
    write_json(copy / "confirmation" / "verdicts.json", verdicts)
    page = write_report(study).read_text(encoding="utf-8")
    parts = ["supports 1 and contradicts none", "<i>1</i>", "<b>About", "<u>It holds."]
    parts += ["These runs leave", "The best prompt is"]
    places = [page.index(html.escape(part)) for part in parts]
    assert places == sorted(places)
    assert "on the pool" not in page


def test_the_report_names_the_rows_that_were_scored_in_another_precision():
    common, odd = precisions(Study.evaluated(PUBLISHED)).items()
    assert common[0] == "bfloat16"
    assert odd == ("float32", ["translation/sql-average/seed2", "translation/sql-product/seed1"])


def test_the_summary_names_the_best_prompt_and_the_doubt():
    study = Study.evaluated(PUBLISHED)
    style, translation = (summarise(study, task) for task in ("style", "translation"))
    assert (style.best.label, translation.best.text) == ("published: hvi", "translate to English:")
    assert "behind “published: hvi” (66.6), but that may be luck" in style.sentences[2]
    assert "behind “plain instruction” (66.9) by more than luck" in translation.sentences[2]
    offered = [each.label for each in style.prompts if each.is_offered and "seed" in each.label]
    assert offered == [f"{r.label}, seed {r.seed}" for r in study.best_runs("style").values()][::-1]


def test_a_copy_is_never_the_bold_best():
    table = printed_table1(Study.evaluated(PUBLISHED), "style")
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
    with pytest.raises(FileNotFoundError, match="Copy outputs/published here"):
        open_study("quick", None, [])
    text = "".join(path.read_text(encoding="utf-8") for path in Path().glob("*.py"))
    links = re.findall(r"\]\((\.\./[^#)]+)", text)
    assert links
    assert all(Path(link).exists() for link in links)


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
