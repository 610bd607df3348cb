"""Laws that hold for any input. The examples are the same on every run."""

import tempfile

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from toys import INPUTS, echo, share_of

from morl_lib import SQL, Search, load_run, optimize
from morl_lib.methods import hvi, min_norm_weights

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")
pytestmark = pytest.mark.filterwarnings("ignore:max_samples", "ignore:Using the")

SHAPES = st.tuples(st.integers(2, 8), st.integers(1, 4))
POINTS = arrays(float, SHAPES, elements=st.integers(0, 8).map(lambda n: n / 8))  # with many ties
YOU = {"you": share_of("you")}


def volume(points):
    return hvi(torch.tensor(points)[None]).item()


@given(POINTS, st.randoms())
def test_hypervolume_never_falls_and_ignores_order(points, random):
    assert volume(points) >= volume(points[:-1]) - 1e-12
    order = random.sample(range(len(points)), len(points))
    assert volume(points[order]) == pytest.approx(volume(points))


@given(POINTS.filter(lambda points: points.shape[1] > 1))
def test_the_front_is_exactly_the_non_dominated_set(points):
    run = load_run(ROOT / "tests/format1/search")
    points = np.unique(points, axis=0)[::-1]  # the first is a best one, as in a run
    run.names = list("abcd")[: points.shape[1] - 1]
    table = pd.DataFrame(points[:, :-1], columns=run.names).reset_index(names="prompt")
    run.validated = table.assign(tokens=-points[:, -1], product=points.prod(1))
    beaten = [any((q >= p).all() and (q > p).any() for q in points) for p in points]
    assert sorted(run.front["prompt"]) == [i for i, lost in enumerate(beaten) if not lost]


@given(arrays(float, SHAPES, elements=st.integers(-1000, 1000).map(lambda n: n / 100)))
def test_the_mgda_direction_raises_no_loss_to_first_order(gradients):
    step = -min_norm_weights(torch.tensor(gradients)).numpy() @ gradients
    assert np.all(gradients @ step <= 1e-9)


@settings(max_examples=10)
@given(st.text())
@example('\x00 NA\r\n=1 "007" \ufeff$x$ ')
def test_any_text_survives_saving_resuming_and_loading(tiny, text):
    learner = Search(tokenizer=tiny("causal"), candidates=16, finalists=1, rounds=1)
    inputs = [f"{text}{row}{text}" for row in INPUTS]
    task = {"model": echo, "rewards": {f"a{text}": YOU["you"]}, "template": "<{prompt}{input}>"}
    with tempfile.TemporaryDirectory() as out:
        for budget in (72, 160):
            optimize(
                inputs,
                **task,
                learner=learner,
                starting_prompts=[text],
                max_samples=budget,
                out=out,
            )
        result = load_run(out)
    validated_start = result.history.query("step == 0")["prompt"].item()
    assert validated_start == result.params["starting_prompts"][0] == text
    assert set(result.outputs["input"]) <= set(inputs)
    outputs = result.outputs
    assert outputs["output"].tolist() == ("<" + outputs["prompt"] + outputs["input"] + ">").tolist()


def test_half_a_character_from_a_model_does_not_stop_a_run(tiny, tmp_path):
    learner = Search(tokenizer=tiny("causal"), shortlist=None, candidates=16)
    task = {"model": lambda texts: ["cut \ud83d"] * len(texts), "rewards": YOU}
    optimize(INPUTS, **task, learner=learner, max_samples=80, out=tmp_path)
    assert set(load_run(tmp_path).outputs["output"]) == {"cut ?"}


@settings(max_examples=10)
@given(st.booleans(), st.lists(st.integers(100, 500), min_size=1, max_size=3), st.integers(0, 2))
@pytest.mark.filterwarnings("ignore:The raised budget adds too few")
def test_samples_used_is_what_was_drawn_and_within_the_budget(tiny, search, budgets, starts):
    learner = SQL(policy=tiny("causal"), hidden_size=16, prompts=16, shortlist=None, replay=0)
    if search:
        learner = Search(tokenizer=tiny("causal"), candidates=16, rounds=2)
    drawn = []
    task = {"model": lambda texts: drawn.extend(texts) or texts, "rewards": YOU, "learner": learner}
    with tempfile.TemporaryDirectory() as out:
        for budget in sorted(budgets):
            prompts = ["a", "b"][:starts]
            result = optimize(INPUTS, **task, starting_prompts=prompts, max_samples=budget, out=out)
            assert result.samples_used == len(drawn) == len(result.outputs) <= budget
