"""Try a typed prompt under a saved run's model and rewards."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from pydantic import TypeAdapter

from morl_lib.data import cross
from morl_lib.models import HFModel, ModelFunction, as_model
from morl_lib.rewards import Reward
from morl_lib.task import Task


def try_prompt(
    prompt: str,
    inputs: pd.DataFrame,
    params: dict[str, Any],
    model: ModelFunction | None,
    rewards: Mapping[str, Reward],
) -> pd.DataFrame:
    """Scored outputs, less the rewards that lack references, or a function that was not given.

    A folder only names its functions, and opening one never imports them.
    """
    from morl_lib.profiles.tasks import AnyReward, Function  # slow to import

    if columns := params.get("columns"):
        raise ValueError(f"This run also reads the columns {columns}. Try prompts with `compare`.")
    chosen = HFModel(**params["model"]) if "name" in params["model"] else model
    if chosen is None:
        raise ValueError("This run's model was a function. Give it as Explorer(…, model=…).")
    usable = {}
    for name, saved in params["rewards"].items():
        if name in rewards:
            usable[name] = rewards[name]
        elif "kind" in saved:
            reward = TypeAdapter[Any](AnyReward).validate_python(saved)
            if not isinstance(reward, Function) and (
                "reference" in inputs or not reward.needs_references()
            ):
                usable[name] = reward
    if not usable:
        raise ValueError("No reward can be rebuilt here. Give them as Explorer(…, rewards=…).")
    task = Task(as_model(chosen), usable, params["template"], params["stop"])
    task.prepare(inputs, prompts=[prompt])
    return task.sample(cross([prompt], inputs), max(16 // len(inputs), 1), seed=0)
