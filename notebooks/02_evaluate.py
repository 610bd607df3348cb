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
# To see the published study, set `out = "../outputs/published"` and `saved_only = True`.

# %%
from IPython.display import display

from morl_lib.study.checks import show_table3, show_table4
from morl_lib.study.claims import claims
from morl_lib.study.evaluation import evaluate
from morl_lib.study.notebook import check_parameters
from morl_lib.study.pairs import pairs
from morl_lib.study.questions import questions
from morl_lib.study.study import Study
from morl_lib.study.tables import show_table1

# %% tags=["parameters"]
profile = "quick"  # quick, cpu, paper, or the path of a params file
out = None  # the study's folder; by default outputs/<profile>
overrides = []  # changes to the profile, as for `morl study --set`
saved_only = False  # True shows the scores that the folder has, and loads no model

# %%
check_parameters()
study = Study.open(profile, out, overrides)
if saved_only:
    study = Study.evaluated(study.folder)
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
# A row named `search-…` is [our own learner](../docs/learners.md), which has no part in the paper's
# claims. The scores are saved, and are not computed again unless the settings change.

# %% tags=["nbval-ignore-output"]
if not saved_only:
    evaluate(study)

# %%
for task in study.evaluated_tasks():
    display(show_table1(study, task))

# %% [markdown]
# ## How to read it
#
# - **The product** is 1000 × the mean over outputs of the three rewards multiplied together. It is
#   high only when single outputs do well on all three, which three high means do not ensure.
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
# happens at the paper's.

# %%
display(*claims(study))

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
