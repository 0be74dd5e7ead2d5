"""The `torch.ops.npu` namespace: every operator of torch_npu, with its real schema.

Most go through the native layer like any other operator. Those that concern a tensor's storage or the device's state
get the npu tensors themselves and run above autograd, so they are differentiated through the operators that they call.
"""

from __future__ import annotations

import re
from functools import cache, partial
from typing import Any

import torch

from npu_emu import findings
from npu_emu.core import dispatcher, operators
from npu_emu.core import session as sessions
from npu_emu.errors import ErrorCode
from npu_emu.native import library
from npu_emu.ops.signature import Signature
from npu_emu.soc import tables

_ON_DEVICE = re.compile(r"_format|_dtype_cast|_float_status|storage_size|^(empty_|npu_dropout_gen|obfuscation_init)")


@cache
def names() -> dict[str, bool]:
    """Each operator's name, and whether torch_npu counts it as public."""
    found: dict[str, bool] = {}
    for row in _rows():
        name = _overload(row).partition(".")[0]
        found[name] = found.get(name, False) or row["public"] == "yes"
    return found


def _rows() -> tuple[tables.Row, ...]:
    return tables.rows(tables.SOCS / "tables" / "custom_ops.tsv")


def _overload(row: tables.Row) -> str:
    return row["schema"].partition("(")[0]


def _run(name: str, *arguments: Any, **keywords: Any) -> Any:
    sessions.start()
    dispatcher.require_on_chip(name)
    if (kernel := sessions.current().kernels.get(name)) is None:
        raise findings.gap(name, f"The operator 'torch_npu.{name.removeprefix('npu::')}' is not emulated.")
    return Signature.of(name).call_with_defaults(kernel, *arguments, **keywords)


def install() -> None:
    namespace = library.permanent_library("npu", "FRAGMENT")
    for row in _rows():
        namespace.define(row["schema"])
        if _ON_DEVICE.search(overload := _overload(row)):
            namespace.impl(overload, operators.IMPLICIT, partial(_run, f"npu::{overload}"))


def require_npu(op: str, device: torch.device) -> bool:
    """False if the device is another, and the run keeps going."""
    if device.type != "npu":
        message = "Expected NPU tensor, please check whether the input tensor device is correct."
        source = "Ascend/pytorch: torch_npu/csrc/core/npu/DeviceUtils.h"
        advice = 'Move the tensor with `.npu()` first, or pass `device="npu"`.'
        findings.go_on_or_raise(findings.failed_check(op, message, "PTA", ErrorCode.PARAM, source, advice))
    return device.type == "npu"
