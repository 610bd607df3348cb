"""Seeds the global random generators for a user's code, and then puts them back as they were."""

# ruff: noqa: NPY002

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded(*keys: int | str) -> Iterator[None]:
    """Within it, the global draws of torch, NumPy and Python depend only on the `keys`."""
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
        random.setstate(python_state)
        np.random.set_state(numpy_state)
