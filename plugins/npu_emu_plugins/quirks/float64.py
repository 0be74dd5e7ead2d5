"""`.double()` gives float32. A cast that also names a device or a layout is left as it is."""

from __future__ import annotations

import re
import sys
import traceback
from dataclasses import replace
from typing import Any

import torch

from npu_emu.api import Call, Check, Kernel, Operator, Profile
from npu_emu_plugins._dtypes import dtypes_except

_WARNING = "Device do not support double dtype now, dtype cast replace with float."
_HARMLESS_CALLERS = re.compile(r"torch\.(_tensor_str:|.*grad_scaler:unscale_$)")


def _to_float32(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    return torch.ops.aten._to_copy.default(tensor, **options | {"dtype": torch.float32})


def _changes_nothing() -> bool:
    """torch casts to float64 to choose how many digits to print, and to invert a loss scale that it then rounds."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(_HARMLESS_CALLERS.match(f"{each.f_globals.get('__name__')}:{each.f_code.co_name}") for each in frames)


def _is_demoted(call: Call) -> bool:
    return call["device"] is None and call["layout"] is None and call["self"].dtype != torch.float64


def _demote(call: Call) -> Kernel | None:
    if not _is_demoted(call):
        return None
    call.warn(_WARNING)
    return _to_float32


def _note(call: Call) -> None:
    if _is_demoted(call) and not _changes_nothing():
        call.note("numerics", _WARNING)


def checks(op: Operator, profile: Profile) -> dict[str, Check]:
    if op.name != "aten::_to_copy" or profile.casts_to_float64:
        return {}
    demotion = Check(
        _demote,
        "a cast to float64 that names no device gives float32",
        when_outside={"dtype": dtypes_except(torch.float64)},
        advice="For float64, use `.cpu().double()`, or name the device too: `.to(x.device, torch.float64)`.",
        **profile.evidence["casts_to_float64"].keywords,
    )
    return {
        "to_float32": replace(demotion, repeatable=True),
        "float64": replace(demotion, judge=_note, summary="that cast leaves a finding", only_notes=True),
    }
