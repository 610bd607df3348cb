"""A function's fingerprint: checksums of its code and of the plain values bound to it.

It follows defaults, closures, partials, an object's attributes, and the globals that the code
names, through the user's own code. A library's functions and objects are known by name.
"""

import dataclasses
import dis
import functools
import hashlib
import importlib.util
import inspect
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, timedelta
from enum import Enum
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from pydantic import BaseModel, PydanticUserError

Fingerprint = dict[str, str | None]  # by each part's name; None if the function changes it itself

PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"  # each has its own bytecode
LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[2]),
)
SECRET_NAME = re.compile(
    r"api[_-]?key|(access|auth|hf|api)_?token|secret|password|credential|^auth(orization)?$",
    re.IGNORECASE,
)
SECRET_TEXT = re.compile(r"(sk-|hf_|Bearer )\S+")
KEY_NAME = re.compile(r"(^|_)(key|token)$", re.IGNORECASE)
KEY_TEXT = re.compile(r"(?=.*\d)\S{16,}")  # unlike `key="name"`
TOKEN_TEXT = re.compile(r"(?=.*[\d_-])\S{6,}")  # unlike `token="word"`
SHOWN_KEY = re.compile(r"[A-Za-z_]{1,24}")  # any other may be a secret, or a text of the data
SCALARS = str | bytes | Number | PurePath | Enum | date | timedelta | range | None
MOST_ENTRIES = 32  # of a dict whose values are told apart, since a counter may be among them
MOST_OBJECTS = 1024  # that are followed in any other collection
DEEPEST = 12  # levels of one thing inside another

# The parts that each function has been seen to change, by the checksum of its code.
STATE: dict[str, set[str]] = {}


def of(function: Any) -> Fingerprint:
    parts = dict(walk(function, "", set(), DEEPEST, is_own=True))
    state = STATE.get(code_of(parts), set())
    return parts | dict.fromkeys(state)


def without_state(before: Fingerprint, after: Fingerprint) -> Fingerprint:
    """Ignore the parts that a function has changed by being called, such as a cache."""
    state = {name for name in before | after if before.get(name) != after.get(name)}
    STATE.setdefault(code_of(before), set()).update(state)
    return before | dict.fromkeys(state)


def changes(saved: Fingerprint, now: Fingerprint) -> list[str]:
    """The parts of two fingerprints that differ, in words."""
    state = [name for side in (saved, now) for name, checksum in side.items() if checksum is None]
    found = []
    for name in sorted(saved | now):
        is_state = any(name == part or name.startswith(f"{part}.") for part in state)
        is_other_bytecode = "Python " in name and not is_comparable(saved)
        if saved.get(name) != now.get(name) and not (is_state or is_other_bytecode):
            owner = re.sub(r"\.?Python \d+\.\d+$", "", name).lstrip(".")
            found.append(f"`{owner}`" if owner else "its code")
    return list(dict.fromkeys(found))


def is_comparable(saved: Fingerprint) -> bool:
    return bool(saved) and all(name.endswith(PYTHON) for name in saved if "Python " in name)


def code_of(parts: Fingerprint) -> str:
    """A checksum of the function's kind, and of the first code that it leads to."""
    first = next((checksum for name, checksum in parts.items() if name.endswith(PYTHON)), None)
    return checksum([parts[""], first])


def walk(
    thing: Any, name: str, seen: set[int], depth: int, is_own: bool = False
) -> Iterator[tuple[str, str | None]]:
    """Each part's name and checksum. `is_own` takes a thing for the user's, wherever it is from."""
    meaning = inspect.getattr_static(thing, "stands_for", None)
    if meaning is not None:
        yield name, checksum(str(thing.stands_for))
        return
    is_small_dict = isinstance(thing, dict) and len(thing) <= MOST_ENTRIES
    yield name, checksum([plain(key) for key in thing] if is_small_dict else plain(thing))
    if id(thing) in seen or not depth or isinstance(thing, SCALARS):
        return
    seen.add(id(thing))
    is_own = is_own or is_users(thing)
    if inspect.isfunction(thing) and is_own:
        yield f"{name}.{PYTHON}", checksum(instructions(thing.__code__))
    for key, part in bound_to(thing, is_own).items():
        if not is_secret(key, part):
            yield from walk(part, f"{name}.{key}", seen, depth - 1)


def bound_to(thing: Any, is_own: bool) -> dict[str, Any]:
    """What a function, an object or a small collection holds, by name."""
    if isinstance(thing, functools.partial):
        names = []
        with suppress(TypeError, ValueError):  # a function that is written in C has no signature
            names = list(inspect.signature(thing.func).parameters)
        names += [f"argument {place}" for place in range(len(names), len(thing.args))]
        return {"func": thing.func, **dict(zip(names, thing.args, strict=False)), **thing.keywords}
    if inspect.ismethod(thing):
        return {"self": thing.__self__, "func": thing.__func__}
    if inspect.isfunction(thing):
        return bound_to_function(thing, is_own)
    if isinstance(thing, dict | list | tuple):
        return entries(thing)
    if isinstance(thing, staticmethod | classmethod | property):
        return {"func": getattr(thing, "__func__", None) or getattr(thing, "fget", None)}
    if inspect.isclass(thing):
        bases = [base for base in reversed(thing.__mro__) if base is thing or is_users(base)]
        members = {key: part for base in bases for key, part in vars(base).items()}
        if is_own and issubclass(thing, BaseModel):
            with suppress(PydanticUserError):  # a field's type may have no schema
                members["schema"] = str(thing.model_json_schema())
        return public(members) if is_own else {}
    attributes = dict(getattr(thing, "__dict__", {}))
    if is_own and not inspect.ismodule(thing):
        slots = [slot for slot in getattr(thing, "__slots__", ()) if hasattr(thing, slot)]
        attributes |= {slot: getattr(thing, slot) for slot in slots}
        return {"class": type(thing), **public(attributes)}
    if isinstance(thing, SimpleNamespace | BaseModel) or dataclasses.is_dataclass(thing):
        return attributes
    # Of a library's object, only what it wraps and which model it is.
    wanted = ("__wrapped__", "func", "template", "model", "name_or_path", "model_name", "base_url")
    return {key: attributes[key] for key in wanted if key in attributes}


def entries(collection: dict[Any, Any] | list[Any] | tuple[Any, ...]) -> dict[str, Any]:
    """The parts of a collection to follow: all of a small dict's, and otherwise only objects."""
    is_dict = isinstance(collection, dict)
    items = list(collection.items() if isinstance(collection, dict) else enumerate(collection))
    if not is_dict or len(items) > MOST_ENTRIES:
        items = [(key, part) for key, part in items[:MOST_OBJECTS] if holds_objects(part)]
    return {entry_name(key): part for key, part in items if not is_secret(str(key), part)}


def entry_name(key: Any) -> str:
    is_shown = isinstance(key, int) or (isinstance(key, str) and SHOWN_KEY.fullmatch(key))
    return str(key) if is_shown else checksum(plain(key))


def holds_objects(value: Any, depth: int = DEEPEST) -> bool:
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return bool(depth) and any(holds_objects(part, depth - 1) for part in parts)
    return not isinstance(value, SCALARS)


def bound_to_function(function: Any, is_own: bool) -> dict[str, Any]:
    bound = dict(vars(function))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not yet assigned
            bound[name] = cell.cell_contents
    if not is_own:  # a library's decorator
        return {name: part for name, part in bound.items() if callable(part)}
    for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
        if parameter.default is not parameter.empty:
            bound[name] = parameter.default
    steps = list(all_steps(function.__code__))
    for step in steps:
        if step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
            bound[step.argval] = function.__globals__[step.argval]
        if step.opname == "IMPORT_NAME" and is_users_package(step.argval.partition(".")[0]):
            with suppress(ImportError):
                bound[step.argval] = importlib.import_module(step.argval)
    reads = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    attributes = dict.fromkeys(step.argval for step in steps if step.opname in reads)
    modules = {name: part for name, part in bound.items() if inspect.ismodule(part)}
    seen = set()
    while modules:
        name, module = modules.popitem()
        if module not in seen and is_users(module):
            seen.add(module)
            used = {f"{name}.{key}": vars(module)[key] for key in attributes if key in vars(module)}
            modules |= {key: part for key, part in used.items() if inspect.ismodule(part)}
            bound |= used
    return bound


def public(members: Mapping[str, Any]) -> dict[str, Any]:
    """The members, without those that Python itself keeps there."""
    wanted = ("__init__", "__call__", "__wrapped__")
    return {k: v for k, v in members.items() if k in wanted or not k.startswith(("__", "_abc"))}


def is_users(thing: Any) -> bool:
    """Whether it was written in a notebook, or in a file that is no part of a library."""
    if inspect.isfunction(thing):
        file = thing.__code__.co_filename
    else:
        kind = thing if inspect.isclass(thing) else type(thing)
        name = thing.__name__ if inspect.ismodule(thing) else kind.__module__
        if name == "__main__" or name not in sys.modules:
            return True
        module = sys.modules[name]
        file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", [])), "")
    return is_users_file(file)


def is_users_package(name: str) -> bool:
    """Whether a package is the user's own. It is not imported to find out."""
    if name in sys.modules:
        return is_users(sys.modules[name])
    spec = importlib.util.find_spec(name) if name else None
    return bool(spec and spec.has_location and is_users_file(spec.origin or ""))


def is_users_file(file: str) -> bool:
    is_library = file.startswith(("<frozen", *LIBRARIES)) or "site-packages" in file
    return bool(file) and not is_library


def is_secret(name: str, value: Any) -> bool:
    if callable(value):
        return False
    if SECRET_NAME.search(name) or ("headers" in name.lower() and isinstance(value, dict)):
        return True
    if not isinstance(value, str):
        return False
    is_key = KEY_NAME.search(name) and KEY_TEXT.match(value)
    is_token = name.lower() == "token" and TOKEN_TEXT.match(value)
    return bool(SECRET_TEXT.fullmatch(value) or is_key or is_token)


def plain(value: Any, depth: int = DEEPEST) -> Any:
    """A plain value as it prints the same in every process, and anything else by its name."""
    if isinstance(value, SCALARS):
        return value
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, pd.DataFrame | pd.Series):
        return value.to_csv()
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.dtype != object else plain(value.tolist(), depth - 1)
    if depth and isinstance(value, dict):
        return plain(list(value.items()), depth - 1)
    if depth and isinstance(value, set | frozenset):
        return sorted(repr(plain(item, depth - 1)) for item in value)
    if depth and isinstance(value, list | tuple | deque):
        return [plain(item, depth - 1) for item in value]
    if type(value).__name__ == "Tensor":
        return plain(value.detach().cpu().double().numpy())
    is_named = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    return getattr(value, "__name__", "") if is_named else type(value).__qualname__


def all_steps(code: CodeType) -> Iterator[dis.Instruction]:
    """A function's bytecode, with that of the functions and comprehensions inside it."""
    for step in dis.get_instructions(code):
        if step.opname == "KW_NAMES":  # whose value Python 3.11 does not look up
            step = step._replace(argval=code.co_consts[step.arg or 0])
        yield step
        if isinstance(step.argval, CodeType):
            yield from all_steps(step.argval)


@functools.cache
def instructions(code: CodeType) -> list[Any]:
    """What the code does, without its comments, its docstring or its place in a file."""
    return [(step.opname, plain(step.argval)) for step in all_steps(code) if step.opname != "NOP"]


def checksum(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
