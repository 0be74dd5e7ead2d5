"""Matrix products with a result dtype of their own, and the gradient of `matmul` as one operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_emu.ops.aten._common import accumulating, with_out
from npu_emu.ops.registry import kernel
from npu_emu.rules import Kernel


def _with_out_dtype(product: Callable[..., Tensor]) -> Kernel:
    def compute(*arguments: Any, **factors: Any) -> Tensor:
        *operands, out_dtype = arguments
        return product(*map(accumulating, operands), **factors).to(out_dtype)

    return compute


for _product in (torch.mm, torch.bmm, torch.addmm, torch.baddbmm):
    _functional = kernel(f"aten::{_product.__name__}.dtype")(_with_out_dtype(_product))
    kernel(f"aten::{_product.__name__}.dtype_out")(with_out(_functional))


@kernel("aten::matmul_backward")
def _matmul_backward(
    grad: Tensor | None, left: Tensor, right: Tensor, mask: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    if grad is None:
        return None, None
    # A vector takes part as a matrix of one row or column.
    rows, columns = left, right
    if right.dim() == 1:
        columns, grad = right.unsqueeze(-1), grad.unsqueeze(-1)
    if left.dim() == 1:
        rows, grad = left.unsqueeze(0), grad.unsqueeze(-2)
    return (
        (grad @ columns.mH).sum_to_size(rows.shape).reshape(left.shape) if mask[0] else None,
        (rows.mH @ grad).sum_to_size(columns.shape).reshape(right.shape) if mask[1] else None,
    )
