"""The dtypes and the number of dimensions that each operator's aclnn kernel takes."""

from __future__ import annotations

from npu_emu.api import Operator, Profile, ProfileError, Rule, did_you_mean, hookimpl
from npu_emu_plugins._dtypes import parse_dtype

from . import copies, operators, tables


@hookimpl
def npu_configure(profile: Profile) -> None:
    """A misspelt override would otherwise be ignored in silence."""
    families = tables.families(profile)
    if families and profile.family not in families:
        known = ", ".join(sorted(families))
        raise ProfileError(f"{profile.file}: key 'family': the dtype table has only {known}.")
    origin = f"{profile.file}: key 'kernel_dtypes'"
    for kernel, names in profile.kernel_dtypes.items():
        if kernel not in (kernels := tables.kernel_names(profile)):
            hint = did_you_mean(kernel, kernels)
            raise ProfileError(f"{origin}: no operator is known to reach a kernel {kernel!r}.{hint}")
        for name in names:
            parse_dtype(name, origin)


@hookimpl
def npu_op_constraints(op: Operator, profile: Profile) -> Rule | None:
    if op.layout != "dense":
        return None
    if op.name in copies.OPERATORS:
        return Rule(checks=copies.checks(profile, op.name))
    routes = tables.routes_of(profile, op.name)
    return Rule(checks=operators.checks(profile, routes)) if routes else None
