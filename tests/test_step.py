"""The step in notebook 01, and what becomes of a run when it or the core is edited."""

import ast
import contextlib
import inspect
import json
import os
import runpy
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from conftest import ROOT
from kills import assert_same
from store_checksums import checksums
from toys import INPUTS, Counting, noisy

from morl_lib import SQL, load_run, optimize, sql
from morl_lib.runs.identity import edits
from morl_lib.study import Study
from morl_lib.study.cli import main
from morl_lib.study.evaluation import evaluate
from morl_lib.study.project import code_cells, init
from morl_lib.study.step_cell import step_of

WEAKEST = ("reward = method(rewards)", "reward = rewards.amin(-1).mean(1)")
STRONGEST = ("reward = method(rewards)", "reward = rewards.amax(-1).mean(1)")
OWN_LOSS = """
from morl_lib import losses
def soft_q_loss(*parts):
    return WEIGHT * losses.soft_q_loss(*parts)
"""


def test_notebook_01_has_the_librarys_step():
    cells = code_cells(ROOT / "notebooks/01_train.ipynb")
    assert inspect.getsource(sql.step).strip() in cells
    assert edits.is_released_step(step_of(ROOT / "notebooks/01_train.ipynb", {}))


def test_the_released_checksums_are_those_of_the_core():
    assert checksums() == edits.RELEASED, "If the edit is to ship, run tests/store_checksums.py."


@pytest.fixture
def step_with(tmp_path_factory):
    """The step of a copy of notebook 01, with a change to its text and one more cell."""

    def build(change=("", ""), cell=""):
        cells = [text.replace(*change) for text in code_cells(ROOT / "notebooks/01_train.ipynb")]
        cells.insert(1, cell)
        path = tmp_path_factory.mktemp("notebook") / "01.ipynb"
        path.write_text(json.dumps({"cells": [{"cell_type": "code", "source": c} for c in cells]}))
        return step_of(path, {})

    return build


@pytest.fixture
def learn(tiny):
    def run(step=None, model=None, **options):
        learner = SQL(policy=tiny("causal"), hidden_size=16, prompts=4, shortlist=None, step=step)
        rewards = {"noisy": noisy, "long": lambda outputs, *_: [len(o) / 200 for o in outputs]}
        task = {"model": model or Counting(), "rewards": rewards, "max_samples": 200}
        return optimize(INPUTS, **task, learner=learner, **options)

    return run


def weights(result):
    return result.checkpoint["2.weight"]


@pytest.mark.parametrize(
    "change",
    [("", ""), ("# Line 2:", "# First,"), ("x: str", "x"), ("z = sample", "z: Rollout = sample")],
)
def test_a_copy_of_the_step_gives_the_librarys_run(learn, step_with, change, tmp_path):
    plain = learn(out=tmp_path)
    model = Counting()
    assert_same(learn(step_with(change), model, out=tmp_path), plain)
    assert model.drawn == 0
    assert "edits" not in learn(step_with(change)).params


def test_an_edit_changes_the_run_and_is_saved_as_text(learn, step_with, tmp_path):
    edited = learn(step_with(WEAKEST), out=tmp_path)
    assert not weights(edited).equal(weights(learn()))
    assert WEAKEST[1] in load_run(tmp_path).params["edits"]["step"]["text"]
    assert_same(learn(step_with(WEAKEST), out=tmp_path), edited)


@pytest.mark.parametrize("fault", [None, KeyboardInterrupt, ConnectionError])
@pytest.mark.parametrize(
    ("first", "second", "said"),
    [
        (None, {"change": WEAKEST}, "is now edited"),
        ({"change": WEAKEST}, None, "used an edited `step`"),
        ({"change": WEAKEST}, {"change": STRONGEST}, "another edit"),
        (None, {"cell": f"WEIGHT = 2{OWN_LOSS}"}, "is now edited"),
        ({"cell": f"WEIGHT = 2{OWN_LOSS}"}, {"cell": f"WEIGHT = 3{OWN_LOSS}"}, "another edit"),
    ],
    ids=["edited", "undone", "other edit", "own loss", "other constant"],
)
@pytest.mark.filterwarnings("ignore:Interrupted")
def test_no_run_is_returned_or_resumed_under_another_step(
    learn, step_with, first, second, said, fault, tmp_path
):
    with pytest.raises(fault) if fault is ConnectionError else contextlib.nullcontext():
        learn(first and step_with(**first), Counting(fault and 4, fault), out=tmp_path)
    with pytest.raises(FileExistsError, match=said):
        learn(second and step_with(**second), out=tmp_path)


def test_a_run_of_an_edited_step_resumes_exactly(learn, step_with, tmp_path):
    with pytest.warns(UserWarning, match="Interrupted"):
        learn(step_with(WEAKEST), Counting(stop_at=6), out=tmp_path)
    assert_same(learn(step_with(WEAKEST), out=tmp_path), learn(step_with(WEAKEST)))


def test_replay_takes_the_edited_step_too(learn, step_with, tiny):
    result = learn(step_with(("    updater.descend()", "    updater.adam.zero_grad()")))
    untrained = SQL(**result.params["sql"]).new_policy(seed=0)
    assert result.params["sql"]["replay"] > 0
    assert weights(result).equal(untrained.mlp[2].weight.cpu())


@pytest.mark.parametrize(
    "change",
    [
        ("z = sample_prompts(x)", "sample_prompts(x); z = sample_prompts(x)"),
        ("score_outputs(z.prompts, x)", "score_outputs(z.prompts * 2, x)"),
        ("z = sample_prompts(x)", "return 0"),
    ],
)
def test_a_step_cannot_draw_more_or_less_than_the_budget_counts(learn, step_with, change):
    with pytest.raises(ValueError, match=r"must call `sample_prompts\(x\)` once"):
        learn(step_with(change))


def test_only_what_the_step_needs_is_run_to_read_it(step_with):
    step = step_with(WEAKEST, cell="%matplotlib inline\nq = 1 / 0")
    assert step.__name__ == "step"
    with pytest.raises(ValueError, match=r"Cannot read the step.*ZeroDivisionError"):
        step_with(cell="soft_q_loss = 1 / 0")


@pytest.mark.parametrize(
    "change", ["W[0] = 3", "W.insert(0, 3)", "for i in [0]:\n    W[i] += 2", "W = [3]"]
)
def test_a_value_that_is_changed_in_place_reaches_the_step(step_with, change):
    step = step_with(("method(rewards)", "W[0] * method(rewards)"), cell=f"W = [1]\n{change}")
    assert step.__globals__["W"][0] == 3


def test_a_step_that_reads_the_seed_is_one_edit(step_with):
    change = ("method(rewards)", "method(rewards) + seed + SHIFT")

    def tag(seed, shift):
        step = step_with(change, cell=f"SHIFT = {shift}")
        step.__globals__["seed"] = seed
        return edits.tag(edits.describe_step(step))

    assert tag(0, 1) == tag(1, 1) != tag(0, 2)


def test_an_edit_to_what_only_the_step_calls_is_recorded(step_with, monkeypatch):
    step = step_with(("method(rewards)", "hvi(rewards)"))
    assert list(edits.describe_step(step)) == ["step"]
    monkeypatch.setitem(edits.RELEASED["core"], "hvi", "another")
    assert list(edits.describe_step(step)) == ["hvi", "step"]


def test_a_typed_constant_of_the_core_is_a_definition(monkeypatch):
    monkeypatch.setattr(inspect, "getsource", lambda module: "MIX: float = 0.5")
    assert list(edits.read_core()[0]) == ["MIX"]


def test_saved_weights_are_never_run_through_another_policy(tmp_path, monkeypatch):
    study = Study.open(
        "tiny",
        tmp_path,
        ["runs=[{method: product, tasks: [style]}, {method: hvi, tasks: [style]}]"],
    )
    scored, unscored = study.grid()
    study.train(scored)
    evaluate(study)
    before = study.scores(scored, "test")
    result = study.train(unscored)
    monkeypatch.setitem(edits.RELEASED["core"], "Policy", "another")
    with pytest.warns(UserWarning, match="left out of the tables, since `Policy` is now edited"):
        evaluate(study)
    assert study.evaluated_runs("style") == [scored]
    assert study.scores(scored, "test").equals(before)
    with pytest.raises(ValueError, match="other code in policy"):
        result.policy()


def test_an_edited_cell_reaches_table_1_through_morl_study(tiny, tmp_path, capsys):
    init(tmp_path)
    profile = (ROOT / "params/tiny.yaml").read_text().replace("../outputs/tiny-models", tiny(""))
    (tmp_path / "params/tiny.yaml").write_text(profile)
    changes = ["seeds=[0, 1]", "evaluation.curve_points=0"]
    study = Study.open(tmp_path / "params/tiny.yaml", overrides=changes)
    plain = [run for run in study.grid() if (run.task, run.label) == ("style", "product")]
    before = [study.train(run) for run in plain]
    command = ["study", str(tmp_path / "params/tiny.yaml"), "--only", "style", "product", "1"]
    command += [part for change in changes for part in ("--set", change)]

    notebook = tmp_path / "notebooks/01_train.ipynb"
    original = notebook.read_text(encoding="utf-8")
    notebook.write_text(original.replace(*WEAKEST), encoding="utf-8")
    with pytest.raises(SystemExit, match="`step` is now edited"):
        main(command)
    main([*command, "--overwrite"])
    assert not weights(load_run(study.path(plain[1]))).equal(weights(before[1]))
    table = pd.read_csv(study.folder / "table1.csv").set_index("method")["seeds"]
    assert table.index[1].startswith("product (edit ")
    assert table[:2].to_dict() == {"product": 1, table.index[1]: 1}

    def status():
        capsys.readouterr()
        main([*command, "--dry-run"])
        return capsys.readouterr().out.splitlines()[2].split()[1]

    assert status() == "finished"
    notebook.write_text(original, encoding="utf-8")
    assert status() == "changed"


PROGRAM = """
import sys
from morl_lib import SQL, optimize
def run(method, out=None):
    learner = SQL(policy=sys.argv[1], hidden_size=8, prompts=4, shortlist=None)
    def reward(outputs, *_):
        return [len(output) / 200 for output in outputs]
    reward.stands_for = "length"
    def model(texts):
        return texts
    model.stands_for = "an echo"
    task = {"model": model, "rewards": {"a": reward}, "max_samples": 60}
    return optimize(list("abcdefgh"), **task, learner=learner, method=method, out=out)
if __name__ == "__main__":
    print([list(run(method).params["edits"]) for method in ("average", "product", "mgda")])
    run("average", out="run")
"""


def test_an_edit_to_the_core_in_a_clone_marks_the_runs_that_use_it(tiny, tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.setattr(sys, "argv", ["", tiny("causal")])
    runpy.run_path(str(tmp_path / "program.py"))["run"]("average", tmp_path / "run")
    clone = shutil.copytree(ROOT / "morl_lib", tmp_path / "morl_lib")
    for file, old, new in [
        ("losses.py", "(single_step + multi_step) / 2", "single_step"),
        ("methods.py", "rewards.prod(-1), best_of", "rewards.prod(-1).sqrt(), best_of"),
        ("methods.py", "u / u.sum()", "u"),
    ]:
        source = (clone / file).read_text(encoding="utf-8")
        assert old in source
        (clone / file).write_text(source.replace(old, new), encoding="utf-8")
    command = [sys.executable, "program.py", tiny("causal")]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ, capture_output=True, text=True)
    # The product also chooses the result of `mgda`.
    assert ast.literal_eval(done.stdout) == [
        ["soft_q_loss"],
        ["product", "soft_q_loss"],
        ["min_norm_weights", "product", "soft_q_loss"],
    ]
    assert "`soft_q_loss` is now edited" in done.stderr
