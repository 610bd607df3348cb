"""Multi-objective reinforcement learning for discrete prompts."""

import lazy_loader

from morl_lib.base import moved

# `__init__.pyi` says where each name is. It is imported on first use, since torch takes seconds.
lazily, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    return lazily(name) if name in __all__ else moved.submodule(__name__, name)


moved.install()

__all__ = [
    "SQL",
    "Compose",
    "DataFile",
    "HFModel",
    "Result",
    "Search",
    "Shortlist",
    "Trials",
    "by_gradients",
    "compare",
    "load_run",
    "optimize",
    "rewards",
    "score",
    "tchebycheff",
]
