"""`lazy.transformers` and `lazy.datasets` are those libraries, imported on first use.

An error in a params file then comes without them. `lazy_loader.load` cannot serve transformers,
which replaces its own module as it loads.
"""

import gc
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
    """Pause the garbage collector, which would visit a slow import's objects again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
