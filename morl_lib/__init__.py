"""Multi-objective reinforcement learning for discrete prompts."""

import lazy_loader

from morl_lib.base import moved

# `__init__.pyi` says where each name is. It is imported on first use, since torch takes seconds.
__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)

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
