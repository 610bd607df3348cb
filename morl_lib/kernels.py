"""Faster parts for a frozen model, which compute the same function."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D


class PackedLinear(nn.Module):
    """A bfloat16 linear layer for a CPU, its weights laid out once for oneDNN's matrix product.

    torch lays them out again on every call, which costs more than multiplying a few rows.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256)
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


def accelerate(model: Any) -> Any:
    packable = model.device.type == "cpu" and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    for name, module in list(model.named_modules()):
        if type(module) is NewGELUActivation:  # seven operations, where torch has one
            model.set_submodule(name, nn.GELU(approximate="tanh"))
        elif packable and type(module) in (nn.Linear, Conv1D):
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            if weight.dtype == torch.bfloat16:
                model.set_submodule(name, PackedLinear(weight, module.bias))
    return model
