"""A pool: the scored outputs of many prompts on the same inputs, to compare methods on."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from morl_lib.base.describe import differences
from morl_lib.base.settings import check_choice, check_integer
from morl_lib.base.storage import as_path, locked, read_json, write_json
from morl_lib.data import cross
from morl_lib.data.rows import checksum
from morl_lib.models import identity
from morl_lib.models.pretrained import load_tokenizer, tokenize
from morl_lib.profiles.stand_in import StandIn
from morl_lib.run.folder import read_table, write_table
from morl_lib.run.provenance import provenance
from morl_lib.sql import SQL
from morl_lib.study.findings import Claim
from morl_lib.study.study import Study
from morl_lib.task import TEXT_COLUMNS

MIXED = 0.25  # the share of the prompts that is kept for mixtures
VERDICTS = "verdicts.json"


class Pool(NamedTuple):
    prompts: pd.DataFrame
    """Each `prompt`, and its `source`."""
    names: list[str]
    rewards: np.ndarray
    """`[inputs, prompts, samples, objectives]`, on 0-1."""
    rows: tuple[int, ...] = ()
    """The number of each input in the task's test split."""


def load_pool(folder: str | Path) -> dict[str, Pool]:
    """Each task's pool, with the inputs that have been scored so far."""
    pools = {}
    for path in sorted(as_path(folder).glob("*/prompts.parquet")):
        if parts := sorted(path.parent.glob("input-*.parquet")):
            prompts, tables = read_table(path), list(map(read_table, parts))
            names = list(tables[0].columns.drop(["row", "prompt"]))
            shape = (len(parts), len(prompts), -1, len(names))
            rewards = pd.concat(tables)[names].to_numpy(float).reshape(shape)
            rows = tuple(int(table["row"].iloc[0]) for table in tables)
            pools[path.parent.name] = Pool(prompts, names, rewards, rows)
    if not pools:
        raise FileNotFoundError(f"{folder} holds no pool. `morl pool DIR` builds a study's.")
    return pools


def save_verdicts(folder: Path, pools: dict[str, Pool], claims: list[Claim], about: str) -> None:
    """`about` says how the policies were trained."""
    answers = {c.title: {"verdict": c.verdict(), "answer": c.answer()} for c in claims}
    inputs = {task: len(pool.rewards) for task, pool in pools.items()}
    write_json(folder / VERDICTS, {"inputs": inputs, "about": about, "claims": answers})


def saved_verdicts(folder: Path) -> dict[str, Any] | None:
    """Notebook 07's, unless the pool has grown since."""
    if not (folder / VERDICTS).is_file():
        return None
    saved = dict(read_json(folder / VERDICTS))
    inputs = Counter(part.parent.name for part in folder.glob("*/input-*.parquet"))
    return saved if saved["inputs"] == inputs else None


def build_pool(study: Study, task: str, prompts: int, inputs: int, samples: int) -> Path:
    """Score the inputs that `<study>/pool/<task>` lacks, a file for each.

    They are test inputs, which no run has seen, and as short as those that the runs trained on.
    They come from the end of the split, since Table 1 takes its start.
    """
    check_choice("task", task, study.evaluated_tasks())
    for name, size in {"prompts": prompts, "inputs": inputs, "samples": samples}.items():
        check_integer(name, size, 1)
    folder, settings = study.folder / "pool" / task, study.profile.tasks[task]
    scorer, test = settings.task(), settings.short(study.splits(task)["test"])
    if inputs > len(test):
        raise ValueError(f"The task {task!r} has only {len(test)} inputs for a pool, not {inputs}.")
    recipe = scorer.describe() | {"prompts": prompts, "samples": samples, "data": checksum(test)}
    with locked(folder):
        texts = saved_prompts(study, task, folder / "prompts.parquet", recipe)
        missing = [n for n in range(inputs) if not (folder / f"input-{n:04}.parquet").exists()]
        for number in tqdm(missing, desc=task, unit="input"):
            row = test.iloc[[-1 - number]]
            scorer.prepare(row, prompts=texts)
            scored = scorer.sample(cross(texts, row), samples, seed="pool")
            scores = scored[["row", "prompt"]].join(scored[list(scorer.rewards)].astype("float32"))
            stand_ins = [r.source() for r in scorer.rewards.values() if isinstance(r, StandIn)]
            scores.attrs = {"stand_ins": list(map(identity.fingerprint, stand_ins))}
            scores.attrs.update(provenance(scorer.pretrained(), {}))
            write_table(folder / f"texts-{number:04}.parquet", scored.filter(TEXT_COLUMNS))
            write_table(folder / f"input-{number:04}.parquet", scores)
    return folder


def saved_prompts(study: Study, task: str, path: Path, recipe: dict[str, Any]) -> list[str]:
    """They are chosen once, so that every part has the same."""
    if not path.exists():
        chosen = choose_prompts(study, task, recipe["prompts"])
        chosen.attrs = {"recipe": recipe}
        write_table(path, chosen)
    saved = read_table(path)
    if changes := list(differences(saved.attrs["recipe"], recipe)):
        raise FileExistsError(
            f"{path.parent} was begun with other settings ({'; '.join(changes)}). "
            "Give the same, or move that folder."
        )
    return saved["prompt"].tolist()


def choose_prompts(study: Study, task: str, count: int) -> pd.DataFrame:
    """The published prompts, the runs' results, a spread of their other prompts, and mixtures."""
    settings, runs = study.profile.tasks[task], study.evaluated_runs(task)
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
    return pd.DataFrame(sources.items(), columns=["prompt", "source"])


def farthest(means: pd.DataFrame, taken: list[str], count: int) -> list[str]:
    """Up to `count` more prompts, each with the mean rewards farthest from those taken so far."""
    points = ((means - means.mean()) / means.std(ddof=0).clip(lower=1e-9)).to_numpy()
    distances = np.linalg.norm(points[:, None] - points, axis=-1)
    is_taken, chosen = means.index.isin(taken), list[str]()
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
    rng, children = np.random.default_rng(0), dict[str, None]()
    for _ in range(100 * count):
        first, second = (tokens[i] for i in rng.integers(len(tokens), size=2))
        child = tokenizer.decode([rng.choice(place) for place in zip(first, second, strict=False)])
        is_new = child not in parents and "\ufffd" not in child
        if is_new and len(first) == len(second):
            children[child] = None
    return list(children)[:count]
