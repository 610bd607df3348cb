"""Options that are checked when they are made, and saved with a run."""

import difflib
import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pydantic import AfterValidator, BaseModel, ConfigDict, model_validator


class Settings(BaseModel):
    """An immutable group of options that refuses unknown names."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_names(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            for name in given:
                check_choice("parameter", name, cls.model_fields)
        return given


def check_choice(what: str, given: object, choices: Collection[str]) -> None:
    """Raise unless `given` is one of `choices`, naming them and the nearest."""
    if isinstance(given, str) and given in choices:
        return
    nearest = difflib.get_close_matches(str(given), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ValueError(f"Unknown {what} {given!r}.{hint} Choose from: {', '.join(choices)}.")


def one_of(what: str, choices: Collection[str]) -> AfterValidator:
    def check(given: str) -> str:
        check_choice(what, given, choices)
        return given

    return AfterValidator(check)


def describe(thing: object) -> Any:
    """What a run saves of a model or reward: its options, or a function's qualified name."""
    if isinstance(thing, Settings):
        return thing.model_dump(mode="json")
    return {"function": getattr(thing, "__qualname__", type(thing).__qualname__)}


def differences(saved: Any, given: Any, path: str = "") -> Iterator[str]:
    """One line for each value that differs between two nested mappings."""
    if isinstance(saved, dict) and isinstance(given, dict):
        for key in saved | given:
            yield from differences(saved.get(key), given.get(key), f"{path}.{key}".lstrip("."))
    elif saved != given:
        yield f"{path}: saved {saved!r}, now {given!r}"


def check_integer(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return operator.index(value)
