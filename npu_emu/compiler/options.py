"""The switches of `torch.compile` on the npu, and what they add up to for one graph."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from npu_emu import findings
from npu_emu.compiler import chips
from npu_emu.findings import Finding
from npu_emu.fusion import Route
from npu_emu.soc.profile import Profile

_OP = "torch.compile"
_DVM_CONFIG = "torch_npu._inductor.dvm.config"
_OTHER_SUB_BACKENDS = ("mlir", "ascendc", "triton_experimental")

_DVM_DEFAULTS = {
    "debug_mode": False,
    "dump_fx_test": False,
    "view_fusion_level": 1,
    "disable_post_reduce_fusion": False,
    "bf16_vector_keep_promoted": False,
}


def dvm_switch(name: str) -> Any:
    """An attribute of `dvm.config`: what the program has assigned, or else its default."""
    assigned = vars(sys.modules[_DVM_CONFIG]) if _DVM_CONFIG in sys.modules else {}
    if name in _DVM_DEFAULTS:
        return assigned.get(name, _DVM_DEFAULTS[name])
    if name == "enable_matmul_fusion":
        return assigned.get(name, os.environ.get("INDUCTOR_DVM_ENABLE_MATMUL_FUSION") == "1")
    raise AttributeError(f"module {_DVM_CONFIG!r} has no attribute {name!r}")


class DvmMlirFusionPatch:
    """Makes `dvm` the sub-backend wherever none is named."""

    _enabled = False

    @staticmethod
    def enable() -> None:
        DvmMlirFusionPatch._enabled = True


class DvmGraphFusionPatch:
    """Graphs that are compiled while this is on become `split` kernels, with their matmuls. It does not nest."""

    _enabled = False

    @staticmethod
    def enable() -> None:
        DvmGraphFusionPatch._enabled = True

    @staticmethod
    def disable() -> None:
        DvmGraphFusionPatch._enabled = False

    def __enter__(self) -> DvmGraphFusionPatch:
        self.enable()
        return self

    def __exit__(self, *exception: object) -> None:
        self.disable()


@dataclass(frozen=True, kw_only=True)
class Choice:
    """Fixed when the forward graph is compiled, so that the backward graph follows it."""

    route: Route = "scheduler"
    matmuls: bool = False
    view_level: int = 2
    after_reductions: bool = True
    stands_in: bool = True
    """Whether DVM was not asked for, and so must not bring in refusals of its own."""
    no_fusion: str = ""
    """Why nothing is fused, if nothing is."""
    notes: tuple[Finding, ...] = ()


def _unverified(message: str) -> Finding:
    return Finding(kind="unverified", op=_OP, message=message, confidence="unknown", source="npu-emu")


def for_other_backend(name: str) -> Choice:
    message = f"The compiler of the {name!r} backend is not emulated, so the graph runs operator by operator."
    return Choice(no_fusion=f"the {name!r} backend is not emulated", notes=(_unverified(message),))


def _option(options: Mapping[str, Any], name: str) -> Any:
    chosen = options.get(name), getattr(sys.modules.get("torch._inductor.config"), name, None)
    return next((each for each in chosen if each and each != "default"), None)


def for_inductor(options: Mapping[str, Any], profile: Profile) -> Choice:
    if _option(options, "enable_shape_handling"):
        raise findings.gap(_OP, "The option 'enable_shape_handling' is not emulated.")
    name = _option(options, "npu_backend") or os.environ.get("TORCHINDUCTOR_NPU_BACKEND") or "default"
    if name == "default" and DvmMlirFusionPatch._enabled:
        name = "dvm"
    asked = name == "dvm" or DvmGraphFusionPatch._enabled
    if not profile.dvm:
        if asked:
            findings.refuse(_OP, *chips.lacking_dvm(profile))
        message = f"{profile.name} has no DVM, so the graph runs unfused. The chip's own compiler may not take it."
        return Choice(no_fusion=f"{profile.name} has no DVM", notes=(_unverified(message),))
    notes: tuple[Finding, ...] = ()
    if name in _OTHER_SUB_BACKENDS:
        message = f"The compiler of npu_backend={name!r} is not emulated, so DVM stands in."
        if name == "mlir" and not profile.mlir_backend:
            message += f" Upstream's documents say that {profile.name} does not support it."
        notes = (_unverified(message),)
    return Choice(
        route="graph" if DvmGraphFusionPatch._enabled else "scheduler",
        matmuls=DvmGraphFusionPatch._enabled or dvm_switch("enable_matmul_fusion"),
        # Triton, which DVM stands in for unless it is asked for, reads every view in place.
        view_level=dvm_switch("view_fusion_level") if asked else 2,
        after_reductions=DvmGraphFusionPatch._enabled or not dvm_switch("disable_post_reduce_fusion"),
        stands_in=not asked,
        notes=notes,
    )
