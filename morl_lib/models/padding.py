"""Spares a model's linear layers the padding of a batch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from morl_lib.models.int8 import Int8Linear
from morl_lib.models.kernels import PackedLinear

FULL = 0.8  # copying a fuller batch costs what it saves: from 0.75 in flan-T5-small, 0.9 in GPT-2


@contextmanager
def skipping_padding(model: Any, mask: Tensor) -> Iterator[None]:
    """Our CPU layers read only the tokens in `mask`, `[rows, tokens]`, and give 0 for the others.

    No real token attends to those, so its states stay as they were.
    """
    if not mask.is_cpu or mask.sum() > FULL * mask.numel():
        yield
        return
    real, gathered = mask.flatten().nonzero()[:, 0], set[Any]()

    def gather(layer: Any, inputs: tuple[Tensor]) -> Tensor | None:
        if inputs[0].shape[:-1] != mask.shape:  # as for a head that reads the last token alone
            return None
        gathered.add(layer)
        return inputs[0].flatten(0, 1).index_select(0, real)

    def scatter(layer: Any, _: Any, output: Tensor) -> Tensor | None:
        if layer not in gathered:
            return None
        padded = output.new_zeros(mask.numel(), output.shape[1]).index_copy_(0, real, output)
        return padded.unflatten(0, mask.shape)

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, PackedLinear | Int8Linear):
                hooks.enter_context(layer.register_forward_pre_hook(gather))
                hooks.enter_context(layer.register_forward_hook(scatter))
        yield
