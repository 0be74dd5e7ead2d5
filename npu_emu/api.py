"""All that a plugin sees. Importing it does not import torch."""

from npu_emu.config import Settings
from npu_emu.errors import ErrorCode, NotEmulatedError, acl_error, error_suffix
from npu_emu.findings import Finding
from npu_emu.hookspecs import hookimpl
from npu_emu.rules import Call, Check, GuardRule, Kernel, Mixing, Operator, Rule, RuntimeEvent
from npu_emu.soc.profile import Evidence, Profile
from npu_emu.soc.tables import index as read_table

__all__ = [
    "Call",
    "Check",
    "ErrorCode",
    "Evidence",
    "Finding",
    "GuardRule",
    "Kernel",
    "Mixing",
    "NotEmulatedError",
    "Operator",
    "Profile",
    "Rule",
    "RuntimeEvent",
    "Settings",
    "acl_error",
    "error_suffix",
    "hookimpl",
    "read_table",
]
