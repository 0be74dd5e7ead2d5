"""What the chip refuses in optimiser steps."""

from __future__ import annotations

from dataclasses import replace

from ._agreement import same_dtype, shape
from ._contract import Contract, constraints


def _like_the_weights(c: Contract, *names: str) -> None:
    c.check(len(c["out"]) == 3, f"expected tuple of 3 elements but got {len(c['out'])}")
    # The members of `out` become arguments of their own, so that facts and errors can name them.
    c.call = replace(c.call, arguments={**c.call.arguments, **dict(zip(("var", "m", "v"), c["out"], strict=True))})
    if c.profile.legacy_kernels:
        c.kernel = c.kernel.removeprefix("aclnn")
    same_dtype(c, "var", *names)
    for name in names:
        shape(c, name, c["var"].shape)


@constraints("npu_apply_adam_w.out", kernel="aclnnApplyAdamW", source="hicann/ops-nn: optim/apply_adam_w")
def apply_adam_w(c: Contract) -> None:
    """the gradient and moments are like the weights, and amsgrad needs max_grad_norm"""
    peaks = ["max_grad_norm"] if c["amsgrad"] else []
    _like_the_weights(c, "m", "v", "grad", *peaks)
    if c["amsgrad"]:
        name = "max_grad_norm" if c.profile.legacy_kernels else "max_gard_norm"  # sic
        c.check(c["max_grad_norm"] is not None, f"if amsgrad is true, {name} input must be entered")
        c.doubt(not c.profile.legacy_kernels, "op-plugin notes that the operator supports only amsgrad=False.")


@constraints("npu_apply_adam.out", kernel="aclnnApplyAdam", source="Ascend/op-plugin: ApplyAdamKernelNpuOpApi.cpp")
def apply_adam(c: Contract) -> None:
    """the gradient and moments are like the weights"""
    _like_the_weights(c, "m", "v", "grad")
