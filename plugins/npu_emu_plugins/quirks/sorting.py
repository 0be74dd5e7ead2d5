"""Sorting: stable whatever was asked on some chips, and slow for integers on all."""

from __future__ import annotations

from typing import Any

import torch

from npu_emu.api import Call, Check, Kernel, Operator, Profile, Settings, changes_values
from npu_emu_plugins import _rounding
from npu_emu_plugins._dtypes import dtypes_except
from npu_emu_plugins._errors import OP_API

_TIES = "Equal values keep their order without `stable=True`. Other chips and the CPU may give other indices."
_ARGSORT = (
    "Warning: kernel [ArgSort] can not support dtype int32 or int64 on AiCore, Now this kernel is running on AiCpu."
    "If you are more concerned about high-performance execution,please cast dtype to float32."
)


def _has_ties(ordered: torch.Tensor, dim: int) -> bool:
    if not ordered.is_cpu or ordered.numel() < 2:
        return False
    ordered = ordered.movedim(dim, -1)
    return bool((ordered[..., 1:] == ordered[..., :-1]).any())


def _sort_stably(tensor: torch.Tensor, dim: int = -1, descending: bool = False, **keywords: Any) -> Any:
    values, indices = torch.ops.aten.sort(tensor, dim=dim, descending=descending, **keywords | {"stable": True})
    changes_values(lambda: not keywords.get("stable") and _has_ties(values, dim))
    return values, indices


def kernel(op: Operator, profile: Profile) -> Kernel | None:
    return _sort_stably if profile.stable_sort and op.base == "sort" else None


def _narrowed(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(number, dtype=torch.float32, device="cpu").to(dtype).item()


def _search_narrowed(sequence: torch.Tensor, number: float, **keywords: Any) -> torch.Tensor:
    return torch.searchsorted(sequence, _narrowed(number, sequence.dtype), **keywords)


def _bucketize_narrowed(number: float, boundaries: torch.Tensor, **keywords: Any) -> torch.Tensor:
    return torch.bucketize(_narrowed(number, boundaries.dtype), boundaries, **keywords)


_SEARCHES: dict[str, tuple[str, Kernel]] = {
    "aten::searchsorted.Scalar": ("sorted_sequence", _search_narrowed),
    "aten::bucketize.Scalar": ("boundaries", _bucketize_narrowed),
}


def _choose_search(call: Call) -> Kernel | None:
    sequence, search = _SEARCHES[call.op.name]
    number, dtype = call["self"], call[sequence].dtype
    if dtype.is_floating_point and dtype != torch.float64:
        return None  # the CPU narrows it too
    if not isinstance(number, int | float) or _narrowed(number, dtype) == number:
        return None
    call.note("numerics", f"The number is converted to float32 and then to {dtype}, which changes it.")
    return search


def checks(op: Operator, profile: Profile, settings: Settings) -> dict[str, Check]:
    if op.name in _SEARCHES and settings.chip_numerics:
        check = Check(
            _choose_search,
            "the number goes through float32 to the sequence's dtype",
            source="hicann/ops-math: math/search_sorted/op_api/aclnn_searchsorted.cpp",
            confidence="source",
            advice="Pass the number as a tensor.",
        )
        return {"narrowed": check}
    if kernel(op, profile):
        return {"stable_sort": _rounding.check(_TIES, profile.grounds("stable_sort"))}
    if op.base != "argsort":
        return {}
    # The AI CPU is on the chip, so nothing is copied and there is no finding.
    return {
        "ai_cpu": Check(
            lambda call: call.warn(_ARGSORT),
            "warns that int32 and int64 are sorted on the chip's AI CPU",
            when_outside={"self": dtypes_except(torch.int32, torch.int64)},
            repeatable=True,
            source=OP_API + "ArgSortKernelNpuOpApi.cpp",
            confidence="source",
            advice="Sort float32 values where they are exact, which is up to 2**24.",
        )
    }
