"""`signbit`, which some chips compute by comparing with zero."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_emu.api import Call, Check, Kernel, Operator, Profile, Settings, changes_values
from npu_emu_plugins import _rounding
from npu_emu_plugins._dtypes import dtypes_except

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_COMPARED = "`signbit` is `x < 0`, so it is False for -0.0 and for every NaN."


def _below_zero(tensor: Tensor, *, out: Tensor) -> Tensor:
    changes_values(lambda: tensor.is_cpu and not torch.equal(tensor.signbit(), tensor < 0))
    return torch.lt(tensor, 0, out=out)


def _choose(call: Call) -> Kernel | None:
    """Another dtype of `out` is left to the conditions, which judge it once the CPU's kernel has refused it."""
    return _below_zero if call["self"].dtype in _FLOATS and call["out"].dtype == torch.bool else None


def checks(op: Operator, profile: Profile, settings: Settings) -> dict[str, Check]:
    if op.name != "aten::signbit.out" or not (profile.signbit_compares and settings.chip_numerics):
        return {}
    evidence = profile.grounds("signbit_compares")
    compared = Check(
        _choose,
        "floats are compared with zero",
        when_outside={"self": dtypes_except(*_FLOATS)},
        repeatable=True,
        **evidence.keywords,
    )
    return {"compared": compared, "sign_lost": _rounding.check(_COMPARED, evidence)}
