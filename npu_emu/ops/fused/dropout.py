"""Dropout that hands its mask to the caller. The masks have the chip's sizes, but not its bits."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from npu_emu.api import Backward, declare
from npu_emu.ops.arithmetic.precision import rounded, widened
from npu_emu.ops.declared.gradients import ByOperator
from npu_emu.ops.fused.attention.dropout import Dropout, bytes_for, draw, next_seed_and_offset


def _bits(count: int, p: float) -> Tensor:
    return draw(count, 1 - p, *next_seed_and_offset())


def _unpacked(bits: Tensor, count: int) -> Tensor:
    return Dropout(bits, 1).factors(torch.arange(count, device=bits.device), torch.float32).byte()


@declare("_dropout_with_byte_mask_backward")
def by_bytes(x: Tensor, mask: Tensor, p: float) -> Tensor:
    return rounded(widened(x) * mask.flatten()[: x.numel()].view(x.shape) / (1 - p or 1), x)


@declare("npu_dropout_backward")
def by_bits(x: Tensor, mask: Tensor, p: float) -> Tensor:
    return by_bytes(x, _unpacked(mask, x.numel()), p)


def _through(operator: str) -> Backward:
    """Backward must use the mask that forward drew, so it cannot run the kernel again."""
    return ByOperator(f"npu::{operator}", "input", saved={"mask": 1})


@declare("npu_dropout_do_mask")
def apply_mask(x: Tensor, mask: Tensor, p: float) -> tuple[Tensor, Tensor]:
    return by_bits(x, mask, p), mask.clone()


@declare("npu_dropout_gen_mask")
def generate_mask(size: Sequence[int], p: float, *, device: torch.device | None, **_: Any) -> Tensor:
    like = torch.empty(0, device=device or "npu")
    return torch.ops.npu._npu_dropout_gen_mask(like, [prod(size)], p, *next_seed_and_offset())


def _fake_bits(x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(bytes_for(x.numel()), dtype=torch.uint8)


@declare("_npu_dropout", backward=_through("npu_dropout_backward"), fake=_fake_bits)
def dropout(x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    return apply_mask(x, _bits(x.numel(), p), p)


@declare(
    "_dropout_with_byte_mask",
    backward=_through("_dropout_with_byte_mask_backward"),
    fake=lambda x, p: (x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.uint8)),
)
def dropout_by_bytes(x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    mask = _unpacked(_bits(x.numel(), p), x.numel()).view(x.shape)
    return by_bytes(x, mask, p), mask


@declare("dropout_with_byte_mask")
def _if_training(x: Tensor, p: float, train: bool) -> Tensor:
    return torch.ops.npu._dropout_with_byte_mask(x, p)[0] if train and p and x.numel() else x


@declare("npu_dropout_with_add_softmax_backward")
def softmax_backward(
    grad: Tensor, mask: Tensor, softmax: Tensor, alpha: float, p: float, dim: int
) -> tuple[Tensor, Tensor]:
    """As in torch_npu, the second result is `grad` itself, which is not the true gradient of `x1`."""
    weighted = by_bytes(widened(grad), mask, p) * softmax
    total = weighted - weighted.sum(dim, keepdim=True) * softmax
    return rounded(total * alpha, softmax), grad.clone()


def _fake_softmax(x: Tensor, other: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(8 * bytes_for(x.numel()), dtype=torch.uint8), x.new_empty(x.shape), x.new_empty(x.shape)


@declare(
    "npu_dropout_with_add_softmax",
    backward=ByOperator(
        "npu::npu_dropout_with_add_softmax_backward",
        *("input", "x1"),
        saved={"mask": 0, "softmax_out": 1},
        incoming={"grad": 2},
    ),
    fake=_fake_softmax,
)
def softmax_dropout(x: Tensor, other: Tensor, alpha: float, p: float, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    bits, softmax = _bits(x.numel(), p), widened(other).add(x, alpha=alpha).softmax(dim)
    mask = _unpacked(bits, 8 * len(bits))
    return mask, rounded(softmax, x), rounded(by_bytes(softmax, mask, p), x)
