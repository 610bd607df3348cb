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
# to pull a short line of praise out of a mixed review. The 160 reviews and their lines of praise
# are model-written. Change the parameters and the rewards to make the task yours.

# %%
import re
import runpy
from pathlib import Path

import pandas as pd

from morl_lib import HFModel, compare, optimize, rewards
from morl_lib.data import as_table, split
from morl_lib.profiles.project import find_project
from morl_lib.show.text import Table, quote
from morl_lib.study.notebook import check_parameters

# %% tags=["parameters"]
data = None  # a CSV, TSV, JSON, Parquet, Excel or text file; by default reviews.csv
input_column = "review"
reference_column = None  # the wanted outputs, if your file has them; in reviews.csv, "praise"
instruction = "Quote only what the reviewer liked."
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
classifier = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
max_samples = 500
out = None  # the run's folder; by default outputs/praise

# %% [markdown]
# ## The inputs
#
# `optimize` takes a file's path as it is. We read it here only to put some rows aside, so that the
# last comparison is on inputs that chose nothing.

# %%
check_parameters()
project = find_project()
if data is None:
    rows = as_table(project / "notebooks/reviews.csv", input_column, reference_column or "praise")
else:
    rows = as_table(data, input_column, reference_column or "reference")
seen, unseen = split(rows, "test")
shown = seen.filter(["input", "reference"]).head(3).map(quote)
Table(shown, f"{len(seen)} rows to learn from, {len(unseen)} aside.")

# %% [markdown]
# ## The rewards
#
# A reward gives each output a number from 0 to 1. Three of these are built in, and one is a plain
# function. They compete: a copy of the review is faithful, but is neither short nor all positive.
# The last is a *guard*, which gives 0 to such a copy whatever the others think of it.


# %%
def faithful(outputs, inputs, references):
    """The share of an output's words that are the review's own, out of at least four."""
    shares = []
    for output, review in zip(outputs, inputs, strict=True):
        said, own = (re.findall(r"\w+", text.lower()) for text in (output, review))
        shares.append(sum(word in own for word in said) / max(len(said), 4))
    return shares


# %%
task = {
    "model": HFModel(model, temperature=0, chat=False),  # so small a model does better unwrapped
    "template": "{prompt}\nReview: {input}\nPraise:",
    "stop": "line",
    "rewards": {
        "faithful": faithful,
        "positive": rewards.classifier(classifier, label="positive"),
        "short": rewards.length(most=10),
        "not a copy": rewards.not_copied(),
    },
}

# %% [markdown]
# ## The prompt
#
# Given an `instruction`, `optimize` composes a prompt of it and up to four examples, and maximises
# the mean product of the rewards. The examples come from the references, or without those from the
# model's own best outputs. If you interrupt the kernel, you get the best so far. Read any warning:
# it says when outputs look wrong, or when a gain may be luck.

# %% tags=["nbval-ignore-output"]
folder = Path(str(out or project / "outputs/praise")).expanduser()
result = optimize(seen, **task, instruction=instruction, max_samples=max_samples, out=folder)
print(result.best_prompt)

# %% [markdown]
# ## Is it better than what you would type?
#
# `compare` scores prompts on the same rows, and gives each one's gain over the last with an
# interval. It also counts the signs of gaming, and shows outputs.

# %% tags=["nbval-ignore-output"]
compare([result.best_prompt, "", instruction], unseen, **task, samples=1)

# %% [markdown]
# ## Take it with you
#
# `export` writes the prompt, the template and the decoding settings as plain transformers code.

# %% tags=["nbval-ignore-output"]
result.export(folder / "prompt.py")
generate = runpy.run_path(str(folder / "prompt.py"))["generate"]
examples = pd.DataFrame({"input": unseen["input"][-5:]})
examples["output"] = examples["input"].map(generate)
Table(examples.map(quote), "Outputs of the exported code.")

# %% [markdown]
# [05_explore](05_explore.ipynb) lets you choose another trade-off among the validated prompts. To
# compare methods and seeds on your task, write it in a params file, as `params/reviews.yaml` does,
# and give that to `morl study`.
