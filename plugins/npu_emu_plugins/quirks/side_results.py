"""The shapes of the results that `_embedding_bag` and `_ctc_loss` keep for their backward passes."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from npu_emu.api import Kernel, Operator, Profile


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _fitted(tensor: Tensor, length: int) -> Tensor:
    """Cut, or padded with zeros, along its last dimension."""
    return tensor if tensor.size(-1) == length else torch.nn.functional.pad(tensor, (0, length - tensor.size(-1)))


@cache
def _ctc_loss(alignment: int) -> Kernel:
    def kernel(log_probs: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        loss, log_alpha = torch.ops.aten._ctc_loss.default(_widened(log_probs), *arguments)
        width = log_alpha.size(-1)
        return loss.to(log_probs.dtype), _fitted(log_alpha, width + -width % alignment).to(log_probs.dtype)

    return kernel


def kernel(op: Operator, profile: Profile) -> Kernel | None:
    return _ctc_loss(profile.ctc_alignment) if op.name == "aten::_ctc_loss" and profile.ctc_alignment > 1 else None
