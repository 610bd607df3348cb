"""Score finished runs and baselines on held-out inputs, and save the scores."""

import warnings
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sacrebleu import corpus_bleu
from tqdm import tqdm

from morl_lib.rewards.builtin import each, words_of
from morl_lib.rewards.guards import ignoring_inputs, signs
from morl_lib.rewards.language import surprise
from morl_lib.rewards.overlap import BLEU
from morl_lib.runs.earned import EARNED, Earnings
from morl_lib.runs.goal import Goal
from morl_lib.runs.identity import weights
from morl_lib.runs.identity.describe import after_use, describe, functions_in, unverified
from morl_lib.runs.identity.edits import core_edits, policy_changes
from morl_lib.runs.identity.provenance import outdated, provenance
from morl_lib.runs.ledger import CapReached
from morl_lib.runs.prompt import as_prompt
from morl_lib.runs.result import Result
from morl_lib.runs.rows import checksum, cross, references_of, with_prompts
from morl_lib.runs.saving import folder as run_folder
from morl_lib.runs.saving import upgrade
from morl_lib.runs.saving.folder import damaged, load_run
from morl_lib.runs.saving.outputs import SavedOutputs, write_outputs
from morl_lib.runs.saving.storage import DamagedFile, write_json, write_table
from morl_lib.runs.task import Task, objectives
from morl_lib.runs.vectors import remembering_vectors
from morl_lib.study.profile import SECOND
from morl_lib.study.report import about_money, write_report
from morl_lib.study.stand_in import StandIn
from morl_lib.study.study import CONSTANT, IGNORES_INPUT, Baseline, Run, Study
from morl_lib.study.survey import survey

Row = Run | Baseline
CANDIDATES = 32  # texts, and as many words, among which a constant output is chosen
CANDIDATE_ROWS = 64  # the validation rows that choose it
FILES = ["scores.parquet", "audit.parquet", "examples.parquet"]


def evaluate(study: Study) -> None:
    """Score whatever is not yet scored under the study's settings.

    Each row has its own `max_cost`. One that needs more is left without scores.
    """
    statuses, changed = survey(study, study.grid(), any_edit=True)
    finished = [run for run, status in statuses.items() if status == "finished"]
    if changed and not finished:
        raise FileExistsError(changed[0])
    if finished and not study.reported(finished):
        raise FileNotFoundError("A sweep is evaluated once all its runs are finished. Train them.")
    finished = study.reported(finished)
    if not finished:
        raise FileNotFoundError(
            f"{study.folder} holds no finished run of this profile's grid. "
            "Run notebooks/01_train.ipynb first, or `morl study`."
        )
    for run in set(study.grid()) - set(finished):  # its budget or settings may have changed
        study.forget_evaluation(run)
    tasks = list(dict.fromkeys(run.task for run in finished))
    baselines = [baseline for task in tasks for baseline in study.baselines(task)]
    # Splits of one corpus may then share a baseline's passes.
    rows: list[Row] = [*finished, *sorted(baselines, key=lambda baseline: baseline.label)]
    before = study.as_last_evaluated()
    for row in tqdm(rows, desc="evaluating", unit="row"):
        refresh(study, row, before)
    for row in [row for task in tasks for row in study.transfers(task)]:
        refresh(study, row, before)
    write_json(study.folder / "profile.json", study.profile.model_dump(mode="json"))
    if not study.evaluated_tasks():
        write_report(study)  # with no tables, it still gives the cost
        raise CapReached(f"No run has test scores. {about_money(study)}")
    if study.unpaid(tasks):
        warnings.warn(about_money(study), stacklevel=2)


def score_one(study: Study, name: str) -> None:
    """Do one row's part of `evaluate` in advance, so that several jobs can share the work."""
    baselines = [row for task in study.profile.tasks for row in study.baselines(task)]
    rows: list[Row] = [*study.grid(), *baselines]
    row = next(row for row in rows if str(row) == name)
    if isinstance(row, Run) and survey(study, [row], any_edit=True)[0][row] != "finished":
        return
    if not unverified(recipe_of(study, row, study.scorer(row))):  # or it would be scored again
        refresh(study, row, study.as_last_evaluated())


def refresh(study: Study, row: Row, before: Study | None = None) -> None:
    """Score and audit one row, unless nothing that decides its scores has changed.

    `before` is the study as it was last evaluated.
    """
    folder = study.evaluation_path(row)
    data = {name: checksum(study.splits(row.task)[name]) for name in ("validation", "test")}
    task = study.scorer(row)
    made_now = provenance(task.pretrained(), data)
    # A stand-in's recipe gives other weights on another machine, so record the weights too.
    made_now["stand_ins"] = list(map(weights.fingerprint, stand_ins_of(study, row)))
    recipe = recipe_of(study, row, task)
    if is_current(study, row, recipe, made_now, before):
        add_earned(study, row)
        return
    changes = isinstance(row, Run) and row.entry.has_policy and policy_changes(study.edits(row))
    if changes:  # its weights would be run through other code than they were trained with
        study.forget_evaluation(row)
        warnings.warn(f"{row} is left out of the tables, since {changes[0]}.", stacklevel=1)
        return
    max_cost = row.entry.max_cost if isinstance(row, Run) else None
    try:
        with study.spending(row.task, folder, max_cost):
            if isinstance(row, Run):
                outputs = score_run(study, row)
            else:
                twin = scored_elsewhere(study, row, recipe, made_now)
                outputs = SavedOutputs(twin).read() if twin else score_baseline(study, row)
            test = outputs.query("split == 'test'")
            checks = audit(study, row, test)
    except CapReached:
        study.forget_evaluation(row)  # its scores are out of date
        return
    study.forget_evaluation(row)
    (study.folder / "profile.json").unlink(missing_ok=True)  # or a table could mix old and new rows
    write_table(folder / "audit.parquet", checks)
    save(folder, outputs, list(task.rewards))
    summary = {"recipe": after_use(recipe, recipe_of(study, row, task)), "provenance": made_now}
    write_json(folder / "evaluation.json", summary | summarise(study, row, test))


def recipe_of(study: Study, row: Row, task: Task) -> dict[str, Any]:
    """The settings that decide a row's scores, beside the data and the weights."""
    opinions = study.settings(row).second_opinions
    return {
        "task": task.describe(),
        "second_opinions": {name: describe(reward) for name, reward in opinions.items()},
        "evaluation": study.profile.evaluation.describe(),
        "prompts": origin(study, row),
    }


def origin(study: Study, row: Row) -> dict[str, Any]:
    """What decides a row's prompts."""
    if isinstance(row, Run):
        return {"checksum": run_folder.checksum(study.path(row))}
    if row.label == CONSTANT:
        splits = study.splits(row.task)
        return {"constant": study.settings(row).constant_output, "train": checksum(splits["train"])}
    if row.seed is None:
        fits_words = study.settings(row).task().model.learns_words()
        train = checksum(study.splits(row.task)["train"]) if fits_words else None
        return {"prompt": row.prompt, "prefix": row.prefix, "train": train}
    sql = study.profile.sql
    return {
        "sql": sql.model_dump(mode="json"),
        "edits": core_edits(["Policy"]) or None,
        "weights": weights.record_of(sql.backbone())["weights"],
        "task": study.settings(row).training_task().describe(),
        "train": checksum(study.splits(row.task)["train"]),
    }


def is_current(
    study: Study, row: Row, recipe: dict[str, Any], made_now: dict[str, Any], before: Study | None
) -> bool:
    """Whether a row's saved scores are intact, and come from these settings, data and weights."""
    try:
        saved = study.evaluation_summary(row)
    except (FileNotFoundError, DamagedFile):
        return False
    then = saved.get("recipe") or (before and format_1_recipe(before, row))
    if not then or unverified(then):
        return False
    if isinstance(row, Run):
        if not run_folder.is_source_of(study.path(row), then["prompts"]):
            return False
        then = then | {"prompts": recipe["prompts"]}
    made_then = saved["provenance"]
    stand_ins = stand_ins_of(study, row)
    names = [(weights.fingerprint(source), weights.revision(source)) for source in stand_ins]
    return (
        made_then["data"] == made_now["data"]
        and precisions(made_then) == precisions(made_now)
        and not outdated(then, recipe, made_then["models"], study.scorer(row).pretrained())
        and all(old in now for old, now in zip(made_then["stand_ins"], names, strict=True))
        and not damaged(study.evaluation_path(row), FILES)
    )


def precisions(made: dict[str, Any]) -> dict[str, str]:
    return {name: model["precision"] for name, model in made["models"].items()}


def stand_ins_of(study: Study, row: Row) -> list[str]:
    """The folder of each stand-in classifier that scores a row."""
    parts = study.settings(row).reported()
    return [part.source() for part in parts if isinstance(part, StandIn)]


def format_1_recipe(before: Study, row: Row) -> dict[str, Any] | None:
    """A row's recipe under the profile of its time, since format 1 saved only a checksum."""
    tasks = before.profile.model_dump(mode="json")["tasks"]
    if row.task not in tasks or functions_in(tasks[row.task]):
        return None
    rows: list[Row] = [*before.grid(), *before.baselines(row.task), *before.transfers(row.task)]
    then = next((other for other in rows if str(other) == str(row)), None)
    if then is None or (isinstance(then, Run) and before.summary(then)["format_version"] > 1):
        return None
    recipe = recipe_of(before, then, before.settings(then).task())
    return recipe | {"task": upgrade.task(recipe["task"])}


def scored_elsewhere(
    study: Study, baseline: Baseline, recipe: dict[str, Any], made_now: dict[str, Any]
) -> Path | None:
    """The folder of the same baseline in a task that differs only in the rows it learns from."""
    others = (baseline._replace(task=task) for task in study.profile.tasks if task != baseline.task)
    for other in filter(study.is_evaluated, others):
        data = study.evaluation_summary(other)["provenance"]["data"]
        as_there = made_now | {"data": data | {"test": made_now["data"]["test"]}}
        folder = study.evaluation_path(other)
        has_texts = (folder / "texts.parquet").exists()
        if has_texts and is_current(study, other, recipe, as_there, None):
            return folder
    return None


def audit(study: Study, row: Row, test: pd.DataFrame) -> pd.DataFrame:
    """A row for each output: its signs of gaming, its perplexity, and any second opinions."""
    reader = study.profile.evaluation.fluency
    texts = test["output"].drop_duplicates()
    fluency = surprise(reader, texts).set_axis(texts).loc[test["output"]].set_axis(test.index)
    table = pd.concat([test[["row"]], signs(test), fluency, about_earning(test)], axis=1)
    whole = test[["row", "prompt", "output"]].merge(held_out(study, row.task), on="row", how="left")
    for name, reward in study.settings(row).second_opinions.items():
        second = replace(study.scorer(row), rewards={name: reward})
        table[SECOND + name] = second.reward(name, whole)
    return table


def about_earning(test: pd.DataFrame) -> pd.DataFrame:
    return test.filter([EARNED]).assign(**{IGNORES_INPUT: ignoring_inputs(test)})


def add_earned(study: Study, row: Row) -> None:
    """Give the earned product to a row that was scored without it, if its texts are saved."""
    folder = study.evaluation_path(row)
    checks = study.saved(row, "audit")
    if IGNORES_INPUT not in checks and (folder / "texts.parquet").exists():
        test = SavedOutputs(folder).read({"split": ["test"]})
        test = Earnings(study.scorer(row), held_out(study, row.task)).added_to(test)
        write_table(
            folder / "audit.parquet", checks.reset_index(drop=True).join(about_earning(test))
        )


def held_out(study: Study, task: str) -> pd.DataFrame:
    """The test inputs that every run and baseline of a task is scored on."""
    return study.splits(task)["test"][: study.profile.evaluation.test_inputs]


def draw(study: Study, row: Row, split: str, pairs: pd.DataFrame, samples: int) -> pd.DataFrame:
    """Score pairs for one split. Its name is the seed, so all rows of Table 1 share the noise."""
    task = study.scorer(row)
    earnings = Earnings(task, held_out(study, row.task)) if split == "test" else None
    return task.sample(pairs, samples, split, progress=split, earnings=earnings).assign(split=split)


def score_run(study: Study, run: Run) -> pd.DataFrame:
    """Score greedy prompts for Table 1 and Figure 1, and sampled ones for Figures 5 and 6."""
    sizes = study.profile.evaluation
    result = load_run(study.path(run))
    test = held_out(study, run.task)
    validation = study.splits(run.task)["validation"]
    figure = validation[: sizes.figure_inputs]
    volume = validation[: sizes.volume_inputs]
    sampled = result.prompts_for_rows(figure)
    rng = np.random.default_rng(run.seed)
    if result.has_policy:
        policy = result.policy()
        sampled = policy.sample_each(figure["input"].tolist(), policy.top_k, rng)
    parts = {
        "test": (with_prompts(test, result.prompts_for_rows(test)), sizes.test_samples),
        "figure": (with_prompts(figure, sampled), sizes.figure_samples),
        "volume": (with_prompts(volume, result.prompts_for_rows(volume)), sizes.volume_samples),
    }
    scored = [draw(study, run, split, *part) for split, part in parts.items()]
    if sizes.curve_points:
        scored.append(score_curve(study, run, result))
    return pd.concat(scored, ignore_index=True)


def score_curve(study: Study, run: Run, result: Result) -> pd.DataFrame:
    """Score a run's best prompts over time, and its result, under the noise of Table 1."""
    sizes = study.profile.evaluation
    leaders = leaders_of(result)
    picks = np.linspace(0, len(leaders) - 1, sizes.curve_points + 1)[1:].round().astype(int)
    leaders = leaders.iloc[np.unique(picks)]
    test = held_out(study, run.task)[: sizes.curve_inputs]
    prompts = [result.prompt_named(text) for text in leaders["prompt"].unique()]
    scored = draw(study, run, "test", cross(prompts, test), 1)
    return leaders.merge(scored, on="prompt").assign(split="curve")


def leaders_of(result: Result) -> pd.DataFrame:
    """The `prompt` that led after each number of `samples_used`."""
    rows = result.history.query("split == 'train'")
    if result.params["learner"] == "sql":  # whose training prompts are only samples
        rows = result.history.query("split == 'validation' and step > 0")
    end = pd.DataFrame({"samples_used": [result.samples_used], "prompt": [str(result.best_prompt)]})
    return pd.concat([rows[end.columns][:-1], end])


def score_baseline(study: Study, baseline: Baseline) -> pd.DataFrame:
    test = held_out(study, baseline.task)
    samples = study.profile.evaluation.test_samples
    if baseline.prompt is not None:
        prompt = as_prompt(baseline.prompt)
        task = study.scorer(baseline)
        if task.model.learns_words():  # its own, from all the training rows
            from morl_lib.optimizer.label_words import WordFitter, with_words

            train = study.splits(baseline.task)["train"]
            goal = Goal(list(task.rewards), "product", "product", {})
            fitter = WordFitter(task, goal, prompt, train)
            prompt = with_words(prompt, fitter.fit(np.ones(len(train), bool)))
        return draw(study, baseline, "test", with_prompts(test, [prompt] * len(test)), samples)
    if baseline.seed is None:
        is_constant = baseline.label == CONSTANT
        outputs = best_constant(study, baseline) if is_constant else baseline.prefix + test["input"]
        task = study.scorer(baseline)
        with remembering_vectors():
            scored = task.judge_without_model(test.assign(output=outputs, split="test"))
            return Earnings(task, test).added_to(scored)
    # An untrained policy is near uniform, so its greedy prompt would be an accident: sample.
    policy = study.untrained_policy(baseline.task, baseline.seed)
    rng = np.random.default_rng(baseline.seed)
    prompts = policy.sample_each(test["input"].tolist(), policy.top_k, rng)
    return draw(study, baseline, "test", test.assign(prompt=prompts), samples)


def best_constant(study: Study, baseline: Baseline) -> str:
    """The params file's constant output, or else a common text that does best on validation.

    The candidates are the training rows' commonest references or inputs, and commonest words.
    """
    given = study.settings(baseline).constant_output
    if given is not None:
        return given
    task = study.scorer(baseline)
    splits = study.splits(baseline.task)
    texts = splits["train"].get("reference", splits["train"]["input"]).str.strip()
    words = texts.map(words_of).explode()
    common = [text for some in (texts, words) for text in some.value_counts().index[:CANDIDATES]]
    candidates = pd.DataFrame({"output": task.model.label_names() or common})
    scored = task.judge_without_model(
        candidates.merge(splits["validation"][:CANDIDATE_ROWS], "cross")
    )
    products = objectives(scored, list(task.rewards))["product"]
    return str(products.groupby(scored["output"]).mean().idxmax())


def save(folder: Path, outputs: pd.DataFrame, names: list[str]) -> None:
    """Save the outputs, and apart from them whatever the tables need of their texts."""
    outputs = outputs.drop(columns=EARNED, errors="ignore")  # which the audit holds
    write_outputs(folder, [outputs])
    test = outputs[outputs["split"] == "test"]
    ranked = objectives(test, names)["product"].sort_values(kind="stable").index
    examples = test.loc[[ranked[-1], ranked[len(ranked) // 2]]].assign(example=["best", "typical"])
    write_table(folder / "examples.parquet", examples)


def summarise(study: Study, row: Row, test: pd.DataFrame) -> dict[str, Any]:
    """The prompt's tokens, and each label's recall or else corpus BLEU, given references."""
    task = study.scorer(row)
    summary: dict[str, Any] = {}
    model = task.local_model
    if model:
        lengths = list(map(len, model.bare_tokens(test["prompt"].tolist())))
        summary["prompt_tokens"] = float(np.mean(lengths))
    rows = held_out(study, row.task).set_index("row").loc[test["row"]]
    if task.model.label_names() and "reference" in test:
        labels = test["reference"].str.strip()
        summary["recalls"] = test["output"].eq(labels).groupby(labels).mean().to_dict()
    references = references_of(rows)
    if references and not task.model.label_names():
        tokenize = next((r.tokenize for r in task.rewards.values() if isinstance(r, BLEU)), None)
        streams = list(zip_longest(*map(each, references)))
        bleu = corpus_bleu(test["output"].tolist(), streams, tokenize=tokenize)
        summary["corpus_bleu"] = bleu.score
    return summary
