"""One of the `runs` of a params file."""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from morl_lib.base.settings import Settings, if_given
from morl_lib.goal import NAMED, Goal, Method, Tchebycheff, default_choice, tchebycheff
from morl_lib.profiles.imports import imported, is_path, name_or_path, short_name
from morl_lib.profiles.tasks import FolderName
from morl_lib.run.learners import LEARNERS

MethodName = Annotated[str, name_or_path("method", NAMED)]


class Entry(Settings):
    """One row of Table 1: a method and a learner, or a named variant with its own options."""

    method: MethodName = "product"
    learner: Annotated[str, name_or_path("learner", LEARNERS)] = "sql"
    name: FolderName | None = None
    tasks: list[str] = if_given([])
    """Those that it runs on; by default all."""
    max_samples: PositiveInt | None = None
    training_rewards: bool = True
    choose_by: MethodName | None = if_given()
    starting_prompts: list[str] = if_given([])
    weights: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    floors: dict[str, Annotated[float, Field(ge=0, le=1)]] = Field(default_factory=dict)
    sql: dict[str, Any] = Field(default_factory=dict)
    search: dict[str, Any] = Field(default_factory=dict)
    compose: dict[str, Any] = if_given({})

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        weighted = (NAMED.get(str(name)) for name in (self.method, self.choose_by))
        if self.weights and not any(isinstance(method, Tchebycheff) for method in weighted):
            raise ValueError(f"Only the method tchebycheff takes weights, and not {self.method}.")
        for other in LEARNERS:
            if other != self.learner and getattr(self, other):
                raise ValueError(f"Options under `{other}` need `learner: {other}`.")
        return self

    @property
    def learner_name(self) -> str:
        return short_name(self.learner, LEARNERS)

    @property
    def folder(self) -> str:
        return self.name or f"{self.learner_name}-{short_name(self.method, NAMED)}"

    @property
    def label(self) -> str:
        """The default learner goes without saying."""
        return self.name or self.folder.removeprefix(f"{Entry().learner}-")

    @property
    def has_policy(self) -> bool:
        return self.learner in LEARNERS and LEARNERS[self.learner].has_policy

    def imports(self) -> bool:
        """Whether building its goal or its learner imports a user's code."""
        return any(is_path(name or "") for name in (self.method, self.choose_by, self.learner))

    def covers(self, task: str) -> bool:
        return not self.tasks or task in self.tasks

    def goal(self, names: list[str]) -> Goal:
        """For a task with these rewards. It ignores the weights and floors of other tasks'."""

        def build(name: str) -> Method:
            if is_path(name):
                return imported(name)
            if isinstance(NAMED[name], Tchebycheff):
                return tchebycheff({name: self.weights.get(name, 1) for name in names})
            return name

        method = build(self.method)
        # The paper chooses by the product, whichever of its methods has trained.
        choice = "product" if isinstance(method, str) else default_choice(method)
        floors = {name: floor for name, floor in self.floors.items() if name in names}
        return Goal(names, method, build(self.choose_by) if self.choose_by else choice, floors)
