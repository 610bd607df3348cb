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
# # 04. What do the prompts and their outputs look like?
#
# The paper's Table 2, from the examples that [02_evaluate](02_evaluate.ipynb) saved. No model is
# loaded. To see the published study, set `out = "../outputs/published"`.

# %%
from os.path import relpath

from IPython.display import display

from morl_lib.study.notebook import check_parameters
from morl_lib.study.report import prompts_table, write_report
from morl_lib.study.study import Study
from morl_lib.study.tables import show_table2

# %% tags=["parameters"]
profile = "quick"  # quick, cpu, paper, or the path of a params file
out = None  # the study's folder; by default outputs/<profile>
overrides = []  # changes to the profile, as for `morl study --set`

# %%
check_parameters()
study = Study.evaluated(Study.open(profile, out, overrides).folder)
print(study.profile.note)

# %% [markdown]
# ## The prompts
#
# Nothing asks a prompt to be grammatical. It is shown in quotes because a leading space changes
# its tokens; `load_run(folder).best_prompt` gives the exact string.

# %%
prompts_table(study)

# %% [markdown]
# ## Table 2: the best outputs, and typical ones
#
# The paper shows outputs picked for their high scores. Beside each of those we put the output
# with the median product, which is nearer to what a user of the prompt would get.

# %%
for task in study.evaluated_tasks():
    display(show_table2(study, task))

# %% [markdown]
# ## The report
#
# One page gathers every table and figure, and the tables are saved as CSV and LaTeX beside it.
# `morl report DIR` does the same from a terminal.

# %% tags=["nbval-ignore-output"]
print(relpath(write_report(study)))
