"""The study from end to end, through papermill, on the tiny profile."""

import html
import json
import os
import re
import shutil
import sys

import jupytext
import pandas as pd
import papermill
import pytest
import safetensors.torch
from conftest import ROOT, rebuild_report, run_script

from morl_lib import load_run
from morl_lib.runs.saving.outputs import SavedOutputs
from morl_lib.study import confirmation, write_report
from morl_lib.study.cli import main, show
from morl_lib.study.evaluation import evaluate
from morl_lib.study.kernel import Kernel, NotebookError
from morl_lib.study.pool import farthest, load_pool
from morl_lib.study.project import init
from morl_lib.study.study import Study

SMALL = ["--set", "runs=[{method: product}]", "--set", "seeds=[0, 1]"]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def notebook_02(folder):
    return run_script("02_evaluate", out=str(folder), saved_only=True)


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    """A study of two tasks and two seeds, in which one run failed at first."""
    folder = tmp_path_factory.mktemp("study")
    command = ["study", "tiny", "--out", str(folder), *SMALL]
    blocked = folder / "style/sql-product/seed0"
    blocked.mkdir(parents=True)
    (blocked / "notes.txt").touch()
    with pytest.raises(SystemExit) as failure:
        main(command)
    first = {
        "message": failure.value.code,
        "report": (folder / "report.html").read_text(encoding="utf-8"),
        "tables": [path.read_text(encoding="utf-8") for path in folder.glob("table*")],
        "results": {path: path.read_bytes() for path in folder.rglob("result.json")},
    }
    (blocked / "notes.txt").unlink()
    main(command)
    return folder, first


def test_a_failed_run_is_named_and_the_others_go_on(finished):
    _, first = finished
    assert "style/sql-product/seed0/01_train.ipynb failed" in first["message"]
    assert "notes.txt" in first["message"]
    assert len(first["results"]) == 3
    assert len(first["tables"]) == 8
    assert all("Missing runs: style/sql-product/seed0." in table for table in first["tables"])
    assert "Missing runs: style/sql-product/seed0" in first["report"]


def test_finished_runs_are_skipped(finished):
    folder, first = finished
    assert all(path.read_bytes() == saved for path, saved in first["results"].items())
    assert len(list(folder.rglob("result.json"))) == 4
    assert "Missing" not in (folder / "report.html").read_text(encoding="utf-8")


def test_changed_settings_are_refused(finished):
    with pytest.raises(SystemExit, match=r"sql\.replay: saved 1, now 0"):
        main(["study", "tiny", "--out", str(finished[0]), *SMALL, "--set", "sql.replay=0"])


def test_table1_is_the_mean_of_the_saved_test_scores(finished):
    folder, _ = finished
    table = pd.read_csv(folder / "table1.csv").set_index(["task", "method"]).loc["style"]
    products = []
    for path in folder.glob("style/sql-product/*/evaluation/scores.parquet"):
        test = pd.read_parquet(path).query("split == 'test'")
        assert set(test["prompt"]) == {load_run(path.parents[1]).best_prompt}
        products.append(1000 * (test["content"] * test["style"] * test["sentiment"]).mean())
    shown = table.loc["product", ["product_min", "product", "product_max"]].tolist()
    assert shown == pytest.approx([min(products), sum(products) / 2, max(products)], abs=0.01)
    assert table.columns[2:6].tolist() == ["content", "BLEU", "style", "sentiment"]
    assert table.loc["copy the input", "content"] == 100
    baselines = ["no prompt", "plain instruction", "untrained policy", "published: hvi"]
    assert table.index.tolist() == ["product", *baselines, "copy the input", "constant output"]


def test_tables_3_and_4_follow_from_the_saved_outputs(finished):
    folder, _ = finished
    first, gains, audits = (
        pd.read_csv(folder / f"table{n}.csv").set_index(["task", "method"]) for n in (1, 3, 4)
    )
    for task, rival in {"style": "published: hvi", "translation": "plain instruction"}.items():
        products = first.loc[task]["product"]
        assert gains.loc[task, "ratio"].tolist() == pytest.approx(
            (products / products[rival]).tolist(), rel=0.05, abs=0.01
        )

    def judged_again(path):
        test = pd.read_parquet(folder / "style" / path / "scores.parquet").query("split == 'test'")
        second = pd.read_parquet(folder / "style" / path / "audit.parquet")["second style"]
        return (test["content"] * test["sentiment"] * second.to_numpy()).mean()

    copying = judged_again("baselines/copy-the-input") / judged_again("baselines/published-hvi")
    shown = gains.loc["style"].loc["copy the input"]
    assert shown["ratio with second style"] == pytest.approx(copying, abs=0.005)
    table3 = notebook_02(folder)["table3"]("style")
    exact = table3.numbers.set_index("method").loc["copy the input"]
    assert exact["ratio with second style"] == pytest.approx(copying) != exact["ratio"]
    copying = audits.loc["style"].loc["copy the input"]
    assert copying[["blank", "copy", "repeats", "same"]].tolist() == [0, 100, 0, 0]
    assert audits.loc["style"].loc["product", "seed"].tolist() == [0, 1]


def test_a_curve_ends_on_the_result_under_the_noise_of_table1(finished):
    run = finished[0] / "style/sql-product/seed0"
    scores, result = pd.read_parquet(run / "evaluation/scores.parquet"), load_run(run)
    curve = scores.query("split == 'curve'")
    end = curve[curve["samples_used"] == result.samples_used]
    assert set(end["prompt"]) == {result.best_prompt}
    assert end["style"].tolist() == pytest.approx(
        scores.query("split == 'test'")["style"][:8:2].tolist(), abs=1e-5
    )


def test_transfer_scores_the_best_validated_prompt_on_the_other_model(finished, tiny):
    folder = finished[0] / "translation"
    runs = [load_run(path) for path in folder.glob("sql-product/*")]
    best = max(runs, key=lambda run: run.front["product"].max())
    outputs = SavedOutputs(folder / "transfer/best-of-sql").read()
    assert set(outputs["prompt"]) == {best.best_prompt}
    study = Study.open("tiny", overrides=[f"tasks.translation.model.name={tiny('causal')}"])
    pairs = outputs.drop_duplicates("row")[["row", "input", "reference", "prompt"]]
    again = study.profile.tasks["translation"].task().sample(pairs, 2, seed="test")
    assert outputs["output"].tolist() == again["output"].tolist()
    table = pd.read_csv(finished[0] / "findings.csv").query("measure == 'product on causal'")
    product = 1000 * outputs[["content", "BLEU", "sentiment"]].prod(axis=1).mean()
    assert table["first"].tolist() == ["best of sql", "plain instruction"]
    assert table["first_value"].iloc[0] == pytest.approx(product, abs=0.005)


def test_a_stand_in_with_other_weights_has_its_rows_scored_again(finished, tmp_path, monkeypatch):
    study = Study.open("tiny", shutil.copytree(finished[0], tmp_path / "copy"), SMALL[1::2])
    stand_in = study.profile.tasks["style"].rewards["style"]
    other = shutil.copytree(stand_in.source(), tmp_path / "other")
    weights = safetensors.torch.load_file(other / "model.safetensors")
    changed = {name: 2 * tensor for name, tensor in weights.items()}
    safetensors.torch.save_file(changed, other / "model.safetensors", {"format": "pt"})
    before = notebook_02(study.folder)["table1"]
    monkeypatch.setattr("morl_lib.study.stand_in.trained", lambda *_: other)
    evaluate(study)
    after = notebook_02(study.folder)["table1"]
    assert (after.loc["style"]["style"] != before.loc["style"]["style"]).all()
    assert after.loc["translation"].equals(before.loc["translation"])

    # The parts of the report that were made from the old scores are left out.
    page = write_report(study).read_text(encoding="utf-8")
    assert "lacks the tables and figures of 02_evaluate and 03_pairwise_plots" in page
    assert "<table" not in page


def test_all_rows_share_test_inputs_that_training_never_saw(finished):
    folder, _ = finished
    tested = set()
    for path in [*folder.glob("style/baselines/**/"), *folder.glob("style/*/*/evaluation")]:
        if (path / "texts.parquet").exists():
            test = pd.read_parquet(path / "scores.parquet")["split"] == "test"
            tested.add(frozenset(pd.read_parquet(path / "texts.parquet")["input"][test]))
    (inputs,) = tested
    assert inputs.isdisjoint(load_run(folder / "style/sql-product/seed0").outputs["input"])


def test_report_rebuilds_everything_from_scores_with_no_model(finished, tmp_path, monkeypatch):
    folder, _ = finished
    made = [
        "report.html",
        "table[1-4].*",
        "figure[156].*",
        "budget.*",
        "products.*",
        "findings.csv",
    ]
    left_out = shutil.ignore_patterns(*made, "texts.parquet", "*.safetensors", "report-parts")
    shutil.copytree(folder, tmp_path / "copy", ignore=left_out)
    (tmp_path / "transformers.py").write_text("raise SystemError('A model was asked for.')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT)]))
    main(["report", str(tmp_path / "copy")])
    files = [path for pattern in made for path in folder.glob(pattern)]
    assert len(files) == 20
    for path in files:
        assert (tmp_path / "copy" / path.name).read_bytes() == path.read_bytes(), path.name


@pytest.fixture(scope="module")
def kernel():
    with Kernel(ROOT / "notebooks", directory=ROOT / "notebooks") as kernel:
        yield kernel


def test_notebook_02_shows_saved_scores_without_the_studys_params(finished, kernel, tmp_path):
    left_out = shutil.ignore_patterns("texts.parquet", "*.safetensors", "resume")
    copy = shutil.copytree(finished[0], tmp_path / "copy", ignore=left_out)
    before = {path: path.stat().st_mtime_ns for path in copy.rglob("*")}
    kernel.execute("02_evaluate", tmp_path, {"out": str(copy), "saved_only": True})
    shown = jupytext.read(tmp_path / "02_evaluate.ipynb")
    outputs = [output for cell in shown.cells for output in cell.get("outputs", [])]
    pages = [output.get("data", {}).get("text/html") for output in outputs]
    assert notebook_02(copy)["shown"]["style"]._repr_html_() in pages
    assert {path: path.stat().st_mtime_ns for path in copy.rglob("*")} == before


def test_papermill_refuses_a_misspelt_parameter(kernel, tmp_path):
    parameters = {"profile": "tiny", "out": str(tmp_path / "study"), "methd": "hvi"}
    with pytest.raises(NotebookError, match=r"Unknown parameter 'methd'\. Did you mean 'method'"):
        kernel.execute("01_train", tmp_path, parameters)
    assert not (tmp_path / "study").exists()


def test_an_interrupted_evaluation_gives_no_table_of_mixed_rows(finished, tmp_path, monkeypatch):
    shutil.copytree(finished[0], tmp_path / "copy")
    study = Study.open("tiny", tmp_path / "copy", [*SMALL[1::2], "evaluation.test_inputs=2"])
    monkeypatch.setattr("morl_lib.study.evaluation.score_baseline", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        evaluate(study)
    with pytest.raises(SystemExit, match="02_evaluate"):
        main(["report", str(study.folder)])


def test_a_pool_goes_on_where_it_stopped_and_holds_each_prompts_rewards(finished, tmp_path):
    copy = shutil.copytree(finished[0], tmp_path / "copy")
    command = ["pool", str(copy), "style", "--prompts", "8", "--samples", "2", "--inputs"]
    main([*command, "1"])
    first = load_pool(copy / "pool")["style"].rewards
    [texts] = (copy / "pool/style").glob("texts-*")
    saved = texts.stat().st_mtime_ns
    main([*command, "3"])
    assert texts.stat().st_mtime_ns == saved

    pool = load_pool(copy / "pool")["style"]
    study = Study.evaluated(copy)
    assert (pool.rewards[:1] == first).all()
    assert pool.rewards.shape == (3, 8, 2, 3)
    assert pool.prompts["prompt"].is_unique
    assert {"published: hvi", "result: product", "mixture"} <= set(pool.prompts["source"])
    pair = study.splits("style")["test"].iloc[[-3]].assign(prompt=pool.prompts["prompt"][5])
    again = study.profile.tasks["style"].task().sample(pair, 2, seed="pool")
    assert pool.rewards[2, 5] == pytest.approx(again[pool.names].to_numpy(), abs=1e-4)
    with pytest.raises(SystemExit, match="samples: saved 2, now 4"):
        main([*command, "3", "--samples", "4"])

    choices = pd.DataFrame({"task": "style", "prompt": [" you", " you", " the"]})
    confirmation.save_choices(copy, choices)
    main(["confirm", str(copy), "style", "--outputs", "1"])
    fresh = pd.read_parquet(copy / "confirmation/style.parquet")
    assert set(fresh["prompt"]) == {" you", " the"}
    assert fresh["row"].nunique() == len(study.splits("style")["test"]) - 3


def test_a_pool_takes_the_prompts_that_spread_its_rewards_most():
    means = pd.DataFrame({"a": [0, 0.1, 1, 0.5], "b": [0, 0.1, 1, 0.5]}, index=list("wxyz"))
    assert farthest(means, ["w"], 2) == ["y", "z"]


@pytest.mark.full
def test_the_paper_profile_runs_on_tiny_models_with_the_same_labels(tiny, tmp_path):
    changes = {"seeds": [0], "runs": [{"method": "mgda"}], "max_samples": 2800}
    changes |= {"sql.policy": tiny("causal"), "sql.validations": 1, "sql.validation_inputs": 2}
    changes |= {"evaluation.fluency.name": tiny("causal"), "tasks.style.second_opinions": {}}
    changes |= {"evaluation.test_inputs": 2, "evaluation.figure_inputs": 2}
    changes["evaluation.volume_inputs"] = 2
    for task, model in {"style": "causal", "translation": "seq2seq"}.items():
        changes |= {
            f"tasks.{task}.corpus": f"{task}-sample",
            f"tasks.{task}.model.name": tiny(model),
            f"tasks.{task}.model.max_new_tokens": 6,
            f"tasks.{task}.transfer_model": tiny("causal"),
            f"tasks.{task}.rewards.content.model": tiny("encoder"),
            f"tasks.{task}.rewards.content.layer": 1,
            f"tasks.{task}.rewards.content.baseline": 0.3,
            f"tasks.{task}.rewards.sentiment.model": tiny("sentiment"),
        }
    changes["tasks.style.rewards.style.model"] = tiny("style")
    study = Study.open("paper", tmp_path, [f"{k}={json.dumps(v)}" for k, v in changes.items()])
    for run in study.grid():
        assert study.train(run).samples_used == 2 * 8 * 128 + 2 * 128
    evaluate(study)
    notebook = notebook_02(tmp_path)
    assert "profile paper" in notebook["shown"]["translation"].caption
    assert 0 < notebook["table1"].loc["style"].loc["mgda", "product"] < 1000


@pytest.mark.filterwarnings("ignore:No prompt met the floors")
def test_the_report_names_a_search_that_missed_its_floors(tiny, tmp_path):
    entry = "{learner: search, method: tchebycheff, weights: {content: 2}, floors: {style: 1}}"
    study = Study.open("tiny", tmp_path, [f"runs=[{entry}]"])
    style, translation = map(study.train, study.grid())
    assert style.params["method"] == {"weights": {"content": 2, "style": 1, "sentiment": 1}}
    assert (style.floors_met, translation.floors_met) == (False, True)
    evaluate(study)
    caveats = run_script("04_prompt_tables", out=str(tmp_path))["caveats"]
    assert list(map(caveats, study.grid())) == ["On validation, a reward was below its floor.", ""]


def test_a_readers_own_notebooks_change_the_tables_and_the_report(finished, tmp_path):
    copy = shutil.copytree(finished[0], tmp_path / "copy")
    init(tmp_path)
    path = tmp_path / "notebooks/02_evaluate.ipynb"
    notebook = jupytext.read(path)
    for cell in notebook.cells:
        added = 'outputs = 100 * rewards\noutputs["lowest"] = 100 * rewards.min(axis=1)\n'
        cell.source = cell.source.replace("outputs = 100 * rewards\n", added)
    jupytext.write(notebook, path)
    main(["report", str(copy), "--notebooks", str(path.parent)])
    table = pd.read_csv(copy / "table1.csv").query("task == 'style'")
    assert (table["lowest"] <= table[["content", "style", "sentiment"]].min(axis=1)).all()
    assert "<th>lowest</th>" in (copy / "report.html").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def splits(tiny, tmp_path_factory):
    """A classifier with one reward and learned words, on two splits."""
    folder = tmp_path_factory.mktemp("splits")
    things = ["dog", "house", "day", "film", "book", "soup", "song", "road", "boat", "town"]
    task = {"model": {"name": tiny("masked"), "labels": "learn"}, "instruction": "It was"}
    task |= {"template": "{input} {prompt} <mask> .", "rewards": {"right": {"kind": "exact"}}}
    tasks = {}
    for number, word in enumerate(["good", "my"]):
        rows = [(f"{word} {thing}", "<yes>") for thing in things]
        rows += [(f"not {word} {thing}", "no") for thing in things]
        rows += [(f"the {thing}", "other") for thing in things]
        pd.DataFrame(rows, columns=["input", "reference"]).to_csv(folder / f"{word}.csv")
        tasks[f"mood-{number}"] = task | {"data": f"{word}.csv"}
    profile = {"runs": [{"learner": "compose"}], "max_samples": 120, "tasks": tasks}
    profile["evaluation"] = {"test_samples": 1, "fluency": {"name": tiny("causal")}}
    (folder / "moods.yaml").write_text(json.dumps(profile))
    study = Study.open(folder / "moods.yaml", folder / "out")
    for run in study.grid():
        study.train(run)
    evaluate(study)
    notebooks = rebuild_report(study.folder)
    return study, (study.folder / "report.html").read_text(encoding="utf-8"), notebooks


def test_splits_give_their_mean_first_with_the_worst_label(splits, capsys):
    study, page, (evaluation, figures, _) = splits
    accuracies = []
    worst = []
    for run in study.grid():
        test = SavedOutputs(study.evaluation_path(run)).read().query("split == 'test'")
        accuracies.append(100 * test["right"].mean())
        worst.append(100 * test.groupby("reference")["right"].mean().min())
    table = evaluation["shown"]["mood"]
    assert list(table.rows) == ["method", "right", "earned right", "worst label"]
    assert table.rows.iloc[0][["right", "worst label"]].tolist() == [
        f"{sum(values) / 2:.1f} ({min(values):.1f}–{max(values):.1f})"
        for values in (accuracies, worst)
    ]
    assert page.index(f"scores {sum(accuracies) / 2:.1f}") < page.index("mood-0")
    assert [axis.get_title() for axis in figures["bars"]().axes] == ["mood"]
    show(study)
    assert capsys.readouterr().out.startswith(f"\n{table}\n\nOn mood, ")


def test_one_reward_is_shown_once_by_its_name(splits):
    study, page, (evaluation, *_) = splits
    table = evaluation["shown"]["mood-0"]
    columns = [
        "method",
        "right",
        "earned right",
        "worst label",
        "s.e. of right",
        "most outputs are",
    ]
    assert list(table.printed.rows) == columns
    by_input = 100 * study.scores(study.grid()[0], "test")["right"]
    assert table.rows["s.e. of right"][0] == f"{by_input.sem():.1f}"
    text = re.sub(r"<img .*?>|<b>product</b> multiplies|compose-product", "", page)
    assert re.findall(r".{30}(?:product|1000).{30}", text) == []
    assert 'data-text="&#34;&#34;"' not in page  # a button that would copy nothing


def test_a_classifiers_prompt_is_copied_only_as_code_that_holds_its_words(splits):
    study, page, _ = splits
    copied = {json.loads(html.unescape(text)) for text in re.findall('data-text="(.*?)"', page)}
    assert copied == {load_run(study.path(run)).export() for run in study.grid()}
    assert all("<yes>" in code for code in copied)


@pytest.mark.parametrize("path", NOTEBOOKS[:6], ids=lambda path: path.stem)
def test_a_notebook_imports_only_public_names(path):
    modules = re.findall(r"^from morl_lib\.(\S+)", path.with_suffix(".py").read_text(), re.M)
    assert {"study"} <= set(modules) <= {"study", "methods", "losses", "policy", "sql"}


def test_a_missing_prerequisite_names_its_notebook(tmp_path):
    with pytest.raises(FileNotFoundError, match="01_train"):
        evaluate(Study.open("tiny", tmp_path))
    with pytest.raises(SystemExit, match="02_evaluate"):
        main(["report", str(tmp_path)])


def sources(path):
    cells = jupytext.read(path).cells
    return [c.source for c in cells if "injected-parameters" not in c.metadata.get("tags", [])]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_matches_its_script_and_its_tested_copies(path):
    copies = list((ROOT / "tests" / "notebooks").glob(f"{path.stem}*.ipynb"))
    assert copies
    for twin in (path.with_suffix(".py"), *copies):
        assert sources(twin) == sources(path), f"{twin} differs: run `make notebooks`."
    shared = {"profile", "out", "overrides"} if path.stem < "05" else {"out"}
    if path.stem == "07_compare_methods":  # it has no folder of its own
        shared = {"pool"}
    assert shared <= set(papermill.inspect_notebook(str(path)))
