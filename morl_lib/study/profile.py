"""Profiles: the files in `params/`, checked as they load. `docs/parameters.md` explains them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from morl_lib.methods import METHODS
from morl_lib.models import HFModel
from morl_lib.rewards import BLEU, BERTScore, Classifier
from morl_lib.settings import Settings, check_choice
from morl_lib.sql import SQL
from morl_lib.study.corpora import CORPORA
from morl_lib.study.stand_in import StandIn
from morl_lib.task import Stop, Task

AnyReward = Annotated[BERTScore | Classifier | StandIn | BLEU, Field(discriminator="kind")]
FolderName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


def one_of(what: str, choices: Any) -> AfterValidator:
    def check(given: str) -> str:
        check_choice(what, given, choices)
        return given

    return AfterValidator(check)


class TaskSettings(Settings):
    corpus: Annotated[str, one_of("corpus", CORPORA)]
    max_train_words: PositiveInt | None = None
    model: HFModel
    template: str
    stop: Stop = None
    rewards: dict[str, AnyReward]
    training_rewards: dict[str, AnyReward] = Field(default_factory=dict)
    instruction: str
    published_prompts: dict[FolderName, str] = Field(default_factory=dict)
    copy_baseline: bool = False

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        for name in self.training_rewards:
            check_choice("reward in training_rewards", name, self.rewards)
        self.task()
        return self

    def task(self, training: bool = False) -> Task:
        """The task as it is reported, or with the cheaper rewards that may drive training."""
        rewards = self.rewards | (self.training_rewards if training else {})
        return Task(self.model, rewards, self.template, self.stop)


class Entry(Settings):
    """One row of Table 1: a method, or a named variant of it with its own learner options."""

    method: Annotated[str, one_of("method", METHODS)]
    name: FolderName | None = None
    sql: dict[str, Any] = Field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.name or self.method


class Evaluation(Settings):
    test_inputs: PositiveInt | None
    test_samples: PositiveInt
    figure_inputs: PositiveInt
    figure_samples: PositiveInt
    volume_samples: PositiveInt


class Profile(Settings):
    name: str
    note: str = ""
    seeds: list[NonNegativeInt] = Field(min_length=1)
    runs: list[Entry] = Field(min_length=1)
    max_samples: PositiveInt
    sql: SQL
    evaluation: Evaluation
    tasks: dict[FolderName, TaskSettings] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        labels: dict[str, list[Any]] = {"seeds": self.seeds, "runs": [e.label for e in self.runs]}
        for what, values in labels.items():
            if len(set(values)) < len(values):
                raise ValueError(f"The {what} must differ from each other, unlike {values}.")
        for entry in self.runs:
            self.learner(entry).plan(self.max_samples, validation_rows=1)
        return self

    def learner(self, entry: Entry) -> SQL:
        return SQL(**merge(self.sql.model_dump(), entry.sql))


def merge(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {name: merge(base.get(name), value) for name, value in changes.items()}


def locate(relative: str) -> Path:
    """A project folder such as `params`: in or above the working directory, or in the checkout."""
    for root in (Path.cwd(), *Path.cwd().parents, Path(__file__).parents[2]):
        if (root / "notebooks" / "01_train.ipynb").is_file() and (root / relative).is_dir():
            return root / relative
    raise FileNotFoundError(f"There is no `{relative}` folder here. Work inside the project.")


def load_profile(profile: str | Path, overrides: Sequence[str] | str = ()) -> Profile:
    """Load a profile by name or path. An override is `key=value`, as in `sql.replay=0`."""
    path = Path(str(profile))
    if not path.is_file():
        known = {file.stem: file for file in sorted(locate("params").glob("*.yaml"))}
        check_choice("profile or file", str(profile), known)
        path = known[str(profile)]
    try:
        with path.open("rb") as file:
            values = yaml.safe_load(file)
        if not isinstance(values, dict):
            raise ValueError(f"{path} must hold `name: value` lines, like params/quick.yaml.")
        values = anchor({"name": path.stem} | values, path.parent)
        for override in [overrides] if isinstance(overrides, str) else overrides:
            apply(override, values)
        return Profile.model_validate(values)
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
    if key in ("name", "model", "policy") and str(value).startswith(("./", "../")):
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
