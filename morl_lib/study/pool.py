"""A pool: the scored outputs of many prompts on the same inputs, to compare methods on."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from tqdm import tqdm

from morl_lib.engine.pretrained import load_tokenizer, tokenize
from morl_lib.engine.settings import check_choice, check_integer
from morl_lib.runs.identity.describe import after_use, unverified
from morl_lib.runs.identity.provenance import outdated, provenance
from morl_lib.runs.rows import checksum, cross
from morl_lib.runs.saving import upgrade
from morl_lib.runs.saving.storage import (
    as_path,
    locked,
    read_json,
    read_table,
    write_json,
    write_table,
)
from morl_lib.runs.sql_learner import SQL
from morl_lib.runs.task import Task
from morl_lib.study.findings import Claim
from morl_lib.study.study import Baseline, Study

MIXED = 0.25  # the share of the prompts that is kept for mixtures
VERDICTS = "verdicts.json"


class Pool(NamedTuple):
    prompts: pd.DataFrame
    """Each `prompt`, and its `source`."""
    names: list[str]
    rewards: np.ndarray
    """`[inputs, prompts, samples, objectives]`, on 0-1."""


def load_pool(folder: str | Path) -> dict[str, Pool]:
    """Each task's pool, with the inputs that have been scored so far."""
    pools = {}
    for task, scores in pool_scores(as_path(folder)).items():
        prompts = pd.DataFrame(scores.attrs["sources"].items(), columns=["prompt", "source"])
        names = list(scores.columns.drop(["row", "prompt"]))
        shape = (scores["row"].nunique(), len(prompts), -1, len(names))
        pools[task] = Pool(prompts, names, scores[names].to_numpy(float).reshape(shape))
    if not pools:
        raise FileNotFoundError(
            f"{folder} holds no pool. After `morl study`, `morl pool DIR TASK` builds one in "
            "DIR/pool, where DIR is the study's folder."
        )
    return pools


def pool_scores(folder: Path) -> dict[str, pd.DataFrame]:
    """A row for each output, by task. Its `attrs` have the `recipe` and each prompt's source."""
    older = (path.parent for path in folder.glob("*/input-0000.parquet"))
    tables = {old.name: upgrade.pool(old) for old in older}
    tables |= {path.stem: read_table(path) for path in folder.glob("*.parquet")}
    return dict(sorted(tables.items()))


def save_verdicts(folder: Path, pools: dict[str, Pool], claims: list[Claim], about: str) -> None:
    """Save the claims' verdicts on the pool. `about` says how the policies were trained."""
    answers = {c.title: {"verdict": c.verdict(), "answer": c.answer()} for c in claims}
    inputs = {task: len(pool.rewards) for task, pool in pools.items()}
    write_json(folder / VERDICTS, {"inputs": inputs, "about": about, "claims": answers})


def saved_verdicts(folder: Path) -> dict[str, Any] | None:
    """The verdicts that notebook 07 saved, unless the pool has grown since."""
    if not (folder / VERDICTS).is_file():
        return None
    saved = dict(read_json(folder / VERDICTS))
    inputs = {task: scores["row"].nunique() for task, scores in pool_scores(folder).items()}
    return saved if saved["inputs"] == inputs else None


def build_pool(
    study: Study, task: str, prompts: int, inputs: int, samples: int, max_cost: float | None = None
) -> Path:
    """Score the inputs that `<study>/pool/<task>.parquet` lacks.

    They are test inputs, which no run has seen, and as short as those that the runs trained on.
    They come from the end of the split, since Table 1 takes its start.
    """
    check_choice("task", task, study.evaluated_tasks())
    for name, size in {"prompts": prompts, "inputs": inputs, "samples": samples}.items():
        check_integer(name, size, 1)
    path = study.folder / "pool" / f"{task}.parquet"
    scorer = study.scorer(Baseline(task, "pool"))
    test = study.profile.tasks[task].short(study.splits(task)["test"])
    if inputs > len(test):
        raise ValueError(f"The task {task!r} has only {len(test)} inputs for a pool, not {inputs}.")
    recipe = {"prompts": prompts, "samples": samples, "data": checksum(test)}
    with locked(path.parent, f".{task}.lock"), study.spending(task, path.parent / task, max_cost):
        saved = pool_scores(path.parent).get(task)
        sources = choose_prompts(study, task, prompts) if saved is None else saved.attrs["sources"]

        def score(row: pd.DataFrame) -> pd.DataFrame:
            scorer.prepare(row, prompts=list(sources))
            return scorer.sample(cross(list(sources), row), samples, seed="pool")

        attrs = {"recipe": recipe, "sources": sources}
        grow(path, saved, scorer, attrs, test[::-1][:inputs], at_a_time=1, score=score)
        if path.exists():
            for older in [*path.with_suffix("").glob("input-*.parquet")]:
                older.unlink()
    return path


def grow(
    path: Path,
    saved: pd.DataFrame | None,
    scorer: Task,
    attrs: dict[str, Any],
    rows: pd.DataFrame,
    at_a_time: int,
    score: Callable[[pd.DataFrame], pd.DataFrame],
) -> None:
    """Add to a file of scores the `rows` that it lacks, unless it was begun with other settings.

    The outputs' texts go into a folder beside it, so that the scores can be shared without them.
    """
    recipe = scorer.describe() | attrs["recipe"]
    if saved is not None:
        then = saved.attrs["recipe"]
        then = then if "columns" in then else upgrade.task(then)
        lines = outdated(then, recipe, saved.attrs["models"], scorer.pretrained())
        if lines:
            raise FileExistsError(
                f"{path} was begun with other settings ({'; '.join(lines)}). "
                "Use those settings, or move the file away to start again."
            )
        places = unverified(then)
        if places:
            message = f"{path} knows {', '.join(places)} by name alone and cannot detect edits."
            warnings.warn(f"{message} If you edited them, move the file away.", stacklevel=1)
        rows = rows[~rows["row"].isin(saved["row"])]
    for start in tqdm(range(0, len(rows), at_a_time), desc=path.stem, unit="batch"):
        scored = score(rows[start : start + at_a_time])
        keys = scored.filter(["row", "prompt", "draw"])
        texts = path.with_suffix("") / f"texts-{scored['row'].iloc[0]}.parquet"
        write_table(texts, keys.join(scored[["input", "output"]]))
        saved = pd.concat([saved, keys.join(scored[list(scorer.rewards)].astype("float32"))])
        saved.attrs = attrs | provenance(scorer.pretrained(), {})
        saved.attrs["recipe"] = after_use(recipe, scorer.describe())
        write_table(path, saved)


def choose_prompts(study: Study, task: str, count: int) -> dict[str, str]:
    """The published prompts, the runs' results, a spread of their other prompts, and mixtures."""
    settings = study.profile.tasks[task]
    runs = study.evaluated_runs(task)
    sources = {text: f"published: {name}" for name, text in settings.published_prompts.items()}
    for run in runs:
        sources.setdefault(study.summary(run)["best_prompt"], f"result: {run.label}")
    sources = dict(list(sources.items())[:count])

    histories = (read_table(study.path(run) / "history.parquet") for run in runs)
    validated = pd.concat(histories).query("split == 'validation'")
    means = validated.groupby("prompt")[list(settings.rewards)].mean()
    room = int((1 - MIXED) * count) - len(sources)
    sources |= dict.fromkeys(farthest(means, list(sources), room), "checkpoint or finalist")

    mixed = mixtures(study.profile.sql, list(sources), count - len(sources))
    sources |= dict.fromkeys(mixed, "mixture")
    # Where few mixtures can be made, more of the runs' own prompts take their place.
    spare = farthest(means, list(sources), count - len(sources))
    sources |= dict.fromkeys(spare, "checkpoint or finalist")
    if len(sources) < count:
        raise ValueError(f"The study's runs give only {len(sources)} prompts. Ask for fewer.")
    return sources


def farthest(means: pd.DataFrame, taken: list[str], count: int) -> list[str]:
    """Up to `count` more prompts, each with the mean rewards farthest from those taken so far."""
    points = ((means - means.mean()) / means.std(ddof=0).clip(lower=1e-9)).to_numpy()
    distances = np.linalg.norm(points[:, None] - points, axis=-1)
    is_taken = means.index.isin(taken)
    chosen: list[str] = []
    while len(chosen) < count and not is_taken.all():
        nearest = distances[:, is_taken].min(1, initial=np.inf)
        place = np.where(is_taken, -1, nearest).argmax()
        is_taken[place] = True
        chosen.append(means.index[place])
    return chosen


def mixtures(sql: SQL, parents: list[str], count: int) -> list[str]:
    """Up to `count` new prompts, with each token from one or other of two parents of one length."""
    tokenizer = load_tokenizer(sql.policy)
    tokens = tokenize(tokenizer, parents, add_special_tokens=False)
    rng = np.random.default_rng(0)
    children: dict[str, None] = {}
    for _ in range(100 * count):
        first, second = (tokens[i] for i in rng.integers(len(tokens), size=2))
        child = tokenizer.decode([rng.choice(place) for place in zip(first, second, strict=False)])
        is_new = child not in parents and "\ufffd" not in child
        if is_new and len(first) == len(second):
            children[child] = None
    return list(children)[:count]
