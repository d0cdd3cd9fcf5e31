"""A linear layer's product through oneDNN. PyTorch gives float32 to MKL, which leaves AMD's widest registers unused."""

from typing import Any

import torch
from torch import Tensor

# The operator behind torch.compile's linear layers. It has no public name, and no gradient.
_LINEAR = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
_AVAILABLE = _LINEAR is not None and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
ROW_STEP = 16


def suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    return (
        _AVAILABLE
        and inputs.is_cpu
        and inputs.dtype == weight.dtype == torch.float32
        and inputs.numel() > 0
        and not (weight.requires_grad and torch.is_grad_enabled())
        and not torch.is_autocast_enabled("cpu")
        and bool(torch.backends.mkldnn.enabled)
    )


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T`, where `suits_onednn`."""
    tracked = inputs.requires_grad and torch.is_grad_enabled()
    return _FrozenProduct.apply(inputs, weight) if tracked else _multiply(inputs, weight)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight  # as a saved tensor, it would make a checkpointed layer repeat its last product
        return _multiply(inputs, weight).detach()  # autograd would not let a view be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _multiply(gradient, ctx.weight.T), None


def _multiply(inputs: Tensor, weight: Tensor) -> Tensor:
    assert _LINEAR
    rows = inputs.reshape(-1, inputs.shape[-1])
    count = len(rows)
    # oneDNN compiles and keeps a kernel for each shape, so there are only 16 row counts to each doubling.
    missing = -count % max(ROW_STEP, 2 ** count.bit_length() // 32) if count > ROW_STEP else 0
    padded = torch.cat([rows, rows.new_zeros(missing, rows.shape[1])]) if missing else rows
    return _LINEAR(padded, weight, None, "none", [], "")[:count].view(*inputs.shape[:-1], len(weight))
