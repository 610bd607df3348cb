"""Runs a model in a precision that this processor would not choose for itself."""

import pytest
import torch

from morl_lib.engine.pretrained import BITS, resolve_precision

CPU = dict(torch.cpu.get_capabilities())
HAS_VNNI = CPU.get("avx512_vnni") or CPU.get("avx_vnni")


def exact_product(rows, _, zero, weights, steps, *__):
    """What oneDNN computes with VNNI. Without it, its sums of 8-bit products overflow."""
    return (rows.float() - zero) @ weights.float().T * steps


def force(precision, model, monkeypatch):
    """Any x86 processor can run int7 and int8. Skips where the model or the system cannot."""
    if precision in BITS:
        claimed = CPU | {"avx2": True, "avx512_vnni": False, "avx_vnni": precision == "int8"}
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: claimed)
    if resolve_precision(precision, model) != precision:
        pytest.skip(f"this system or model has no {precision}")
    if precision == "int8" and not HAS_VNNI:
        monkeypatch.setattr(torch.ops.onednn, "qlinear_prepack", lambda weights, _: weights)
        monkeypatch.setattr(torch.ops.onednn, "qlinear_pointwise", exact_product)
