"""Kernels compute in float32 and round once. Given float64 they keep it, so that `gradcheck` can run on them."""

from __future__ import annotations

import torch
from torch import Tensor


def wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def rounded(result: Tensor, like: Tensor) -> Tensor:
    """The result as the chip stores it: contiguous, in the dtype of `like`."""
    return result.to(like.dtype).contiguous()
