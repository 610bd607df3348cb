"""What the library itself costs: memory, imports, and the search's regression."""

import pickle
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow
import pytest
from conftest import ROOT
from kills import assert_same
from scipy import sparse
from toys import INPUTS, echo, noisy

from morl_lib import SQL, load_run, optimize
from morl_lib.optimizer.search import effects
from morl_lib.runs import log, training
from morl_lib.runs.saving import outputs


@pytest.fixture
def learn(tiny, monkeypatch):
    """Short runs are treated as long ones are."""
    monkeypatch.setattr(log, "UNSAVED_BYTES", 100_000)
    monkeypatch.setattr(outputs, "GROUP_BYTES", 100_000)
    monkeypatch.setattr(outputs, "SMALL_BYTES", 0)
    learner = SQL(
        policy=tiny("causal"), hidden_size=8, prompts=4, samples=16, replay=0, shortlist=None
    )

    def run(max_samples=640, **changes):
        inputs, scorers = [text * 50 for text in INPUTS], {"noisy": noisy}
        return optimize(
            inputs, model=echo, rewards=scorers, learner=learner, max_samples=max_samples, **changes
        )

    return run


def test_a_saved_run_holds_no_more_as_its_budget_grows(learn, tmp_path):
    held, before = [], pyarrow.total_allocated_bytes()

    def note(*_):
        held.append(pyarrow.total_allocated_bytes() - before)

    result = learn(6400, out=tmp_path, callback=note)
    opened = load_run(tmp_path)
    note()
    assert max(held) < result.outputs.memory_usage(deep=True).sum() / 5
    assert len(opened.outputs) == result.samples_used


def test_outputs_outlast_their_folder_and_can_be_pickled(learn, tmp_path):
    alone, saved = learn(), learn(out=tmp_path / "run")
    opened = [load_run(tmp_path / "run") for _ in range(2)]
    learn(out=tmp_path / "run", seed=1, overwrite=True)
    shutil.rmtree(tmp_path / "run")
    assert saved.outputs.equals(alone.outputs)
    assert_same(opened[0], alone)
    assert_same(pickle.loads(pickle.dumps(opened[1])), alone)


def test_a_run_that_loses_its_saved_outputs_still_gives_its_prompt(learn, tmp_path):
    def remove(history):
        if len(history) == 6:
            shutil.rmtree(tmp_path / "resume")

    with pytest.raises(ValueError, match="is missing") as caught:
        learn(out=tmp_path, callback=remove, checkpoint_seconds=0)
    kept, alone = caught.value.result, learn()
    assert kept.best_prompt == alone.best_prompt
    assert 0 < len(kept.outputs) < len(alone.outputs)


def test_an_interrupt_on_a_full_disk_keeps_the_work(learn, tmp_path, monkeypatch):
    def full(*_):
        raise OSError("full")

    def interrupt(history):
        monkeypatch.setattr(training, "write_json", full)
        raise KeyboardInterrupt

    with pytest.raises(OSError, match="full") as caught:
        learn(out=tmp_path, callback=interrupt)
    assert len(caught.value.result.outputs) == 64


def test_some_outputs_are_read_as_they_stand_among_all(learn, tmp_path):
    alone, saved = learn(), learn(out=tmp_path)
    expected = alone.outputs.query("split == 'train' and step in (2, 7)").reset_index(drop=True)
    assert len(expected) == 2 * 64
    for result in (alone, saved):
        pd.testing.assert_frame_equal(result.outputs_where(split="train", step=[2, 7]), expected)
        assert result.outputs_where(step=np.int64(99)).empty
        assert "output" not in result.outputs_where(step=2, texts=False)


def test_one_draw_stands_for_those_like_it_with_no_change_to_the_fit(monkeypatch):
    rng = np.random.default_rng(0)
    uses = sparse.csr_array(rng.integers(2, size=(12, 5)).astype(float))
    token_set = SimpleNamespace(
        uses=lambda prompts: uses[list(prompts)], likeness=lambda: np.eye(5)
    )
    fields = [rng.choice(12, size, replace=False) for size in (8, 4, 2, 8)]
    rows = [(p, row, rung) for rung, field in enumerate(fields) for p in field for row in range(7)]
    trials, targets = pd.DataFrame(rows, columns=["prompt", "row", "noise"]), rng.random((154, 2))
    exact = effects.Effects(trials, token_set).fit(targets)
    monkeypatch.setattr(effects, "MANY", 0)
    short = effects.Effects(trials, token_set)
    assert len(short.typical) == 2 * (8 + 4 + 2 + 8)
    for ours, theirs in zip(short.fit(targets), exact, strict=True):
        assert np.asarray(ours) == pytest.approx(np.asarray(theirs), abs=1e-9)


@pytest.mark.parametrize(
    ("arguments", "said", "slow"),
    [
        (["--help"], "usage: morl", ["torch", "pandas"]),
        (
            ["study", "quick", "--set", "sql.replai=0"],
            "replai",
            ["transformers", "datasets", "papermill", "scipy.sparse", "scipy.stats", "matplotlib"],
        ),
    ],
)
def test_help_and_errors_come_before_slow_imports(arguments, said, slow):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-c",
        "from morl_lib.study.cli import main; main()",
    ]
    done = subprocess.run([*command, *arguments], cwd=ROOT, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert said in done.stdout + done.stderr
    assert "morl_lib.study.cli" in imported
    # A package that `import_module` loads has no line of its own, but its parts do.
    assert [name for name in imported if f"{name}.".startswith(tuple(f"{s}." for s in slow))] == []
