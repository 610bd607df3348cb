"""Notebook 07 and the confirmation, on pools whose answers are known."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT, run_script

from morl_lib import methods
from morl_lib.runs.saving.storage import read_table, write_table
from morl_lib.study import Study, confirmation, evaluate, pool

NAMES = ["content", "style", "sentiment"]
# On style the methods want different prompts. On translation one prompt is best for all.
MEANS = {
    "style": {"lopsided": [0.95, 0.95, 0.05], "even": [0.55] * 3, "poor": [0.3] * 3},
    "translation": {"good": [0.6] * 3, "poor": [0.3] * 3},
}
SEEDS = 12


def planted(task, inputs, rng):
    rows = [
        (row, prompt, *rng.normal(means, 0.03).clip(0, 1))
        for row in inputs
        for prompt, means in MEANS[task].items()
        for _ in range(4)
    ]
    scores = pd.DataFrame(rows, columns=["row", "prompt", *NAMES])
    scores.attrs = {"sources": dict.fromkeys(MEANS[task], "mixture")}
    return scores


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    rng = np.random.default_rng(0)
    for task in MEANS:
        write_table(folder / f"pool/{task}.parquet", planted(task, range(24), rng))
        write_table(folder / f"confirmation/{task}.parquet", planted(task, range(24, 99), rng))
    parameters = {"pool": str(folder / "pool"), "seeds": SEEDS, "steps": 500, "save": True}
    return run_script("07_compare_methods", **parameters)


def test_each_method_settles_on_the_prompt_that_it_should_want(notebook):
    choices = read_table(notebook["folder"].parent / "confirmation/choices.parquet")
    chosen = choices.query("task == 'style'").groupby("method")["prompt"].agg(set)
    assert chosen["average"] == {"lopsided"}
    assert chosen["product"] == chosen["hvi"] == {"even"}
    assert "poor" not in chosen["mgda"]


def test_a_planted_claim_is_supported_on_the_task_where_it_holds(notebook):
    saved = json.loads((notebook["folder"].parent / "confirmation/verdicts.json").read_bytes())
    verdicts = {row["the paper's claim"][0]: row for row in saved["table"]}
    assert verdicts["4"]["on style"] == "supported"
    assert verdicts["4"]["on translation"] == verdicts["1"]["on translation"] == "a tie"
    assert verdicts["2"]["on translation"] == ""
    assert "On the translation task, no method chooses" in saved["headline"]
    gap = (
        notebook["judged_fresh"][notebook["RULES"][3].title, "style", "all prompts"]
        .comparisons[0]
        .gap
    )
    assert gap.low < 1000 * (0.55**3 - 0.95 * 0.95 * 0.05) < gap.high


def test_the_opposite_claim_is_contradicted_and_a_wide_interval_is_undecided(notebook):
    rule = notebook["RULES"][0]._replace(comparisons=[("style", "product", "average", "product")])
    claim = notebook["on_fresh"](rule, "style", "all prompts")
    assert notebook["verdict"](claim) == "contradicted"
    [each] = claim.comparisons
    claim.comparisons[0] = each._replace(gap=notebook["t_interval"](0, 3, 99))
    assert notebook["verdict"](claim) == "undecided"


def test_intervals_on_the_pool_count_the_luck_of_the_inputs(notebook):
    """Two prompts are equally good, and differ on each input by chance."""
    unseen = (notebook["resamples"]("style") == 0).numpy()
    gaps = np.random.default_rng(0).normal(size=(400, 24)) @ unseen.T / unseen.sum(1)
    intervals = [notebook["difference"](each, "style") for each in gaps]
    assert 0.92 < np.mean([each.low < 0 < each.high for each in intervals]) < 0.99


def test_saved_verdicts_last_until_the_pool_grows(notebook, tmp_path):
    assert pool.saved_verdicts(tmp_path) is None
    folder = shutil.copytree(ROOT / "tests/pool", tmp_path / "pool")
    first = notebook["pool_claims"][0]
    pool.save_verdicts(folder, pool.load_pool(folder), [first], "")
    assert pool.saved_verdicts(folder)["claims"][first.title]["answer"] == first.answer()
    more = read_table(folder / "style/input-0000.parquet").assign(row=999)
    write_table(folder / "style/input-0099.parquet", more)
    assert pool.saved_verdicts(folder) is None


@pytest.mark.parametrize("source", ["published", "published: hvi"])
def test_a_source_is_left_out_of_the_pools_that_have_it(notebook, source):
    prompts = pd.DataFrame({"prompt": list("abc"), "source": ["mixture", "published: hvi", "mine"]})
    whole = pool.Pool(prompts, ["r"], np.arange(3).reshape(1, 3, 1, 1))
    pools = {"with": whole, "lacking": whole._replace(prompts=prompts.assign(source="mine"))}
    rest = dict(notebook["leave_out"](source, pools))
    assert rest["with"].prompts["prompt"].to_dict() == {0: "a", 1: "c"}
    assert rest["with"].rewards.flatten().tolist() == [0, 2]
    assert rest["lacking"].rewards.flatten().tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="Did you mean 'published'"):
        dict(notebook["leave_out"]("publishd", pools))


def test_rounding_does_not_steer_a_policy(notebook):
    """Adding 1 changes a method's values only in their last bits, as another processor does.

    Adam magnifies that by its rate over its epsilon: to 1e-8 in float64, and 1e-3 in float32.
    """
    shifted = notebook["train"](lambda r: methods.product(r) + 1, "style")
    torch.testing.assert_close(shifted, notebook["trained"]["style"]["product"], rtol=0, atol=1e-6)


def test_the_confirmation_scores_the_inputs_outside_the_pool_and_goes_on(
    tiny, tmp_path, monkeypatch
):
    study = Study.open("tiny", tmp_path, ["runs=[{method: product, tasks: [translation]}]"])
    study.train(study.grid()[0])
    evaluate(study)
    pool.build_pool(study, "translation", prompts=2, inputs=3, samples=1)
    choices = pd.DataFrame({"task": "translation", "prompt": ["often"] * 3 + ["once"]})
    confirmation.save_choices(tmp_path, choices)
    test = set(study.splits("translation")["test"]["row"])
    outside = test - set(read_table(tmp_path / "pool/translation.parquet")["row"])
    whole = read_table(path := confirmation.confirm(study, "translation", 4 * len(outside)))
    assert set(whole["row"]) == outside < test
    assert (whole["prompt"].value_counts() / len(outside)).to_dict() == {"often": 3, "once": 1}

    write_table(path, whole[: 4 * confirmation.INPUTS_AT_A_TIME // 2])
    resumed = read_table(confirmation.confirm(study, "translation", 4 * len(outside)))
    pd.testing.assert_frame_equal(resumed, whole, atol=1e-5)
    with pytest.raises(FileExistsError, match="begun with other settings"):
        confirmation.confirm(study, "translation", 8 * len(outside))
