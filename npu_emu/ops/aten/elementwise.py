"""Elementwise operators."""

from __future__ import annotations

from torch import Tensor

from npu_emu.ops.aten._common import accumulating
from npu_emu.ops.registry import kernel


@kernel("aten::_masked_scale")
def _masked_scale(tensor: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (accumulating(tensor) * mask * scale).to(tensor.dtype)
