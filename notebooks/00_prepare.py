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
# # 00. What goes into the study?
#
# Two tasks, each with three rewards that pull against each other. This notebook fetches the data
# and models, checks them, and builds what every run shares: the stand-in style classifier and the
# token shortlists. Both are cached, so only the first visit takes minutes.

# %%
from dataclasses import replace

import pandas as pd

from morl_lib.study import StandIn, Study, Table, check_parameters, quote

# %% tags=["parameters"]
profile = "quick"  # quick, cpu, paper, or the path of a params file
out = None  # the study's folder; by default outputs/<profile>
overrides = []  # changes to the profile, as for `morl study --set`

# %%
check_parameters()
study = Study.open(profile, out, overrides)
tasks = study.profile.tasks
print(study.profile.note)

# %% [markdown]
# ## The inputs
#
# Training inputs teach the policy, validation inputs choose its checkpoint, and test inputs are
# kept for the tables. No sentence is in two splits.

# %%
splits = [
    (task, split, len(rows), rows["input"].str.split().str.len().mean(), quote(rows["input"][0]))
    for task in tasks
    for split, rows in study.splits(task).items()
]
columns = ["task", "split", "inputs", "mean words", "first input"]
Table(pd.DataFrame(splits, columns=columns), f"The data of profile {study.profile.name}.")

# %% [markdown]
# ## The models
#
# Loading them all now means that a wrong name or label stops the study here, before any training.
# Where the profile asks for a stand-in style classifier, this fine-tunes it to tell modern lines
# from Shakespearean ones. A second opinion is a model that only the audit uses.

# %% tags=["nbval-ignore-output"]
for task, settings in tasks.items():
    settings.task().prepare(*study.splits(task).values())
    settings.training_task().prepare(*study.splits(task).values())
    if settings.transfer_model:
        settings.transferred().task().prepare(study.splits(task)["test"])
    if settings.second_opinions:
        replace(settings.task(), rewards=settings.second_opinions).prepare(
            study.splits(task)["test"][:1]
        )

# %%
for task, settings in tasks.items():
    seconds = {f"second {name}": reward for name, reward in settings.second_opinions.items()}
    for name, reward in (settings.rewards | seconds).items():
        if isinstance(reward, StandIn):
            check = reward.accuracy()
            print(f"{task}, {name}: right on {check['accuracy']:.0%} of", end=" ")
            print(f"{check['sentences']} held-out sentences")

# %% [markdown]
# ## Why one reward is not enough
#
# Here are three would-be outputs for one input, scored on 0–100. Copying the input is perfect on
# content, and a stock phrase can please the classifiers while saying something else. A good
# output has to do well on all three at once.

# %%
task = next(iter(tasks))
settings = tasks[task]
example = study.splits(task)["train"].iloc[[0, 0, 0]]
outputs = [example["input"].iloc[0], "Thou art most fair, and I do love thee well.", ""]
with study.spending(task, study.folder / task / "example"):  # a reward may be a paid judge
    if settings.task().model.label_names():  # a classifier's outputs are its own labels
        scored = settings.task().sample(example[:1].assign(prompt=""), samples=1, seed=0)
    else:
        scored = settings.task().judge(example.assign(prompt="", output=outputs))
rows = pd.concat([scored[["output"]].map(quote), 100 * scored[list(settings.rewards)]], axis=1)
Table(rows, f"Rewards of the {task} task, profile {study.profile.name}.")

# %% [markdown]
# ## The shortlist
#
# The paper's policy picks from 50,257 tokens and has 12 million outputs to find the useful ones.
# With a few thousand, we start it on a shortlist: the words that each reward scores highest as
# outputs, and some common words. The task model is not consulted, no token is typed in, and other
# tokens join during training. The `paper` profile has no shortlist.

# %% tags=["nbval-ignore-output"]
policies = {
    task: study.untrained_policy(task, seed=0)
    for task in tasks
    if study.profile.has_policies  # other learners build their own
}

# %%
shortlists = [
    (task, len(policy.tokens), quote(policy.tokenizer.decode(policy.tokens[:256])))
    for task, policy in policies.items()
]
columns = ["task", "tokens", "the first 256 at most"]
Table(pd.DataFrame(shortlists, columns=columns), f"Starting tokens, profile {study.profile.name}.")

# %% [markdown]
# Most of these words will prove useless as prompts. Finding which are not is the work of
# [01_train](01_train.ipynb).
