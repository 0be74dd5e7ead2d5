"""`index_put`, which accumulates half types in float32, and on two paths takes values of any dtype."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from npu_emu.api import Call, Check, Evidence, Kernel, Operator
from npu_emu_plugins import _rounding
from npu_emu_plugins._errors import OP_API
from npu_emu_plugins._float32 import HALVES, widened
from npu_emu_plugins._stock import overload

_OVERLOADS = ("aten::index_put", "aten::index_put_", "aten::_index_put_impl_")
_FILLED = {*HALVES, torch.float32, torch.int8, torch.int32, torch.int64, torch.bool}
_EVIDENCE = Evidence(OP_API + "IndexPutKernelNpuOpApi.cpp; hicann/ops-nn: index/index_put_v2/op_api", "source")
_ROUNDED_ONCE = "The values for one place are summed in float32 and rounded once, where the CPU rounds after each."


@cache
def _converting(op: Operator) -> Kernel:
    def kernel(target: Tensor, indices: list[Tensor | None], values: Tensor, *options: Any) -> Tensor:
        return overload(op)(target, indices, values.to(target.dtype), *options)

    return kernel


def _is_masked_fill(call: Call) -> bool:
    given = [each for each in call["indices"] if each is not None]
    by_mask = len(given) == 1 and given[0].dtype in (torch.bool, torch.uint8) and not given[0].is_cpu
    fillable = {call["self"].dtype, call["values"].dtype} <= _FILLED and call["values"].numel() == 1
    return by_mask and fillable and not call["accumulate"]


def _choose(call: Call) -> Kernel | None:
    target, values = call["self"], call["values"]
    if target.dtype == values.dtype:
        return widened(call.op, compared=True) if call["accumulate"] and target.dtype in HALVES else None
    return _converting(call.op) if not (target.numel() and values.numel()) or _is_masked_fill(call) else None


def checks(op: Operator) -> dict[str, Check]:
    if op.name not in _OVERLOADS:
        return {}
    check = Check(
        _choose,
        "half types accumulate in float32; one value for a mask, or no values, may have any dtype",
        when_dtypes_differ=("self", "values"),
        when_number_outside={"accumulate": (0, 0)},
        repeatable=True,
        **_EVIDENCE.keywords,
    )
    return {"values": check, "rounded_once": _rounding.check(_ROUNDED_ONCE, _EVIDENCE)}
