"""The audit of a row's test outputs: signs of gaming, fluency and second opinions."""

from dataclasses import replace

import pandas as pd

from morl_lib.models.hf import HFModel
from morl_lib.profiles.profile import SECOND
from morl_lib.profiles.tasks import TaskSettings
from morl_lib.rewards.language import surprise
from morl_lib.run.audit import signs


def audit(
    test: pd.DataFrame, inputs: pd.DataFrame, settings: TaskSettings, reader: HFModel
) -> pd.DataFrame:
    """A row for each output: its signs, its surprise to `reader`, and any second opinions."""
    table = pd.concat([test[["row"]], signs(test), surprise(reader, test["output"])], axis=1)
    whole = test[["row", "prompt", "output"]].merge(inputs, on="row", how="left")
    for name, reward in settings.second_opinions.items():
        table[SECOND + name] = replace(settings.task(), rewards={name: reward}).reward(name, whole)
    return table
