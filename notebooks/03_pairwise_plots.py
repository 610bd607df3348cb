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
# saved. No model is loaded. To see the published study, set `out = "../outputs/published"`.

# %%
from IPython.display import display

from morl_lib.study.notebook import check_parameters
from morl_lib.study.report import write_figures
from morl_lib.study.study import Study

# %% tags=["parameters"]
profile = "quick"  # quick, cpu, paper, or the path of a params file
out = None  # the study's folder; by default outputs/<profile>
overrides = []  # changes to the profile, as for `morl study --set`

# %%
check_parameters()
study = Study.evaluated(Study.open(profile, out, overrides).folder)
figures = write_figures(study)  # also saved in the study's folder, as PNG and PDF
print(study.profile.note)

# %% [markdown]
# ## Who is ahead?
#
# This is Table 1's product column. Where two methods' seeds overlap, their order may be luck.

# %%
figures.pop("products")

# %% [markdown]
# ## Figure 1: one input, many outputs
#
# Each dot is one output for the first validation input, on the first two rewards. The pale
# staircase is their hypervolume: it depends on the outermost dots alone. The dark rectangle has the
# area of their expected product, to which every dot contributes. Dots that hug an axis raise the
# average and leave both small.

# %%
figures.pop("figure1", "With one reward there is no trade-off to draw.")

# %% [markdown]
# ## Figures 5 and 6: many inputs
#
# Each small mark is now one validation input under one prompt sampled from the policy, averaged
# over its outputs. A balanced method fills the upper right. Objective collapse shows as marks
# pressed against an edge: high on one reward, and near zero on the other. If the profile has
# `curve_points`, a last figure shows what each learner had reached as it drew its outputs.

# %%
display(*figures.values())

# %% [markdown]
# The large marks are each method's centre. Where the clouds are far wider than the gaps between
# their centres, the input matters more than the method.
#
# Numbers cannot say whether the outputs read well. [04_prompt_tables](04_prompt_tables.ipynb) shows
# the text.
