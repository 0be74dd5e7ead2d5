"""The precision in which fused operators compute."""

from __future__ import annotations

import torch


def widened(x: torch.Tensor) -> torch.Tensor:
    """As float32, unless it is wider already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
