"""A linear probe beside each run of the few-shot study: the same passes, with 3,000 words a label.

It trains and scores any run that is not yet, so that the probe can share its passes.
"""

import argparse

import numpy as np
import pandas as pd

from morl_lib.optimizer.label_words import WordFitter, ridge
from morl_lib.study.evaluation import refresh
from morl_lib.study.study import Study

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="outputs/few-shot", help="the study's folder")
study = Study.open("few-shot", parser.parse_args().out)

rows = []
for run in study.grid():
    prompt = study.train(run).best_prompt
    refresh(study, run)
    if run.label != "product":
        continue
    splits = study.splits(run.task)
    task = study.scorer(run)
    goal = run.entry.goal(list(task.rewards))
    fitter = WordFitter(task, goal, prompt, splits["train"])
    mean = fitter.logs.mean(0)
    spread = fitter.logs.std(0)
    weights, _ = ridge((fitter.logs - mean) / spread, np.eye(len(fitter.names))[fitter.labels])

    model = task.model
    pairs = splits["test"].assign(prompt=str(prompt))
    logs = model.classifier().word_logs(model.prefixes(task.requests(pairs)))
    features = (
        logs[:, np.searchsorted(model.classifier().word_ids(), fitter.tokens)] - mean
    ) / spread
    is_right = np.array(fitter.names)[(features @ weights).argmax(1)] == pairs["reference"]
    worst = is_right.groupby(pairs["reference"]).mean().min()
    rows.append({"task": run.task, "right": 100 * is_right.mean(), "worst label": 100 * worst})

table = pd.DataFrame(rows).round(1)
table.to_csv(study.folder / "linear-probe.csv", index=False)
print(table.groupby(table["task"].str.rpartition("-")[0]).mean(numeric_only=True).round(1))
