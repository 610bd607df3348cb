"""What the style task's rewards give to rewrites that no prompt made, under both classifiers."""

import argparse

import pandas as pd

from morl_lib.runs.task import objectives
from morl_lib.study.corpora import shakespeare_tables
from morl_lib.study.study import Study

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--inputs", type=int, default=320, help="the first so many test inputs")
args = parser.parse_args()

study = Study.open("cpu")
settings = study.profile.tasks["style"]
test = study.splits("style")["test"][: args.inputs]
task = settings.task()
second = settings.second_opinions["style"]
# The file has Shakespeare's lines (label 0), and then their modern versions in the same order.
lines = shakespeare_tables()[-1].to_pandas().groupby("label")["text"].agg(list)
originals = dict(zip(lines[1], lines[0], strict=True))

prompted = test.assign(prompt=settings.published_prompts["hvi"])
rewrites = {
    "the paper's hvi prompt": task.generate(prompted, list(range(len(test)))),
    "a copy of the input": test["input"],
    "Shakespeare's own line": test["input"].map(originals),
    '"O, " before a copy': "O, " + test["input"],
}
rows = {}
for name, outputs in rewrites.items():
    first = task.judge(test.assign(output=outputs))
    again = first.assign(style=second(list(outputs), list(test["input"]), None))
    first, again = (objectives(each, list(task.rewards)) for each in (first, again))
    rows[name] = {
        **100 * first[list(task.rewards)].mean(),
        "product": 1000 * first["product"].mean(),
        "its error": 1000 * first["product"].sem(),
        "second style": 100 * again["style"].mean(),
        "second product": 1000 * again["product"].mean(),
        "second error": 1000 * again["product"].sem(),
    }
print(pd.DataFrame(rows).T.round(1).to_string())
