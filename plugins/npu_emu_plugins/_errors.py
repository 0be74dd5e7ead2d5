"""The two forms in which the chip refuses a call."""

from __future__ import annotations

from npu_emu.api import ErrorCode, acl_error, error_suffix

_INVALID_PARAMETER = 161002


def ops_error(message: str, code: ErrorCode = ErrorCode.NOT_SUPPORT) -> RuntimeError:
    """A failed check in op-plugin."""
    return RuntimeError(message + error_suffix("OPS", code))


def parameter_error(kernel: str, detail: str) -> RuntimeError:
    """A failed check in an aclnn kernel."""
    return acl_error(f"call {kernel} failed", _INVALID_PARAMETER, f"AclNN_Parameter_Error(EZ1001): {detail}")
