"""Score finished runs and baselines on held-out inputs, and save the scores."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sacrebleu import corpus_bleu
from tqdm.auto import tqdm

from morl_lib.base.settings import describe
from morl_lib.base.storage import digest, read_json, write_json
from morl_lib.data import checksum, cross
from morl_lib.engine.pretrained import revision
from morl_lib.profiles.stand_in import StandIn
from morl_lib.run.folder import load_run, save_outputs, write_table
from morl_lib.run.provenance import provenance
from morl_lib.run.result import Result
from morl_lib.study.audit import audit
from morl_lib.study.study import Baseline, Run, Study
from morl_lib.study.survey import survey
from morl_lib.task import objectives


def evaluate(study: Study) -> None:
    """Score whatever is not yet scored under the study's settings."""
    statuses, changes = survey(study, study.grid())
    finished = [run for run, status in statuses.items() if status == "finished"]
    if changes and not finished:
        raise FileExistsError(changes[0])
    if not finished:
        raise FileNotFoundError(
            f"{study.folder} holds no finished run of this profile's grid. "
            "Run notebooks/01_train.ipynb first, or `morl study`."
        )
    for run in set(study.grid()) - set(finished):  # its budget or settings may have changed
        (study.evaluation_path(run) / "evaluation.json").unlink(missing_ok=True)
    tasks = list(dict.fromkeys(run.task for run in finished))
    rows = [*finished, *(baseline for task in tasks for baseline in study.baselines(task))]
    for row in tqdm(rows, desc="evaluating", unit="row"):
        refresh(study, row)
    for row in [row for task in tasks for row in study.transfers(task)]:
        refresh(study, row)
    write_json(study.folder / "profile.json", study.profile.model_dump(mode="json"))


def refresh(study: Study, row: Run | Baseline) -> None:
    """Score and audit one row, unless nothing that decides its scores has changed."""
    folder, settings = study.evaluation_path(row), study.settings(row)
    data = {name: checksum(study.splits(row.task)[name]) for name in ("validation", "test")}
    made_by = provenance(settings.task(), None, data)
    # A stand-in's revision is its recipe, and another machine trains it to other weights.
    stand_ins = [part for part in settings.reported() if isinstance(part, StandIn)]
    made_by["stand_ins"] = [revision(stand_in.source()) for stand_in in stand_ins]
    key = digest(
        settings.task().describe(),
        {name: describe(reward) for name, reward in settings.second_opinions.items()},
        [made_by[part] for part in ("models", "stand_ins", "data")],
        study.profile.evaluation.model_dump(),
        origin(study, row),
    )
    marker = folder / "evaluation.json"
    if marker.exists() and read_json(marker)["key"] == key:
        return
    outputs = score_run(study, row) if isinstance(row, Run) else score_baseline(study, row)
    checks = audit(outputs.query("split == 'test'"), settings, study.profile.evaluation.fluency)
    marker.unlink(missing_ok=True)
    (study.folder / "profile.json").unlink(missing_ok=True)  # or a table could mix old and new rows
    write_table(folder / "audit.parquet", checks)
    summary = save(folder, outputs, list(settings.rewards))
    write_json(marker, {"key": key, **summary, "provenance": made_by})


def origin(study: Study, row: Run | Baseline) -> Any:
    """What decides a row's prompts."""
    if isinstance(row, Run):
        return read_json(study.path(row) / "params.json"), study.summary(row)["seconds"]
    if row.seed is None:
        return row.prompt
    sql, task = study.profile.sql, study.settings(row).training_task()
    train = checksum(study.splits(row.task)["train"])
    return sql.model_dump(), revision(sql.policy), task.describe(), train


def held_out(study: Study, task: str) -> pd.DataFrame:
    """The test inputs that every run and baseline of a task is scored on."""
    return study.splits(task)["test"][: study.profile.evaluation.test_inputs]


def draw(
    study: Study, row: Run | Baseline, split: str, pairs: pd.DataFrame, samples: int
) -> pd.DataFrame:
    """Every row of Table 1 meets the same sampling noise, since the split's name seeds it."""
    task = study.settings(row).task()
    return task.sample(pairs, samples, seed=split, progress=split).assign(split=split)


def score_run(study: Study, run: Run) -> pd.DataFrame:
    """Greedy prompts for Table 1 and Figure 1, and a policy's sampled ones for Figures 5 and 6."""
    sizes, result = study.profile.evaluation, load_run(study.path(run))
    test, validation = held_out(study, run.task), study.splits(run.task)["validation"]
    figure, volume = validation[: sizes.figure_inputs], validation[: sizes.volume_inputs]
    sampled, rng = result.prompt_for(figure), np.random.default_rng(run.seed)
    if result.has_policy:
        top_k = result.params["sql"]["top_k"]
        sampled = result.policy().sample_each(figure["input"].tolist(), top_k, rng)
    parts = {
        "test": (test.assign(prompt=result.prompt_for(test)), sizes.test_samples),
        "figure": (figure.assign(prompt=sampled), sizes.figure_samples),
        "volume": (volume.assign(prompt=result.prompt_for(volume)), sizes.volume_samples),
    }
    scored = [draw(study, run, split, *part) for split, part in parts.items()]
    if sizes.curve_points:
        scored.append(score_curve(study, run, result))
    return pd.concat(scored, ignore_index=True)


def score_curve(study: Study, run: Run, result: Result) -> pd.DataFrame:
    """The prompts that led during a run, and its result, under the noise of Table 1."""
    sizes, leaders = study.profile.evaluation, leaders_of(result)
    picks = np.linspace(0, len(leaders) - 1, sizes.curve_points + 1)[1:].round().astype(int)
    leaders, test = leaders.iloc[np.unique(picks)], held_out(study, run.task)[: sizes.curve_inputs]
    scored = draw(study, run, "test", cross(list(leaders["prompt"].unique()), test), 1)
    return leaders.merge(scored, on="prompt").assign(split="curve")


def leaders_of(result: Result) -> pd.DataFrame:
    """The `prompt` that led after each number of `samples_used`."""
    history = result.history
    if result.params["learner"] == "sql":
        rows = history.query("split == 'validation' and step > 0")
    else:  # a rung is logged under the prompt that led before it
        rows = history.assign(prompt=history["prompt"].shift(-1)).query("split == 'train'")
    end = pd.DataFrame({"samples_used": [result.samples_used], "prompt": [result.best_prompt]})
    return pd.concat([rows[end.columns][:-1], end])


def score_baseline(study: Study, baseline: Baseline) -> pd.DataFrame:
    settings, sql = study.profile.tasks[baseline.task], study.profile.sql
    test, samples = held_out(study, baseline.task), study.profile.evaluation.test_samples
    if baseline.prompt is not None:
        return draw(study, baseline, "test", test.assign(prompt=baseline.prompt), samples)
    if baseline.seed is None:
        return settings.task().judge(test.assign(prompt="", output=test["input"], split="test"))
    # An untrained policy is near uniform, so its greedy prompt would be an accident: sample.
    train = study.splits(baseline.task)["train"]
    policy = sql.untrained_policy(settings.training_task(), train, baseline.seed)
    rng = np.random.default_rng(baseline.seed)
    prompts = policy.sample_each(test["input"].tolist(), sql.top_k, rng)
    return draw(study, baseline, "test", test.assign(prompt=prompts), samples)


def save(folder: Path, outputs: pd.DataFrame, names: list[str]) -> dict[str, float]:
    """Save the outputs, and apart from them whatever the tables need of their texts."""
    save_outputs(folder, outputs)
    test = outputs[outputs["split"] == "test"]
    ranked = objectives(test, names)["product"].sort_values(kind="stable").index
    examples = test.loc[[ranked[-1], ranked[len(ranked) // 2]]].assign(example=["best", "typical"])
    write_table(folder / "examples.parquet", examples)
    if "reference" not in test:
        return {}
    return {"corpus_bleu": corpus_bleu(test["output"].tolist(), [test["reference"].tolist()]).score}
