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
# to tag a one-line review with the thing that it is about, so that many can be counted by subject.
# The 120 reviews are model-written and model-labelled. Change the parameters and the rewards to
# make the task yours.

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
data = None  # a CSV, TSV, JSON, Parquet, Excel or text file; by default remarks.csv
input_column = "review"
reference_column = None  # the wanted outputs, if your file has them; in remarks.csv, "subject"
instruction = "Name the thing that the review is about."
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
classifier = None  # a sentiment classifier, to reward positive outputs too
max_samples = 600
out = None  # the run's folder; by default outputs/subjects

# %% [markdown]
# ## The inputs
#
# `optimize` takes a file's path as it is. We read it here only to put some rows aside, so that the
# last comparison is on inputs that chose nothing.

# %%
check_parameters()
project = find_project()
if data is None:
    rows = as_table(project / "notebooks/remarks.csv", input_column, reference_column or "subject")
else:
    rows = as_table(data, input_column, reference_column or "reference")
seen, unseen = split(rows, "test")
shown = seen.filter(["input", "reference"]).head(3).map(quote)
Table(shown, f"{len(seen)} rows to learn from, {len(unseen)} aside.")

# %% [markdown]
# ## The rewards
#
# A reward gives each output a number from 0 to 1. One here is a plain function, and the others are
# built in. `cheap` looks at the prompt and not the output, so it competes with the rest: examples
# help the model, and every word of them is paid for on every call.


# %%
def faithful(outputs, inputs, references):
    """The share of an output's words that are the review's own."""
    shares = []
    for output, review in zip(outputs, inputs, strict=True):
        said, own = (re.findall(r"\w+", text.lower()) for text in (output, review))
        shares.append(sum(word in own for word in said) / max(len(said), 1))
    return shares


# %%
goals = {"faithful": faithful, "cheap": rewards.prompt_length(most=50)}
if "reference" in rows:
    goals["right"] = rewards.exact(loose=True)
else:  # a guard, since a copy of the review is faithful too
    goals |= {"short": rewards.length(most=3), "not a copy": rewards.not_copied()}
if classifier:
    goals["positive"] = rewards.classifier(classifier, label="positive")

task = {
    "model": HFModel(model, temperature=0, chat=False),  # so small a model does better unwrapped
    "template": "{prompt}\nReview: {input}\nSubject:",
    "stop": "line",
    "rewards": goals,
}

# %% [markdown]
# ## The prompt
#
# Given an `instruction`, `optimize` composes a prompt of it and up to four examples, and maximises
# the mean product of the rewards. The examples come from the references, or without those from the
# model's own best outputs. If you interrupt the kernel, you get the best so far. Read any warning:
# it says when outputs look wrong, or when a gain may be luck.

# %% tags=["nbval-ignore-output"]
folder = Path(str(out or project / "outputs/subjects")).expanduser()
result = optimize(seen, **task, instruction=instruction, max_samples=max_samples, out=folder)
print(result.best_prompt)

# %% [markdown]
# The *front* holds the validated prompts that no other beats on every reward.

# %% tags=["nbval-ignore-output"]
result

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
