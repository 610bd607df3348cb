"""What the released versions saved and handed out, against today's library."""

import io
import os
import runpy
import shutil
import subprocess
import sys
import tarfile
from contextlib import nullcontext

import pandas as pd
import pytest
from conftest import ROOT, full

from morl_lib import load_run
from morl_lib.study.cli import main
from morl_lib.study.evaluation import evaluate
from morl_lib.study.kernel import Kernel
from morl_lib.study.study import Study

FORMATS = {"d50ee6f": 1, "dbeac01": 1, "d5b8fab": 2}

# Both versions run this.
PROGRAM = """
import functools, sys, zlib
import morl_lib, openpyxl
from morl_lib import SQL, Search, Shortlist, optimize
from morl_lib.study.evaluation import evaluate
from morl_lib.study.study import Study

CHANGES = ["runs=[{method: average}, {method: hvi}, {method: mgda}]"]
CHANGES += ["tasks.translation.model.max_new_tokens=8"]
NAMES = ["sql", "search", "spellings"] + ["function", "compose"] * hasattr(morl_lib, "Compose")

def noisy(outputs, inputs, references, salt):
    return [zlib.crc32((salt + text).encode()) / 2**32 for text in outputs]

def mine(trials):
    while trials.left >= 12:
        word = trials.remember(lambda: f"w{trials.left}")
        trials.score([word, f"{trials.rng.integers(99)}"], 3, samples=2)
    return [word, "other"]

def learn(name, policy, out, stop_at=None):
    calls = []
    def model(texts):
        calls.append(len(texts))
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return texts
    model.stands_for = "an echo"
    shortlist = Shortlist(words=200, growth=0)
    learner = SQL(policy=policy, hidden_size=16, prompts=8, shortlist=shortlist)
    if name == "search":
        learner = Search(tokenizer=policy, candidates=16, shortlist=shortlist)
    learner = {"function": mine, "compose": "compose"}.get(name, learner)
    task = {"model": model, "rewards": {s: functools.partial(noisy, salt=s) for s in "ab"}}
    inputs = [f"input {i}" for i in range(12)]
    if name == "spellings":  # which today fall on one side of the split
        inputs += [text.upper() for text in inputs]
    options = {"learner": learner, "starting_prompts": ["mine"], "max_samples": 300}
    return optimize(inputs, **task, **options, out=out), sum(calls[: stop_at and stop_at - 1])

def learn_on_workbook(out, stop_at=None, **options):
    calls = []
    def model(texts):
        calls.append(len(texts))
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return texts
    model.stands_for = "an echo"
    def by_reference(outputs, inputs, references):
        return noisy([a + b for a, b in zip(outputs, references)], None, None, "")
    task = {"model": model, "rewards": {"a": by_reference}, "learner": mine, "max_samples": 300}
    return optimize("book.xlsx", **task, out=out, **options), sum(calls)

def save_workbook(first):
    book = openpyxl.Workbook()
    book.active.append(["input", "reference"])
    for row in range(2, 14):
        book.active.cell(row, 1, f"input {row}")
        book.active.cell(row, 2, first if row == 2 else row / 100).number_format = "0%"
    book.save("book.xlsx")

if __name__ == "__main__":
    if hasattr(morl_lib, "Compose"):
        save_workbook(0.5)
        learn_on_workbook("whole-workbook")
        learn_on_workbook("partial-workbook", stop_at=5)
    for name in NAMES:
        learn(name, sys.argv[1], f"whole-{name}")
        learn(name, sys.argv[1], f"partial-{name}", stop_at=5)
    study = Study.open("params/tiny.yaml", "study", CHANGES)
    for run in study.grid():
        study.train(run)
    evaluate(study)
"""


@pytest.fixture(scope="module", params=["d5b8fab", "dbeac01", *full("d50ee6f")])
def released(request, tiny, tmp_path_factory):
    """A released project, with what `PROGRAM` saved under its library."""
    command = ["git", "archive", request.param, "morl_lib", "notebooks", "params"]
    archive = shutil.which("git") and subprocess.run(command, cwd=ROOT, capture_output=True).stdout
    if not archive:
        pytest.skip(f"needs the commit {request.param} of the git history")
    folder = tmp_path_factory.mktemp(request.param)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    (folder / "outputs").mkdir()
    (folder / "outputs/tiny-models").symlink_to(tiny(""))
    (folder / "program.py").write_text(PROGRAM)
    command = [sys.executable, "program.py", tiny("causal")]
    done = subprocess.run(command, cwd=folder, env=os.environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert load_run(folder / "whole-sql").params["format_version"] == FORMATS[request.param]
    shutil.rmtree(folder / "morl_lib")
    return folder


@pytest.fixture(scope="module")
def program(released):
    return runpy.run_path(str(released / "program.py"))


def assert_same_numbers(ours, theirs):
    assert (ours.best_prompt, ours.best_step) == (theirs.best_prompt, theirs.best_step)
    pd.testing.assert_frame_equal(ours.outputs, theirs.outputs, check_like=True)
    columns = theirs.history.columns.drop("seconds")
    histories = (result.history[columns] for result in (ours, theirs))
    pd.testing.assert_frame_equal(*histories, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:Interrupted", "ignore:Using the run")
@pytest.mark.parametrize("name", ["sql", "function", "search", "compose", "spellings"])
def test_its_runs_open_and_go_on(released, program, tiny, name):
    if not (released / f"whole-{name}").exists():
        pytest.skip("this version had no such learner")
    is_format_1 = load_run(released / f"whole-{name}").params["format_version"] == 1
    with pytest.warns(UserWarning, match="by name alone") if is_format_1 else nullcontext():
        whole, drawn = program["learn"](name, tiny("causal"), released / f"whole-{name}")
    assert drawn == 0
    assert whole.choose() == whole.best_prompt
    assert whole.front["tokens"].gt(0).all()

    folder = released / f"partial-{name}"
    before = load_run(folder)
    result, drawn = program["learn"](name, tiny("causal"), folder, stop_at=3)
    result, more = program["learn"](name, tiny("causal"), folder)
    assert 0 < drawn + more == result.samples_used - before.samples_used
    if name in ("sql", "function") or not is_format_1:
        assert_same_numbers(result, whole)
        return
    # It cannot be replayed, so it keeps its outputs and goes on from its best prompts.
    kept = result.outputs[: len(before.outputs)]
    pd.testing.assert_frame_equal(kept, before.outputs, check_like=True)
    assert (result.stop_reason, 260 < result.samples_used <= 300) == ("max_samples", True)
    later = result.outputs[len(kept) :].query("split == 'validation'")
    assert {before.best_prompt, result.best_prompt} <= set(later["prompt"])
    assert program["learn"](name, tiny("causal"), folder)[1] == 0


@pytest.mark.filterwarnings("ignore:Using the run")
def test_its_runs_on_a_workbook_keep_their_rows(released, program, monkeypatch):
    if not (released / "book.xlsx").exists():
        pytest.skip("this version had no such learner")
    monkeypatch.chdir(released)
    learn = program["learn_on_workbook"]
    whole, drawn = learn("whole-workbook")
    assert drawn == 0
    assert_same_numbers(learn("partial-workbook")[0], whole)
    assert learn("partial-workbook")[1] == 0
    anew, _ = learn("partial-workbook", overwrite=True)
    assert anew.params["data"] != whole.params["data"]
    program["save_workbook"](0.6)
    with pytest.raises(FileExistsError, match="data"):
        learn("whole-workbook")


def test_the_papers_learner_gives_its_numbers(released, program, tmp_path):
    study = Study.open(released / "params/tiny.yaml", tmp_path, program["CHANGES"])
    assert len(study.grid()) == 6
    for run in study.grid():
        assert_same_numbers(study.train(run), load_run(released / "study" / str(run)))


def test_its_study_is_finished_and_is_not_scored_again(released, program):
    study = Study.open(released / "params/tiny.yaml", released / "study", program["CHANGES"])
    assert {study.status(run) for run in study.grid()} == {"finished"}
    files = [path for path in study.folder.rglob("scores.parquet") if "untrained" not in str(path)]
    if released.name.startswith("d50ee6f"):  # its stand-in is trained again, under another name
        files = [path for path in files if "translation" in path.parts]
    scores = {path: path.stat().st_mtime_ns for path in files}
    evaluate(study)
    assert {path: path.stat().st_mtime_ns for path in scores} == scores
    main(["report", str(study.folder)])
    assert "mgda" in (study.folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.full
@pytest.mark.parametrize("released", ["d5b8fab"], indirect=True)
def test_its_notebooks_run(released, tiny, tmp_path):
    """Its notebooks 02 to 04 must be upgraded. The others run as they are."""
    shared = {"profile": str(released / "params/tiny.yaml"), "out": str(tmp_path / "study")}
    shared["overrides"] = ["runs=[{method: mgda}]"]
    own = {"model": tiny("seq2seq"), "classifier": tiny("sentiment"), "max_samples": 300}
    main(["init", "--upgrade", str(released)])
    with Kernel(released / "notebooks", directory=released) as kernel:
        kernel.execute("00_prepare", tmp_path, shared)
        kernel.execute("01_train", tmp_path, shared | {"method": "mgda"})
        kernel.execute("02_evaluate", tmp_path, shared | {"saved_only": "false"})
        for name in ("03_pairwise_plots", "04_prompt_tables"):
            kernel.execute(name, tmp_path, shared)
        kernel.execute("05_explore", tmp_path, {"out": shared["out"]})
        kernel.execute("06_your_own_task", tmp_path, own | {"out": str(tmp_path / "own")})
        pool = {"pool": str(ROOT / "tests/pool"), "seeds": 3, "steps": 50}
        kernel.execute("07_compare_methods", tmp_path, pool)
        kernel.execute("08_classification", tmp_path, {"max_samples": 120})
    assert (tmp_path / "study/report.html").exists()
    assert (tmp_path / "own/prompt.py").exists()


def test_its_project_is_told_to_upgrade_and_loses_nothing_by_that(released, tmp_path):
    for part in ("notebooks", "params"):
        shutil.copytree(released / part, tmp_path / part)
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*.*")}
    with pytest.raises(SystemExit, match=r"02_evaluate\.ipynb is from.*morl init --upgrade"):
        main(["study", str(tmp_path / "params/quick.yaml")])
    assert not (tmp_path / "outputs").exists()

    main(["init", "--upgrade", str(tmp_path)])
    for path, content in before.items():
        if path.name.startswith(("02", "03", "04")):
            assert path.read_bytes() == (ROOT / "notebooks" / path.name).read_bytes()
            path = path.parent / "backup-1" / path.name
        assert path.read_bytes() == content
