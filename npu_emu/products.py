"""Half-precision matrix products, summed in float32 and rounded once, in whichever way is quickest on this host."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_emu.host import half_units

LARGE = 1 << 23
"""The multiplications from which `in_blocks` is worth a trip to Python and oneDNN's preparing for a new shape."""

_BLOCK = 1 << 21  # elements of a large weight that exist in float32 at a time
_FEWEST_COLUMNS = 256


def _in_float32(left: Tensor, right: Tensor) -> Tensor:
    """On AMD's processors oneDNN is twice as quick as the MKL behind `mm`."""
    if torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise.default(left, right.t().float(), None, "none", [], "")
    return left.mm(right.float())


def in_blocks(left: Tensor, right: Tensor, addend: Tensor | None = None, beta: float = 1, alpha: float = 1) -> Tensor:
    """As `addmm` on the CPU, by blocks of the right factor's columns."""
    result, wide = left.new_empty(len(left), right.shape[1]), left.float()
    addend = None if addend is None else addend.expand_as(result)
    step = max(_BLOCK // len(right), _FEWEST_COLUMNS)
    for start in range(0, right.shape[1], step):
        columns = slice(start, start + step)
        block = _in_float32(wide, right[:, columns])
        if alpha != 1:
            block *= alpha
        result[:, columns] = block if addend is None or not beta else block.add_(addend[:, columns], alpha=beta)
    return result


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Of two factors of one dtype."""
    if left.itemsize >= 4 or left.dtype in half_units():
        return left @ right
    is_plain = left.is_cpu and not (torch.is_grad_enabled() and (left.requires_grad or right.requires_grad))
    if is_plain and left.dim() == right.dim() == 2 and len(left) * right.numel() >= LARGE:
        return in_blocks(left, right)
    return (left.float() @ right.float()).to(dtype=left.dtype)
