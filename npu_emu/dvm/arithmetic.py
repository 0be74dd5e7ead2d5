"""What each operation computes, on host tensors. Every function takes `out`."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from npu_emu import products
from npu_emu.dvm import ir
from npu_emu.dvm.errors import misuse
from npu_emu.dvm.graph import Saturate
from npu_emu.dvm.ir import DataType, Value

Function = Callable[..., Tensor]

DTYPES: dict[DataType, torch.dtype] = {dtype: getattr(torch, dtype.value) for dtype in DataType}

_RENAMED: dict[str, Function] = {
    "equal": torch.eq,
    "select": torch.where,
    "isfinite": lambda x, out=None: torch.eq(x * 0, 0, out=out),
    "sum": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
}
COMBINE = {"sum": "add", "max": "maximum", "min": "minimum"}
"""How two partial results of a reduction join."""

_CAN_OVERFLOW = (*ir.INEXACT, "sum", "matmul", "cast")


def number(value: float, dtype: DataType) -> Tensor:
    """A number as DVM takes it: through float32 or int64, to the dtype of the tensor beside it."""
    if isinstance(value, float):
        exact = torch.scalar_tensor(value, dtype=torch.float64, device="cpu").float()
    else:
        exact = torch.scalar_tensor(value, dtype=torch.int64, device="cpu")
    return exact.to(DTYPES[dtype])


def poison(dtype: torch.dtype) -> Any:
    """What an element holds that no program has written."""
    if dtype.is_floating_point:
        return torch.nan
    return True if dtype == torch.bool else torch.iinfo(dtype).min


def _cast(dtype: torch.dtype) -> Function:
    return lambda x, out=None: x.to(dtype) if out is None else out.copy_(x)


def _factors(value: Value, a: Tensor, b: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """The cube unit accumulates in float32."""
    return (a.mT if value.detail.trans_a else a).to(dtype), (b.mT if value.detail.trans_b else b).to(dtype)


def _matmul(value: Value) -> Function:
    def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, *, out: Tensor) -> Tensor:
        if bias is None and a.dtype == out.dtype:
            return out.copy_(products.matmul(*_factors(value, a, b, a.dtype)))
        result = torch.matmul(*_factors(value, a, b))
        return out.copy_(result if bias is None else result.add_(bias))

    return matmul


def _grouped_matmul(value: Value, saturate: Saturate | None) -> Function:
    cuts_rows = value.detail.group_type == 0

    def grouped_matmul(a: Tensor, b: Tensor, groups: Tensor, bias: Tensor | None = None, *, out: Tensor) -> Tensor:
        a, b = _factors(value, a, b)
        ends = [0, *(accumulate(groups.tolist()) if value.detail.list_type else groups.tolist())]
        length = a.shape[0 if cuts_rows else 1]
        if ends != sorted(ends) or ends[-1] > length:
            raise misuse(
                "group_list", f"grouped_matmul: group_list {groups.tolist()} does not divide a length of {length}"
            )
        for group, (start, end) in enumerate(pairwise(ends)):
            if cuts_rows:
                target, result = out[start:end], a[start:end] @ b[group]
            else:
                target, result = out[group], a[:, start:end] @ b[start:end]
            target.copy_(result if bias is None else result.add_(bias[group]))
            if saturate:
                saturate(value.op, (a, b, bias), target)
        if cuts_rows:
            out[ends[-1] :] = poison(out.dtype)
        return out

    return grouped_matmul


def _gather(value: Value) -> Function:
    def gather(x: Tensor, index: Tensor, *, out: Tensor) -> Tensor:
        dim, length = value.detail, x.shape[value.detail]
        if ((index < -length) | (index >= length)).any():
            raise misuse("index_range", f"gather_load: an index is out of range for a length of {length}")
        index = torch.where(index < 0, index + length, index).long()
        picked = x.gather(dim, index) if value.op == "gather" else x.index_select(dim, index.flatten())
        return out.copy_(picked.reshape(out.shape))

    return gather


def _saturating(op: str, compute: Function, saturate: Saturate) -> Function:
    def saturating(*operands: Any, out: Tensor | None = None) -> Tensor:
        # `out` may be an operand, which must still tell whether an inf is new.
        result = compute(*operands, out=None if out is None else torch.empty_like(out))
        saturate(op, operands, result)
        return result if out is None else out.copy_(result)

    return saturating


def function(value: Value, saturate: Saturate | None) -> Function:
    if value.op == "concat":
        return lambda *pieces, out: torch.cat(pieces, value.detail, out=out)
    if value.op in ("gather", "take"):
        return _gather(value)
    if value.op == "grouped_matmul":
        return _grouped_matmul(value, saturate)
    if value.op == "cast":
        compute = _cast(DTYPES[value.dtype])
    else:
        compute = _matmul(value) if value.op == "matmul" else _RENAMED.get(value.op) or getattr(torch, value.op)
    if saturate and value.dtype in ir.FLOATS and value.op in _CAN_OVERFLOW:
        return _saturating(value.op, compute, saturate)
    return compute
