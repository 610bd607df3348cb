"""Seeds the global random generators for a user's code, and then puts them back as they were."""

# ruff: noqa: NPY002

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch

KEYS: ContextVar[tuple[int | str, ...]] = ContextVar("keys", default=())


@contextmanager
def seeded(*keys: int | str) -> Iterator[None]:
    """Within it, the global draws of torch, NumPy and Python depend only on the `keys`.

    The keys of an enclosing use count too, so that each step of a run has other draws.
    """
    keys = (*KEYS.get(), *keys)
    token = KEYS.set(keys)
    seed = zlib.crc32("/".join(map(str, keys)).encode())
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed(seed)
            yield
    finally:
        KEYS.reset(token)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
