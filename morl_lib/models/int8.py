"""Linear layers in 8-bit integers, which a CPU with VNNI multiplies four times as fast.

Without VNNI, pairs of products are summed in 16 bits. Those overflow unless the weights keep to 7
bits, which is rougher, and twice as fast as float32.
"""

from typing import Any

import torch
from torch import Tensor, nn

from morl_lib.models.kernels import TYPICAL_ROWS, linear_layers

# Any text will do: it only shows which channels of a layer's input are large.
SAMPLE = (
    "The rain had stopped by noon, so we walked to the old market and bought 12 apples. "
    '"Why didn\'t you tell me?" she asked. I do not know what he wants, but it was a lovely day! '
    "Prices rose by 3% last year, according to a report that was published in Berlin on Monday."
)


class Int8Linear(nn.Module):
    """Rounds each row of its input on that row's own scale, so no row affects another.

    A few channels of a transformer are far larger than the rest, and would use up the scale. So
    each is centred, and the weights take half of its spread (Xiao et al. 2023, SmoothQuant).
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, typical: Tensor, bits: int = 8) -> None:
        super().__init__()
        mean, spread = typical.mean(0), typical.std(0)
        size = (spread.clamp(min=spread.median()) / weight.norm(dim=0)).sqrt().clamp(1e-4, 1e4)
        self.gain, self.shift = 1 / size, -mean / size
        # oneDNN takes unsigned bytes, with zero at 128. The half makes a cast round to nearest.
        self.middle = torch.full_like(mean, 128.5)
        self.bias = nn.functional.linear(mean, weight, bias)

        weight = (weight * size).contiguous()
        self.steps = weight.abs().amax(1).clamp(min=1e-12) / (2 ** (bits - 1) - 1)
        self.zeros = torch.zeros(len(weight), dtype=torch.long)
        whole = (weight / self.steps[:, None]).round().to(torch.int8)
        self.packed = torch.ops.onednn.qlinear_prepack(whole, [TYPICAL_ROWS, weight.shape[1]])
        self.weight = weight.to("meta")  # some callers read its shape or type

    def forward(self, x: Tensor) -> Tensor:
        rows = torch.addcmul(self.shift, x.reshape(-1, x.shape[-1]), self.gain)
        step = rows.abs().amax(1, keepdim=True).clamp_(min=1e-12).div_(127)
        # torch vectorises neither a scalar `middle` here nor a cast straight to bytes.
        whole = torch.addcmul(self.middle, rows, 1 / step, out=rows).short().byte()
        y = torch.ops.onednn.qlinear_pointwise(
            whole, 1, 128, self.packed, self.steps, self.zeros, None, 1, 0, x.dtype, "none", [], ""
        )
        return torch.addcmul(self.bias, y, step, out=y).view(*x.shape[:-1], -1)


def quantise(model: Any, tokenizer: Any, bits: int = 8) -> Any:
    """Read a sample, to see each linear layer's typical input, and then replace the layer."""
    layers, typical = list(linear_layers(model)), dict[nn.Module, Tensor]()

    def watch(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        typical[layer] = inputs[0].flatten(0, -2)

    hooks = [model.get_submodule(name).register_forward_pre_hook(watch) for name, _, _ in layers]
    ids = tokenizer(SAMPLE, truncation=True, max_length=64, return_tensors="pt").input_ids
    model(input_ids=ids, **{"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    for hook, (name, weight, bias) in zip(hooks, layers, strict=True):
        hook.remove()
        rows = typical.get(model.get_submodule(name))
        if rows is not None and len(rows) > 1:  # a classifier's head reads only one
            model.set_submodule(name, Int8Linear(weight, bias, rows, bits))
    return model
