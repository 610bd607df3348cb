"""What the released version saved and handed out, against today's library."""

import io
import os
import runpy
import shutil
import subprocess
import sys
import tarfile

import pandas as pd
import pytest
from conftest import ROOT

from morl_lib import load_run
from morl_lib.cli import main
from morl_lib.study.evaluation import evaluate
from morl_lib.study.kernel import Kernel
from morl_lib.study.study import Study

RELEASED = "d50ee6f"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Both versions run this. The released one saved less of such wrapped functions.
PROGRAM = """
import functools, sys, zlib
from morl_lib import SQL, Search, Shortlist, optimize
from morl_lib.study.evaluation import evaluate
from morl_lib.study.study import Study

METHODS = ["average", "product", "hvi", "mgda"]
RUNS = [*({"method": method} for method in METHODS), {"method": "hvi", "learner": "search"}]
RUNS[-1]["max_samples"] = 600
CHANGES = [f"runs={RUNS}"]

def noisy(outputs, inputs, references, salt):
    return [zlib.crc32((salt + text).encode()) / 2**32 for text in outputs]

def learn(name, policy, out, stop_at=None):
    calls = []
    def model(texts):
        calls.append(len(texts))
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return texts
    shortlist = Shortlist(words=200, growth=0)
    learner = {
        "sql": SQL(policy=policy, hidden_size=16, prompts=8, shortlist=shortlist),
        "search": Search(tokenizer=policy, candidates=16, shortlist=shortlist),
    }[name]
    task = {"model": model, "rewards": {s: functools.partial(noisy, salt=s) for s in "ab"}}
    inputs = [f"input {i}" for i in range(12)]
    options = {"learner": learner, "starting_prompts": ["mine"], "max_samples": 300}
    return optimize(inputs, **task, **options, out=out), sum(calls)

if __name__ == "__main__":
    for name in ("sql", "search"):
        learn(name, sys.argv[1], f"whole-{name}")
        learn(name, sys.argv[1], f"partial-{name}", stop_at=5)
    study = Study.open("params/tiny.yaml", "study", CHANGES)
    for run in study.grid():
        study.train(run)
    evaluate(study)
"""


@pytest.fixture(scope="module")
def released(tiny, tmp_path_factory):
    """The released project, with what `PROGRAM` saved under its library."""
    command = ["git", "archive", RELEASED, "morl_lib", "notebooks", "params"]
    archive = shutil.which("git") and subprocess.run(command, cwd=ROOT, capture_output=True).stdout
    if not archive:
        pytest.skip(f"needs the commit {RELEASED} of the git history")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    (folder / "outputs").mkdir()
    (folder / "outputs/tiny-models").symlink_to(tiny(""))
    (folder / "program.py").write_text(PROGRAM)
    command, environment = [sys.executable, "program.py", tiny("causal")], os.environ
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "weights" not in load_run(folder / "whole-sql").provenance["models"]["policy"]
    shutil.rmtree(folder / "morl_lib")
    return folder


@pytest.fixture(scope="module")
def program(released):
    return runpy.run_path(str(released / "program.py"))


def assert_same_numbers(ours, theirs):
    assert (ours.best_prompt, ours.best_step) == (theirs.best_prompt, theirs.best_step)
    pd.testing.assert_frame_equal(ours.outputs, theirs.outputs, check_like=True)
    histories = (result.history.drop(columns="seconds") for result in (ours, theirs))
    pd.testing.assert_frame_equal(*histories, rtol=1e-4)


@pytest.mark.parametrize("learner", ["sql", "search"])
def test_its_runs_open_and_go_on(released, program, tiny, learner):
    whole, drawn = program["learn"](learner, tiny("causal"), released / f"whole-{learner}")
    assert drawn == 0
    before = load_run(folder := released / f"partial-{learner}").samples_used
    result, drawn = program["learn"](learner, tiny("causal"), folder)
    assert 0 < drawn == whole.samples_used - before < whole.samples_used
    assert_same_numbers(result, whole)


def test_the_four_methods_and_both_learners_give_its_numbers(released, program, tmp_path):
    study = Study.open(released / "params/tiny.yaml", tmp_path, program["CHANGES"])
    assert len(study.grid()) == 10
    for run in study.grid():
        assert_same_numbers(study.train(run), load_run(released / "study" / str(run)))


def test_its_study_is_finished_and_is_not_scored_again(released, program):
    study = Study.open(released / "params/tiny.yaml", released / "study", program["CHANGES"])
    assert {study.status(run) for run in study.grid()} == {"finished"}
    scores = {path: path.stat().st_mtime_ns for path in study.folder.rglob("scores.parquet")}
    evaluate(study)
    assert {path: path.stat().st_mtime_ns for path in scores} == scores
    main(["report", str(study.folder)])
    assert "search-hvi" in (study.folder / "report.html").read_text(encoding="utf-8")


def test_its_notebooks_run(released, tiny, tmp_path):
    shared = {"profile": str(released / "params/tiny.yaml"), "out": str(tmp_path / "study")}
    shared["overrides"] = ["runs=[{method: mgda}]"]
    own = {"model": tiny("seq2seq"), "classifier": tiny("sentiment"), "max_samples": 300}
    with Kernel(released / "notebooks", directory=released) as kernel:
        kernel.execute("00_prepare", tmp_path, shared)
        kernel.execute("01_train", tmp_path, shared | {"method": "mgda"})
        finished = (marker := tmp_path / "study/style/sql-mgda/seed0/result.json").read_bytes()
        kernel.execute("01_train", tmp_path, shared | {"method": "mgda", "overwrite": "false"})
        assert marker.read_bytes() == finished
        kernel.execute("02_evaluate", tmp_path, shared | {"saved_only": "false"})
        for name in ("03_pairwise_plots", "04_prompt_tables"):
            kernel.execute(name, tmp_path, shared)
        kernel.execute("05_explore", tmp_path, {"out": shared["out"]})
        kernel.execute("06_your_own_task", tmp_path, own | {"out": str(tmp_path / "own")})
    assert (tmp_path / "study/report.html").exists()
    assert (tmp_path / "own/prompt.py").exists()
