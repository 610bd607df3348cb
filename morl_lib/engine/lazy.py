"""`lazy.transformers` and `lazy.datasets` are those libraries, imported on first use.

Both are slow to import, and an error in a params file should not wait for them. This is written by
hand because `lazy_loader.load` fails on transformers, which replaces its own module as it loads.
"""

import gc
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("datasets", "transformers"):
        raise AttributeError(name)
    return import_module(name)


@contextmanager
def uncollected() -> Iterator[None]:
    """Pause the garbage collector, which would repeatedly scan a large import's new objects."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def front_door(package: str, homes: dict[str, str]) -> tuple[Any, Any, list[str]]:
    """A package's `__getattr__`, `__dir__` and `__all__`, which import each name on first use.

    `homes` gives each name's import path under `morl_lib`, as `module:name`.
    """

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return resolve(homes[name])

    return get, lambda: sorted(homes), sorted(homes)


def resolve(home: str) -> Any:
    """Import the object at a path under `morl_lib`."""
    return pkgutil.resolve_name(f"morl_lib.{home}")
