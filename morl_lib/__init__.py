"""Multi-objective reinforcement learning for discrete prompts."""

import lazy_loader

# `__init__.pyi` says where each name is. It is imported on first use, since torch takes seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
