"""Try a typed prompt under a saved run's model and rewards."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from pydantic import TypeAdapter

from morl_lib.base.describe import functions_in
from morl_lib.data import cross
from morl_lib.models.hf import HFModel, as_model
from morl_lib.models.protocol import ModelFunction
from morl_lib.models.source import Pretrained
from morl_lib.profiles.stand_in import StandIn
from morl_lib.profiles.tasks import AnyReward
from morl_lib.rewards import BERTScore, Reward
from morl_lib.rewards.builtin import BuiltIn
from morl_lib.task import Task

OUTPUTS = 8  # for a few inputs in all


def rebuilt(params: dict[str, Any], given: Mapping[str, Reward]) -> dict[str, Reward]:
    """A run's rewards, less any function or hosted judge that was not given.

    Opening a folder imports nothing, and sends no key to an address that it names.
    """
    rewards = {}
    for name, saved in params["rewards"].items():
        if name in given:
            rewards[name] = given[name]
        elif not functions_in(saved) and "endpoint" not in str(saved.get("model")):
            rewards[name] = TypeAdapter[Any](AnyReward).validate_python(saved)
    return rewards


def reads_references(reward: Reward, run_had_them: bool = False) -> bool:
    """BERTScore would fall back on the input, and so score a translation against its source."""
    if isinstance(reward, BERTScore) and reward.against != "input" and run_had_them:
        return True
    return isinstance(reward, BuiltIn) and reward.needs_references()


def usable(
    rewards: Mapping[str, Reward], inputs: pd.DataFrame, run_had_references: bool = False
) -> dict[str, Reward]:
    """All but those that read references which `inputs` lack."""
    return {
        name: reward
        for name, reward in rewards.items()
        if "reference" in inputs or not reads_references(reward, run_had_references)
    }


def cost(reward: Reward) -> str | None:
    """What a reward does before its first score, if that may take long."""
    if isinstance(reward, StandIn):
        return f"downloads a corpus and fine-tunes {reward.model} on it, which takes minutes"
    return f"downloads {reward.pinned()}" if isinstance(reward, Pretrained) else None


def sample(
    prompt: str,
    inputs: pd.DataFrame,
    params: dict[str, Any],
    model: ModelFunction | None,
    rewards: Mapping[str, Reward],
) -> pd.DataFrame:
    """Outputs with the scores of `rewards`, if any. The same call gives the same outputs."""
    if columns := params.get("columns"):
        raise ValueError(f"This run also reads the columns {columns}. Try prompts with `compare`.")
    is_local = "name" in params["model"] and "kind" not in params["model"]
    chosen = HFModel(**params["model"]) if is_local else model
    if chosen is None:
        raise ValueError(
            "This run's model was a function or an Endpoint. Give it as Explorer(…, model=…)."
        )
    unscored = {"unscored": lambda outputs, *_: [0] * len(outputs)}  # a task needs one reward
    task = Task(as_model(chosen), rewards or unscored, params["template"], params["stop"])
    task.prepare(inputs, prompts=[prompt])
    samples = 1 if task.model.is_greedy() else max(OUTPUTS // len(inputs), 1)
    return task.sample(cross([prompt], inputs), samples, seed=0)
