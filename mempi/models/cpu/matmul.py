"""A linear layer's float32 product on an x86 CPU, where MKL, to which PyTorch gives it, would be slow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Matmul = Callable[[Tensor, Tensor], Tensor]

_X86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_INTEL = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
# The operator behind torch.compile's linear layers. It has no public name, and no gradient.
_LINEAR: Any = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
_ONEDNN = _LINEAR is not None and not _INTEL  # MKL uses the widest registers on Intel's CPUs alone
ROW_STEP = 16

# For the few rows of a decoding step, MKL spends longer rearranging the weights than multiplying.
TILED_ROWS = range(4, 13)
TURNED_ROWS = range(4, 49)
TILE = 16


def faster_matmul(inputs: Tensor, weight: Tensor) -> Matmul | None:
    """A faster function for `inputs @ weight.T`, or None where PyTorch's own is as good.

    `inputs` is [..., in] and `weight` is [out, in]. The function takes the inputs as [rows, in], and gives [rows, out].
    """
    tracked = torch.is_grad_enabled()
    usual = _X86 and inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32 and inputs.numel()
    if not usual or (tracked and weight.requires_grad) or torch.is_autocast_enabled("cpu"):
        return None
    if _ONEDNN and torch.backends.mkldnn.enabled:
        return _FrozenMatmul.apply if tracked and inputs.requires_grad else _through_onednn
    rows = inputs.shape[:-1].numel()
    if tracked or rows not in TURNED_ROWS:
        return None
    return _in_tiles if rows in TILED_ROWS and not len(weight) % TILE else _turned


def _in_tiles(rows: Tensor, weight: Tensor) -> Tensor:
    tiles = weight.unflatten(0, (-1, TILE)).mT
    return torch.bmm(rows.expand(len(tiles), -1, -1), tiles).transpose(0, 1).flatten(1)


def _turned(rows: Tensor, weight: Tensor) -> Tensor:
    return (weight @ rows.T).T.contiguous()


def _through_onednn(rows: Tensor, weight: Tensor) -> Tensor:
    count = len(rows)
    # oneDNN compiles and keeps a kernel for each shape, so there are only 16 row counts to each doubling.
    missing = -count % max(ROW_STEP, 2 ** count.bit_length() // 32) if count > ROW_STEP else 0
    padded = torch.cat([rows, rows.new_zeros(missing, rows.shape[1])]) if missing else rows
    return _LINEAR(padded, weight, None, "none", [], "")[:count]


class _FrozenMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight  # as a saved tensor, it would make a checkpointed layer repeat its last product
        return _through_onednn(rows, weight).detach()  # autograd would not let a view be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _through_onednn(gradient, ctx.weight.T), None
