"""The precision in which fused operators compute, and how they store what they have computed."""

from __future__ import annotations

import torch
from torch import Tensor

_WIDE = frozenset({torch.float32, torch.float64, torch.complex64, torch.complex128})


def wide(dtype: torch.dtype) -> torch.dtype:
    """float32, unless the dtype is wider already."""
    return dtype if dtype in _WIDE else torch.float32


def widened(x: Tensor) -> Tensor:
    """Contiguous too, as CANN makes its inputs, so that strides never change a result's bits."""
    return x.contiguous() if x.dtype in _WIDE else x.float(memory_format=torch.contiguous_format)  # type: ignore[call-arg]


def rounded(result: Tensor, like: Tensor) -> Tensor:
    """The result as the chip stores it: contiguous, in the dtype of `like`."""
    return (result if result.dtype == like.dtype else result.to(dtype=like.dtype)).contiguous()


def copied(x: Tensor) -> Tensor:
    """A contiguous copy, for a result that would otherwise share an argument's memory."""
    return x.clone(memory_format=torch.contiguous_format)
