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
# The paper's Table 2, from the examples that [02_evaluate](02_evaluate.ipynb) saved, and then the
# report. No model is loaded. Until you have a run of your own, it shows the published study.

# %%
import re
from collections import Counter
from itertools import combinations
from os.path import relpath

import numpy as np
import pandas as pd
from IPython.display import display

from morl_lib import load_run
from morl_lib.methods import METHODS
from morl_lib.study import (
    Comparison,
    Estimate,
    Finding,
    ReportPart,
    Table,
    check_parameters,
    follows_paper,
    open_study,
    quote,
    scale,
    write_report,
)

# %% tags=["parameters"]
profile = "quick"  # quick, cpu, paper, or the path of a params file
out = None  # the study's folder; by default outputs/<profile>
overrides = []  # changes to the profile, as for `morl study --set`

# %%
check_parameters()
study, may_write = open_study(profile, out, overrides)
report = ReportPart(study, "04_prompt_tables", may_write)
tasks = study.evaluated_tasks()
print(study.profile.note)

# %% [markdown]
# ## Table 2: the best outputs, and typical ones
#
# The paper shows outputs picked for their high scores. Beside each of those we put the output
# with the median product, which is nearer to what a user of the prompt would get. Texts are shown
# in quotes, because a leading space changes a prompt's tokens.


# %%
def table2(task):
    settings = study.profile.tasks[task]
    first_seeds = {}
    for run in study.evaluated_runs(task):
        first_seeds.setdefault(run.label, run)
    examples = [study.saved(run, "examples").assign(method=m) for m, run in first_seeds.items()]
    rows = pd.concat(examples, ignore_index=True)
    texts = rows.filter(["prompt", "input", "reference", "output"]).map(quote)
    scores = 100 * rows[list(settings.rewards)]
    table = pd.concat([rows[["method", "example"]], texts, scores], axis=1)
    caption = (
        f"{study.title(task)}. For the first seed of each method, the test output with the highest "
        f"“{study.headline(task)}” score (best) and the median one (typical)."
    )
    return Table(table.rename(columns=settings.label), caption, number=2, numbers=table)


report.table("table2", "Table 2: best and typical outputs", {task: table2(task) for task in tasks})

# %% [markdown]
# A row's product is a mean over outputs, and a few of them may make up most of it. Here it stands
# beside the median output's, and the share that comes from the best tenth of the outputs.

# %%
rows = {}
products = study.rewards("test").prod(axis=1)
for (task, method), values in products.groupby(level=["task", "method"], sort=False):
    values = scale(study.headline(task)) * values
    best = values.nlargest(max(len(values) // 10, 1))
    rows[task, method] = {
        "mean": values.mean(),
        "median": values.median(),
        "% from the best tenth": 100 * best.sum() / (values.sum() or 1),
    }
pd.DataFrame(rows).T.round(1)

# %% [markdown]
# ## The prompts
#
# These are each run's best prompt on validation inputs, and the fixed baselines. Nothing asks a
# prompt to be grammatical. `load_run(folder).best_prompt` gives the exact string.


# %%
GAMING = {
    "copies": "Most of its outputs copy their input.",
    "same": "Most of its outputs are the same as another input's.",
    "": "",
}


def caveats(run):
    applies = {
        "It writes a prompt for each input, and this is only its most frequent.": (
            study.scores(run, "test", by="prompt").index.nunique() > 1
        ),
        "On validation, a reward was below its floor.": not study.summary(run)["floors_met"],
    }
    sentences = [sentence for sentence, is_so in applies.items() if is_so]
    return " ".join([GAMING[study.gaming(run)], *sentences]).strip()


def code_for(run):
    """The exported code, if the prompt needs more than its text. Otherwise it is empty."""
    needs_code = label_words(run.task) or study.best_prompt(run).parts.layout == "turns"
    return load_run(study.path(run)).export() if needs_code else ""


def label_words(task):
    """A classifier's: "learn", or each label's given word."""
    return getattr(study.profile.tasks[task].model, "labels", None)


def scored_prompts(task):
    """A line for each prompt, and its test means. The highest score comes first."""
    settings = study.profile.tasks[task]
    names = list(dict.fromkeys([study.headline(task), *settings.rewards]))
    lines = {}
    for row in filter(study.is_evaluated, study.baselines(task)):
        if row.prompt is not None:
            is_usable = not label_words(task)  # a baseline has no code to go with its words
            is_offered = is_usable and not study.gaming(row)
            note = GAMING[study.gaming(row)]
            lines[row] = (row.label, row.prompt, note, is_offered, row.prompt if is_usable else "")
    # Each learner offers its best run on validation, so that no seed is chosen for its test score.
    # A prompt whose test outputs mostly copy or ignore their input is passed over.
    offered = study.best_runs(task).values()
    for run in study.evaluated_runs(task):
        prompt = study.best_prompt(run)
        name = f"{run.label}, seed {run.seed}"
        lines[run] = (name, prompt, caveats(run), run in offered, code_for(run) or prompt)

    columns = ["from", "prompt", "note", "offered", "to copy"]
    folders = list(map(str, lines))
    about = pd.DataFrame(lines.values(), folders, columns, dtype=object).assign(row=list(lines))
    means = pd.DataFrame([study.scores(row, "test")[names].mean() for row in lines], folders)
    means = (means * list(map(scale, names))).sort_values(names[0], ascending=False, kind="stable")
    return about.loc[means.index], means.rename(columns=settings.label)


# %%
prompts = {task: scored_prompts(task) for task in tasks}
tables = []
for task, (about, means) in prompts.items():
    texts = about[["from"]].assign(prompt=about["prompt"].map(quote))
    notes = about[["note"]] if about["note"].any() else None
    caption = f"{study.title(task)}. Means on test inputs, on the scales of Table 1."
    if (about["to copy"] != about["prompt"]).any():
        caption += " A prompt with label words or chat turns is copied as code."
    rows = pd.concat([texts, means, notes], axis=1)
    tables.append(Table(rows, caption, to_copy=about["to copy"]))
report.show("Every prompt, with its scores", *tables)

# %% [markdown]
# The report opens with one prompt to copy for each task, and says why it was picked. If the task
# has several splits, the prompt is from the learned row with the best mean over them.


# %%
def pick(task):
    """The prompt's row in `prompts`, and the reason for it."""
    about, _ = prompts[task]
    offered = list(about["row"][about["offered"].astype(bool)])
    if len(offered) > 1:
        return offered[0], "It was picked for that score, which flatters it a little."
    if offered and offered[0] not in study.evaluated_runs(task):
        return offered[0], "Every learned prompt mostly copies or ignores its input."
    return next(iter(offered), None), "It was picked on validation rows."


def pick_from_splits(splits):
    runs = [run for task in splits for run in study.evaluated_runs(task) if not study.gaming(run)]
    if not runs:
        return pick(splits[0])
    scores = [study.scores(run, "test")["product"].mean() for run in runs]
    leader = pd.Series(scores).groupby([run.label for run in runs]).mean().idxmax()
    best = max((run for run in runs if run.label == leader), key=study.validation_product)
    return best, f"That is on one split, {best.task}, picked for its validation score."


# %%
for name, splits in study.families().items():
    row, reason = pick(splits[0]) if len(splits) == 1 else pick_from_splits(splits)
    if row is None:
        continue
    about, means = prompts[row.task]
    best = about.loc[str(row)]
    score = means.loc[str(row)].iloc[0]
    sentences = [f"It is from “{best['from']}”, and its test score is {score:.1f}.", reason]
    code = "" if best["to copy"] == best["prompt"] else best["to copy"]
    if label_words(row.task) == "learn":
        sentences.append("The code holds its learned label words, of which some may be offensive.")
    elif code:
        sentences.append("The code holds its label words or chat turns.")
    about_it = " ".join([*sentences, best["note"]]).strip()
    report.offer_prompt(name, row.task, best["prompt"], about_it, code)

# %% [markdown]
# The paper remarks that its methods' prompts share tokens, but does not test that. Untrained
# policies share some too, so we compare with those.

# %%
CHANCE_DRAWS = 2000  # sets of untrained prompts, which leaves 50 beyond each end of the interval


def words_of(prompt):
    """In lower case. Tokens may meet with no space, as in `whereinWhereas`."""
    found = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\WA-Za-z]+", prompt)
    return {word.lower() for word in found}


def against_chance(task, runs):
    pairs = [
        (i, j)
        for (i, one), (j, other) in combinations(enumerate(runs), 2)
        if one.label != other.label and one.seed != other.seed
    ]
    untrained = [row for row in study.rows(task) if row.label == "untrained policy"]
    comparison = Comparison(task, "% of pairs", "learned", "chance")
    if not pairs or not untrained:
        return comparison

    def sharing(prompts):
        return 100 * np.mean([bool(prompts[i] & prompts[j]) for i, j in pairs])

    learned = sharing([words_of(study.best_prompt(run)) for run in runs])
    drawn = [words_of(p) for row in untrained for p in study.scores(row, "test", by="prompt").index]
    draws = np.random.default_rng(0).integers(len(drawn), size=(CHANCE_DRAWS, len(runs)))
    chance = np.array([sharing([drawn[i] for i in draw]) for draw in draws])
    low, high = np.quantile(learned - chance, [0.025, 0.975])
    gap = Estimate(learned - chance.mean(), low, high)
    return comparison._replace(first_value=learned, second_value=chance.mean(), gap=gap)


# %%
comparisons = []
caption = (
    "Of the pairs of best prompts that differ in both method and seed, the percentage with a word "
    "in common, whatever its case. “Chance” is that percentage for untrained prompts, and the "
    f"interval is from {CHANCE_DRAWS:,} such draws. Tokens that join in lower case count as one "
    "word, so some sharing is missed."
)
for task in tasks if follows_paper(study) else []:
    runs = [run for run in study.evaluated_runs(task) if run.label in METHODS]
    comparisons.append(against_chance(task, runs))
    counts = Counter(word for run in runs for word in sorted(words_of(study.best_prompt(run))))
    shared = [f"{count} hold {quote(word)}" for word, count in counts.most_common(4) if count > 1]
    caption += f" Of {len(runs)} prompts on {task}, {', '.join(shared) or 'no two share a word'}."
finding = Finding("Do the methods' best prompts share tokens?", caption, comparisons)
report.show("The paper's remark on shared tokens", finding)

# %% [markdown]
# ## The best of several outputs
#
# No prompt makes GPT-2 rewrite well in one draw, but one can draw 16 outputs and keep the best, as
# `morl_lib.compare(…, best_of=16)` does. `benchmarks/best_of.py` picks by the rewards, and rules
# out copies of the input and echoes of the prompt. It then scores the picks with a second style
# classifier, which took no part in picking.

# %%
if (study.folder / "best-of.csv").is_file():
    scores = pd.read_csv(study.folder / "best-of.csv").drop(columns="prompt")
    display(Table(scores, "Style, on test inputs. “best of” counts the outputs drawn for one."))
    winners = pd.read_parquet(study.folder / "best-of-examples.parquet")
    texts = winners[["input", "output"]].map(quote)
    caption = "Our prompt's best of 16. These are the first test inputs, and not hand-picked."
    display(Table(texts.join(100 * winners.drop(columns=texts.columns)), caption))
else:
    print("This study has no such scores.")

# %% [markdown]
# ## Runs and models
#
# Two rows compare fairly only under the same budget, and scores only under the same models.


# %% tags=["nbval-ignore-output"]
def run_line(run):
    models = study.evaluation_summary(run)["provenance"]["models"].values()
    return {
        "run": str(run),
        "outputs drawn": study.summary(run)["samples_used"],
        "chosen at step": study.summary(run)["best_step"],
        "floors": ", ".join(f"{name} {floor}" for name, floor in run.entry.floors.items()),
        "trained on": "training rewards" if run.entry.training_rewards else "reported rewards",
        "scored in": " and ".join(sorted({model["precision"] for model in models})),
    }


def model_lines(task):
    settings = study.profile.tasks[task]
    parts = {"frozen model": settings.model, **settings.rewards}
    parts |= {f"{name}, in training": part for name, part in settings.training_rewards.items()}
    parts |= {f"second {name}": part for name, part in settings.second_opinions.items()}
    for role, part in parts.items():
        options = part.model_dump()
        source = options.get("name") or options.get("model") or options.get("path") or ""
        source = source.get("name") or source.get("path") if isinstance(source, dict) else source
        yield {"task": task, "role": role, "kind": options.get("kind", ""), "source": source}


runs = [run_line(run) for task in tasks for run in study.evaluated_runs(task)]
models = [line for splits in study.families().values() for line in model_lines(splits[0])]
report.show(
    "Runs and models",
    Table(pd.DataFrame(runs), "Training rewards differ only where marked “in training” below."),
    Table(pd.DataFrame(models), "A stand-in is a classifier that the study fine-tuned itself."),
)

# %% [markdown]
# ## The report
#
# One page collects what notebooks 02 to 04 have shown. `morl report DIR` runs the three of them
# again from a terminal, on the saved scores.

# %% tags=["nbval-ignore-output"]
page = write_report(study) if may_write else study.folder / "report.html"
print(relpath(page))
