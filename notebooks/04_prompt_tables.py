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
# loaded. Until you have a run of your own, it shows the published study.

# %%
from os.path import relpath

import pandas as pd
from IPython.display import display

from morl_lib.study import (
    Table,
    check_parameters,
    open_study,
    quote,
    scale,
    scored_prompts,
    show_table2,
    write_report,
)

# %% tags=["parameters"]
profile = "quick"  # quick, cpu, paper, or the path of a params file
out = None  # the study's folder; by default outputs/<profile>
overrides = []  # changes to the profile, as for `morl study --set`

# %%
check_parameters()
study, may_write = open_study(profile, out, overrides)
print(study.profile.note)

# %% [markdown]
# ## The prompts
#
# Nothing asks a prompt to be grammatical. It is shown in quotes because a leading space changes
# its tokens; `load_run(folder).best_prompt` gives the exact string.

# %%
for task in study.evaluated_tasks():
    prompts = scored_prompts(study, task)
    texts = pd.DataFrame([{"from": each.label, "prompt": quote(each.text)} for each in prompts])
    scores = pd.DataFrame([each.scores for each in prompts])
    scores = scores.rename(columns=study.profile.tasks[task].label)
    caption = f"{task.capitalize()}. Means on test inputs, with the best first."
    display(Table(pd.concat([texts, scores], axis=1), caption))
    for each in prompts:
        if each.words:
            words = [(label, ", ".join(own)) for label, own in each.words.items()]
            caption = f"The label words of {each.label}, the strongest first."
            display(Table(pd.DataFrame(words, columns=["label", "words"]), caption))

# %% [markdown]
# ## Is the best output typical?
#
# A row's product is a mean over outputs, and a few of them may make up most of it. Here it stands
# beside the median output's, and the share that comes from the best tenth of the outputs.

# %%
rows = {}
for task in study.evaluated_tasks():
    for label, seeds in study.groups(task).items():
        measure = study.headline(task)  # the product, or else the only reward
        values = scale(measure) * pd.concat(study.scores(seed, "test")[measure] for seed in seeds)
        best = values.nlargest(max(len(values) // 10, 1))
        rows[task, label] = {
            "mean": values.mean(),
            "median": values.median(),
            "% from the best tenth": 100 * best.sum() / (values.sum() or 1),
        }
pd.DataFrame(rows).T.round(1)

# %% [markdown]
# ## Table 2: the best outputs, and typical ones
#
# The paper shows outputs picked for their high scores. Beside each of those we put the output
# with the median product, which is nearer to what a user of the prompt would get.

# %%
for task in study.evaluated_tasks():
    display(show_table2(study, task))

# %% [markdown]
# ## The best of several outputs
#
# No prompt makes GPT-2 rewrite well in one draw, but `compare(…, best_of=16)` keeps the best of 16,
# at 16 times the cost. `benchmarks/best_of.py` chooses by the rewards and two guards, and then
# judges by a second style classifier, which chose nothing.

# %%
if (study.folder / "best-of.csv").is_file():
    scores = pd.read_csv(study.folder / "best-of.csv").drop(columns="prompt")
    display(Table(scores, "Style, on test inputs. Each kept output costs `best of` outputs."))
    winners = pd.read_parquet(study.folder / "best-of-examples.parquet")
    texts = winners[["input", "output"]].map(quote)
    caption = "Our prompt's best of 16 for the first test inputs, picked by nothing else."
    display(Table(texts.join(100 * winners.drop(columns=texts.columns)), caption))
else:
    print("This study has no such scores.")

# %% [markdown]
# ## The report
#
# One page gathers every table and figure, and the tables are saved as CSV and LaTeX beside it.
# It keeps the figures that notebook 03 drew. `morl report DIR` rebuilds it all from a terminal.

# %% tags=["nbval-ignore-output"]
report = write_report(study, redraw=False) if may_write else study.folder / "report.html"
print(relpath(report))
