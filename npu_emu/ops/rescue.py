"""A second try for a call that the chip takes but torch's CPU kernel turned down."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from npu_emu import findings
from npu_emu.core import dispatcher, operators
from npu_emu.core import session as sessions
from npu_emu.native import library


@library.handler("rescue")
def _rescue(entry: dispatcher.EntryId, values: Sequence[Any], message: str) -> int:
    """The token of a kernel to try instead, or 0 to let torch's error stand."""
    op = dispatcher.operator_of(entry)
    if dispatcher.rule_for(sessions.current(), op).where == "device" and not operators.has_host_kernel(op):
        raise findings.gap(op.name, f"The operator '{op.name}' is not emulated.")
    return 0
