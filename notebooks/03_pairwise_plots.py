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
# # 03. How do the methods trade one reward for another?
#
# The paper's Figures 1, 5 and 6, drawn from the scores that [02_evaluate](02_evaluate.ipynb)
# saved. No model is loaded. Until you have a run of your own, it shows the published study.

# %%
import moocore
import pandas as pd
from IPython.display import Image, display

from morl_lib.study import check_parameters, open_study, pairwise_name, plots, save_figure

# %% tags=["parameters"]
profile = "quick"  # quick, cpu, paper, or the path of a params file
out = None  # the study's folder; by default outputs/<profile>
overrides = []  # changes to the profile, as for `morl study --set`

# %%
check_parameters()
study, may_write = open_study(profile, out, overrides)
print(study.profile.note)
tasks = plots.trading_tasks(study)
if not tasks:
    print("With one reward there is no trade-off to draw.")


def show(name, figure):
    """It is also saved in the study's folder, as PNG and PDF."""
    if may_write:
        path = save_figure(study, name, figure)
        display(Image(path, width=round(figure.dpi * figure.get_figwidth())))
    else:
        display(figure)


# %% [markdown]
# ## Who is ahead?
#
# This is Table 1's product, or its only reward. Where two methods' seeds overlap, their order may
# be luck.

# %%
show("products", plots.products(study))

# %% [markdown]
# ## Figure 1: one input, many outputs
#
# Take one validation input, a prompt's outputs $y_1 \dots y_k$ for it, and the first two rewards.
# The paper gives those points two volumes:
#
# $$\text{hypervolume} = \operatorname{area}\,\bigcup_i\, [0, r(y_i)] \qquad
# \text{expected product} = \frac1k \sum_i r_1(y_i)\, r_2(y_i)$$

# %%
samples = study.profile.evaluation.volume_samples
volumes = {}
for task in tasks[:1]:
    for run in study.evaluated_runs(task):
        r = study.scores(run, "volume")[plots.objectives_of(study, task)[:2]][:samples].to_numpy()
        both = moocore.hypervolume(r, ref=[0, 0], maximise=True), r.prod(1).mean()
        volumes.setdefault(run.label, both)  # the first seed's
pd.DataFrame(volumes, index=["hypervolume", "expected product"]).round(2)

# %% [markdown]
# The pale staircase is the hypervolume: it depends on the outermost dots alone. The dark rectangle
# has the area of the expected product, to which every dot contributes. Dots that hug an axis raise
# the average and leave both small.

# %%
for task in tasks[:1]:
    show("figure1", plots.figure1(study, task))

# %% [markdown]
# ## Figure 5: many inputs
#
# Each mark is now one validation input, averaged over its outputs. As in the paper, its prompt is
# *sampled* from the policy, while Table 1 has the policy's greedy prompt. A policy that has not
# settled samples worse prompts than its greedy one, so the two differ. These are their means, on
# 0–1:


# %%
def means(task, split):
    runs = study.evaluated_runs(task)
    scores = pd.concat([study.scores(run, split) for run in runs], keys=[run.label for run in runs])
    return scores[plots.objectives_of(study, task)].groupby(level=0, sort=False).mean()


for task in tasks[:1]:
    both = {"sampled, on validation": means(task, "figure"), "greedy, on test": means(task, "test")}
    display(pd.concat(both, axis=1).round(2))

# %% [markdown]
# A balanced method fills the upper right. *Objective collapse* shows as marks pressed against an
# edge: high on one reward, and near zero on the other.

# %%
for task in tasks[:1]:
    show(pairwise_name(task), plots.pairwise(study, task))

# %% [markdown]
# Where the clouds are far wider than the gaps between their means, the input matters more than
# the method. Where the seeds mingle in the lower row, so does luck.
#
# The paper's Figure 6 is the same for translation. Any further task follows it, and then what more
# outputs buy, if the profile sets `evaluation.curve_points`.

# %%
for task in tasks[1:]:
    show(pairwise_name(task), plots.pairwise(study, task))
if study.profile.evaluation.curve_points:
    show("budget", plots.budget(study))

# %% [markdown]
# Numbers cannot say whether the outputs read well. [04_prompt_tables](04_prompt_tables.ipynb) shows
# the text.
