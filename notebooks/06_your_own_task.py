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
# # 06. Can it learn a prompt for your task?
#
# We start from a CSV file and end with a prompt that works without this library. The task here is
# to turn a mixed review into a short, positive line that is still about the same thing. The 160
# reviews are model-written. Change the parameters and the rewards to make the task yours.

# %%
import runpy

import pandas as pd

from morl_lib import Search, Shortlist, optimize, rewards, score
from morl_lib.data import as_table, split
from morl_lib.profiles.project import find_project
from morl_lib.show.text import Table, quote
from morl_lib.study.notebook import check_parameters

# %% tags=["parameters"]
data = None  # a CSV, TSV, JSONL, Parquet, Excel or text file; by default reviews.csv
input_column = "review"
model = "google/flan-t5-small"
classifier = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
max_samples = 3000
out = None  # the run's folder; by default outputs/your-task

# %% [markdown]
# ## The inputs
#
# `optimize` takes a file's path as it is. We read it here only to put some rows aside, so that the
# last comparison is on inputs that the search never saw.

# %%
check_parameters()
project = find_project()
seen, unseen = split(as_table(data or project / "notebooks/reviews.csv", input_column), "test")
Table(seen[["input"]].head(3).map(quote), f"{len(seen)} inputs to learn from, {len(unseen)} aside.")

# %% [markdown]
# ## The rewards
#
# A reward gives each output a number from 0 to 1. Two of these are built in, and one is a plain
# function. They compete: copying the review keeps its words, but is neither short nor positive.


# %%
def own_words(outputs, inputs, references):
    """How much of the review's vocabulary an output keeps; six words earn it all."""
    pairs = zip(outputs, inputs, strict=True)
    return [min(len(set(a.lower().split()) & set(b.lower().split())) / 6, 1) for a, b in pairs]


# %%
goals = {
    "faithful": own_words,
    "positive": rewards.classifier(classifier, label="positive"),
    "short": rewards.length(most=10),
}

# %% [markdown]
# ## The search
#
# It maximises the mean product of the three. Whole words keep the prompt readable, and a shortlist
# from the commonest words saves a minute. If you interrupt the kernel, you get the best so far.

# %% tags=["nbval-ignore-output"]
learner = Search(whole_words=True, shortlist=Shortlist(words=8000), scouts=2)
out = out or project / "outputs/your-task"
result = optimize(
    seen, model=model, rewards=goals, learner=learner, max_samples=max_samples, out=out
)
result

# %% [markdown]
# Each row of the front is best for some trade-off; [05_explore](05_explore.ipynb) lets you choose.
#
# ## Is it better than no prompt?

# %% tags=["nbval-ignore-output"]
prompts = [result.best_prompt, "", "Write a short, positive summary:"]
scores = score(prompts, unseen, model=model, rewards=goals, samples=4)
Table(scores.assign(prompt=scores["prompt"].map(quote)), "Means on unseen inputs.", decimals=2)

# %% [markdown]
# ## Take it with you
#
# `export` writes the prompt, the template and the sampling settings as plain transformers code.
# Read what it writes before you trust the scores: a prompt can please a reward in ways that you did
# not intend. Here flan-T5 may simply repeat the prompt and the review, since `faithful` pays in
# full for a copy and `short` takes only about half away. The cure is a stricter reward.

# %% tags=["nbval-ignore-output"]
result.export(f"{out}/prompt.py")
generate = runpy.run_path(f"{out}/prompt.py")["generate"]
examples = pd.DataFrame({"input": unseen["input"][:5]})
examples["output"] = examples["input"].map(generate)
Table(examples.map(quote), "Outputs of the exported code.")

# %% [markdown]
# To compare methods and seeds on your task, write it in a params file, as `params/reviews.yaml`
# does, and give that to `morl study`.
