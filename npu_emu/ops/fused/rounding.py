"""How a result that was computed in float32 is stored."""

from __future__ import annotations

from torch import Tensor


def rounded(result: Tensor, like: Tensor) -> Tensor:
    """The result as the chip stores it: contiguous, in the dtype of `like`."""
    return result.to(like.dtype).contiguous()
