"""How a run saves its settings and functions, and how it tells whether they have changed."""

import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from os import PathLike, fspath
from typing import Any

from morl_lib.base.settings import Settings
from morl_lib.base.storage import digest

PINS = ("revision", "policy_revision")  # they may come and go, since the weights are what counts
SECRET = re.compile(r"(^|_)(key|apikey|token|secret|password|auth|headers)$", re.IGNORECASE)


def describe(thing: Any, within: tuple[int, ...] = ()) -> Any:
    """A group of options as they are, or a function by name, with the functions that it wraps.

    A function's attribute `stands_for` says what its name cannot, such as which model it calls.
    """
    if isinstance(thing, Settings):
        return thing.model_dump(mode="json")
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    saved: dict[str, Any] = {"function": named.__qualname__}
    if (module := getattr(named, "__module__", None)) not in (None, "__main__", "functools"):
        saved["module"] = module
    owner = getattr(thing, "__self__", thing)
    if (meaning := getattr(thing, "stands_for", getattr(owner, "stands_for", None))) is not None:
        return saved | {"stands_for": str(meaning)}
    within = (*within, id(thing))
    for name, inner in wrapped(thing).items():
        if id(inner) not in within:
            saved[f"wraps {name}"] = describe(inner, within)
    if isinstance(thing, functools.partial):  # as a checksum, in case a secret is among them
        keywords = {key: value for key, value in thing.keywords.items() if not SECRET.search(key)}
        saved["arguments"] = digest(plain(thing.args), plain(keywords))
    return saved


def wrapped(thing: Any) -> dict[str, Any]:
    """The functions that a partial, a closure or an object holds."""
    held = dict(getattr(getattr(thing, "__self__", thing), "__dict__", {}))
    if isinstance(thing, functools.partial):
        return {"func": thing.func}
    if inspect.isfunction(thing):
        for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not yet assigned
                held[name] = cell.cell_contents
    return {name: value for name, value in held.items() if is_function(value)}


def is_function(value: Any) -> bool:
    kinds = functools.partial | Settings
    return inspect.isroutine(value) or isinstance(value, kinds) or hasattr(value, "stands_for")


def plain(value: Any) -> Any:
    """An argument as JSON can hold it. Any other object is known by its name or its class."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=repr)
    if isinstance(value, re.Pattern):
        return repr(value.pattern)
    return fspath(value) if isinstance(value, PathLike) else describe(value)


def name_of(function: Any) -> str:
    """What a message or a table calls a function."""
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def names_function(saved: Any) -> bool:
    """Whether any part of a description is a user's function."""
    if not isinstance(saved, dict):
        return False
    own = isinstance(saved.get("function"), str) or saved.get("kind") == "function"
    return own or any(map(names_function, saved.values()))


def differences(saved: Any, given: Any, path: str = "") -> Iterator[str]:
    """One line for each value that differs between two descriptions."""
    if isinstance(saved, dict) and isinstance(given, dict):
        keys = list(unpinned(saved) | unpinned(given))
        if isinstance(saved.get("function"), str) and "function" in given:
            keys = [key for key in saved if key in given]  # older runs saved only the name
        for key in keys:
            yield from differences(saved.get(key), given.get(key), f"{path}.{key}".lstrip("."))
    elif saved != given:
        yield f"{path}: saved {saved!r}, now {given!r}"


def unpinned(saved: Any) -> Any:
    """A description without the revisions that its options pin."""
    if not isinstance(saved, dict):
        return saved
    return {k: unpinned(v) for k, v in saved.items() if not (k in PINS and isinstance(v, str))}
