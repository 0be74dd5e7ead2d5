"""Activations."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_emu.ops.fused.registry import fused


@fused("npu_fast_gelu", gradients=["self"])
def fast_gelu(x: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.sigmoid(1.702 * wide)).to(x.dtype)
