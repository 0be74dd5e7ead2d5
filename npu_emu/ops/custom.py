"""The `torch.ops.npu` namespace: every operator of torch_npu, with its real schema.

A kernel gets the npu tensors and runs above autograd, so it is differentiated through the operators that it calls,
or by a `torch.autograd.Function` of its own.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch

from npu_emu import findings
from npu_emu.core import dispatcher, operators
from npu_emu.core import session as sessions
from npu_emu.errors import ErrorCode
from npu_emu.native import library
from npu_emu.soc import tables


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


@cache
def _defaults(name: str) -> tuple[list[Any], dict[str, Any]]:
    """Those of the positional and of the keyword-only arguments. torch leaves out what is at its default."""
    arguments = operators.describe(name).schema.arguments
    positional = [each.default_value for each in arguments if not each.kwarg_only]
    return positional, {each.name: each.default_value for each in arguments if each.kwarg_only}


def _run(name: str, *arguments: Any, **keywords: Any) -> Any:
    sessions.start()
    dispatcher.require_on_chip(name)
    if (kernel := sessions.current().kernels.get(name)) is None:
        raise findings.gap(name, f"The operator 'torch_npu.{name.removeprefix('npu::')}' is not emulated.")
    positional, keyword_only = _defaults(name)
    return kernel(*arguments, *positional[len(arguments) :], **keyword_only | keywords)


def install() -> None:
    namespace = library.permanent_library("npu", "FRAGMENT")
    for row in _rows():
        namespace.define(row["schema"])
        namespace.impl(_overload(row), operators.IMPLICIT, partial(_run, f"npu::{_overload(row)}"))


def require_npu(op: str, device: torch.device) -> None:
    if device.type != "npu":
        message = "Expected NPU tensor, please check whether the input tensor device is correct."
        raise findings.failed_check(
            op, message, "PTA", ErrorCode.PARAM, "Ascend/pytorch: torch_npu/csrc/core/npu/DeviceUtils.h"
        )
