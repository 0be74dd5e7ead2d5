"""`argmin` and `argmax` of a whole tensor, which op-plugin flattens first, and the variance of too few elements."""

from __future__ import annotations

from functools import cache
from math import inf, prod
from typing import Any

import torch
from torch import Tensor

from npu_emu.api import Call, Check, Kernel, Operator, Settings, with_outputs
from npu_emu_plugins._errors import OP_API
from npu_emu_plugins._stock import overload

_KEPT_AXES = {"argmin": 0, "argmax": 1}


@cache
def _flattening(name: str) -> Kernel:
    def kernel(tensor: Tensor, dim: None, keepdim: bool) -> Tensor:
        return getattr(torch, name)(tensor).reshape([1] * _KEPT_AXES[name])

    return with_outputs(kernel)


def _choose(call: Call) -> Kernel | None:
    name, rank = call.op.base, call["self"].ndim
    if call["dim"] is not None or not call["keepdim"] or rank == _KEPT_AXES[name]:
        return None
    call.note("numerics", f"Without `dim`, the result's rank is {_KEPT_AXES[name]}, where the CPU keeps {rank} axes.")
    return _flattening(name)


@cache
def _infinite(op: Operator) -> Kernel:
    def kernel(*positional: Any, **keywords: Any) -> Tensor:
        return overload(op)(*positional, **keywords).fill_(inf)

    return kernel


def _choose_infinite(call: Call) -> Kernel | None:
    """The CPU divides by zero here, which gives NaN for equal elements. CANN fills the result without reading them."""
    tensor, correction = call["self"], call["correction"]
    if correction is None or correction.real % 1 or tensor.numel() < 2 or not tensor.is_floating_point():
        return None
    axes = call["dim"] or range(tensor.ndim)
    count = prod(size for axis, size in enumerate(tensor.shape) if axis in axes or axis - tensor.ndim in axes)
    return _infinite(call.op) if 1 < count <= correction.real else None


def checks(op: Operator, settings: Settings) -> dict[str, Check]:
    if settings.chip_numerics and op.base in ("var", "std") and "correction" in op.arguments:
        check = Check(
            _choose_infinite,
            "the result is infinite if `correction` is at least the number of elements, and that is above 1",
            when_number_outside={"correction": (-inf, 1)},
            repeatable=True,
            source="hicann/ops-math: math/reduce_var, math/reduce_std_v2",
            confidence="source",
        )
        return {"no_freedom": check}
    if op.base not in _KEPT_AXES or not settings.chip_numerics:
        return {}
    check = Check(
        _choose,
        f"with `keepdim` and no `dim`, the result's rank is {_KEPT_AXES[op.base]}",
        when_number_outside={"keepdim": (0, 0)},
        repeatable=True,
        source=OP_API + "ArgminKernelNpuOpApi.cpp, ArgmaxKernelNpuOpApi.cpp",
        confidence="source",
        advice="Leave out `keepdim`, and reshape the result.",
    )
    return {"flattened": check}
