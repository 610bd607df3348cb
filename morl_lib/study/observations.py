"""Figures on two remarks of the paper, which it does not offer as results. They get no verdict."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import combinations

import numpy as np
import torch

from morl_lib.methods import METHODS
from morl_lib.runs.intervals import Estimate
from morl_lib.runs.show.text import quote
from morl_lib.study.findings import Comparison, Observation
from morl_lib.study.paper import TASKS, follows_paper, others
from morl_lib.study.study import Run, Study

GROUP_SIZES = (4, 16, 128)  # outputs for each prompt: this project's, and up to the paper's
CHANCE_DRAWS = 2000  # sets of untrained prompts, which leaves 50 beyond each end of the interval
COMMONEST = 4  # words that a caption names


def observations(study: Study) -> list[Observation]:
    return [outliers(study), shared_words(study)] if follows_paper(study) else []


def outliers(study: Study) -> Observation:
    samples = study.profile.evaluation.volume_samples
    comparisons = []
    sizes = [size for size in GROUP_SIZES if size <= samples]
    for task in TASKS:
        names = list(study.profile.tasks[task].rewards)
        clouds = [study.scores(run, "volume")[names] for run in study.evaluated_runs(task)]
        rewards = [cloud.to_numpy().reshape(-1, samples, len(names)) for cloud in clouds]
        for size in sizes:
            moved = {
                method: np.array([[shift(each, method, size) for each in run] for run in rewards])
                for method in METHODS
            }
            for other in others("hvi"):
                comparison = Comparison(task, f"% moved, {size} outputs", "hvi", other)
                comparisons.append(comparison.of(moved["hvi"], moved[other], paired=True))
    return Observation(
        "How much does hvi hang on one output?",
        "How far each method's reward moves when the output with the highest product is left out. "
        f"Every run's prompt wrote {samples} outputs for each of "
        f"{study.profile.evaluation.volume_inputs} validation inputs, and these are cut into "
        "groups. Intervals are over inputs and all the runs, whatever their method. A volume "
        "is set by its outermost points, so hvi can move most on pure noise too. This describes "
        "the measure, and does not show that outliers mislead training.",
        comparisons or [Comparison("both", "% moved", "hvi", "the others")],
    )


def shift(rewards: np.ndarray, method: str, size: int) -> float:
    """The change in percent when each group of `rewards` `[samples, objectives]` loses its best."""
    whole_groups = len(rewards) // size
    groups = torch.tensor(rewards[: whole_groups * size]).unflatten(0, (-1, size))
    order = groups.prod(-1, keepdim=True).argsort(dim=1, stable=True)
    ranked = groups.take_along_dim(order, 1)
    whole = METHODS[method](ranked, 1)
    without = METHODS[method](ranked[:, :-1], 1)
    return (100 * (whole - without).abs().sum() / whole.sum()).nan_to_num().item()


def shared_words(study: Study) -> Observation:
    return Observation(
        "Do the methods' best prompts share tokens?",
        "Of the pairs of best prompts that differ in both method and seed, the percentage with a "
        "word in common, whatever its case. Chance is the same for prompts of the untrained "
        f"policy, and the interval is from {CHANCE_DRAWS:,} such draws. Tokens that join in lower "
        "case count as one word, so some sharing is missed. "
        + " ".join(commonest(study, task) for task in TASKS),
        [against_chance(study, task) for task in TASKS],
    )


def best_words(study: Study, task: str) -> dict[Run, set[str]]:
    runs = [run for run in study.evaluated_runs(task) if run.label in METHODS]
    return {run: words(study.summary(run)["best_prompt"]) for run in runs}


def commonest(study: Study, task: str) -> str:
    prompts = best_words(study, task).values()
    counts = Counter(word for prompt in prompts for word in sorted(prompt)).most_common(COMMONEST)
    shared = ", ".join(f"{count} hold {quote(word)}" for word, count in counts if count > 1)
    return f"Of {len(prompts)} prompts on {task}, {shared or 'no two share a word'}."


def against_chance(study: Study, task: str) -> Comparison:
    """How often the best prompts share a word, against untrained ones. Seeds must differ."""
    best = best_words(study, task)
    pairs = list(unrelated(list(best)))
    comparison = Comparison(task, "% of pairs", "learned", "chance")
    untrained = study.groups(task).get("untrained policy")
    if not pairs or not untrained:
        return comparison

    def sharing(prompts: list[set[str]]) -> float:
        return 100 * sum(bool(prompts[i] & prompts[j]) for i, j in pairs) / len(pairs)

    learned = sharing(list(best.values()))
    pool = [words(p) for row in untrained for p in study.scores(row, "test", by="prompt").index]
    draws = np.random.default_rng(0).integers(len(pool), size=(CHANCE_DRAWS, len(best)))
    chance = np.array([sharing([pool[i] for i in draw]) for draw in draws])
    low, high = learned - np.quantile(chance, [0.975, 0.025])
    gap = Estimate(learned - chance.mean(), low, high, np.mean(chance <= learned).item())
    return comparison._replace(first_value=learned, second_value=chance.mean(), gap=gap)


def unrelated(runs: list[Run]) -> Iterator[tuple[int, int]]:
    for (i, one), (j, other) in combinations(enumerate(runs), 2):
        if one.label != other.label and one.seed != other.seed:
            yield i, j


def words(prompt: str) -> set[str]:
    """A prompt's words in lower case. Tokens may meet with no space, as in `whereinWhereas`."""
    found = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\WA-Za-z]+", prompt)
    return {word.lower() for word in found}
