"""What each operation computes, on host tensors. Every function takes `out`."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from npu_emu.dvm import ir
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
COMBINE: dict[str, Function] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
"""How two partial results of a reduction join."""

_CAN_OVERFLOW = ("sqrt", "log", "exp", "reciprocal", "add", "sub", "mul", "div", "pow", "sum", *ir.MATMULS)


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


def _cast(dtype: torch.dtype, saturates: bool) -> Function:
    def cast(x: Tensor, out: Tensor | None = None) -> Tensor:
        result = x.to(dtype) if out is None else out.copy_(x)
        return torch.where(x.isfinite(), result.nan_to_num(), result, out=result) if saturates else result

    return cast


def _factors(value: Value, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The cube unit accumulates in float32."""
    return (a.mT if value.detail.trans_a else a).float(), (b.mT if value.detail.trans_b else b).float()


def _matmul(value: Value) -> Function:
    def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, *, out: Tensor) -> Tensor:
        result = torch.matmul(*_factors(value, a, b))
        return out.copy_(result if bias is None else result.add_(bias))

    return matmul


def _grouped_matmul(value: Value) -> Function:
    cuts_rows = value.detail.group_type == 0

    def grouped_matmul(a: Tensor, b: Tensor, groups: Tensor, bias: Tensor | None = None, *, out: Tensor) -> Tensor:
        a, b = _factors(value, a, b)
        ends = [0, *(accumulate(groups.tolist()) if value.detail.list_type else groups.tolist())]
        length = a.shape[0 if cuts_rows else 1]
        if ends != sorted(ends) or ends[-1] > length:
            raise ir.misuse(f"DVM grouped_matmul: group_list {groups.tolist()} does not divide a length of {length}")
        for group, (start, end) in enumerate(pairwise(ends)):
            if cuts_rows:
                target, result = out[start:end], a[start:end] @ b[group]
            else:
                target, result = out[group], a[:, start:end] @ b[start:end]
            target.copy_(result if bias is None else result.add_(bias[group]))
        if cuts_rows:
            out[ends[-1] :] = poison(out.dtype)
        return out

    return grouped_matmul


def _gather(value: Value) -> Function:
    def gather(x: Tensor, index: Tensor, *, out: Tensor) -> Tensor:
        dim, length = value.detail, x.shape[value.detail]
        if ((index < -length) | (index >= length)).any():
            raise ir.misuse(f"DVM gather_load: an index is out of range for a length of {length}")
        index = torch.where(index < 0, index + length, index).long()
        picked = x.gather(dim, index) if value.op == "gather" else x.index_select(dim, index.flatten())
        return out.copy_(picked.reshape(out.shape))

    return gather


def function(value: Value, saturates: bool) -> Function:
    """In saturation mode an overflow gives the largest finite number and an undefined result 0, as in eager mode."""
    saturates = saturates and value.dtype in ir.FLOATS
    if value.op == "cast":
        return _cast(DTYPES[value.dtype], saturates)
    if value.op == "concat":
        return lambda *pieces, out: torch.cat(pieces, value.detail, out=out)
    if value.op in ("gather", "take"):
        return _gather(value)
    if value.op in ir.MATMULS:
        compute = (_matmul if value.op == "matmul" else _grouped_matmul)(value)
    else:
        compute = _RENAMED.get(value.op) or getattr(torch, value.op)
    if saturates and value.op in _CAN_OVERFLOW:
        return lambda *operands, **keywords: compute(*operands, **keywords).nan_to_num_()
    return compute
