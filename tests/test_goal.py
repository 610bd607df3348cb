"""Weights, floors and starting prompts, for both learners."""

import pytest
import torch
from toys import INPUTS, echo, has, share_of

from morl_lib import SQL, Search, Shortlist, load_run, optimize, score, tchebycheff
from morl_lib.methods import weighted_tchebycheff
from morl_lib.runs.goal import Goal
from morl_lib.runs.sql_learner import LagrangeMultipliers

RIVALS = {"you": share_of("you"), "the": share_of("the")}


@pytest.fixture(params=["sql", "search"])
def learn(request, tiny):
    shortlist = Shortlist(common=4)
    learner = {
        "sql": SQL(policy=tiny("causal"), hidden_size=64, samples=1, learning_rate=0.003),
        "search": Search(tokenizer=tiny("causal"), shortlist=shortlist, rounds=8),
    }[request.param]

    def run(**changes):
        options = {"model": echo, "rewards": RIVALS, "learner": learner, "max_samples": 3000}
        return optimize(INPUTS, **options | changes)

    return run


def test_tchebycheff_known_value():
    # The weighted gaps are (0.4, 0.4) and (0, 0.5).
    rewards = torch.tensor([[[0.6, 0.2], [1.0, 0.0]]])
    expected = 1 - (0.4 + 0.95 * 0.5 + 0.05 * 0.25) / 2
    assert weighted_tchebycheff(rewards, torch.tensor([6, 3])).item() == pytest.approx(expected)


@pytest.mark.parametrize(("weights", "word"), [({"the": 1, "you": 4}, "you"), ([1, 4], "the")])
def test_weights_steer_the_prompt(learn, weights, word):
    assert learn(method=tchebycheff(weights)).best_prompt.split().count(word) >= 4


def test_a_floor_holds_against_the_method(learn):
    """Each "the" costs the average something, and the floor takes two."""
    half = {"the": lambda *texts: [value / 2 for value in share_of("the")(*texts)]}
    options = {"rewards": RIVALS | half, "method": "average"}
    assert learn(**options).best_prompt.split().count("the") == 0
    result = learn(**options, floors={"the": 0.2})
    assert result.floors_met
    assert result.best_prompt.split().count("the") >= 2


def test_floors_that_nothing_meets_are_reported(learn, tmp_path):
    with pytest.warns(UserWarning, match="No prompt met the floors"):
        result = learn(floors={"you": 1, "the": 1}, starting_prompts="you", out=tmp_path)
    assert (result.floors_met, load_run(tmp_path).floors_met) == (False, False)
    assert set(result.best_prompt.split()) <= {"you", "the"}
    assert len(result.best_prompt.split()) == 5


def test_a_price_is_on_the_mean_and_not_on_each_input():
    """One prompt earns 1 and then 0, and the other 0.35 twice. Only the first meets the floor."""
    prices = LagrangeMultipliers(Goal(["a", "b"], "product", "product", {"a": 0.45}), best_of=1)
    inputs = torch.tensor([[[[a, 0]], [[0.35, 0]]] for a in (1, 0)], dtype=torch.float64)
    for rewards in inputs:
        prices.adjust(rewards)
    uneven, steady = sum(map(prices.reward, inputs))
    assert uneven > steady > 0


def test_a_starting_prompt_wins_a_tie(learn):
    flat = {"flat": has(otherwise=0.5)}
    result = learn(rewards=flat, starting_prompts=["Thank you", "No"], max_samples=400)
    assert result.best_prompt == "Thank you"


def test_a_starting_prompt_is_validated_and_kept_if_nothing_beats_it(learn, tmp_path):
    secret, seen = " =Open, $esame; and more than five tokens\n", []

    def knows(outputs, inputs, references):
        return [float(secret.strip() in text) for text in outputs]

    def model(texts):
        seen.extend(texts)
        return texts

    starts = ["", secret]
    task = {"model": model, "rewards": {"knows": knows}, "max_samples": 400}
    learn(**task, starting_prompts=starts, out=tmp_path)
    result = load_run(tmp_path)
    assert result.history.query("step == 0")["prompt"].tolist() == starts
    assert (result.best_prompt, result.best_step) == (secret, 0)
    assert result.prompt_for(["a"]) == [secret]
    assert result.front["prompt"].tolist() == [secret, ""]  # which is the cheapest
    assert result.samples_used == len(seen) <= 400
    with pytest.raises(ValueError, match="no policy"):
        result.policy()


def test_a_poor_starting_prompt_is_beaten(learn):
    task = {"model": echo, "rewards": {"you": share_of("you")}}
    result = learn(**task, starting_prompts="you you", max_samples=1000)
    learned, start = score([result.best_prompt, "you you"], INPUTS, **task)["you"]
    assert learned > start


def test_a_starting_prompt_serves_in_place_of_a_conditioned_policy(tiny):
    learner = SQL(policy=tiny("causal"), hidden_size=16, prompts=4, samples=1, conditioned=True)
    options = {"model": echo, "rewards": {"a": has("xyzzy")}, "learner": learner}
    result = optimize(INPUTS, **options, starting_prompts=["xyzzy"], max_samples=64)
    assert result.prompt_for(["a", "b"]) == ["xyzzy", "xyzzy"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"floors": {"yuo": 0.4}}, "Unknown reward in floors 'yuo'.*you, the"),
        ({"floors": {"you": 40}}, r"floor of 'you' must be in \[0, 1\], not 40"),
        ({"floors": {"you": float("nan")}}, "not nan"),
        ({"floors": [0.4, 0.4]}, "must map rewards' names"),
        ({"method": tchebycheff([1, 2, 3])}, "a weight for each of"),
        ({"method": tchebycheff({"you": 1})}, "a weight for each of"),
        ({"method": tchebycheff({"you": 1, "thee": 1})}, "Did you mean 'the'"),
        ({"starting_prompts": ["a", None]}, "`starting_prompts` must be strings"),
        ({"starting_prompts": list(map(str, range(4000)))}, "too small|do not fit"),
    ],
)
def test_bad_goals_stop_before_any_output_is_drawn(learn, changes, message):
    with pytest.raises(ValueError, match=message):
        learn(model=lambda texts: pytest.fail("An output was drawn."), **changes)


@pytest.mark.parametrize("weights", [[0, 0], [1, -1], {"a": float("inf")}])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weight"):
        tchebycheff(weights)
