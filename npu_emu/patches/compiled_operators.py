"""`torch.ops._C_ascend`, where vllm-ascend's compiled extension defines its operators on a card."""

from __future__ import annotations

import dis
import sys
from types import FrameType
from typing import Any

import torch

from npu_emu import findings, versions
from npu_emu.machine import packages
from npu_emu.ops.serving import lora  # noqa: F401  # a program may name these operators before it uses the device
from npu_emu.patches.records import add


def _instruction(caller: FrameType) -> str:
    """The one that the program is at: in its own frame, or in the frame that Dynamo is tracing."""
    if caller.f_globals.get("__name__", "").startswith("torch._dynamo.") and "tx" in caller.f_locals:
        return caller.f_locals["tx"].output.current_tx.current_instruction.opname
    return dis.opname[caller.f_code.co_code[caller.f_lasti]]


class _Namespace(torch._ops._OpNamespace):
    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            op = f"{self.name}::{name}"
            # A program that asks with `hasattr` or `getattr` has another way, and must not be kept from it.
            if _instruction(sys._getframe(1)) in ("LOAD_ATTR", "LOAD_METHOD"):
                gap = findings.gap(op, f"vllm-ascend's compiled operator '{op}' is not emulated.")
                # Dynamo would swallow a NotImplementedError, and blame itself.
                raise (RuntimeError(str(gap)) if versions.is_compiling() else gap) from None
            packages.report_absence(op)
            raise


@add("torch:ops._C_ascend", upstream=False)
def _name_missing_operators(name: str) -> _Namespace:
    """One of vllm-ascend's compiled operators is a gap by name, where torch would raise a bare AttributeError."""
    return _Namespace(name)
