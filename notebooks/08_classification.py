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
# # 08. Can a prompt turn a masked model into a classifier?
#
# A masked model fills a gap in a text. Put a prompt and a gap after a review, and the likelier of
# “great” and “terrible” there is a label, with no training of weights. We go from a labelled CSV
# file to an exported classifier. The 160 sentences are model-written and model-labelled.

# %%
import runpy
from pathlib import Path

import pandas as pd
import transformers

from morl_lib import HFModel, compare, optimize, rewards
from morl_lib.data import as_table, split
from morl_lib.profiles.project import find_project
from morl_lib.show.text import Table, quote
from morl_lib.study.notebook import check_parameters

# %% tags=["parameters"]
data = None  # a file of labelled texts; by default opinions.csv
input_column = "sentence"
label_column = "label"
labels = {"negative": " terrible", "positive": " great"}  # the model's word for each label
instruction = "It was"
model = "distilbert/distilroberta-base"
max_samples = 3000
out = None  # the run's folder; by default outputs/classifier

# %% [markdown]
# ## The rows
#
# A quarter of each label's rows is put aside for the last comparison.

# %%
check_parameters()
project = find_project()
rows = as_table(data or project / "notebooks/opinions.csv", input_column, label_column)
seen, unseen = split(rows, "test", balanced=True)
shown = seen[["input", "reference"]].head(4).map(quote)
Table(shown, f"{len(seen)} rows to learn from, {len(unseen)} aside.")

# %% [markdown]
# ## The task
#
# One pass of the model gives each label's probability, and the output is the likeliest label. We
# learn on the probability of the right one, which moves with every word of the prompt, where
# accuracy moves only when an answer flips.

# %%
task = {
    "model": HFModel(model, labels=labels),
    "template": "{input} {prompt} <mask> .",
    "rewards": {"probability": rewards.label_probability()},
}

# %% [markdown]
# ## The prompt
#
# On a masked model, `optimize` edits the instruction a word at a time. It puts the right label's
# word in the gap, masks a place in the prompt instead, and tries the words that the model proposes.

# %% tags=["nbval-ignore-output"]
folder = Path(str(out or project / "outputs/classifier")).expanduser()
result = optimize(seen, **task, instruction=instruction, max_samples=max_samples, out=folder)
result

# %% [markdown]
# ## Is it right more often, and on every label?
#
# A prompt can score fairly well by nearly always giving one answer, so read the accuracy for each
# label.

# %% tags=["nbval-ignore-output"]
judged = task | {"rewards": {"right": rewards.exact()}}
compare([result.best_prompt, instruction], unseen, **judged, samples=1)

# %% [markdown]
# ## Take it with you
#
# The exported file needs only transformers. It has `generate` for the label, and `probabilities`.

# %% tags=["nbval-ignore-output"]
result.export(folder / "classifier.py")
transformers.logging.set_verbosity_error()  # or it lists the weights that it does not need
exported = runpy.run_path(str(folder / "classifier.py"))
texts = unseen["input"][-5:]
chances = pd.DataFrame([exported["probabilities"](text) for text in texts])
chances.insert(0, "", list(map(quote, texts)))
Table(chances, "Probabilities from the exported code.", decimals=2)
