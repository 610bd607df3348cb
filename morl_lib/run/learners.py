"""The built-in learners by name, and the learner that an argument or a saved run stands for."""

from collections.abc import Callable
from typing import Any

from morl_lib.base.settings import check_choice
from morl_lib.learners.compose import Compose
from morl_lib.learners.function import FunctionLearner, TrialsLearner
from morl_lib.learners.protocol import Learner
from morl_lib.learners.search import Search
from morl_lib.learners.trials import Trials
from morl_lib.sql import SQL

LEARNERS: dict[str, type[Learner]] = {kind.name: kind for kind in (SQL, Search, Compose)}
AnyLearner = str | Learner | Callable[[Trials], Any]


def as_learner(given: AnyLearner) -> Learner:
    if isinstance(given, Learner):
        return given
    if isinstance(given, type) and issubclass(given, Learner):
        return given()
    if callable(given):
        return FunctionLearner(function=given)
    check_choice("learner", given, LEARNERS)
    return LEARNERS[given]()


def with_defaults(params: dict[str, Any]) -> dict[str, Any]:
    """A saved run's settings, in which an option that is newer than the run has its default."""
    if not (kind := LEARNERS.get(str(params["learner"]))):
        return params
    return params | {kind.name: kind().describe()[kind.name] | params[kind.name]}


def saved_learner(params: dict[str, Any]) -> Learner:
    """Enough of it to read its run. Nothing that the run names is imported."""
    kind = LEARNERS.get(str(params["learner"]))
    return kind.model_construct(**params[kind.name]) if kind else TrialsLearner()
