"""Chip facts for the few kernels whose results depend on the chip."""

from __future__ import annotations

from npu_emu.core import session as sessions


def fact(op: str, name: str, default: str = "") -> str:
    """The value of a fact about an operator such as `npu_rms_norm`, on the chip being emulated."""
    found = sessions.current().profile.fused_fact(op, name)
    return found.value if found else default
