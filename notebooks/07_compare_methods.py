# ---
# jupyter:
#   jupytext:
#     formats: ipynb,py:percent
#     notebook_metadata_filter: language_info
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#       jupytext_version: 1.19.8
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
#   language_info:
#     name: python
# ---

# %% [markdown]
# # 07. What does each method want?
#
# A trained run mixes two things: what its method prefers, and what the run happened to find. A
# *pool* parts them. It holds the rewards of many prompts on the same inputs, so every method
# chooses among the same prompts, and no model is loaded. The last cell takes a method of yours.
#
# The published pool has the prompts of the [published study](../docs/findings.md), the paper's,
# and mixtures of their tokens. [`morl pool`](../docs/runs.md#a-pool-of-scored-outputs) builds one
# for a study of your own. All this shows what a method prefers among those prompts, and not what
# it would find.

# %%
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from IPython.display import display

from morl_lib import methods
from morl_lib.losses import shape_reward
from morl_lib.study import (
    COLOURS,
    MARKERS,
    PUBLISHED,
    RULES,
    WEAKEST,
    Comparison,
    Pool,
    Study,
    Table,
    check_choice,
    check_parameters,
    claims,
    confirmation,
    find_project,
    load_pool,
    panels,
    quote,
    save_verdicts,
    styled,
    t_interval,
)

# %% tags=["parameters"]
pool = None  # a study's folder `pool`; by default the published one
seeds = 40  # each resamples the inputs, and draws other prompts
steps = 3000  # the most that a policy takes
without = None  # a source of prompts to leave out, such as "mixture", or the paper's "published"
save = False  # True keeps the choices for `morl confirm`, and the verdicts for `morl report`

# %% [markdown]
# ## The pool
#
# A task's rewards are one array, $r[\text{input}, \text{prompt}, \text{output}, \text{objective}]$.
# We judge a prompt on an input by Table 1's measures, and on its scales. The *weakest objective*,
# the lowest of the mean rewards, is ours and not the paper's.


# %%
def leave_out(source, pools):
    """A source is given whole, as "result: hvi", or as its kind, "result"."""
    sources = [name for each in pools.values() for name in each.prompts["source"]]
    check_choice("source", source, sorted({*sources, *(name.split(":")[0] for name in sources)}))
    for task, (prompts, names, r) in pools.items():
        kept = [source not in (name, name.split(":")[0]) for name in prompts["source"]]
        yield task, Pool(prompts[kept].reset_index(drop=True), names, r[:, kept])


check_parameters()
if save and without:
    raise ValueError("Only the verdicts of a whole pool are saved. Give `save` or `without`.")
folder = Path(pool or find_project() / PUBLISHED / "pool").expanduser()
pools = load_pool(folder)
if without:
    pools = dict(leave_out(without, pools))
study = Study.evaluated(folder.parent) if (folder.parent / "profile.json").is_file() else None
rewards = {task: torch.tensor(each.rewards) for task, each in pools.items()}
if min(map(len, rewards.values())) < 3 or seeds < 2:
    raise ValueError("Intervals need two seeds, and a pool with three inputs for each task.")


def measures(task):
    """Each is `[inputs, prompts]`."""
    r = rewards[task]
    means = 100 * r.mean(2)
    names = [study.profile.tasks[task].label(n) if study else n for n in pools[task].names]
    return dict(zip(names, means.unbind(-1), strict=True)) | {
        "average": means.mean(-1),
        "product": 1000 * r.prod(-1).mean(-1),
        WEAKEST: means.amin(-1),
    }


sizes = {task: r.shape for task, r in rewards.items()}
pd.DataFrame(sizes, index=["inputs", "prompts", "outputs", "objectives"]).T

# %% [markdown]
# ## Which prompt does each method prefer?
#
# A method turns one input's rewards into a value for each prompt. It prefers the prompt with the
# highest mean value. `mgda` keeps a value for each objective, so it prefers none: it can rest
# wherever no step helps all the objectives.

# %%
METHODS = {
    "average": methods.average,
    "product": methods.product,
    "hvi": methods.hvi,
    "mgda": methods.by_gradients(methods.min_norm_gradient),
}


def values(method, task):
    """`[inputs, prompts, 1]`, or a column for each objective if the method needs them apart."""
    if isinstance(method, methods.ByGradients) or method is methods.gdpo:
        return rewards[task].mean(2)
    return torch.stack([torch.as_tensor(method(r)) for r in rewards[task]])[..., None]


def favourites(task, chosen):
    means = pd.DataFrame({name: m.mean(0).numpy() for name, m in measures(task).items()})
    means.insert(0, "prompt", pools[task].prompts["prompt"].map(quote))
    best = {
        name: values(method, task).mean(0).argmax().item()
        for name, method in chosen.items()
        if not isinstance(method, methods.ByGradients)
    }
    rows = means.loc[list(best.values())].set_axis(list(best)).reset_index(names="method")
    return Table(rows, f"{task}: chosen and scored on all the inputs, which flatters the choice.")


for task in pools:
    display(favourites(task, METHODS))

# %% [markdown]
# `product` must win its own column there. What the table tells is by how much, and at what cost in
# the other columns.
#
# ## Does noisy training keep that choice?
#
# The policy $\pi$ is a softmax over the pool. A step draws one input and 8 prompts $z_i$, and
# standardises their values to $\hat v_i$, as the learner `sql` does. Adam then follows
#
# $$g = \frac18 \sum_i \hat v_i\, \nabla \log \pi(z_i)$$
#
# `mgda` has one $g$ for each objective, and takes their shortest mixture. Each seed trains on its
# own bootstrap resample of the inputs, so that their luck counts. A policy *chooses* its likeliest
# prompt, and has *settled* once that has 95% of its probability.

# %%
SETTLED = 0.95
CHECK_EVERY = 25  # steps
PROMPTS_IN_A_STEP = 8


def resamples(task):
    """`[seeds, inputs]`: how often each seed has each input. It leaves at least one out."""
    count = len(rewards[task])
    rng = np.random.default_rng(0)
    drawn = rng.multinomial(count, np.full(count, 1 / count), size=4 * seeds)
    return torch.tensor(drawn[drawn.min(1) == 0][:seeds])


def combined(method, gradients):
    """One seed's `[columns, prompts]` as one gradient. A column that did not vary is left out."""
    varied = gradients[gradients.any(1)]
    return method.combine(varied) if len(varied) else gradients[0]


def train(method, task, allowed=None):
    """All the seeds' policies at every 25th step, `[checks, seeds, prompts]`."""
    # In float32, Adam turns rounding errors into steps, and each processor gets its own result.
    v = values(method, task).double()
    logits = v.new_zeros(seeds, v.shape[1])
    if allowed is not None:
        logits[:, ~allowed] = -torch.inf
    adam = torch.optim.Adam([logits], lr=0.02, maximize=True)
    generator = torch.Generator().manual_seed(0)
    counts = resamples(task).double()
    history = []
    for step in range(steps + 1):
        policy = logits.softmax(1)
        if step % CHECK_EVERY == 0:
            history.append(policy)
            if policy.amax(1).min() > SETTLED:
                break
        inputs = counts.multinomial(1, generator=generator)
        drawn = policy.multinomial(PROMPTS_IN_A_STEP, replacement=True, generator=generator)
        standard = shape_reward(v[inputs, drawn].transpose(0, 1), scale=1, shift=0)
        if method is methods.gdpo:  # add the standardised rewards, and standardise their sum
            standard = shape_reward(standard.sum(-1, keepdim=True), scale=1, shift=0)
        slopes = torch.eye(v.shape[1])[drawn] - policy[:, None]  # of log π at each drawn prompt
        g = torch.einsum("isc,sip->scp", standard, slopes) / PROMPTS_IN_A_STEP
        if isinstance(method, methods.ByGradients):
            logits.grad = torch.stack([combined(method, each) for each in g])
        else:
            logits.grad = g[:, 0]
        adam.step()
    return torch.stack(history)


def train_all(task, allowed=None):
    return {name: train(method, task, allowed) for name, method in METHODS.items()}


# Each group of policies is known by its task, and by whether it could choose the paper's prompts.
ALL = "all prompts"
WITHOUT = "without the paper's"
groups = {}
for task, each in pools.items():
    groups[task, ALL] = train_all(task)
    is_ours = torch.tensor(~each.prompts["source"].str.startswith("published").to_numpy())
    if not is_ours.all():
        groups[task, WITHOUT] = train_all(task, is_ours)

choices = pd.DataFrame(
    [
        (task, among, method, seed, pools[task].prompts["prompt"][place])
        for (task, among), runs in groups.items()
        for method, policies in runs.items()
        for seed, place in enumerate(policies[-1].argmax(1).tolist())
    ],
    columns=["task", "among", "method", "seed", "prompt"],
)
if save:
    confirmation.save_choices(folder.parent, choices)
trained = {task: groups[task, ALL] for task in pools}


def judged(policies, task, measure):
    """`[checks, seeds]`: the measure of a policy's choice, on the inputs that it never saw."""
    unseen = (resamples(task) == 0).double()
    means = unseen @ measures(task)[measure] / unseen.sum(1, keepdim=True)
    return means[range(seeds), policies.argmax(-1)].numpy()


# %% tags=["nbval-ignore-output"]
@styled
def curves(trained):
    figure, axes = panels(len(trained), "The expected product on unseen inputs, over all seeds")
    for axis, (task, runs) in zip(axes, trained.items(), strict=True):
        for (name, policies), colour, marker in zip(runs.items(), COLOURS, MARKERS, strict=False):
            means = judged(policies, task, "product").mean(1)
            means[0] = np.nan  # an untrained policy has no likeliest prompt
            look = {"color": colour, "marker": marker, "markevery": [-1], "label": name}
            axis.plot(CHECK_EVERY * np.arange(len(means)), means, **look)
        axis.set(title=task, xlabel="steps", ylabel="1000 × the expected product")
    figure.legend(axes[0].lines, list(runs), loc="outside lower center", ncols=len(runs))
    return figure


curves(trained)

# %% [markdown]
# ## On the pool's own inputs
#
# Each policy is first judged on the inputs that its resample left out. The seeds share their
# inputs, so more seeds cannot remove the inputs' luck. For $J$ paired
# differences with variance $s^2$, we use the corrected variance of Nadeau and Bengio (2003):
#
# $$\Big(\frac1J + \frac{n_\text{unseen}}{n_\text{seen}}\Big)\, s^2$$
#
# The t interval has the degrees of freedom of the seeds or of the inputs, whichever are fewer.


# %%
def difference(gaps, task):
    unseen = (resamples(task) == 0).double().mean().item()  # as a share of the inputs
    error = np.sqrt((1 / seeds + unseen / (1 - unseen)) * gaps.var(ddof=1))
    return t_interval(gaps.mean(), error, min(seeds, len(rewards[task])) - 1)


def results(task, runs):
    rival = judged(runs["product"], task, "product")[-1]
    rows = []
    for name, policies in runs.items():
        last = {measure: judged(policies, task, measure)[-1] for measure in measures(task)}
        gap = difference(last["product"] - rival, task).text("+.1f", " to ")
        settled = f"{(policies[-1].amax(1) > SETTLED).sum()} of {seeds}"
        means = {measure: each.mean() for measure, each in last.items()}
        rows.append({"method": name, **means, "difference from product": gap, "settled": settled})
    return Table(pd.DataFrame(rows), f"{task}: the last policies, on unseen inputs.")


for task, runs in trained.items():
    display(results(task, runs))

# %% [markdown]
# ## The paper's claims, on fresh outputs
#
# Those intervals are wide, since a few dozen inputs judge each policy. But the policies choose few
# prompts, and `morl confirm` has scored each of those on all the test inputs outside the pool. A
# policy's score is then its prompt's. Two methods are paired by seed and by input, and the
# variances over seeds and over inputs add up.


# %%
def fresh_means(task):
    """Each measure as `[prompts, inputs]`, or None unless every chosen prompt has fresh outputs."""
    scores = confirmation.load_scores(folder.parent, task)
    if (
        scores is None
        or not choices["prompt"][choices["task"] == task].isin(scores["prompt"]).all()
    ):
        return None
    r = scores[pools[task].names].astype(float)
    each = {"product": 1000 * r.prod(axis=1), "average": 100 * r.mean(axis=1), **100 * r}
    by_input = pd.DataFrame(each).groupby([scores["prompt"], scores["row"]]).mean()
    return {measure: by_input[measure].unstack() for measure in by_input}


def fresh_scores(task, among, method, measure):
    """`[seeds, inputs]`."""
    chosen = choices.query("task == @task and among == @among and method == @method")["prompt"]
    return fresh[task][measure].loc[chosen].to_numpy()


fresh = {task: means for task in pools if (means := fresh_means(task))}
confirmed = [(task, among) for task, among in groups if task in fresh]
for task, among in confirmed:
    means = {
        m: {name: fresh_scores(task, among, m, name).mean() for name in fresh[task]}
        for m in METHODS
    }
    inputs = fresh[task]["product"].shape[1]
    caption = f"{task}, {among}: the policies' means on {inputs:,} fresh inputs."
    display(Table(pd.DataFrame(means).T.reset_index(names="method"), caption))
if not fresh:
    print("These choices have no fresh outputs. Run this with `save`, and then `morl confirm`.")

# %% [markdown]
# A claim comes down to comparisons, which `RULES` lists. On each task it is
#
# - *contradicted* if one of them is below 0, after Bonferroni's correction;
# - *supported* if all are above 0;
# - *a tie* if each has its whole interval within the largest difference between two methods in the
#   paper's own Table 1;
# - *partly supported* if some are above 0, and the others are ties;
# - and otherwise *undecided*.
#
# The comparisons, margins, seeds and sizes were fixed before any fresh output was drawn. *A tie*
# and *partly supported* were one verdict then, and were told apart afterwards.

# %% tags=["nbval-ignore-output"]
MARGINS = {("style", "product"): 5.1, ("translation", "product"): 3.1, ("style", "average"): 3.4}


def on_fresh(rule, task, among):
    def judge(task, measure, first, second):
        sides = (fresh_scores(task, among, method, measure) for method in (first, second))
        return Comparison(task, measure, first, second).of(*sides, paired=True)

    own = [each for each in rule.comparisons if each[0] == task and each[1] != WEAKEST]
    return rule._replace(comparisons=own).judged_by(judge) if own else None


def is_small(each):
    return max(-each.gap.low, each.gap.high) < MARGINS[each.task, each.measure]


def verdict(claim):
    if claim.verdict() != "undecided":
        return claim.verdict()
    not_higher = [each for each in claim.comparisons if each.result != "higher"]
    if not all(map(is_small, not_higher)):
        return "undecided"
    return "a tie" if len(not_higher) == len(claim.comparisons) else "partly supported"


judged_fresh = {
    (rule.title, task, among): claim
    for rule in RULES
    for task, among in confirmed
    if (claim := on_fresh(rule, task, among))
}


def comparisons_on(task, among):
    """Those of all the claims, by measure, first method and second method."""
    made = [claim for key, claim in judged_fresh.items() if key[1:] == (task, among)]
    return {each[1:4]: each for claim in made for each in claim.comparisons}


for task, among in confirmed:
    made = comparisons_on(task, among)
    rows = [[*key, each.gap.text("+.1f", " to ")] for key, each in made.items()]
    table = pd.DataFrame(rows, columns=["measure", "first", "second", "first minus second"])
    display(Table(table, f"{task}, {among}: differences, with 95% intervals."))

# %% [markdown]
# The paper's own prompts lead the style pool, and three of its methods found them, so style is also
# judged without them. The trained runs are a second line of evidence. They look for new prompts,
# but a few short runs cannot part a method from its luck.


# %% tags=["nbval-ignore-output"]
def on_pool(task, measure, first, second):
    if task not in trained:
        return Comparison(task, measure, first, second)
    ours, theirs = (judged(trained[task][name], task, measure)[-1] for name in (first, second))
    gap = difference(ours - theirs, task)
    return Comparison(task, measure, first, second, ours.mean(), theirs.mean(), gap)


def in_words(title, task):
    claim = judged_fresh[title, task, ALL]
    gaps = []
    for each in claim.comparisons:
        undecided = "ties with" if is_small(each) else "may differ from"
        verb = {"higher": "beats", "lower": "loses to"}.get(each.result, undecided)
        gap = each.gap.text("+.1f", " to ")
        gaps.append(f"{each.first} {verb} {each.second} in the {each.measure}, {gap}")
    return f"On {task} this is {verdict(claim)}: {'; '.join(gaps)}."


def headline():
    """Which methods beat `average` on each task, and whether `product` is the best of all."""
    tasks = [task for task in fresh if (RULES[0].title, task, ALL) in judged_fresh]
    sentences = []
    for task in tasks:
        higher = {key for key, each in comparisons_on(task, ALL).items() if each.result == "higher"}
        better = [name for name in METHODS if ("product", name, "average") in higher]
        who = " and ".join(filter(None, [", ".join(better[:-1]), *better[-1:]])) or "no method"
        verb = "choose" if len(better) > 1 else "chooses"
        sentences.append(f"On the {task} task, {who} {verb} better-balanced prompts than average.")
    wins = [t for t in tasks if verdict(judged_fresh[RULES[0].title, t, ALL]) == "supported"]
    best = (
        f"clearly the best on {' and '.join(wins)}" if wins else "not clearly the best on any task"
    )
    return " ".join([*sentences, f"The paper's favourite, product, is {best}."])


pool_claims = [rule.judged_by(on_pool) for rule in RULES]
about = f"Each method trained {seeds} policies, for up to {steps:,} steps."
if save:
    save_verdicts(folder, pools, pool_claims, about)

if judged_fresh:
    columns = {}
    for (title, task, among), claim in judged_fresh.items():
        heading = f"on {task}" if among == ALL else f"on {task}, {WITHOUT} prompts"
        columns.setdefault(heading, {})[title] = verdict(claim)
    verdicts = pd.DataFrame(columns).sort_index().fillna("").reset_index(names="the paper's claim")
    display(Table(verdicts, headline()))
if judged_fresh and save:
    sentences = [
        " ".join([title, *(in_words(title, t) for t in fresh if (title, t, ALL) in judged_fresh)])
        for title in verdicts["the paper's claim"]
    ]
    about += (
        " Each chose among the same fixed prompts, and its choice was scored on fresh outputs. That"
        " shows what a method prefers, and not what it would find. In a tie, any gap is smaller"
        " than the largest between two methods in the paper. The verdicts leave out the luck of the"
        " few inputs that the policies trained on."
    )
    confirmation.save_verdicts(folder.parent, sentences, verdicts, about, headline())

earlier = pd.DataFrame({"claim": c.title, "on the pool alone": c.verdict()} for c in pool_claims)
if study:
    on_runs = {claim.title: claim.verdict() for claim in claims(study)}
    earlier["on the trained runs"] = earlier["claim"].map(on_runs)
Table(earlier, "Both tasks together. Undecided means that the data shows neither side.")

# %% [markdown]
# ## Does `hvi` prefer the prompts that do best when one output of many is kept?
#
# RLPrompt keeps the best of many outputs, and a hypervolume is set by a prompt's outermost ones. So
# `hvi` may suit that use better than the mean product does. Each method ranks the prompts on half
# of the inputs, and the other half says how good their best outputs are.

# %%
HALVINGS = 200


def best_output(task):
    r = rewards[task]
    best = 1000 * r.prod(-1).amax(2).numpy()
    rng = np.random.default_rng(0)
    halves = [np.array_split(rng.permutation(len(r)), 2) for _ in range(HALVINGS)]
    scores = {}
    for name in ("average", "product", "hvi"):
        v = values(METHODS[name], task)[..., 0].numpy()
        pairs = [
            (pd.Series(v[seen].mean(0)), pd.Series(best[unseen].mean(0))) for seen, unseen in halves
        ]
        scores[name] = {
            "its favourite's best output": np.mean(
                [found[ranks.idxmax()] for ranks, found in pairs]
            ),
            "rank correlation": np.mean(
                [ranks.rank().corr(found.rank()) for ranks, found in pairs]
            ),
        }
    caption = f"{task}: 1000 × the product of the best of {r.shape[2]}, on the other inputs."
    return Table(pd.DataFrame(scores).T.reset_index(names="method"), caption, decimals=2)


for task in pools:
    display(best_output(task))

# %% [markdown]
# ## A later answer: `gdpo`
#
# GDPO (Liu et al. 2026) standardises each reward over a step's prompts, and then adds them. It is
# not one of the paper's methods, so it takes no part in the claims, and is judged on the pool's own
# inputs. Its values depend on the prompts that a step draws, so `train` computes them each step.

# %% tags=["nbval-ignore-output"]
for task, runs in trained.items():
    display(results(task, runs | {"gdpo": train(methods.gdpo, task)}))

# %% [markdown]
# ## Your method
#
# It is a function from `[prompts, samples, objectives]` to `[prompts]`, or
# `methods.by_gradients(fn)`, and [`optimize` takes the same](../docs/extending.md). Here it is
# called once for each input, on all of the pool's prompts, and is judged on the pool's own inputs.


# %% tags=["nbval-ignore-output"]
def mine(r):
    """The mean of each output's lowest reward."""
    return r.amin(-1).mean(1)


for task, runs in trained.items():
    display(favourites(task, METHODS | {"mine": mine}))
    display(results(task, runs | {"mine": train(mine, task)}))
