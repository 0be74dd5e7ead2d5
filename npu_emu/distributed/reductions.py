"""The arithmetic of a reduction. It goes in rank order, so every run gives the same bits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

_STEPS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_TOP_BIT = -(2**63)


def _working_dtype(dtype: torch.dtype) -> torch.dtype:
    """torch_npu reduces bool and uint8 as int32. The CPU has no arithmetic for wider unsigned types and float8."""
    if dtype in (torch.bool, torch.uint8):
        return torch.int32
    if dtype in (torch.uint16, torch.uint32, torch.uint64):
        return torch.int64
    return torch.float32 if dtype.is_floating_point and dtype.itemsize == 1 else dtype


def scaled(piece: Tensor, factor: float) -> Tensor:
    return (piece.to(_working_dtype(piece.dtype)) * factor).to(piece.dtype)


def combine(pieces: Sequence[Tensor], reduction: str) -> Tensor:
    dtype, count = pieces[0].dtype, len(pieces)
    values = [piece.to(_working_dtype(dtype)) for piece in pieces]
    step = _STEPS.get(reduction, torch.add)
    if dtype == torch.uint64 and reduction in ("MIN", "MAX"):  # flipping the top bit makes signed order unsigned
        return (reduce(step, [value ^ _TOP_BIT for value in values]) ^ _TOP_BIT).to(dtype)
    total = reduce(step, values)
    if reduction != "AVG":
        return total.to(dtype)
    if dtype == torch.uint64:
        return torch.tensor([value // count for value in total.to(dtype).tolist()], dtype=dtype, device="cpu")
    exact = dtype.is_floating_point or dtype.is_complex
    return total.div(count, rounding_mode=None if exact else "trunc").to(dtype)
