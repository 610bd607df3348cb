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
# We start from a CSV file, see what each further token of prompt buys, pick a prompt under a limit,
# and export it. The task here is to tag a one-line review with the thing that it is about. The 120
# reviews are model-written and model-labelled. Change the parameters and the rewards to make the
# task yours.

# %%
import runpy
from pathlib import Path

from morl_lib import HFModel, compare, optimize, rewards
from morl_lib.study import Table, as_table, check_parameters, fields_of, find_project, quote, split

# %% tags=["parameters"]
data = None  # a CSV, TSV, JSON, Parquet, Excel or text file; by default remarks.csv
input_column = "review"
reference_column = None  # the wanted outputs, if your file has them; in remarks.csv, "subject"
instruction = "Name the thing that the review is about."
template = None  # what the model reads: {prompt}, {input}, and any other column in braces
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
classifier = None  # a sentiment classifier, to reward positive outputs too
precision = "auto"  # or "float32", in which processors agree most closely
max_samples = 800
max_tokens = None  # the most that the model may read for an input
out = None  # the run's folder; by default outputs/subjects
overwrite = False  # True deletes the run in that folder, as a change to the task requires

# %% [markdown]
# ## The inputs
#
# `optimize` takes a file's path as it is. We read it here only to put some rows aside, so that the
# last comparison is on inputs that chose nothing.

# %%
check_parameters()
project = find_project()
if data is None:
    data = project / "notebooks/remarks.csv"
    reference_column = reference_column or "subject"
input_name = input_column.capitalize()
output_name = (reference_column or "output").capitalize()
template = template or f"{{prompt}}\n{input_name}: {{input}}\n{output_name}:"
fields = fields_of(template)
rows = as_table(data, input_column, reference_column or "reference", if_present=fields)
seen, unseen = split(rows, "test")
shown = seen.filter(["input", "reference"]).head(3).map(quote)
Table(shown, f"{len(seen)} rows to learn from, {len(unseen)} aside.")

# %% [markdown]
# ## The rewards
#
# A reward gives each output a number from 0 to 1. With references, an output is simply right or
# wrong. Without them we describe a good one, with a plain function and two built-in rewards. Cost
# needs no reward, since the tokens that the model reads are an axis of every front.


# %%
def faithful(outputs, inputs, references):
    """The share of an output's words that its input has."""
    shares = []
    for output, review in zip(outputs, inputs, strict=True):
        words = output.lower().split()
        shares.append(sum(word in review.lower() for word in words) / max(len(words), 1))
    return shares


if "reference" in rows:
    goals = {"right": rewards.exact(loose=True)}
else:  # with a guard, since a copy of the input is faithful too
    goals = {"faithful": faithful, "short": rewards.length(most=3), "new": rewards.not_copied()}
if classifier:
    goals["positive"] = rewards.classifier(classifier, label="positive", precision=precision)

task = {  # as plain text, which takes fewer tokens than a chat
    "model": HFModel(model, temperature=0, chat=False, precision=precision),
    "template": template,
    "stop": "line",
    "rewards": goals,
}
print("Template:", quote(template))
print("Rewards:", *goals)

# %% [markdown]
# ## The front
#
# Given an `instruction`, `optimize` composes prompts of it and some examples. The *front* holds the
# validated prompts that no other beats on both quality and cost. If you interrupt the kernel, you
# get the best so far. Read any warning: it says when outputs look wrong, or a gain may be luck.

# %% tags=["nbval-ignore-output"]
folder = Path(str(out or project / "outputs/subjects")).expanduser()
options = {"max_samples": max_samples, "out": folder, "overwrite": overwrite}
result = optimize(seen, **task, instruction=instruction, **options)

# %%
result.front_table()

# %% [markdown]
# ## Pick one
#
# `choose` gives the best prompt within a limit on tokens, or above `floors` on the rewards. It
# draws nothing, so try as many limits as you like. Unless you set `max_tokens`, we take the
# cheapest prompt that is as good as the best, to within one standard error.

# %%
scores = result.validated
best = scores.iloc[0]
margin = min(best["product_se"], best["product"] / 2)  # a low score's error can equal the score
as_good = scores[scores["product"] >= best["product"] - margin]
limit = max_tokens or as_good["tokens"].min()
if best["product"] > 0:
    prompt = result.choose(max_tokens=limit)
    print(f"Within {limit:.0f} tokens:\n\n{prompt}")
else:
    prompt = result.prompt_named(instruction)
    print("No prompt scored above 0, so we keep your instruction. Check the rewards and template.")
result.plot(chosen=prompt)

# %% [markdown]
# ## Does it hold on rows that chose nothing?
#
# `compare` scores prompts on the same rows, and gives each one's gain over the last with an
# interval. It also counts the signs of gaming, and shows outputs.

# %%
rivals = [each for each in (prompt, result.choose()) if each != instruction]
compare([*dict.fromkeys(rivals), instruction], unseen, **task)

# %% [markdown]
# ## Take it with you
#
# `export` writes the prompt, the template and the decoding settings as plain transformers code. A
# path that ends in `.json` gets chat messages.

# %% tags=["nbval-ignore-output"]
prompt.export(folder / "prompt.py")
generate = runpy.run_path(str(folder / "prompt.py"))["generate"]

# %%
examples = unseen.filter(["input", *fields]).tail()
examples["output"] = [generate(row.pop("input"), **row) for row in examples.to_dict("records")]
Table(examples.map(quote), "Outputs of the exported code.")

# %% [markdown]
# [05_explore](05_explore.ipynb) lets you choose among this run's prompts with sliders.
# For a hosted model, give an [`Endpoint`](../docs/chat-models.md) as the model. To compare methods
# and seeds on your task, write it in a params file, as `params/reviews.yaml` does, and give that to
# `morl study`.
