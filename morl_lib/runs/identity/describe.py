"""How a run saves its settings and functions, and how it tells whether they have changed."""

import functools
import inspect
from collections.abc import Collection, Iterator
from typing import Any

from morl_lib.engine.settings import Settings
from morl_lib.runs.identity import fingerprint

# These may change: the weights are compared, and not the commit or the key that fetched them.
UNCOMPARED = ("revision", "policy_revision", "api_key_env", "unsaved")
CODE = "code"  # in a function's description: the checksums of its code and its values


def describe(thing: Any) -> Any:
    """What a run saves of a group of options, or of a function: its name and fingerprint.

    A function's attribute `stands_for` takes the place of the fingerprint.
    """
    if isinstance(thing, Settings):
        return thing.describe()
    owner = thing.__self__ if inspect.ismethod(thing) else thing
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    saved: dict[str, Any] = {"function": named.__qualname__}
    module = getattr(named, "__module__", None)
    if module not in (None, "__main__", "functools"):
        saved["module"] = module
    meaning = getattr(thing, "stands_for", getattr(owner, "stands_for", None))
    if meaning is not None:
        return saved | {"stands_for": str(meaning)}
    return saved | {CODE: fingerprint.of(thing)}


def name_of(function: Any) -> str:
    """What a message or a table calls a function."""
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def is_function(saved: Any) -> bool:
    if not isinstance(saved, dict):
        return False
    return isinstance(saved.get("function"), str) or saved.get("kind") == "function"


def functions_in(saved: Any, path: str = "") -> dict[str, dict[str, Any]]:
    """The descriptions of users' functions, by their dotted path in a larger description."""
    if is_function(saved):
        return {path: saved}
    found: dict[str, dict[str, Any]] = {}
    for key, part in saved.items() if isinstance(saved, dict) else []:
        found |= functions_in(part, f"{path}.{key}" if path else key)
    return found


def differing(saved: Any, given: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The dotted path and both values of each setting that differs, apart from functions' code."""
    if not (isinstance(saved, dict) and isinstance(given, dict)):
        if saved != given:
            yield path, saved, given
        return
    keys = [key for key in saved | given if key not in UNCOMPARED]
    if is_function(saved) and is_function(given):
        keys = [key for key in saved if key in given and key != CODE]
    for key in keys:
        yield from differing(saved.get(key), given.get(key), f"{path}.{key}" if path else key)


def differences(
    saved: Any, given: Any, path: str = "", ignoring: Collection[str] = ()
) -> Iterator[str]:
    """One line for each setting that differs. What a function does is left to `edited`."""
    for place, before, now in differing(saved, given, path):
        if place not in ignoring:
            yield f"{place}: saved {before!r}, now {now!r}"


def adopt_meanings(saved: Any, given: Any) -> bool:
    """Put in `saved` each `stands_for` that a function has gained, and tell if there was one."""
    before = functions_in(saved)
    gained = {
        path: function["stands_for"]
        for path, function in functions_in(given).items()
        if "stands_for" in function and CODE in before.get(path, {})
    }
    for path, meaning in gained.items():
        del before[path][CODE]
        before[path]["stands_for"] = meaning
    return bool(gained)


def edited(saved: Any, given: Any) -> dict[str, str]:
    """A line for each function whose code or values have changed, by its dotted path."""
    lines = {}
    before = functions_in(saved)
    for path, now in functions_in(given).items():
        old = before.get(path, {})
        if CODE in old and CODE in now:
            parts = fingerprint.changes(old[CODE], now[CODE])
        else:
            was_known = CODE in old or "stands_for" in old
            swapped = was_known and ("stands_for" in old) != ("stands_for" in now)
            parts = ["`stands_for`"] if swapped else []
        if parts:
            name = now.get("function") or now["path"]
            lines[path] = f"{path}: the function {name!r} has changed, in {', '.join(parts[:3])}"
    return lines


def unverified(saved: Any) -> list[str]:
    """The functions that a description knows only by name, or by another Python's bytecode."""
    return [
        path
        for path, function in functions_in(saved).items()
        if "stands_for" not in function and not fingerprint.is_comparable(function.get(CODE, {}))
    ]


def changes(saved: Any, given: Any) -> list[str]:
    """One line for each setting or function that differs."""
    return [*differences(saved, given), *edited(saved, given).values()]


def after_use(before: Any, after: Any) -> Any:
    """Mark in `before` the values that a function changes as it runs, so they are not compared."""
    now = functions_in(after)
    for path, function in functions_in(before).items():
        if CODE in function and CODE in now.get(path, {}):
            function[CODE] = fingerprint.without_state(function[CODE], now[path][CODE])
    return before
