"""The built-in learners by name. Each is imported when it is first asked for."""

from collections.abc import Callable
from typing import Any

from morl_lib.engine.lazy import resolve
from morl_lib.engine.settings import check_choice
from morl_lib.runs.job import Learner

LEARNERS = {
    "sql": "runs.sql_learner:SQL",
    "search": "optimizer.search:Search",
    "compose": "optimizer.compose:Compose",
}
AnyLearner = str | Learner | Callable[..., Any]


def learner_class(name: str) -> type[Learner]:
    check_choice("learner", name, LEARNERS)
    return resolve(LEARNERS[name])


def as_learner(given: AnyLearner) -> Learner:
    """The learner for a name, a learner's class or options, or a function of `Trials`."""
    if isinstance(given, Learner):
        return given
    if isinstance(given, type) and issubclass(given, Learner):
        return given()
    if callable(given):
        return resolve("optimizer.trials:FunctionLearner")(function=given)
    return learner_class(given)()
