"""Operators that scale a tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_emu.api import declare
from npu_emu.ops.aten._common import accumulating, with_out


@declare("aten::_masked_scale")
def _masked_scale(tensor: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (accumulating(tensor) * mask * scale).to(tensor.dtype)


@declare("aten::renorm")
def _renorm(tensor: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Autograd differentiates this through its pieces, since torch's formula computes in float64."""
    if p < 0:  # the chip takes 0, which the CPU does not
        raise RuntimeError("renorm: non-positive-norm not supported")
    if maxnorm < 0:
        raise RuntimeError(f"renorm: expected maxnorm to be >= 0 but got {maxnorm}")
    if tensor.dim() < 2:
        raise RuntimeError(f"renorm: input needs at least 2 dimensions, got {tensor.dim()} dimensions")
    if not -(rank := tensor.dim()) <= dim < rank:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})")
    others = [each for each in range(rank) if each != dim % rank]
    wide = tensor if tensor.is_complex() else accumulating(tensor)
    norm = torch.linalg.vector_norm(wide, p, others, keepdim=True)
    return (wide * torch.where(norm > maxnorm, maxnorm / (norm + 1e-7), 1)).to(tensor.dtype)


_renorm_out = declare("aten::renorm.out")(with_out(_renorm))


@declare("aten::renorm_")
def _renorm_in_place(tensor: Tensor, *arguments: Any) -> Tensor:
    return tensor.copy_(_renorm(tensor, *arguments))
