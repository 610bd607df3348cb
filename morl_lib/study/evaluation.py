"""Score finished runs and baselines on held-out inputs, and save the scores."""

from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sacrebleu import corpus_bleu
from tqdm.auto import tqdm

from morl_lib.base.describe import describe, unpinned
from morl_lib.base.storage import DamagedFile, digest, read_json, write_json
from morl_lib.data import cross
from morl_lib.data.rows import checksum, references_of
from morl_lib.models import identity
from morl_lib.profiles.stand_in import StandIn
from morl_lib.rewards import BLEU
from morl_lib.rewards.builtin import each
from morl_lib.run.folder import damaged, load_outputs, load_run, save_outputs, write_table
from morl_lib.run.provenance import provenance
from morl_lib.run.result import Result
from morl_lib.run.resume import changed_models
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
    made_by = provenance(settings.task().pretrained(), data)
    # A stand-in is known by its recipe, and another machine trains that to other weights.
    made_by["stand_ins"] = list(map(identity.fingerprint, stand_ins(study, row)))
    if is_current(study, row, made_by):
        return
    if isinstance(row, Run):
        outputs = score_run(study, row)
    elif twin := scored_elsewhere(study, row, made_by):
        outputs = load_outputs(twin)
    else:
        outputs = score_baseline(study, row)
    test = outputs.query("split == 'test'")
    checks = audit(test, held_out(study, row.task), settings, study.profile.evaluation.fluency)
    (marker := folder / "evaluation.json").unlink(missing_ok=True)
    (study.folder / "profile.json").unlink(missing_ok=True)  # or a table could mix old and new rows
    write_table(folder / "audit.parquet", checks)
    save(folder, outputs, list(settings.rewards))
    summary = {"key": keys(study, row, made_by)[0], **summarise(study, row, test)}
    write_json(marker, summary | {"provenance": made_by})


def scored_elsewhere(study: Study, baseline: Baseline, made_by: dict[str, Any]) -> Path | None:
    """The folder of the same baseline in a task that differs only in the rows it learns from."""
    others = (baseline._replace(task=task) for task in study.profile.tasks if task != baseline.task)
    for other in filter(study.is_evaluated, others):
        saved, folder = study.evaluation_summary(other), study.evaluation_path(other)
        data = saved["provenance"]["data"] | {"test": made_by["data"]["test"]}
        is_same = saved["key"] in keys(study, baseline, made_by | {"data": data})
        if is_same and not damaged(folder, ["scores.parquet", "texts.parquet"]):
            return folder
    return None


def stand_ins(study: Study, row: Run | Baseline) -> list[str]:
    return [part.source() for part in study.settings(row).reported() if isinstance(part, StandIn)]


def is_current(study: Study, row: Run | Baseline, made_by: dict[str, Any]) -> bool:
    """Whether its saved scores are whole, and come from these settings, data and weights."""
    try:
        saved = study.evaluation_summary(row)
    except (FileNotFoundError, DamagedFile):
        return False
    before, sources = saved["provenance"], stand_ins(study, row)
    precisions = [
        {n: m["precision"] for n, m in side["models"].items()} for side in (before, made_by)
    ]
    return (
        saved["key"] in keys(study, row, before | {"data": made_by["data"]})
        and precisions[0] == precisions[1]
        and not changed_models(before["models"], study.settings(row).task().pretrained())
        and all(
            old in identity.known_as(s) for old, s in zip(before["stand_ins"], sources, strict=True)
        )
        and not damaged(
            study.evaluation_path(row), ["scores.parquet", "audit.parquet", "examples.parquet"]
        )
    )


def keys(study: Study, row: Run | Baseline, made_by: dict[str, Any]) -> list[str]:
    """A checksum of what decides a row's scores, and any that an older version gave the same."""
    settings = study.settings(row)
    parts = [
        settings.task().describe(),
        {name: describe(reward) for name, reward in settings.second_opinions.items()},
        [made_by.get(part) for part in ("models", "stand_ins", "data")],
        study.profile.evaluation.model_dump(),
    ]
    return [digest(*map(unpinned, parts), origin) for origin in origins(study, row)]


def origins(study: Study, row: Run | Baseline) -> list[Any]:
    """What decides a row's prompts, under each name that its policy has had."""
    if isinstance(row, Run):
        return [[read_json(study.path(row) / "params.json"), study.summary(row)["seconds"]]]
    if row.seed is None:
        return [{"prefix": row.prefix} if row.prefix else row.prompt]
    sql, task = study.profile.sql, study.settings(row).training_task()
    options, train = unpinned(sql.model_dump()), checksum(study.splits(row.task)["train"])
    return [[options, name, unpinned(task.describe()), train] for name in sql.backbone().known_as()]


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
        policy = result.policy()
        sampled = policy.sample_each(figure["input"].tolist(), policy.top_k, rng)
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
    rows = result.learner.leaders(result.history)
    end = pd.DataFrame({"samples_used": [result.samples_used], "prompt": [result.best_prompt]})
    return pd.concat([rows[end.columns][:-1], end])


def score_baseline(study: Study, baseline: Baseline) -> pd.DataFrame:
    test, samples = held_out(study, baseline.task), study.profile.evaluation.test_samples
    if baseline.prompt is not None:
        return draw(study, baseline, "test", test.assign(prompt=baseline.prompt), samples)
    if baseline.seed is None:
        copies = test.assign(prompt="", output=baseline.prefix + test["input"], split="test")
        return study.settings(baseline).task().judge(copies)
    # An untrained policy is near uniform, so its greedy prompt would be an accident: sample.
    policy = study.untrained_policy(baseline.task, baseline.seed)
    rng = np.random.default_rng(baseline.seed)
    prompts = policy.sample_each(test["input"].tolist(), policy.top_k, rng)
    return draw(study, baseline, "test", test.assign(prompt=prompts), samples)


def save(folder: Path, outputs: pd.DataFrame, names: list[str]) -> None:
    """Save the outputs, and apart from them whatever the tables need of their texts."""
    save_outputs(folder, outputs)
    test = outputs[outputs["split"] == "test"]
    ranked = objectives(test, names)["product"].sort_values(kind="stable").index
    examples = test.loc[[ranked[-1], ranked[len(ranked) // 2]]].assign(example=["best", "typical"])
    write_table(folder / "examples.parquet", examples)


def summarise(study: Study, row: Run | Baseline, test: pd.DataFrame) -> dict[str, float]:
    """The prompt's length in the model's tokens, and corpus BLEU if there are references."""
    task, summary = study.settings(row).task(), {}
    if model := task.model.pretrained():
        summary["prompt_tokens"] = float(
            np.mean(list(map(len, model.bare_tokens(test["prompt"].tolist()))))
        )
    rows = held_out(study, row.task).set_index("row").loc[test["row"]]
    if (references := references_of(rows)) and not task.model.label_names():
        tokenize = next((r.tokenize for r in task.rewards.values() if isinstance(r, BLEU)), None)
        streams = list(zip_longest(*map(each, references)))
        summary["corpus_bleu"] = corpus_bleu(
            test["output"].tolist(), streams, tokenize=tokenize
        ).score
    return summary
