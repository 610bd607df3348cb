"""How a run saves its settings and functions, and how it tells whether they have changed."""

import functools
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from os import PathLike, fspath
from typing import Any

from morl_lib.base.settings import Settings
from morl_lib.base.storage import digest

PINS = ("revision", "policy_revision")  # they may come and go, since the weights are what counts
SECRET = re.compile(r"api_?key|(^|access_|auth_|hf_)token$|secret|password|^auth$|headers", re.I)
DEPTH = 3  # of wrappers that are seen through


def describe(thing: Any, depth: int = DEPTH) -> Any:
    """A group of options as they are, or a function by name, with the functions that it wraps.

    A function's attribute `stands_for` says what its name cannot, such as which model it calls.
    """
    owner = thing.__self__ if inspect.ismethod(thing) else thing
    meaning = getattr(thing, "stands_for", getattr(owner, "stands_for", None))
    declared = {} if meaning is None else {"stands_for": str(meaning)}
    if isinstance(thing, Settings):
        return thing.model_dump(mode="json") | declared
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    saved: dict[str, Any] = {"function": named.__qualname__}
    if (module := getattr(named, "__module__", None)) not in (None, "__main__", "functools"):
        saved["module"] = module
    if declared or not depth:
        return saved | declared
    for name, inner in held_by(owner).items():
        is_own = inner is owner or getattr(inner, "__self__", None) is owner
        if callable(inner) and not (is_own or isinstance(inner, type)):
            saved[f"wraps {name}"] = describe(inner, depth - 1)
    if isinstance(thing, functools.partial):  # as a checksum, in case a secret is among them
        keywords = {key: plain(v) for key, v in thing.keywords.items() if not SECRET.search(key)}
        saved["arguments"] = digest(plain(thing.args), keywords)
    return saved


def held_by(thing: Any) -> dict[str, Any]:
    """What a partial, a closure or an object holds, by name."""
    if isinstance(thing, functools.partial):
        return {"func": thing.func}
    held = dict(getattr(thing, "__dict__", {}))
    if inspect.isfunction(thing):
        for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not yet assigned
                held[name] = cell.cell_contents
    return held


def plain(value: Any) -> Any:
    """An argument as JSON can hold it. What may change, such as a cache, is known by its class."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple):
        return list(map(plain, value))
    if isinstance(value, re.Pattern):
        return repr(value.pattern)
    return fspath(value) if isinstance(value, PathLike) else describe(value, depth=0)


def name_of(function: Any) -> str:
    """What a message or a table calls a function."""
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def names_function(saved: Any) -> bool:
    """Whether any part of a description is a user's function."""
    return isinstance(saved, dict) and (
        is_function(saved) or any(map(names_function, saved.values()))
    )


def is_function(saved: dict[str, Any]) -> bool:
    return isinstance(saved.get("function"), str) or saved.get("kind") == "function"


def differences(saved: Any, given: Any, path: str = "") -> Iterator[str]:
    """One line for each value that differs between two descriptions."""
    if isinstance(saved, dict) and isinstance(given, dict):
        keys = list(unpinned(saved) | unpinned(given))
        if is_function(saved) and is_function(given) and saved.get("kind") == given.get("kind"):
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
