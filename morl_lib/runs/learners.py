"""The built-in learners by name, and the learner that an argument stands for."""

from collections.abc import Callable
from typing import Any

from morl_lib.engine.settings import check_choice
from morl_lib.optimizer.compose import Compose
from morl_lib.optimizer.search import Search
from morl_lib.optimizer.trials import FunctionLearner, Trials
from morl_lib.runs.job import Learner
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
