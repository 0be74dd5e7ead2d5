"""How the foreach kernels that add and subtract lists apply `alpha` to a half type."""

from __future__ import annotations

import math
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from npu_emu.api import Call, Check, Evidence, Kernel, Operator, Profile, changes_values
from npu_emu_plugins import _rounding
from npu_emu_plugins._dtypes import dtypes_except
from npu_emu_plugins._float32 import HALVES
from npu_emu_plugins._stock import overload
from npu_emu_plugins.dtypes.routes import route_taken
from npu_emu_plugins.dtypes.tables import routes_of

_SIGNS = {"aten::_foreach_add.List": 1, "aten::_foreach_sub.List": -1}
_EVIDENCE = Evidence("hicann/ops-nn: foreach/foreach_add_list and foreach_sub_list, op_api and op_kernel", "source")
_KEPT = "`alpha` and its products with bfloat16 tensors stay in float32, where the CPU rounds `alpha` first."
_ROUNDED = "`alpha * other` is rounded to float16 before it is subtracted."


@cache
def _in_float32(op: Operator) -> Kernel:
    """torch's `addcmul` keeps its number and its products in float32, and needs no wider copies for that."""
    addcmul = torch._foreach_addcmul_ if op.schema.is_mutable else torch._foreach_addcmul

    def kernel(tensors: list[Tensor], others: list[Tensor], *, alpha: float) -> Any:
        changes_values(lambda: True)
        return addcmul(tensors, others, [others[0].new_ones(())] * len(others), _SIGNS[op.functional] * alpha)

    return kernel


@cache
def _stepwise(op: Operator) -> Kernel:
    def kernel(tensors: list[Tensor], others: list[Tensor], *, alpha: float) -> Any:
        changes_values(lambda: True)
        rounded = torch.tensor(alpha, dtype=torch.float32, device="cpu").half().item()
        return overload(op)(tensors, [each * rounded for each in others])

    return kernel


def _choose(profile: Profile, call: Call) -> Kernel | None:
    alpha = call["alpha"]
    if type(alpha) not in (int, float) or abs(math.frexp(alpha)[0]) in (0, 0.5):  # a power of two rounds nothing
        return None
    if route_taken(routes_of(profile, call.op.name), call) is None:  # it goes tensor by tensor
        return None
    if call["self"][0].dtype == torch.bfloat16:
        return _in_float32(call.op)
    return _stepwise(call.op) if profile.stepwise_foreach_sub and _SIGNS[call.op.functional] < 0 else None


def _note(call: Call) -> None:
    is_kept = call["self"][0].dtype == torch.bfloat16
    call.note(
        "numerics", _KEPT if is_kept else _ROUNDED, condition="unrounded_number" if is_kept else "rounded_product"
    )


def checks(op: Operator, profile: Profile) -> dict[str, Check]:
    if not op.base.startswith("_foreach_") or op.functional not in _SIGNS or "out" in op.arguments:
        return {}
    check = Check(
        partial(_choose, profile),
        "with half types, `alpha` and its products are not rounded as on the CPU",
        when_outside={"self": dtypes_except(*HALVES)},
        repeatable=True,
        **_EVIDENCE.keywords,
    )
    return {"alpha": check, "alpha_rounding": _rounding.check(_note, _EVIDENCE)}
