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
# # 02. Are the learned prompts any good?
#
# This notebook scores each run that [01_train](01_train.ipynb) has finished, and makes the paper's
# Table 1, with baselines. Until you have a run of your own, it shows the published study.
# The cells below compute the tables that are saved, so changing a cell changes the report.

# %%
from contextlib import suppress
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from IPython.display import display

from morl_lib.study import (
    EARNED,
    PAPER_OUTPUTS,
    PAPER_TABLE,
    RULES,
    WEAKEST,
    Comparison,
    Finding,
    ReportPart,
    Table,
    check_parameters,
    compare_rows,
    evaluate,
    follows_paper,
    format_estimates,
    format_splits,
    format_table1,
    marks,
    open_study,
    published_folder,
    quote,
    ratio,
    scale,
    values_of,
)

# %% tags=["parameters"]
profile = "quick"  # quick, cpu, paper, or the path of a params file
out = None  # the study's folder; by default outputs/<profile>
overrides = []  # changes to the profile, as for `morl study --set`
saved_only = False  # True shows the scores that the folder has, and loads no model
rebuild = False  # True does the same, and also saves the tables again, as `morl report` does

# %%
check_parameters()
study, may_write = open_study(profile, out, overrides, saved_only or rebuild)
print(study.profile.note)

# %% [markdown]
# Each run's checkpoint was chosen on validation inputs. Its greedy prompt is now scored on test
# inputs of every length. So are the baselines, under the same sampling noise and reward models:
#
# | baseline | what it tells us |
# |---|---|
# | no prompt | what the model does unasked |
# | plain instruction | what a person would type first |
# | untrained policy | what the policy's starting tokens give without any learning |
# | published prompts | what the paper reached with 12 million outputs (style only) |
# | copy the input | what doing nothing scores (style only) |
# | constant output | what one text scores, whatever the input |
#
# The scores are saved, and are not computed again unless the settings change. With a paid model,
# each row may cost up to `max_cost`, and one that needs more is left out.

# %% tags=["nbval-ignore-output"]
if may_write and not (saved_only or rebuild):
    evaluate(study)
report = ReportPart(study, "02_evaluate", may_write and (rebuild or not saved_only))
tasks = study.evaluated_tasks()

# %% [markdown]
# ## Table 1
#
# Everything starts from one frame. It has a line for each output $y$, with its rewards
# $r_1 \dots r_m$ on 0–1. In its index, `row` is the number of the test input. A reward that a task
# lacks is NaN.

# %%
rewards = study.rewards("test")
rewards.head().round(3)

# %% [markdown]
# A row of Table 1 has the mean of each reward, and two summaries over its $n$ outputs. Each is then
# averaged over the seeds.
#
# $$\text{product} = \frac{1000}{n}\sum_y \prod_j r_j(y) \qquad
# \text{average} = \frac{100}{n}\sum_y \frac1m \sum_j r_j(y)$$
#
# The *earned product* is the part of the product that an output owes to its own input. A later
# section works it out by hand. Add a column to `outputs`, and Table 1 has it too. `format_table1`
# shows the columns `x_min` and `x_max` as the range of `x`.

# %%
outputs = 100 * rewards
outputs["product"] = 1000 * rewards.prod(axis=1)
product_scale = {task: scale(study.headline(task)) for task in tasks}  # 100 for a lone reward
earned = study.earned()
outputs[EARNED] = earned.to_numpy() * rewards.index.get_level_values("task").map(product_scale)
outputs["average"] = 100 * rewards.mean(axis=1)


def by(frame, *levels):
    return frame.groupby(level=list(levels), sort=False)


by_seed = by(outputs, "task", "method", "seed").mean().join(study.text_measures())
seeds = by(by_seed, "task", "method")
product_by_input = by(outputs["product"], "task", "method", "row").mean()
columns = [
    seeds.size().rename("seeds"),
    seeds.mean(),
    by(product_by_input, "task", "method").sem().rename("product_se"),
    seeds.min().add_suffix("_min"),
    seeds.max().add_suffix("_max"),
]
table1 = pd.concat(columns, axis=1)

shown = {task: format_table1(study, task, table1.loc[task]) for task in tasks}
report.table("table1", "Table 1: rewards on test inputs", shown)

# %% [markdown]
# - **The product** is high only when single outputs do well on every reward. High means do not
#   ensure that.
# - **Mind the standard error.** A few outputs make up most of the product, so it is noisy. Gaps
#   between methods that are smaller than it, or than the range over seeds, rank nothing.
# - **The product can be gamed**, by copying the input or by one phrase that pleases the
#   classifiers. Such rows are marked, and their earned product is low.
# - **Only the paper's four methods count toward its claims.** `search` and `compose` are
#   [our own learners](../docs/learners.md), and a row marked `(edit …)` was trained with edited
#   code.
#
# Tasks named `<name>-1`, `<name>-2` and so on are splits of one data set, and get a table of their
# means too.

# %%
families = {name: splits for name, splits in study.families().items() if len(splits) > 1}
over_splits = {}
for name, splits in families.items():
    means = by(seeds.mean().loc[splits], "method")
    ranges = [means.min().add_suffix("_min"), means.max().add_suffix("_max")]
    over_splits[name] = pd.concat([means.size().rename("splits"), means.mean(), *ranges], axis=1)
    shown[name] = format_splits(study, name, over_splits[name])
report.show("Means over the splits", *(shown[name] for name in families))

# %% [markdown]
# Beside the paper's own Table 1, compare the order of the rows, and not their values.

# %%
WHY_VALUES_DIFFER = (
    "Values depend on the classifiers and on the budget. Ours may be fine-tuned stand-ins. The "
    "paper names no test split, size of GPT-2 or kind of BLEU, so those are our choices. That "
    "its product is 1000 × the expected product is our inference."
)
beside_paper = []
for task in [task for task in tasks if task in PAPER_TABLE and follows_paper(study)]:
    settings = study.profile.tasks[task]
    names = [*settings.rewards, "product", "average"]
    paper = pd.DataFrame(PAPER_TABLE[task], index=names).T.map("{:.1f}".format)
    ours = table1.loc[task][names].map("{:.1f}".format).reindex(paper.index, fill_value="not run")
    cells = (ours + " / " + paper).rename(columns=settings.label).reset_index(names="method")
    caption = f"{study.title(task)}. Each cell is ours / the paper's. {WHY_VALUES_DIFFER}"
    beside_paper.append(Table(cells, caption))
report.show("Beside the paper's Table 1", *beside_paper)

# %% [markdown]
# ## The earned product, by hand
#
# BERTScore gives any short text some credit against any input. So we also score each output $y$
# against four other inputs $x_1 \dots x_4$, about as long as its own input $x$. Their mean is the
# content that *chance* gives it, and only the rest is earned:
#
# $$\text{earned}(y) = \Big(\text{content}(y, x) - \frac14 \sum_i \text{content}(y, x_i)\Big)
# \times \text{style}(y) \times \text{sentiment}(y)$$
#
# A copy, which keeps every word of its input, earns 0. If several rewards compare an output with
# its row, as in translation, chance is the mean of their product over the four other rows.
#
# Here are two runs from [the study on an H100](../docs/findings.md), whatever your own study is.
# One's outputs depend on their input, and the other has learned a word that both classifiers like.
# They show only in a clone of the repository, which has their scores.

# %%
with suppress(FileNotFoundError):  # a project made by `morl init` has no published study
    two_runs = pd.read_parquet(published_folder() / "h100" / "earned-by-hand.parquet")
    two_runs["chance"] = two_runs[["other 1", "other 2", "other 3", "other 4"]].mean(axis=1)
    classifiers = two_runs["style"] * two_runs["sentiment"]
    two_runs["product"] = two_runs["content"] * classifiers
    two_runs["earned"] = (two_runs["content"] - two_runs["chance"]) * classifiers
    two_runs.loc[two_runs["is copy"], "earned"] = 0

    numbers = 100 * two_runs[["content", "chance", "style", "sentiment"]]
    numbers[["product", "earned"]] = 1000 * two_runs[["product", "earned"]]
    texts = two_runs[["input", "output"]].dropna().map(quote)
    display(Table(two_runs[["run"]].join(texts, how="right").join(numbers), "The first outputs."))
    means = numbers.groupby(two_runs["run"], sort=False).mean().reset_index()
    display(Table(means, "Means over all the test outputs of each run."))

# %% [markdown]
# ## The headline
#
# All rows share their inputs, so two rows are compared input by input. `compare` gives their
# difference with a 95% interval over both seeds and inputs. The *baseline to beat* is the best of
# the paper's prompts, or else the plain instruction, or else no prompt.

# %%
by_input = outputs.groupby(level=["task", "method", "seed", "row"]).mean()
by_input[WEAKEST] = by_input[rewards.columns].min(axis=1)  # the claims show this measure too
compare = partial(compare_rows, by_input)
learned = {task: list(dict.fromkeys(r.label for r in study.evaluated_runs(task))) for task in tasks}


# %%
def in_words(task, baseline):
    if baseline.startswith("published") and task in PAPER_TABLE:
        return "the paper's prompt"
    plain = {"no prompt": "no prompt", "plain instruction": "the instruction"}
    return plain.get(baseline, f"“{baseline}”")


def against_rival(task, leader):
    """How the leader's score ends the finding, and a sentence with the interval."""
    if not study.rival(task):
        return ".", "No baseline to beat has scores."
    rival = study.rival(task).label
    comparison = compare(task, study.headline(task), leader, rival)
    verdict = {"higher": "a clear gain", "lower": "a clear loss"}.get(comparison.result)
    details = f"The difference from “{rival}” is {comparison.gap.text('+.1f', ' to ')}"
    if np.isnan(comparison.gap.low):
        verdict = "too few seeds to tell"
        details += ". One seed gives no interval."
    else:
        details += ", with a 95% interval over seeds and test inputs."
    if not round(comparison.gap.value, 1):
        verdict = "no difference"
    against = f" against {comparison.second_value:.1f} for {in_words(task, rival)}"
    return f"{against}: {verdict or 'a gap that may be luck'}.", details


def over_the_splits(name, leader, baselines):
    """The same for a task with several splits, against the baseline with the best mean."""
    if baselines.empty:
        return ".", ""
    rival = baselines.idxmax()
    by_split = table1[study.headline(families[name][0])].loc[families[name]].unstack("method")
    wins = (by_split[leader] > by_split[rival]).sum()
    against = f" against {baselines[rival]:.1f} for {in_words(name, rival)}"
    return f"{against}, and is ahead on {wins} of {len(by_split)} splits.", ""


# %% [markdown]
# A row named `no-<part>` is an *ablation*: the row before those, with that part taken out.


# %%
def ablations(task):
    sentences = ""
    whole = None
    for label in [entry.label for entry in study.profile.entries(task)]:
        if not label.startswith("no-"):
            whole = label
        elif {whole, label} <= set(learned[task]):
            comparison = compare(task, study.headline(task), whole, label)
            gap = comparison.gap.value
            change = f"{'loses' if gap >= 0 else 'gains'} {abs(gap):.1f}"
            doubt = ", perhaps by luck" if comparison.result == "undecided" else ""
            sentences += f" Without its {label.removeprefix('no-')}, “{whole}” {change}{doubt}."
    return sentences


# %%
def headline(name, splits):
    """What was found, and the details. A row that copies or ignores its input cannot lead."""
    task = splits[0]
    measure = study.headline(task)  # the product, or else the task's only reward
    means = (over_splits[name] if name in families else table1.loc[task])[measure]
    is_learned = means.index.isin([label for split in splits for label in learned[split]])
    gamed = pd.concat(marks(study, split) for split in splits).groupby(level=0).max()[means.index]
    if (gamed[is_learned] != "").all():
        return f"On {name}, every learned row has runs that copy or ignore their input.", ""

    leader = means[is_learned & (gamed == "")].idxmax()
    if name in families:
        ending, details = over_the_splits(name, leader, means[~is_learned & (gamed == "")])
    else:
        ending, details = against_rival(task, leader)
    finding = f"On {name}, the best learned row, “{leader}”, scores {means[leader]:.1f}{ending}"
    finding += "" if name in families else ablations(task)
    cheats = [f"“{label}”" for label in means.index[is_learned & (gamed != "")]]
    if cheats:
        finding += f" Left out, for runs that copy or ignore their input: {', '.join(cheats)}."

    unit = "product of an output's rewards" if measure == "product" else f"reward “{measure}”"
    details = f"On {name}, a score is {scale(measure)} × the mean {unit}, on test inputs. {details}"
    higher = means[(gamed != "") & (means > means[leader])]
    if len(higher):
        listed = ", ".join(f"“{method}” ({score:.1f})" for method, score in higher.items())
        details += f" Copying or ignoring the input gives higher ones: {listed}."
    return finding, details.strip()


for name, splits in study.families().items():
    report.headline(name, *headline(name, splits), shown[name])

# %% [markdown]
# ## Do the paper's claims hold?
#
# Each claim comes down to a few comparisons, which its table lists. It is *supported* if the first
# method is higher in all of them. It is *contradicted* if the first is lower in one, after
# Bonferroni's correction. A study with one seed has no intervals, and so decides nothing. A study
# of other tasks or methods judges none of the claims.

# %%
claims = [rule.judged_by(compare) for rule in RULES if follows_paper(study)]
budget = max((study.profile.budget(e) for e in study.profile.runs if e.has_policy), default=1)
limit = (
    f"One of the paper's runs draws {PAPER_OUTPUTS // budget:,} times as many outputs as one of "
    "these, so this study cannot refute what happens at the paper's budget."
)
limits = [Table(pd.DataFrame(), limit)] if claims and PAPER_OUTPUTS // budget > 1 else []
report.show("The paper's claims, on the trained runs", *limits, *claims)

# %% [markdown]
# ## Table 3: is a gain more than the luck of the inputs?
#
# This is each row's product as a multiple of that of the baseline to beat. If the interval includes
# 1, no difference is shown. The ratio is given again under any *second opinion*: another model for
# one of the rewards, which training never saw.


# %%
def table3(task):
    settings = study.profile.tasks[task]
    r = study.rewards("test", task)
    variants = {"ratio": r}
    for name in settings.second_opinions:
        second = study.audits(task)[f"second {name}"].to_numpy()
        variants[f"ratio with second {name}"] = r.assign(**{name: second})
    if settings.guards():
        variants["ratio without guards"] = r[settings.objectives()]

    if earned.loc[task].notna().all():
        variants["ratio of earned scores"] = earned.loc[[task]].to_frame()

    rival = study.rival(task).label
    ratios = pd.DataFrame(index=table1.loc[task].index)
    for column, variant in variants.items():
        products = by(variant.prod(axis=1), "method", "row").mean().unstack("method").sort_index()
        ratios[column] = [ratio(products[m].values, products[rival].values) for m in ratios.index]
    caption = (
        f"{study.title(task)}. The “{study.headline(task)}” score, averaged over seeds, as a "
        f"multiple of that of “{rival}”. Brackets give a 95% paired bootstrap interval over test "
        "inputs, which leaves out the variance over seeds."
    )
    return format_estimates(ratios, caption, number=3)


parts = {task: table3(task) for task in tasks if study.rival(task)}
report.table("table3", "Table 3: gain over the baseline to beat", parts)

# %% [markdown]
# ## Table 4: are the rewards being gamed?
#
# A prompt can please a classifier with a stock phrase or a stutter, or keep the content by
# copying. Such outputs show below, as does a style score that a second classifier does not share.
# Repetition lowers perplexity, so read the two together.


# %%
def table4(task):
    settings = study.profile.tasks[task]
    audits = by(study.audits(task), "method", "seed")
    shares = 100 * audits.mean()
    table = shares[["blank", "copy", "repeats", "same"]]
    # `nats` is an output's negative log-likelihood.
    table["perplexity"] = np.exp(audits["nats"].sum() / audits["tokens"].sum().replace(0, np.nan))
    table = table.join(shares.filter(like="second "))
    caption = (
        f"{study.title(task)}. The percentage of test outputs that are blank, copy their input, "
        "repeat themselves or are the same as another input's, and their perplexity under "
        f"{Path(study.profile.evaluation.fluency.name).name}, where lower is more fluent."
    )
    if settings.second_opinions:
        caption += " A second score, on 0–100, is from a model that training never saw."
    if settings.guards():
        table = table.join(shares[["keeps", "echo", "opening"]]).join(without_guards(task))
        caption += (
            " “keeps” counts outputs with every word of their input, and “echo” those that repeat "
            "the prompt. “opening” counts those that start with the commonest first word that is "
            "not in the input. The bare product leaves out the guards, which are pass/fail rewards."
        )
    in_order = table.loc[table1.loc[task].index]
    return Table(in_order.reset_index(), caption, number=4)


def without_guards(task):
    """A guard is a reward of 0 or 1 that rules out one way of gaming the others."""
    objectives = study.rewards("test", task)[study.profile.tasks[task].objectives()]
    bare = by(1000 * objectives.prod(axis=1), "method", "seed").mean()
    summaries = study.frame(lambda row: pd.json_normalize(study.evaluation_summary(row)), task)
    tokens = summaries.droplevel(["task", "row"]).get("prompt_tokens", np.nan)
    return pd.DataFrame({"bare product": bare, "prompt tokens": tokens}, bare.index)


report.table("table4", "Table 4: are the rewards being gamed?", {t: table4(t) for t in tasks})

# %% [markdown]
# ## What does the paper not ask?
#
# It compares its methods only with each other. The baselines say whether any of them was worth
# running.

# %%
ABOUT = "Differences are on the scale of Table 1, with 95% intervals over seeds and test inputs."
plain_rivals = [
    compare(task, study.headline(task), method, rival)
    for task in tasks
    for rival in ("plain instruction", "copy the input")
    if rival in table1.loc[task].index
    for method in learned[task]
]
title = "Do learned prompts beat a plain instruction, and copying the input?"
questions = [Finding(title, ABOUT, plain_rivals)]

# %%
earned_gains = [
    compare(task, EARNED, method, study.rival(task).label)._replace(measure="earned score")
    for task in tasks
    if study.rival(task) and earned.loc[task].notna().all()
    for method in learned[task]
]
questions.append(Finding("Do they earn more than the baseline to beat?", ABOUT, earned_gains))

# %%
gains = []
for task in [task for task in tasks if "untrained policy" in table1.loc[task].index]:
    measure = study.headline(task)
    gains.append(compare(task, measure, "untrained policy", "no prompt"))
    entries = {run.label: run.entry for run in study.evaluated_runs(task)}
    for method, entry in entries.items():
        # A variant with other options may start from another policy.
        if entry.has_policy and study.profile.learner(entry) == study.profile.sql:
            gains.append(compare(task, measure, method, "untrained policy"))
caption = (
    f"{ABOUT} The untrained policy writes random prompts from the shortlist, if there is one. A "
    "method's gain over it is what training and the choice of a checkpoint add."
)
title = "How much of the gain is the shortlist's, and how much is learning?"
questions.append(Finding(title, caption, gains))

# %%
transfers = []
for task in tasks:
    measure = study.headline(task)
    scores = {
        row.label: scale(measure) * study.scores(row, "test")[measure].groupby("row").mean().values
        for row in filter(study.is_evaluated, study.transfers(task))
    }
    for label in [label for label in scores if label != "no prompt" and "no prompt" in scores]:
        model = study.profile.tasks[task].transfer_model
        on_model = f"{measure} on {getattr(model, 'path', None) or Path(model.name).name}"
        comparison = Comparison(task, on_model, label, "no prompt")
        transfers.append(comparison.of(scores[label], scores["no prompt"]))
caption = (
    "A learner's best prompt is that of its run with the highest validation score. Each is one "
    "prompt (for a conditioned policy, its most frequent), so the 95% intervals are over inputs."
)
questions.append(Finding("Does a prompt transfer to another model?", caption, transfers))
report.show("Further questions", *questions)

# %% [markdown]
# ## Which rows differ?
#
# Every row against every other one, whatever its method or learner.


# %%
def all_pairs(task):
    measure = study.headline(task)
    methods = list(table1.loc[task].index)
    values = {method: values_of(by_input, task, measure, method) for method in methods}
    for method in methods:
        if table1.loc[task]["seeds"][method] == 1:  # [inputs], so its interval is over those alone
            values[method] = values[method].ravel()
    pairs = [
        Comparison(task, measure, first, second).of(values[first], values[second])
        for first, second in combinations(methods, 2)
    ]
    caption = (
        f"{ABOUT} For a row with one seed they are over inputs alone. There is no correction for "
        "multiple comparisons, so about 5% of the intervals exclude the true difference."
    )
    return Finding(f"Each row against each other one, on {task}", caption, pairs)


report.show("Every pair of rows", *map(all_pairs, tasks))

# %% [markdown]
# [03_pairwise_plots](03_pairwise_plots.ipynb) shows the trade-offs behind these means.
