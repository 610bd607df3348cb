import json

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset
from toys import INPUTS, echo, has, share_of

from morl_lib import SQL, HFModel, load_run, optimize, rewards, score
from morl_lib.data import as_table
from morl_lib.runs.rows import split

AWKWARD = [" =1+1", "NA", "007", "$x_1$ <b>{input}</b> \\1", "two\nlines\r\n", "ð\ufffd🙂", ""]


@pytest.fixture
def learn(tiny):
    """`optimize` on a tiny policy, in a fraction of a second."""

    def run(data=INPUTS, **changes):
        learner = SQL(policy=tiny("causal"), hidden_size=16, prompts=4, samples=2)
        options = {"model": echo, "rewards": {"you": share_of("you")}, "max_samples": 64}
        return optimize(data, **options | {"learner": learner} | changes)

    return run


def test_score_has_a_row_for_each_prompt_in_order():
    pair = {"a": has("a", otherwise=0.2), "b": has("b", otherwise=0.5)}
    table = score(["b", "", "a b", "b"], ["x", "a"], model=echo, rewards=pair, samples=3)
    expected = {
        "prompt": ["b", "", "a b", "b"],
        "a": [0.6, 0.6, 1, 0.6],
        "b": [1, 0.5, 1, 1],
        "product": [0.6, 0.3, 1, 0.6],
        "average": [0.8, 0.55, 1, 0.8],
    }
    pd.testing.assert_frame_equal(table, pd.DataFrame(expected))


def test_score_is_fixed_by_its_seed(tiny):
    def run(seed):
        content = rewards.bertscore(tiny("encoder"), layer=1, baseline=0)
        return score(["you"], INPUTS, model=tiny("seq2seq"), rewards={"c": content}, seed=seed)

    assert run(0).equals(run(0))
    assert not run(0).equals(run(1))


def test_texts_reach_the_model_unchanged():
    seen = []
    options = {"model": lambda t: seen.extend(t) or t, "rewards": {"a": has("a")}, "samples": 1}
    score(AWKWARD, ["{prompt}"], template="{x}{prompt}|{input}", **options)
    assert seen == [f"{{x}}{prompt}|{{prompt}}" for prompt in AWKWARD]


@pytest.mark.parametrize("container", [dict, pd.DataFrame, Dataset.from_dict])
def test_references_reach_the_rewards(container):
    data = container({"input": ["a b", "c d"], "reference": ["a b", "c x"]})
    table = score([""], data, model=echo, rewards={"BLEU": rewards.bleu()})
    assert table["BLEU"].item() == pytest.approx(0.75)


def test_validation_inputs_are_not_trained_on():
    train, validation = split(as_table(INPUTS * 2))
    assert len(validation) == 3
    assert set(train["input"]) == set(INPUTS) - set(validation["input"])


@pytest.mark.parametrize("budget", [16, 17, 50, 203])
def test_every_output_is_counted_and_the_budget_holds(learn, budget):
    drawn = []
    result = learn(model=lambda texts: drawn.extend(texts) or texts, max_samples=budget)
    assert budget - 8 < result.samples_used == len(drawn) == len(result.outputs) <= budget
    assert 0 < (result.outputs["split"] == "validation").sum() <= budget / 4
    assert result.stop_reason == "max_samples"


def test_the_checkpoint_with_the_best_validation_score_is_kept(learn):
    calls = iter(range(1000))

    def fading(outputs, inputs, references):
        return np.linspace(0, 1 / (1 + next(calls)), len(outputs))

    result = learn(rewards={"fading": fading}, max_samples=200)
    checks = result.history.query("split == 'validation'")
    assert len(checks) == 5
    assert result.best_step == checks["step"].min()
    assert result.policy().greedy(["any"]) == [result.best_prompt] == [checks["prompt"].iloc[0]]


def test_a_run_comes_back_from_its_folder(learn, tmp_path):
    result = learn(AWKWARD[:-1] + INPUTS, out=tmp_path, max_samples=400)
    loaded = load_run(tmp_path)
    assert set(AWKWARD[:-1]) <= set(loaded.outputs["input"])
    assert (loaded.best_prompt, loaded.params) == (result.best_prompt, result.params)
    pd.testing.assert_frame_equal(loaded.outputs, result.outputs, check_like=True)
    pd.testing.assert_frame_equal(loaded.history, result.history)
    assert loaded.provenance["models"]["policy"]["precision"] == "float32"

    for name in ("texts.parquet", "checkpoint.safetensors"):
        (tmp_path / name).unlink()
    bare = load_run(tmp_path)
    assert bare.prompt_for(["a", "b"]) == [result.best_prompt] * 2
    pd.testing.assert_frame_equal(bare.front, result.front)


def test_a_seed_fixes_a_run(learn, tiny):
    first, again, other = (learn(model=tiny("causal"), seed=seed) for seed in (0, 0, 1))
    assert first.outputs.equals(again.outputs)
    assert not first.outputs.equals(other.outputs)


def test_a_finished_run_is_returned_and_never_overwritten(learn, tmp_path):
    first = learn(out=tmp_path)
    assert learn(out=tmp_path).seconds == first.seconds
    with pytest.raises(FileExistsError, match="method: saved 'product', now 'hvi'"):
        learn(out=tmp_path, method="hvi")
    assert load_run(tmp_path).seconds == first.seconds


def test_a_folder_with_other_files_is_refused(learn, tmp_path):
    (tmp_path / "history.parquet").write_text("mine")
    with pytest.raises(FileExistsError, match=r"history\.parquet and no run"):
        learn(out=tmp_path)
    assert (tmp_path / "history.parquet").read_text() == "mine"


def test_an_unfinished_or_newer_run_is_refused(learn, tmp_path):
    with pytest.raises(FileNotFoundError, match="no finished run"):
        load_run(tmp_path)
    (tmp_path / "result.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match="format 99"):
        load_run(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "prodcut"}, "Did you mean 'product'.*average, product, hvi, mgda"),
        ({"learner": "ppo"}, "Unknown learner 'ppo'.*sql"),
        ({"max_samples": 11}, "too small for one step.*at least 16"),
        ({"max_samples": "many"}, "max_samples must be a whole number"),
        ({"template": "{input}"}, "has no {prompt}"),
        ({"stop": "."}, "Unknown stop.*sentence"),
        ({"rewards": {}}, "at least one"),
        ({"rewards": {"product": len}}, "cannot be named 'product'"),
        ({"rewards": {"b": rewards.bleu()}}, "'b' needs a `reference` column"),
        ({"data": INPUTS[:7]}, "8 distinct inputs, not 7"),
        ({"data": [*INPUTS, b"a"]}, "row 12 is b'a', not text"),
        ({"data": {"text": INPUTS}}, r"no column 'input'.*\['text'\]"),
    ],
)
def test_bad_arguments_stop_before_any_output_is_drawn(learn, changes, message):
    with pytest.raises(ValueError, match=message):
        learn(model=lambda texts: pytest.fail("An output was drawn."), **changes)


def test_a_missing_model_is_named(learn, tmp_path):
    with pytest.raises(OSError, match=r"Cannot load the model '.*absent'"):
        learn(model=tmp_path / "absent", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_misspelt_options_name_the_right_ones():
    with pytest.raises(ValueError, match="Did you mean 'replay'"):
        SQL(replays=3)
    with pytest.raises(ValueError, match="Did you mean 'top_k'"):
        HFModel("any", topk=3)


@pytest.mark.parametrize("value", [float("nan"), None, 1.5, -0.1])
def test_a_bad_reward_is_named_with_its_output(value):
    bad = {"mine": lambda outputs, *_: [value if "b" in text else 0.5 for text in outputs]}
    with pytest.raises(ValueError, match=f"'mine' returned {value}.*'p b'"):
        score(["p"], ["a", "b"], model=echo, rewards=bad)


def test_wrong_counts_are_named():
    with pytest.raises(ValueError, match=r"'mine' must return one number for each of 16"):
        score(["p"], ["a"], model=echo, rewards={"mine": lambda *_: [0.5]}, samples=16)
    with pytest.raises(ValueError, match="returned 1 outputs for 16 texts"):
        score(["p"], ["a"], model=lambda texts: ["one"], rewards={"a": has("a")}, samples=16)


@pytest.mark.parametrize("method", ["average", "product", "hvi", "mgda"])
def test_blank_outputs_are_scored_and_the_weights_stay_finite(learn, tiny, method):
    three = {
        "content": rewards.bertscore(tiny("encoder"), layer=1, baseline=0.3),
        "BLEU": rewards.bleu(),
        "positive": rewards.classifier(tiny("sentiment"), label="positive"),
    }
    data = {"input": INPUTS, "reference": INPUTS}
    result = learn(data, model=lambda texts: [""] * len(texts), rewards=three, method=method)
    assert not result.outputs[["content", "BLEU"]].any(axis=None)
    assert result.outputs["positive"].gt(0).all()
    assert all(weight.isfinite().all() for weight in result.checkpoint.values())
