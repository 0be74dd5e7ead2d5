"""Where torch_npu's kernels depart from torch's: what they refuse, ignore, reshape or quietly leave to the CPU."""

from __future__ import annotations

from npu_emu.api import Operator, Profile, Rule, Settings, hookimpl
from npu_emu_plugins.quirks import (
    attention,
    convolutions,
    float64,
    host_paths,
    indexing,
    matmuls,
    memory_format,
    missing,
    norms,
    one_hot,
    optimizers,
    packing,
    pooling,
    reductions,
    sampling,
    side_results,
    signs,
    sorting,
    unary,
)
from npu_emu_plugins.quirks._recomputed import attend, differentiate  # noqa: F401  These are declarations.


@hookimpl
def npu_fallback_policy(op: Operator, profile: Profile) -> Rule | None:
    # A profile's own lists have the last word, and are the business of the `fallback` plugin.
    if op.layout != "dense" or profile.listing(op) in ("native_operators", "fallback_operators"):
        return None
    return missing.placement(op, profile) or host_paths.placement(op, profile) or attention.placement(op)


@hookimpl
def npu_op_constraints(op: Operator, profile: Profile, settings: Settings) -> Rule | None:
    if op.layout != "dense":
        return None
    return Rule(
        checks={
            **memory_format.checks(op, profile),
            **float64.checks(op, profile),
            **host_paths.checks(op, profile, settings),
            **pooling.checks(op, profile, settings),
            **sorting.checks(op, profile, settings),
            **signs.checks(op, profile, settings),
            **reductions.checks(op, settings),
            **sampling.checks(op, profile),
            **attention.checks(op, profile, settings),
            **convolutions.checks(op, profile, settings),
            **matmuls.checks(op, profile, settings),
            **norms.checks(op),
            **indexing.checks(op),
            **optimizers.checks(op),
            **packing.checks(op, settings),
            **unary.checks(op),
        },
        kernel=pooling.kernel(op, profile, settings)
        or side_results.kernel(op, profile, settings)
        or sorting.kernel(op, profile)
        or one_hot.kernel(op)
        or attention.kernel(op, settings),
        contiguous_results=memory_format.gives_contiguous(op, profile),
    )
