"""Profiles: the files in `params/`, checked as they load. `docs/parameters.md` explains them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from morl_lib.base.settings import Settings, check_choice, one_of
from morl_lib.goal import METHOD_NAMES, Goal, tchebycheff
from morl_lib.models import HFModel
from morl_lib.profiles.project import find_project
from morl_lib.profiles.tasks import FolderName, TaskSettings
from morl_lib.run.training import LEARNERS
from morl_lib.search import Search
from morl_lib.sql import SQL


class Entry(Settings):
    """One row of Table 1: a method, or a named variant of it with its own learner options."""

    method: Annotated[str, one_of("method", METHOD_NAMES)]
    learner: Annotated[str, one_of("learner", LEARNERS)] = "sql"
    name: FolderName | None = None
    max_samples: PositiveInt | None = None
    training_rewards: bool = True
    weights: dict[str, PositiveFloat] = Field(default_factory=dict)
    floors: dict[str, Annotated[float, Field(ge=0, le=1)]] = Field(default_factory=dict)
    sql: dict[str, Any] = Field(default_factory=dict)
    search: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.weights and self.method != "tchebycheff":
            raise ValueError(f"Only the method tchebycheff takes weights, and not {self.method}.")
        if getattr(self, other := "search" if self.learner == "sql" else "sql"):
            raise ValueError(f"Options under `{other}` need `learner: {other}`.")
        return self

    @property
    def folder(self) -> str:
        return self.name or f"{self.learner}-{self.method}"

    @property
    def label(self) -> str:
        return self.name or self.folder.removeprefix("sql-")

    def goal(self, names: list[str]) -> Goal:
        """For a task with these rewards. It ignores the weights and floors of other tasks'."""
        weights = tchebycheff({name: self.weights.get(name, 1) for name in names})
        floors = {name: floor for name, floor in self.floors.items() if name in names}
        if self.method == "tchebycheff":
            return Goal(names, weights, weights, floors)
        return Goal(names, self.method, "product", floors)  # the paper chooses by the product


class Evaluation(Settings):
    test_inputs: PositiveInt | None = 256
    test_samples: PositiveInt = 4
    figure_inputs: PositiveInt = 16
    figure_samples: PositiveInt = 4
    volume_inputs: PositiveInt = 1
    volume_samples: PositiveInt = 32
    curve_points: NonNegativeInt = 0
    curve_inputs: PositiveInt = 256
    fluency: HFModel = HFModel("distilbert/distilgpt2")


class Profile(Settings):
    name: str
    note: str = ""
    seeds: list[NonNegativeInt] = Field([0], min_length=1)
    runs: list[Entry] = Field([Entry(method="product", learner="search")], min_length=1)
    max_samples: PositiveInt = 12_000
    checkpoint_seconds: float = Field(30, ge=0)
    sql: SQL = SQL()
    search: Search = Search()
    evaluation: Evaluation = Evaluation()
    tasks: dict[FolderName, TaskSettings] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        labels: dict[str, list[Any]] = {"seeds": self.seeds, "runs": [e.label for e in self.runs]}
        for what, values in labels.items():
            if len(set(values)) < len(values):
                raise ValueError(f"The {what} must differ from each other, unlike {values}.")
        rewards = dict.fromkeys(name for task in self.tasks.values() for name in task.rewards)
        for entry in self.runs:
            for name in entry.weights | entry.floors:
                check_choice("reward in weights or floors", name, rewards)
            self.learner(entry).plan(self.budget(entry), validation_rows=1)
        return self

    @property
    def has_policies(self) -> bool:
        return any(entry.learner == "sql" for entry in self.runs)

    def budget(self, entry: Entry) -> int:
        return entry.max_samples or self.max_samples

    def learner(self, entry: Entry) -> SQL | Search:
        if entry.learner == "search":
            return Search(**merge(self.search.model_dump(), entry.search)).for_method(entry.method)
        return SQL(**merge(self.sql.model_dump(), entry.sql))


def merge(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {name: merge(base.get(name), value) for name, value in changes.items()}


def profile_path(profile: str | Path) -> Path:
    if (path := Path(str(profile))).is_file():
        return path.resolve()
    known = {file.stem: file for file in sorted((find_project() / "params").glob("*.yaml"))}
    check_choice("profile or file", str(profile), known)
    return known[str(profile)]


def load_profile(profile: str | Path, overrides: Sequence[str] | str = ()) -> Profile:
    """Load a profile by name or path. An override is `key=value`, as in `sql.replay=0`."""
    path = profile_path(profile)
    try:
        with path.open("rb") as file:
            values = yaml.safe_load(file)
        if not isinstance(values, dict):
            raise ValueError(f"{path} must hold `name: value` lines, like params/quick.yaml.")
        values = anchor({"name": path.stem} | values, path.parent)
        for override in [overrides] if isinstance(overrides, str) else overrides:
            apply(override, values)
        return Profile.model_validate(values, context={"folder": path.parent})
    except yaml.YAMLError as error:
        raise ValueError(f"Cannot read the parameters as YAML: {error}") from None
    except ValidationError as error:
        faults = [
            f"{'.'.join(map(str, fault['loc'])) or 'top level'}: "
            + fault["msg"].removeprefix("Value error, ")
            for fault in error.errors()
        ]
        raise ValueError(
            "\n  ".join([f"The parameters of {path} are not valid:", *faults])
        ) from None


def anchor(value: Any, folder: Path, key: str = "") -> Any:
    """A copy in which model folders that start with `./` or `../` are relative to `folder`."""
    if isinstance(value, dict):
        return {name: anchor(item, folder, name) for name, item in value.items()}
    if isinstance(value, list):
        return [anchor(item, folder) for item in value]
    names_model = key in ("name", "model", "transfer_model", "policy", "tokenizer")
    if names_model and str(value).startswith(("./", "../")):
        return str((folder / value).resolve())
    return value


def apply(override: str, values: dict[str, Any]) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise ValueError(f"An override looks like sql.replay=0, not {override!r}.")
    *parents, last = key.strip().split(".")
    for above, parent in zip(["", *parents], parents, strict=False):
        if above in ("tasks", "rewards"):
            check_choice(f"name in {above}", parent, values)
        if values.get(parent) is None:
            values[parent] = {}
        values = values[parent]
        if not isinstance(values, dict):
            raise ValueError(f"Cannot set {key}: {parent} has no parts. Set it as a whole.")
    values[last] = yaml.safe_load(text)
