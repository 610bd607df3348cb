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
# A masked model fills a gap in a text. Put a prompt and a gap after an input, and the words that
# the model expects there give its label, with no training of weights. We first learn a prompt for
# label words that we give. Then we learn the words too, on your file if you name one, and export
# the classifier. The sample reviews and questions are model-written and model-labelled.

# %%
import runpy
from pathlib import Path

import pandas as pd
import seaborn as sns
import transformers

from morl_lib import HFModel, compare, optimize, rewards
from morl_lib.study import (
    Table,
    as_table,
    check_parameters,
    find_project,
    panels,
    quote,
    split,
    styled,
)

# %% tags=["parameters"]
data = None  # a file of labelled texts; by default questions.csv
input_column = "sentence"
label_column = "label"
labels = "learn"  # or the model's word for each label, as in {"negative": "terrible", …}
instruction = "It was"
model = "distilbert/distilroberta-base"
precision = "auto"  # "float32" gives the same numbers on every processor
max_samples = 2000
given_words = {"negative": "terrible", "positive": "great"}  # for the sections on reviews
out = None  # the run's folder; by default outputs/classifier
overwrite = False  # True deletes the run in that folder, as a change to the task requires

# %%
check_parameters()
project = find_project()
TEMPLATE = "{input} {prompt} <mask> ."

# %% [markdown]
# ## A prompt for given words
#
# Each label of these short reviews has one word, so all the work is left to the prompt. We learn on
# the probability of the right label, which moves with every word of the prompt, where accuracy
# moves only when an answer flips. A quarter of the rows is put aside, to test the learned prompt
# beside the one that it started from.

# %% tags=["nbval-ignore-output"]
reviews = as_table(project / "notebooks" / "opinions.csv", "sentence", "label")
train, test = split(reviews, "test", balanced=True)
by_words = {
    "model": HFModel(model, labels=given_words, precision=precision),
    "template": TEMPLATE,
    "rewards": {"probability": rewards.label_probability()},
}
learned = optimize(train, **by_words, instruction="It was", max_samples=max_samples).best_prompt
compare(list(dict.fromkeys([learned, "It was"])), test, **by_words)

# %% [markdown]
# ## Your rows
#
# Again, a quarter of each label's rows is put aside.

# %%
sample = "questions.csv" if labels == "learn" else "opinions.csv"
rows = as_table(data or project / "notebooks" / sample, input_column, label_column)
seen, unseen = split(rows, "test", balanced=True)
shown = seen[["input", "reference"]].drop_duplicates("reference").map(quote)
Table(shown, f"{len(seen)} rows to learn from, {len(unseen)} aside.")

# %% [markdown]
# ## Learned words
#
# One pass over the training rows gives a prompt its words: for each label, a few whose weighted
# log-probabilities tell that label from the others. The prompt is then scored on rows that its
# words were not fitted on. Good words can leave a prompt nothing to add. **On the sample questions
# they do, so the run tries several prompts and keeps none**, and warns of that.

# %% tags=["nbval-ignore-output"]
task = {
    "model": HFModel(model, labels=labels, precision=precision),
    "template": TEMPLATE,
    "rewards": {"probability": rewards.label_probability()},
}
folder = Path(str(out or project / "outputs/classifier")).expanduser()
options = {"max_samples": max_samples, "out": folder, "overwrite": overwrite}
result = optimize(seen, **task, instruction=instruction, **options)
tried = result.validated[["prompt", "probability"]]
Table(tried.assign(prompt=tried["prompt"].map(quote)), "On validation rows.", decimals=3)

# %%
prompt = result.best_prompt
print(f"The prompt is {quote(prompt)}." if prompt else "The words do best with no prompt.")
words = [
    (label, ", ".join([word.strip() for word, weight in own["words"].items() if weight > 0][:8]))
    for label, own in (prompt.words or {}).items()
]
Table(pd.DataFrame(words, columns=["label", "words"]), "The words that speak most for each label.")

# %% [markdown]
# ## Is it right on every label?
#
# A classifier can score fairly well by giving up on a label. The method `product` multiplies the
# labels' recalls, so it gains nothing by that. The matrix shows which labels are taken for which.


# %%
@styled
def confusion(outputs):
    names = sorted({*outputs["reference"], *outputs["output"]})
    counts = pd.crosstab(outputs["reference"], outputs["output"])
    counts = counts.reindex(index=names, columns=names, fill_value=0)
    right = outputs["reference"].eq(outputs["output"]).sum()
    figure, [axis] = panels(1, f"{right} of {len(outputs)} unseen rows are right", size=3.8)
    sns.heatmap(counts, annot=True, fmt="d", cmap="Blues", cbar=False, square=True, ax=axis)
    axis.set(xlabel="predicted", ylabel="the right label")
    axis.tick_params(axis="y", rotation=0)
    return figure


evidence = compare([prompt], unseen, **task)
print(evidence.accuracy.iloc[0].round(2).to_dict())
confusion(evidence.outputs)

# %% [markdown]
# ## A rare label
#
# Say that one review in six is negative. A prompt that always says "positive" is then 83% right,
# and accuracy hardly notices the rest. With `groups="reference"`, each label's rows are a group,
# and the method weighs the groups' recalls against each other. We return to the given words, so
# that only the prompt can move the balance.

# %% tags=["nbval-ignore-output"]
place = reviews.groupby("reference").cumcount()
lopsided = reviews[place < reviews["reference"].map({"negative": 8, "positive": 40})]
checks = reviews[place >= 40]  # 40 of each label, so that both recalls can be measured
by_label = by_words | {"rewards": {"recall": rewards.exact()}, "groups": "reference"}
instructions = ["It was", "I felt", "The rest was"]
options = {"instruction": instructions, "validation": checks, "max_samples": max_samples}
balanced = optimize(lopsided, **by_label, **options)

# %% [markdown]
# The front now has an axis for each label. `choose` takes a floor on either one.

# %% tags=["nbval-ignore-output"]
floor = min(0.95, balanced.front["recall: negative"].max())
careful = balanced.choose(floors={"recall: negative": floor})
print(f"The best prompt that finds {floor:.0%} of the negative reviews is {quote(careful)}")
balanced.plot("recall: positive", "recall: negative", chosen=careful)

# %% [markdown]
# These rows chose the prompts. For a figure to quote, give `compare` new rows, with `groups`.
#
# ## Take it with you
#
# The exported file needs only transformers. It has `generate` for the label, and `probabilities`.

# %% tags=["nbval-ignore-output"]
prompt.export(folder / "classifier.py")
transformers.logging.set_verbosity_error()  # or it lists the weights that it does not need
exported = runpy.run_path(str(folder / "classifier.py"))

# %% tags=["nbval-ignore-output"]
texts = unseen["input"][-5:]
probabilities = pd.DataFrame([exported["probabilities"](text) for text in texts])
probabilities.insert(0, "", list(map(quote, texts)))
Table(probabilities, "Probabilities from the exported code.", decimals=2)
