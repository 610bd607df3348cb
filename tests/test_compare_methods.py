"""Notebook 07, on pools whose answers are known."""

import runpy
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT

from morl_lib import methods
from morl_lib.study import pool

NAMES = ["content", "style", "sentiment"]
LOPSIDED, BALANCED, POOR = [0.95, 0.95, 0.05], [0.55, 0.55, 0.55], [0.3, 0.3, 0.3]


@pytest.fixture(scope="module")
def notebook():
    rng = np.random.default_rng(0)
    means = np.array([LOPSIDED, BALANCED, POOR, POOR])[:, None]
    rewards = (means + rng.normal(0, 0.03, (24, 4, 8, 3))).clip(0, 1)
    planted = pool.Pool(pd.DataFrame({"prompt": list("abcd")}), NAMES, rewards)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "load_pool", lambda _: {"style": planted})
        return runpy.run_path(str(ROOT / "notebooks/07_compare_methods.py"))


def test_each_method_settles_on_the_prompt_that_it_should_want(notebook):
    chosen = {name: p[-1].argmax(1).tolist() for name, p in notebook["trained"]["style"].items()}
    assert chosen["average"] == [0] * 20
    assert chosen["product"] == chosen["hvi"] == [1] * 20
    assert notebook["judge"]("style", "product", "product", "hvi").gap.value == 0
    assert set(chosen["mgda"]) <= {0, 1}


def test_a_planted_claim_is_supported_and_one_about_a_missing_task_is_not(notebook):
    verdicts = [rule.judged_by(notebook["judge"]).verdict() for rule in notebook["RULES"]]
    assert notebook["judge"]("style", "average", "average", "product").result == "higher"
    assert notebook["judge"]("style", "product", "product", "average").gap.value == pytest.approx(
        1000 * (np.prod(BALANCED) - np.prod(LOPSIDED)), rel=0.1
    )
    assert verdicts[3] == "undecided"


def test_intervals_count_the_luck_of_the_inputs(notebook):
    """Two prompts are equally good, and differ on each input by chance."""
    _, unseen = notebook["splits"]("style")
    gaps = np.random.default_rng(0).normal(size=(400, 24))[:, unseen].mean(-1)
    intervals = [notebook["difference"](each, "style") for each in gaps]
    assert 0.92 < np.mean([each.low < 0 < each.high for each in intervals]) < 0.99


def test_saved_verdicts_last_until_the_pool_grows(notebook, tmp_path):
    assert pool.saved_verdicts(tmp_path) is None
    folder, first = shutil.copytree(ROOT / "tests/pool", tmp_path / "pool"), notebook["on_pool"][0]
    pool.save_verdicts(folder, pool.load_pool(folder), [first], "")
    assert pool.saved_verdicts(folder)["claims"][first.title]["answer"] == first.answer()
    shutil.copy(folder / "style/input-0000.parquet", folder / "style/input-0099.parquet")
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
