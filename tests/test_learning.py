"""Tasks whose best prompt is known, solved by `sql` with its defaults."""

import re
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from conftest import full
from torch.nn.utils import parameters_to_vector
from toys import INPUTS, echo, has, share_of
from transformers import AutoModelForCausalLM

import morl_lib
from morl_lib import SQL, Shortlist, score
from morl_lib.losses import shape_reward, soft_q_loss
from morl_lib.methods import min_norm_weights
from morl_lib.sql import Updater
from morl_lib.study.profile import load_profile

# The planted words are rarer than those that so small a budget would ask the rewards about.
WORDS = Shortlist(words=12_000)
optimize = partial(morl_lib.optimize, learner=SQL(shortlist=WORDS))


@pytest.mark.parametrize("method", full("average", "product", "hvi", "mgda"))
def test_every_method_finds_a_planted_prompt(method):
    planted = {word: has(word, otherwise=0.1) for word in ("castle", "river")}
    result = optimize(INPUTS, model=echo, rewards=planted, method=method, max_samples=4000)
    assert {"castle", "river"} <= set(result.best_prompt.split())


def test_average_collapses_and_product_does_not():
    """Five castles score (1, 0.05), the best average. Five rivers score (0.4, 0.4)."""

    def reward(for_castle):
        def fn(outputs, inputs, references):
            words = [text.split() for text in outputs]
            return [
                min((for_castle * w.count("castle") + 0.4 * w.count("river")) / 5, 1) for w in words
            ]

        return fn

    task = {"model": echo, "rewards": {"first": reward(1), "second": reward(0.05)}}
    prompts = [
        optimize(INPUTS, **task, method=method, max_samples=4000).best_prompt
        for method in ("average", "product")
    ]
    average, product = score(prompts, INPUTS, **task, samples=1).to_dict("records")
    assert average["second"] < 0.15 < 0.3 < product["second"]
    assert average["average"] > product["average"]
    assert product["product"] > average["product"]


@pytest.mark.filterwarnings("ignore:Every row of the data is also")
def test_a_conditioned_policy_gives_each_input_its_own_prompt():
    wanted = {"The king sat on his throne": "castle", "We went fishing by boat": "river"}

    def fits(outputs, inputs, references):
        def credit(word, source):  # a little for the wrong word, so that both are shortlisted
            return 1 if word == wanted[source] else 0.1 * (word in wanted.values())

        pairs = zip(outputs, inputs, strict=True)
        return [sum(credit(word, source) for word in text.split()) / 5 for text, source in pairs]

    inputs, learner = list(wanted), SQL(conditioned=True, samples=1, shortlist=WORDS)
    options = {"model": echo, "rewards": {"fits": fits}, "learner": learner, "max_samples": 800}
    result = optimize(inputs, validation=inputs, **options)
    first, second = (prompt.split() for prompt in result.prompt_for(inputs))
    assert first.count("castle") > first.count("river")
    assert second.count("river") > second.count("castle")


@pytest.mark.parametrize("other", [share_of("castle"), has("no word")], ids=["twin", "constant"])
def test_mgda_learns_beside_an_identical_or_constant_objective(other):
    pair = {"castle": share_of("castle"), "other": other}
    result = optimize(INPUTS, model=echo, rewards=pair, method="mgda", max_samples=1500)
    assert result.best_prompt.split().count("castle") >= 4


def test_without_repeats_a_policy_fills_its_prompt_with_the_next_best_tokens():
    def worth(outputs, inputs, references):
        values = {"castle": 0.2, "river": 0.1, "forest": 0.1}
        return [min(sum(values.get(word, 0) for word in text.split()), 1) for text in outputs]

    task = {"model": echo, "rewards": {"worth": worth}, "max_samples": 600}
    result = optimize(INPUTS, **task, learner=SQL(repeats=False, samples=1, shortlist=WORDS))
    assert {"castle", "river", "forest"} <= set(result.best_prompt.split())
    assert not any(prompt.split().count("castle") > 1 for prompt in result.outputs["prompt"])
    with pytest.raises(ValueError, match="shortlist of 2 cannot fill 5 tokens"):
        optimize(
            INPUTS,
            **task,
            learner=SQL(repeats=False, shortlist=Shortlist(words=12_000, per_reward=1, common=1)),
        )


def test_the_loss_sees_the_choices_that_a_policy_without_repeats_had(tiny):
    policy = SQL(policy=tiny("causal"), hidden_size=16, repeats=False).new_policy(seed=0)
    rollout = policy.sample("", 1, None, np.random.default_rng(0))
    barred = [set(q.isinf().nonzero()[:, 0].tolist()) for q in policy.q_along(rollout)[0]]
    assert barred == [set(rollout.actions[0, :place].tolist()) for place in range(5)]


@pytest.fixture
def step(tiny):
    options = SQL(policy=tiny("causal"), hidden_size=16)
    policy = options.new_policy(seed=0)
    return Updater(policy, options), policy.sample("", 8, None, np.random.default_rng(0))


def test_mgda_follows_the_gradient_of_the_mixed_reward(step):
    """The gradient is affine in r, so Σ λ_i ∇L(r_i) = ∇L(Σ λ_i r_i)."""
    updater, rollout = step
    shaped = shape_reward(torch.tensor(np.random.default_rng(1).random((8, 3))))
    q, target_q = (updater.policy.q_along(rollout, mlp) for mlp in (None, updater.target))
    losses = [soft_q_loss(q, target_q, rollout.actions, column) for column in shaped.T]
    gradients = torch.stack(list(map(updater.gradient_of, losses)))
    lambdas = min_norm_weights(gradients)

    loss = updater.combine_gradients(dict(enumerate(losses)))
    combined = parameters_to_vector(parameter.grad for parameter in updater.parameters)
    assert lambdas.sum().item() == pytest.approx(1)
    assert list(updater.lambdas.values()) == lambdas.tolist()
    assert loss.item() == pytest.approx((lambdas @ torch.stack(losses)).item(), rel=1e-4)
    assert combined.norm() < gradients.norm(dim=1).min()

    mixed = soft_q_loss(q, target_q, rollout.actions, shaped.to(q) @ lambdas)
    torch.testing.assert_close(combined, updater.gradient_of(mixed), rtol=1e-3, atol=1e-3)


def test_mgda_skips_the_update_when_every_objective_is_constant(step):
    updater, rollout = step
    before = parameters_to_vector(updater.parameters).clone()
    assert np.isnan(updater.update(rollout, torch.full((8, 3), 0.5)))
    assert parameters_to_vector(updater.parameters).equal(before)


@pytest.fixture(scope="module")
def like_distilgpt2(tiny, tmp_path_factory):
    """The tiny model, with states about as long as distilGPT-2's.

    The paper's MLP starts with a negative bias, so short states would switch on none of its units.
    """
    folder = shutil.copytree(tiny("causal"), tmp_path_factory.mktemp("policy") / "model")
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.transformer.ln_f.weight.data *= 40
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("method", ["average", "product", "hvi", "mgda"])
def test_the_papers_own_settings_learn(method, like_distilgpt2):
    """The policy's frozen model is tiny, and an echo needs only one sample."""
    changes = [f"sql.policy={like_distilgpt2}", "sql.samples=1"]
    learner = load_profile("paper", [*changes, "sql.validations=1", "sql.validation_samples=1"]).sql
    assert (learner.shortlist, learner.replay, learner.rescale_states) == (None, 0, False)

    def per_word(value):
        def reward(outputs, inputs, references):
            words = [re.findall(" ([a-z]+)", " " + text.rpartition("|")[0]) for text in outputs]
            return [sum(map(value, each)) / 5 for each in words]

        return reward

    rewards = {"long": per_word(lambda word: min(len(word) / 5, 1))}
    rewards["starts with s"] = per_word(lambda word: word.startswith("s"))
    task = {"model": echo, "rewards": rewards, "template": "{prompt}|{input}"}
    for seed in range(3):
        options = {"learner": learner, "method": method, "seed": seed, "max_samples": 8 * 200 + 3}
        products = optimize(INPUTS, **task, **options).history["product"]
        assert products[:10].mean() < 0.2  # of the untrained policy's prompts
        assert products[-40:-1].mean() > 0.9  # of the prompts that it samples at the end
        assert products.iloc[-1] > 0.9  # of the last greedy ones, on validation inputs
