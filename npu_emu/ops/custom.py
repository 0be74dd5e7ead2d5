"""The `torch.ops.npu` namespace: every operator of torch_npu, with its real schema."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

from npu_emu import findings
from npu_emu.core import session as sessions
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


def _run(name: str, *arguments: Any, **keywords: Any) -> Any:
    if (kernel := sessions.current().kernels.get(name)) is None:
        raise findings.gap(name, f"The operator 'torch_npu.{name.removeprefix('npu::')}' is not emulated.")
    return kernel(*arguments, **keywords)


def install() -> None:
    namespace = library.permanent_library("npu", "FRAGMENT")
    for row in _rows():
        namespace.define(row["schema"])
        namespace.impl(_overload(row), "CompositeExplicitAutograd", partial(_run, f"npu::{_overload(row)}"))
