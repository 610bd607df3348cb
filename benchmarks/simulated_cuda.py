"""A pretended GPU: tensors are marked as being on it, and computed on the CPU.

It raises where CUDA would, on mixed devices and on a tensor that goes to NumPy. It also counts the
calls on the device, and those that would wait for it.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from morl_lib.engine.pretrained import load_once

CUDA = torch.device("cuda", 0)
READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "equal"}
SHAPED_BY_VALUES = {"nonzero", "unique", "masked_select", "masked_scatter", "masked_scatter_"}
INDEXING = {"__getitem__", "__setitem__"}
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
ANSWERS = {
    "is_available": True,
    "is_current_stream_capturing": False,
    "device_count": 0,  # there is no generator to save or seed
    "mem_get_info": (2**30, 2**30),
    "memory_reserved": 0,
    "memory_allocated": 0,
    "get_device_name": "simulated",
}


def on_cuda(tensor: Tensor) -> bool:
    """The mark is on the storage, so that views share it."""
    return not tensor.is_mkldnn and hasattr(tensor.untyped_storage(), "on_cuda")


class SimulatedCuda(TorchFunctionMode):
    def __init__(self) -> None:
        self.calls = 0
        self.waits: Counter[str] = Counter()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, Tensor)]
        marked = any(map(on_cuda, tensors))
        if name == "__get__" and marked:
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if func.__self__.__name__ in answers:
                return answers[func.__self__.__name__]
        if name in ("to", "cpu"):
            return self.move(args[0], *(args[1:] if name == "to" else ["cpu"]), **kwargs)
        if marked:
            self.check(name, args, kwargs, tensors)
        if kwargs.get("device") is not None and name != "_parse_to":
            marked = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = "cpu" if marked else kwargs["device"]
        result = func(*args, **kwargs)
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        for tensor in made if marked and name != "copy_" else []:
            tensor.untyped_storage().on_cuda = True
        self.calls += marked and name != "__get__" and bool(made)
        return result

    def move(self, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        place, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and on_cuda(args[0]):
            place = CUDA
        was = on_cuda(tensor)
        goes = was if place is None else place.type == "cuda"
        moved = tensor.to("cpu" if goes else place, dtype, copy=copy or was != goes)
        if goes:
            moved.untyped_storage().on_cuda = True
        self.calls += (was or goes) and moved is not tensor
        self.waits["cpu"] += was and not goes
        return moved

    def check(self, name: str, args: Any, kwargs: Any, tensors: list[Tensor]) -> None:
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        indices = tree_leaves(args[1]) if name in INDEXING else []
        if indices and on_cuda(args[0]):  # it may be indexed, and filled, from the CPU
            tensors = []
        if name not in MAY_MIX and any(t.ndim and not on_cuda(t) for t in tensors):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        by_mask = any(isinstance(i, Tensor) and i.dtype == torch.bool for i in indices)
        if by_mask or name in READS | SHAPED_BY_VALUES:
            self.waits["mask" if by_mask else name] += 1


@contextmanager
def simulated_cuda(bfloat16: bool = False) -> Iterator[SimulatedCuda]:
    with ExitStack() as stack:
        for name, answer in (ANSWERS | {"is_bf16_supported": bfloat16}).items():
            stack.enter_context(patch.object(torch.cuda, name, return_value=answer))
        load_once.cache_clear()
        stack.callback(load_once.cache_clear)
        yield stack.enter_context(SimulatedCuda())
