"""What a user should know before they trust a run's prompt."""

from collections.abc import Iterator

import pandas as pd
import torch

from morl_lib.base.intervals import difference
from morl_lib.learners.job import Job
from morl_lib.run.audit import letters, signs
from morl_lib.run.result import FINISHED, Result
from morl_lib.show.text import quote

LIMITS = {  # the share of outputs that is worth a warning, and what is wrong with them
    "blank": (0.25, "are blank. Check the template, `stop` and the model's `max_new_tokens`"),
    "keeps": (
        0.5,
        "copy their input, or only add to it. `rewards.not_copied()` guards against that",
    ),
    "echo": (0.25, "echo the prompt. `rewards.not_echoed()` guards against that"),
}
ALIKE = 0.8  # of the outputs


def doubts(result: Result, job: Job) -> Iterator[str]:
    """From the validation outputs of the best prompt, and of the starting prompts."""
    if result.stop_reason != FINISHED:
        yield "Interrupted: this is the best prompt so far."
        return
    if not result.floors_met:
        yield f"No prompt met the floors {job.goal.floors}; this came nearest."
    checks = result.outputs_where(split="validation", step=[0, result.best_step])
    best = checks[checks["step"] == result.best_step]
    if not (result.conditioned and result.has_policy):
        best = best[best["prompt"] == result.best_prompt]
    for name in job.goal.names:
        if not result.history[name].any():
            yield f"The reward {name!r} was never earned: every output of the run scored 0."
        elif not best[name].any():
            yield f"The best prompt never earned the reward {name!r} on validation inputs."
    if "output" in best:
        yield from output_doubts(best, job.task.model.label_names())
    yield from gain_doubts(result, job, best, checks[checks["step"] == 0])


def output_doubts(best: pd.DataFrame, labels: list[str]) -> Iterator[str]:
    shares = signs(best).assign(blank=best["output"] == "").mean()
    for sign, (limit, fault) in LIMITS.items():
        if shares[sign] > limit:
            yield f"{shares[sign]:.0%} of the best prompt's validation outputs {fault}."
    counts = best["output"].map(lambda text: letters(text) or text).value_counts(normalize=True)
    wanted = best["reference"].value_counts(normalize=True).max() if "reference" in best else 0
    if (
        best["input"].nunique() > 1
        and counts.index[0]
        and counts.iloc[0] > max(ALIKE, (1 + wanted) / 2)
    ):
        yield (
            f"The best prompt's validation outputs are all alike: {counts.iloc[0]:.0%} are "
            f"{quote(best['output'].mode()[0][:60])}, whatever the input."
        )
    if missing := [label for label in labels if label not in set(best["output"])]:
        yield f"On validation inputs the best prompt never predicted the labels {missing}."


def gain_doubts(
    result: Result, job: Job, best: pd.DataFrame, starts: pd.DataFrame
) -> Iterator[str]:
    if result.best_step == 0:
        yield f"No learned prompt beat {called(result.best_prompt)}, so that is the result."
        return
    samples = len(best) // best["row"].nunique()
    for prompt, start in starts.groupby("prompt", sort=False):
        rewards = torch.stack([job.task.tensor(side, samples) for side in (best, start)])
        if job.goal.shortfall(rewards[1].mean((0, 1)).numpy()):
            continue  # a prompt that misses the floors is no rival
        gain = difference(*job.goal.choice_values(rewards).numpy())
        # Under six inputs, a gain on every one is luck more than one time in twenty.
        if rewards.shape[1] < 6 or gain.low <= 0:
            yield (
                f"The gain over {called(str(prompt))} is within noise: {gain.text('+.3f', ' to ')} "
                f"on {rewards.shape[1]} validation inputs. Check it with `compare` on new ones."
            )


def called(prompt: str) -> str:
    return f"the baseline {quote(prompt[:60])}" if prompt else "the baseline of no prompt"
