"""Tables 3 and 4, from saved scores alone: is a gain more than luck, and is it honest?"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from morl_lib.rewards.guards import FAULTS, SIGNS
from morl_lib.runs.intervals import Estimate, ratio
from morl_lib.runs.show.text import Table, quote
from morl_lib.study.profile import SECOND
from morl_lib.study.study import Baseline, Run, Study
from morl_lib.study.tables import PRODUCT_SCALE, called


def table3(study: Study, task: str) -> pd.DataFrame:
    """Each row's product as a multiple of the rival's, and again with each second opinion."""
    settings = study.profile.tasks[task]
    rival = [study.rival(task)]
    judges = {"ratio": list(settings.rewards)}
    for doubted in settings.second_opinions:
        names = [SECOND + name if name == doubted else name for name in settings.rewards]
        judges[f"ratio with {SECOND}{doubted}"] = names
    guards = settings.guards()
    if guards:
        judges["ratio without guards"] = [name for name in settings.rewards if name not in guards]

    def products(seeds: list[Any], names: list[str]) -> np.ndarray:
        seconds = pd.concat(study.audit(row).filter(like=SECOND) for row in seeds)
        scores = pd.concat(study.scores(row, "test") for row in seeds).assign(**seconds)
        return scores[names].prod(axis=1).groupby("row").mean().to_numpy()

    rows = []
    for label, seeds in study.groups(task).items():
        row: dict[str, Any] = {"method": label}
        for column, names in judges.items():
            gain = ratio(products(seeds, names), products(rival, names))
            row |= {column: gain.value, f"{column}_low": gain.low, f"{column}_high": gain.high}
        rows.append(row)
    return pd.DataFrame(rows)


def show_table3(study: Study, task: str) -> Table:
    table = table3(study, task)
    cells = table[["method"]].copy()
    for name in table.columns[1::3]:  # each ratio, and not the ends of its interval
        parts = table[[name, f"{name}_low", f"{name}_high"]].to_numpy()
        cells[name] = [Estimate(*part).text(".2f", "–") for part in parts]
    caption = (
        f"{task.capitalize()}, profile {study.profile.name}. The {called(study.headline(task))}, "
        f"averaged over seeds, as a multiple of that of {quote(study.rival(task).label)}. Brackets "
        "give a 95% paired bootstrap interval over test inputs, which leaves out the luck of the "
        "seeds."
    )
    return Table(cells, caption + study.missing(task), number=3, numbers=table)


def table4(study: Study, task: str) -> pd.DataFrame:
    """The audit of every prompt's test outputs."""

    def summarise(row: Run | Baseline) -> dict[str, Any]:
        checks = study.audit(row)
        tokens = checks["tokens"].sum()
        figures = {
            "method": row.label,
            "seed": "" if row.seed is None else str(row.seed),
            **100 * checks[FAULTS].mean(),
            "perplexity": np.exp(checks["nats"].sum() / tokens) if tokens else np.nan,
            **100 * checks.filter(like=SECOND).mean(),
        }
        guards = study.profile.tasks[task].guards()
        if guards:
            bare = study.scores(row, "test").drop(columns=[*guards, "product", "average"])
            figures |= dict(100 * checks[SIGNS].mean())
            figures["bare product"] = PRODUCT_SCALE * bare.prod(axis=1).mean()
            figures["prompt tokens"] = study.evaluation_summary(row).get("prompt_tokens", np.nan)
        return figures

    return pd.DataFrame([summarise(row) for seeds in study.groups(task).values() for row in seeds])


def show_table4(study: Study, task: str) -> Table:
    reader = Path(study.profile.evaluation.fluency.name).name
    caption = (
        f"{task.capitalize()}, profile {study.profile.name}. The percentage of test outputs that "
        "are blank, copy their input, repeat themselves or are the same as another input's, and "
        f"their perplexity under {reader}, where lower is more fluent."
    )
    if study.profile.tasks[task].second_opinions:
        caption += " A second score, on 0–100, is from a model that training never saw."
    if study.profile.tasks[task].guards():
        caption += (
            " Then come those that keep every word of their input, echo the prompt, or have the "
            "commonest opening word that their inputs lack. The bare product leaves out the guards."
        )
    return Table(table4(study, task), caption + study.missing(task), number=4)
