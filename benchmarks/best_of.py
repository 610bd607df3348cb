"""The best of 1, 4 and 16 outputs on the style task, judged by a classifier that chose nothing.

Each prompt's outputs are kept in `--out`, so the same command goes on. The summary and some of the
winners go into the study's folder.
"""

import argparse
from pathlib import Path

import pandas as pd

from morl_lib import compare, rewards
from morl_lib.optimizer.evidence import best_of_each
from morl_lib.study import Study, load_pool
from morl_lib.study.corpora import shakespeare_tables

MOST = 16
COPY = 0.97  # a content above which an output of the pool, which has no texts, counts as a copy
SHOWN = 8  # winners, of the first inputs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--study", type=Path, default=Path("outputs/published"))
parser.add_argument("--out", type=Path, default=Path("outputs/best-of"))
parser.add_argument("--inputs", type=int, default=320, help="the first so many test inputs")
args = parser.parse_args()

study = Study.evaluated(args.study)
settings = study.profile.tasks["style"]
test = study.splits("style")["test"][: args.inputs]
task = settings.task()
guards = {"no copy": rewards.not_copied(skip=1), "no echo": rewards.not_echoed(letters=5)}
goals = dict(task.rewards) | guards
second = settings.second_opinions["style"]

# The prompts are chosen on the pool, whose inputs are none of these.
pool = load_pool(args.study / "pool")["style"]
products = pool.rewards.prod(-1) * (pool.rewards[..., pool.names.index("content")] <= COPY)
ranked = pool.prompts.assign(best=products.max(2).mean(0)).sort_values("best", ascending=False)
is_papers = ranked["source"].str.startswith("published")
prompts = {
    "the plain instruction": settings.instructions()[0],
    "the paper's best prompt": ranked["prompt"][is_papers].iloc[0],
    "our best prompt": ranked["prompt"][~is_papers].iloc[0],
}


def outputs_of(name):
    path = args.out / f"{name}.parquet"
    if not path.exists():
        scorer = {"model": task.model, "template": task.template, "stop": task.stop}
        outputs = compare([prompts[name]], test, **scorer, rewards=goals, samples=MOST).outputs
        outputs["second style"] = second(outputs["output"].tolist(), [], None)
        args.out.mkdir(parents=True, exist_ok=True)
        outputs.to_parquet(path)
    return pd.read_parquet(path)


def summary(outputs):
    """On the scales of Table 1, with standard errors over inputs."""
    first = outputs.filter(goals).prod(axis=1)
    judged = outputs.filter(goals).assign(style=outputs["second style"]).prod(axis=1)
    by_input = 1000 * judged.groupby(outputs["row"]).mean()
    return {
        **100 * outputs[["content", "second style", "sentiment"]].mean(),
        "first product": 1000 * first.mean(),
        "second product": by_input.mean(),
        "its error": by_input.sem(),
    }


rows = []
for name, prompt in prompts.items():
    for best_of in (1, 4, MOST):
        winners = best_of_each(outputs_of(name), best_of, list(goals))
        rows.append({"rewrite": name, "prompt": prompt, "best of": best_of, **summary(winners)})

# The file has Shakespeare's lines (label 0), and then their modern versions in the same order.
lines = shakespeare_tables()[-1].to_pandas().groupby("label")["text"].agg(list)
originals = test["input"].map(dict(zip(lines[1], lines[0], strict=True)))
own = task.judge(test.assign(output=originals))
own["second style"] = second(own["output"].tolist(), [], None)
rows.append({"rewrite": "Shakespeare's own line, with no guards", "best of": 1, **summary(own)})

table = pd.DataFrame(rows).round(1)
table.to_csv(args.study / "best-of.csv", index=False)
shown = winners[["input", "output", "content", "second style", "sentiment"]][:SHOWN]
shown.to_parquet(args.study / "best-of-examples.parquet")
print(table.to_string(index=False))
