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
# # 01. How does a policy learn a prompt from three rewards?
#
# We first see on three reward vectors why the paper's four methods differ. Then we take one
# training step by hand, with the library's own functions, and then train one run in full.
# Whatever [00_prepare](00_prepare.ipynb) has not built yet is built here.

# %%
import inspect

import numpy as np
import pandas as pd
import torch
from IPython.display import Code

from morl_lib.losses import shape_reward, soft_q_loss
from morl_lib.methods import average, hvi, mgda, min_norm_weights, product
from morl_lib.sql import Updater
from morl_lib.study import LivePlot, Study, Table, check_parameters, cross, plots, quote

# %% tags=["parameters"]
profile = "quick"  # quick, cpu, paper, or the path of a params file
out = None  # the study's folder; by default outputs/<profile>
overrides = []  # changes to the profile, as for `morl study --set`
task = "style"  # style, translation, or a task of your own params file
method = "product"  # average, product, hvi, mgda, tchebycheff, a row's name, or module:function
seed = 0
learner = "sql"  # sql (the paper's), search, compose, or module:function
overwrite = False  # True deletes the run, and starts it again

# %%
check_parameters()
study = Study.open(profile, out, overrides)
run = study.run(task, method, seed, learner)
print(f"Profile {study.profile.name}: {run}")

# %% [markdown]
# ## Three reward vectors
#
# Score outputs on content and style alone. One output keeps the content, one has the style, and
# one does half of each. Three imaginary prompts each yield two of them.

# %%
content_only = (0.95, 0.1)
style_only = (0.1, 0.95)
balanced = (0.5, 0.5)
yields = {
    "either extreme": [content_only, style_only],
    "always balanced": [balanced, balanced],
    "a mixture": [style_only, balanced],
}
clouds = {name: pd.DataFrame(two, columns=["content", "style"]) for name, two in yields.items()}
plots.volumes(clouds, "Three imaginary prompts, two outputs each")

# %% [markdown]
# Three of the methods reduce a prompt's outputs $y_1 \dots y_{\hat k}$, each with rewards
# $r_1 \dots r_m$, to one number:
#
# $$R_\text{average} = \frac{1}{\hat k}\sum_i \frac{1}{m}\sum_j r_j(y_i) \qquad
# R_\text{product} = \frac{1}{\hat k}\sum_i \prod_j r_j(y_i) \qquad
# R_\text{hvi} = \operatorname{volume}\,\bigcup_i\, [0, r(y_i)]$$

# %%
toy = torch.tensor(list(yields.values()), dtype=torch.float64)  # [prompts, samples, objectives]
values = {"average": average(toy), "product": product(toy), "hvi": hvi(toy)}
values["mgda: content"], values["mgda: style"] = mgda(toy).T
pd.DataFrame(values, index=list(yields)).round(3)

# %% [markdown]
# Each picks a different winner. `average` likes the prompt whose every output fails one reward:
# the paper calls this *objective collapse*. `product` wants each single output to be balanced.
# `hvi` counts only the best outputs, so it likes variety, and one lucky output can carry a prompt.
#
# `mgda` never makes one number. It keeps a loss for each reward's mean, and follows the shortest
# mixture of their gradients (Equation 7). A small step of plain descent that way raises none of the
# losses. The optimiser here is Adam, which rescales each weight's step, and so may raise one.
#
# $$\lambda = \arg\min_{\lambda \ge 0,\ \sum_j \lambda_j = 1}
# \Big\lVert \sum_j \lambda_j \nabla \mathcal L_j \Big\rVert^2$$

# %%
gradients = torch.tensor([[2.0, 0.0], [0.0, 1.0]], dtype=torch.float64)
min_norm_weights(gradients).numpy().round(3)  # the weaker gradient gets the greater weight

# %% [markdown]
# ## One step by hand
#
# The policy is a frozen language model with a small MLP before its frozen head. For the input $x$
# and the prompt's tokens so far, $z_{<t}$, it gives a Q-value to each token that could come next:
#
# $$h_t = \text{LM}(x, z_{<t}) \in \mathbb R^{d} \qquad
# Q_t = W\, \text{MLP}_\theta(h_t) - 10 \in \mathbb R^{n}$$
#
# Only the MLP's weights $\theta$ learn. For distilGPT-2, $d$ is 768. $W$ is the model's own output
# layer, cut down to the $n$ tokens that the policy may use, and the constant is RLPrompt's. Unless
# the profile sets `conditioned`, $x$ is left out, and one prompt serves every input. The policy
# below is a throwaway, and its step is smaller than a real one.

# %% tags=["nbval-ignore-output"]
sql = study.profile.sql
train = study.splits(task)["train"]
scorer = study.profile.tasks[task].training_task()
scorer.prepare(train)
policy = study.untrained_policy(task, seed)
policy.mlp

# %% [markdown]
# **1. Sample prompts** for one input $x$: $\;z_1 \dots z_k \sim \pi_\theta$. The policy's logits
# are Q-values, so $\pi_\theta(z_t) = \operatorname{softmax} Q_t$.

# %%
example = train[:1]
rollout = policy.sample(example["input"][0], 4, sql.top_k, np.random.default_rng(seed))
prompts = pd.DataFrame({"prompt": map(quote, rollout.prompts)})
Table(prompts, f"Four prompts for {quote(example['input'][0])}.")

# %% [markdown]
# **2. Sample outputs and score them**: $\;y_1 \dots y_{\hat k} \sim p_\text{LM}(y \mid x, z)$ for
# each prompt, and $r_1(y) \dots r_m(y)$ for each output.

# %%
scored = scorer.sample(cross(rollout.prompts, example), samples=2, seed=seed)
names = list(scorer.rewards)
rows = pd.concat([scored[["prompt", "output"]].map(quote), 100 * scored[names]], axis=1)
Table(rows, "Two outputs for each prompt, with rewards on 0–100.")

# %% [markdown]
# **3. Reduce them** by the run's method to $R$, and standardise that over the prompts, so that
# easy and hard inputs teach alike. The scale $a = 100$ and the shift $b = -20$ are RLPrompt's.
#
# $$r = a\,\frac{R - \operatorname{mean} R}{\operatorname{std} R} + b$$

# %%
goal = run.entry.goal(names)
reward = goal.reward(scorer.tensor(scored, samples=2))
shaped = shape_reward(reward, sql.reward_scale, sql.reward_shift)
shaped.numpy().round(1)  # a value for each prompt; with mgda, for each prompt and reward

# %% [markdown]
# **4. The soft Q-learning loss** (Guo et al. 2022). With the value
# $V_t = \log\sum \exp Q_t$, the advantage $A_t = Q_t(z_t) - V_t$, a slowly moving target
# network's value $\bar V_t$, and $\bar V_{T+1} = r$:
#
# $$\mathcal L = \frac12 \sum_t \Big(A_t - (\bar V_{t+1} - \bar V_t)\Big)^2
# + \frac12 \sum_t \Big(\sum_{s \ge t} A_s - (r - \bar V_t)\Big)^2$$
#
# $A_t$ is the log-probability of token $t$, so the loss pulls each prompt's log-probability
# toward its reward. This is its whole source:

# %%
Code(inspect.getsource(soft_q_loss), language="python")

# %%
updater = Updater(policy, sql, goal.combiner)
q = policy.q_along(rollout)
target_q = policy.q_along(rollout, updater.target)
print("Q is [prompts, tokens, vocabulary]:", list(q.shape))
losses = [soft_q_loss(q, target_q, rollout.actions, r) for r in shaped.reshape(4, -1).T]
[round(loss.item()) for loss in losses]  # one loss; with mgda, one for each reward


# %% [markdown]
# **5. Descend**: $\;\theta \leftarrow \theta - \eta \sum_j \lambda_j \nabla_\theta \mathcal L_j$,
# by Adam. A single loss has $\lambda = 1$. Replay repeats such updates on stored batches, at no
# cost in outputs. A few of them on this batch show which way the policy moves.


# %%
def log_probabilities():
    log_pi = policy.q_along(rollout).detach().log_softmax(-1)
    return log_pi.gather(-1, rollout.actions[..., None]).sum((1, 2)).cpu().numpy()


before = log_probabilities()
for _ in range(4):
    updater.update(rollout, reward)

# %%
moved = prompts.assign(r=shaped.reshape(4, -1).mean(1), before=before, after=log_probabilities())
Table(moved, "Each prompt's shaped reward, and its log-probability before and after.")

# %% [markdown]
# ## The whole run
#
# `study.train` is `morl_lib.optimize` with the profile's settings. It repeats that step until
# the budget of outputs is spent. Now and then it scores the greedy prompt on validation inputs,
# and it keeps the checkpoint with the best product. A run that was stopped goes on from where it
# was saved, and one that is finished is only opened.
#
# With any other `learner` the run has no policy. It [races prompts](../docs/learners.md) instead,
# and validates its finalists at the end.

# %% tags=["nbval-ignore-output"]
live = LivePlot(names, f"{run}, profile {study.profile.name}")
result = study.train(run, callback=live, overwrite=overwrite)
live.draw(result.history)

# %% [markdown]
# A policy's batch is one input, and inputs differ far more than prompts do, so read the running
# mean and the diamonds. The loss is not plotted: with standardised rewards it says little.

# %%
checks = result.history.query("split == 'validation'")
rows = checks[["step"]].assign(prompt=checks["prompt"].map(quote), **100 * checks[names])
caption = f"Validations, in {result.samples_used:,} outputs. Step {result.best_step} is kept."
if len(names) > 1:
    rows["product"] = 1000 * checks["product"]
    caption += " The product is × 1000."
Table(rows, caption)

# %% [markdown]
# The best of several validation scores flatters its prompt. [02_evaluate](02_evaluate.ipynb) scores
# it afresh on test inputs, beside the baselines. It covers the profile's grid, so for a further
# seed list them all, as in `overrides = ["seeds=[0, 1, 2, 3]"]`.
