"""All that a plugin sees. Importing it does not import torch."""

from npu_emu.config import Settings
from npu_emu.dvm.plan import Axis, LoopNest, Plan
from npu_emu.errors import ErrorCode, NotEmulatedError, ProfileError, acl_error, did_you_mean, error_suffix
from npu_emu.findings import Finding
from npu_emu.hookspecs import hookimpl
from npu_emu.rules import Arithmetic, Call, Check, GuardRule, Kernel, Mixing, Operator, Rule, RuntimeEvent
from npu_emu.soc.profile import Evidence, Profile
from npu_emu.soc.tables import SOCS
from npu_emu.soc.tables import index as read_table

TABLES = SOCS / "tables"
"""The folder of the shipped tables."""

__all__ = [
    "TABLES",
    "Arithmetic",
    "Axis",
    "Call",
    "Check",
    "ErrorCode",
    "Evidence",
    "Finding",
    "GuardRule",
    "Kernel",
    "LoopNest",
    "Mixing",
    "NotEmulatedError",
    "Operator",
    "Plan",
    "Profile",
    "ProfileError",
    "Rule",
    "RuntimeEvent",
    "Settings",
    "acl_error",
    "did_you_mean",
    "error_suffix",
    "hookimpl",
    "read_table",
]
