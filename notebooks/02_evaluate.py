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
# # 02. Are the learned prompts any good?
#
# This is the paper's Table 1, with baselines. It scores each run that
# [01_train](01_train.ipynb) has finished, and says which of the grid's runs are missing.
# Until you have a run of your own, it shows the published study.

# %%
import pandas as pd
from IPython.display import display

from morl_lib.study import (
    check_parameters,
    claims,
    evaluate,
    main_tables,
    observations,
    open_study,
    pairs,
    questions,
    show_table3,
    show_table4,
    write_tables,
)

# %% tags=["parameters"]
profile = "quick"  # quick, cpu, paper, or the path of a params file
out = None  # the study's folder; by default outputs/<profile>
overrides = []  # changes to the profile, as for `morl study --set`
saved_only = False  # True shows the scores that the folder has, and loads no model

# %%
check_parameters()
study, may_write = open_study(profile, out, overrides, saved_only)
print(study.profile.note)

# %% [markdown]
# Each run's checkpoint was chosen on validation inputs. Its greedy prompt now meets test inputs of
# every length, and so do the baselines, under the same sampling noise and reward models:
#
# | baseline | what it tells us |
# |---|---|
# | no prompt | what the model does unasked |
# | plain instruction | what a person would type first |
# | untrained policy | what the shortlist gives without any learning |
# | published prompts | what the paper reached with 12 million outputs (style only) |
# | copy the input | what doing nothing scores (style only) |
#
# `search` and `compose` are [our own learners](../docs/learners.md), with no part in the paper's
# claims. The scores are saved, and are not computed again unless the settings change. The tables
# are written beside them, as `table1.csv` and so on.

# %% tags=["nbval-ignore-output"]
if may_write and not saved_only:
    evaluate(study)
    write_tables(study)

# %% [markdown]
# ## One row, by hand
#
# Evaluation saves a line for each output $y$, with its rewards $r_1 \dots r_m$ on 0–1. These are
# the first few for the first run.

# %%
runs = next(iter(study.groups(study.evaluated_tasks()[0]).values()))
names = list(study.settings(runs[0]).rewards)
print(runs[0])
study.scores(runs[0], "test")[names].head().round(3)

# %% [markdown]
# A row of Table 1 has the mean of each reward, and two summaries over its $n$ outputs. Each is then
# averaged over the seeds.
#
# $$\text{product} = \frac{1000}{n}\sum_y \prod_j r_j(y) \qquad
# \text{average} = \frac{100}{n}\sum_y \frac1m \sum_j r_j(y)$$


# %%
def table_row(run):
    r = study.scores(run, "test")[names]
    summaries = {"product": 1000 * r.prod(axis=1).mean(), "average": 100 * r.mean(axis=1).mean()}
    return {**100 * r.mean(), **(summaries if len(names) > 1 else {})}


seeds = pd.DataFrame({f"seed {run.seed}": table_row(run) for run in runs})
seeds.assign(mean=seeds.mean(axis=1)).T.round(1)

# %% [markdown]
# That mean is the first row below, unless the task has splits: then the table is their mean.
#
# ## Table 1

# %%
display(*main_tables(study))

# %% [markdown]
# - **The product** is high only when single outputs do well on every reward, which high means do
#   not ensure.
# - **Mind the standard error.** A few outputs make up most of the product, so it is noisy. Gaps
#   between methods that are smaller than it, or than the range over seeds, rank nothing.
# - **Copying is hard to beat**, since it keeps all the content. A prompt has transferred style
#   only if its style column is high too.
#
# ## Is a gain more than the luck of the inputs?
#
# Much of the noise comes from which inputs were drawn, and all rows share those. So we compare
# each row with the baseline to beat, input by input. An interval that holds 1 decides nothing.
# These leave out the luck of the seeds, which the claims and questions below add.

# %%
for task in study.evaluated_tasks():
    display(show_table3(study, task))

# %% [markdown]
# ## Are the rewards being gamed?
#
# A prompt can please a classifier with a stock phrase or a stutter, or keep the content by
# copying. Such outputs show below, as does a style score that a second classifier does not share.
# Repetition lowers perplexity, so read the two together.

# %%
for task in study.evaluated_tasks():
    display(show_table4(study, task))

# %% [markdown]
# ## Do the paper's claims hold?
#
# Each claim comes down to a few comparisons. A difference has a 95% interval over both seeds and
# inputs, unless its caption says otherwise, so a study with one seed decides almost nothing. A
# claim is supported if the first is higher in all of its comparisons, and contradicted if it is
# clearly lower in one. Either verdict is about this profile's budget, and cannot refute what
# happens at the paper's. A study of other tasks or methods judges none of them.

# %%
judged = claims(study)

# %% [markdown]
# The paper's headline is that training on the product gives the highest product.

# %%
display(*judged[:1])

# %% [markdown]
# In its Table 1, `average` wins its own measure on style, with the most style and least content.

# %%
display(*judged[1:2])

# %% [markdown]
# It finds both measures of volume better than mixing gradients.

# %%
display(*judged[2:3])

# %% [markdown]
# It reads balance from the product, which one reward near 0 is enough to spoil.

# %%
display(*judged[3:4])

# %% [markdown]
# By the same measure it puts `mgda` slightly ahead of `average`. A slight lead takes many seeds to
# show, so read how large a difference the intervals rule out.

# %%
display(*judged[4:])

# %% [markdown]
# ## Two remarks
#
# The paper also says that one outlying output can carry a hypervolume, and that the learned prompts
# share tokens. It tests neither, so these are figures and not verdicts.

# %%
display(*observations(study))

# %% [markdown]
# ## What does the paper not ask?
#
# It compares its methods only with each other. The baselines say whether any of them was worth
# running.

# %%
display(*questions(study))

# %% [markdown]
# ## Which rows differ?
#
# Every row against every other one, whatever its method or learner.

# %%
display(*pairs(study))

# %% [markdown]
# [03_pairwise_plots](03_pairwise_plots.ipynb) shows the trade-offs behind these means.
