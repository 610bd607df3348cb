"""Options that are saved with a run. Unlike plain pydantic, a misspelt name gets a suggestion."""

import difflib
import operator
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    TypeAdapter,
    model_validator,
)


class Settings(BaseModel):
    """An immutable group of options that refuses unknown names."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True
    )

    @model_validator(mode="before")
    @classmethod
    def _check_given(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            for name in given:
                # YAML reads `{api_key:abc}` as one name, and the error must not show the value.
                shown = re.sub(r"(?s)([:=]|(?<=key)\W).+", r"\1…", str(name))
                check_choice("parameter", shown, cls.model_fields)
            # Accept the Path of a model's folder wherever a model's name is expected.
            return {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in given.items()}
        return given

    def describe(self) -> Any:
        """What a run saves of these options."""
        return self.model_dump(mode="json")


def check_choice(what: str, given: object, choices: Collection[str]) -> None:
    """Raise unless `given` is one of `choices`. The error lists them, and suggests the nearest."""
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


def check_integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return operator.index(value)


def check_flag(name: str, value: Any) -> bool:
    """Parse a boolean. Text such as "false" is accepted, since papermill passes it unconverted."""
    try:
        return value is not None and TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise ValueError(f"{name} must be True or False, not {value!r}.") from None
