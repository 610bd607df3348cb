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
# # 05. Which prompt suits your trade-off?
#
# A run validates several prompts, and none is best on every reward. This notebook opens saved runs,
# with no model, and lets you choose among their prompts.

# %%
from morl_lib.study import Explorer, Table, check_parameters, find_project, quote

# %% tags=["parameters"]
out = None  # a run's folder, or any folder above some runs; by default outputs/

# %% tags=["nbval-ignore-output"]
check_parameters()
explorer = Explorer(out or find_project() / "outputs")
explorer

# %% [markdown]
# ## How to use it
#
# 1. **Pick** a task, some of its runs, and two axes: rewards, their product, or the tokens that the
#    model reads. A point is one prompt, with 95% intervals, and the line is the *front*: the
#    prompts that no other beats on both. A square marks a prompt that you started from, and a
#    dashed line what scores with no model. Rewards are on 0–100 and the product is × 1000, as in
#    the report.
# 2. **Move the weights and limits.** Of the prompts within the limit on tokens, the star goes to
#    the best that meets the floors $f$, which start as the run's. While all weights are 1, that is
#    the run's own choice, or among several runs the highest product. Other weights are powers of
#    the mean rewards, and 0 ignores a reward.
#
#    $$\max\; \prod_j (\mathbb E\, r_j)^{w_j} \quad\text{such that}\quad \mathbb E\, r_j \ge f_j$$
# 3. **Click a point**, or pick it from the list, to read its outputs. The published runs come
#    without their texts, so for this pick one that you made.
# 4. **Edit its prompt, or type your own,** and press the button. Only this loads the model. Rewards
#    that need models of their own wait for a second button. If the run used functions of yours,
#    give them again: `Explorer(folder, model=…, rewards={…})`. An edited prompt is plain text; one
#    that you leave as it is keeps its turns and its nearest examples. The box follows the selected
#    point, and a button brings back an edit that it replaced.
# 5. **Take it away.** `explorer.export("prompt.py")` or `"prompt.json"` saves the one in the box,
#    and returns the file's path.
#
# Several runs of a study stand side by side as their results, with the report's test scores. Pick
# one run to see every prompt that it validated, under the rewards that it trained with. Either way,
# score your choice on fresh inputs before you quote it.
#
# The panel needs a running kernel. A saved notebook keeps its ranking, on 0–1, and its plot:

# %%
ranking = explorer.means[explorer.names].head().reset_index(names=["run", "prompt"])
Table(ranking.assign(prompt=ranking["prompt"].map(quote)), "The first five.", decimals=2)

# %%
# %matplotlib inline
explorer.scatter.figure

# %% [markdown]
# [06_your_own_task](06_your_own_task.ipynb) makes a run from a file of your own.
