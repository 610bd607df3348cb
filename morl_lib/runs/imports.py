"""Functions that a params file names by import path. Reading the file imports nothing."""

import pkgutil
from collections.abc import Callable, Collection
from typing import Any, Literal

from pydantic import BeforeValidator

from morl_lib.engine.settings import Settings, check_choice
from morl_lib.runs.identity.describe import CODE, describe


class Function(Settings):
    """A user's function, such as a model or a reward, by its import path."""

    kind: Literal["function"] = "function"
    path: str

    def resolve(self) -> Callable[..., Any]:
        function = imported(self.path)
        if not callable(function):
            raise ValueError(f"{self.path!r} is {function!r:.80}, not a function.")
        return function

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Lets `inspect.signature` see what a reward asks for."""
        return self.resolve()

    @property
    def greedy(self) -> bool:
        return bool(getattr(self.resolve(), "greedy", False))

    def describe(self) -> Any:
        described = describe(self.resolve())
        return super().describe() | {
            k: described[k] for k in ("stands_for", CODE) if k in described
        }

    def __call__(self, *texts: Any, **extras: Any) -> Any:
        return self.resolve()(*texts, **extras)


def imported(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"Cannot import {path!r}: {error}. Write `module:function`, for a module that "
            "is installed, on PYTHONPATH or beside the params file."
        ) from None


def is_path(name: str) -> bool:
    return ":" in name or "." in name


def name_or_path(what: str, names: Collection[str]) -> BeforeValidator:
    """A validator for one of `names` or an import path, alone or as `{kind: function, …}`."""

    def check(given: Any) -> Any:
        if isinstance(given, dict):
            given = Function(**given).path
        if not (isinstance(given, str) and is_path(given)):
            check_choice(what, given, [*names, "module:function"])
        return given

    return BeforeValidator(check)


def short_name(given: str, taken: Collection[str]) -> str:
    """A function's name in tables and folders: its own, unless a built-in has that."""
    dotted = given.replace(":", ".")
    last = dotted.rpartition(".")[2]
    return dotted if last in taken else last
