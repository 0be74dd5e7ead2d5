"""What the chip refuses in normalisations."""

from __future__ import annotations

import torch

from ._agreement import rank, same_dtype, shape
from ._contract import Contract, constraints


def _gamma_covers_last_axes(c: Contract, name: str) -> None:
    x, gamma = c[name], c["gamma"]
    c.check(x.dim() >= gamma.dim(), "The gamma shape should not be bigger than self shape.")
    c.listed_dtypes()
    rank(c, name, 1, 8, tiling=True)
    rank(c, "gamma", 1, 8, tiling=True)
    shape(c, "gamma", x.shape[x.dim() - gamma.dim() :], tiling=True)


def _root_mean_square(c: Contract, name: str) -> None:
    _gamma_covers_last_axes(c, name)
    c.tiling(c["epsilon"] >= 0, "Epsilon less than zero, please check.")


@constraints(
    "npu_rms_norm",
    kernel="aclnnRmsNorm",
    source="hicann/ops-nn: norm/rms_norm",
    advice="Pass a gamma shaped like the input's last axes, in its dtype or float32. Without a weight, pass ones.",
)
def rms_norm(c: Contract) -> None:
    """gamma is required, has the input's last axes, and is in its dtype or float32"""
    _root_mean_square(c, "input")
    if c["gamma"].dtype != torch.float32:
        same_dtype(c, "input", "gamma")


@constraints("npu_rms_norm_backward", kernel="aclnnRmsNormGrad", source="hicann/ops-nn: norm/rms_norm_grad")
def rms_norm_backward(c: Contract) -> None:
    """dy is like the input, and gamma has its last axes"""
    _gamma_covers_last_axes(c, "input")
    same_dtype(c, "input", "dy")
    shape(c, "dy", c["input"].shape, tiling=True)
    rows = c["input"].shape[: -c["gamma"].dim()].numel()
    c.tiling(c["rstd"].numel() == rows, f"rstd must have {rows} elements, one for each row.")


@constraints(
    "npu_gemma_rms_norm",
    kernel="aclnnGemmaRmsNorm",
    source="hicann/ops-nn: norm/gemma_rms_norm",
    advice="npu_rms_norm(x, 1 + gamma) computes the same.",
)
def gemma_rms_norm(c: Contract) -> None:
    """gamma has the input's last axes and its dtype"""
    _root_mean_square(c, "input")
    same_dtype(c, "input", "gamma")


@constraints("npu_add_rms_norm", kernel="aclnnAddRmsNorm", source="hicann/ops-nn: norm/add_rms_norm")
@constraints("npu_add_rms_norm_cast", kernel="aclnnAddRmsNormCast", source="hicann/ops-nn: norm/add_rms_norm_cast")
@constraints(
    "npu_add_rms_norm_v2",
    "npu_add_rms_norm_v2_functional",
    kernel="aclnnInplaceAddRmsNorm",
    source="hicann/ops-nn: norm/inplace_add_rms_norm",
)
def add_rms_norm(c: Contract) -> None:
    """x1 and x2 have one shape, gamma has its last axes, and all have one dtype"""
    _root_mean_square(c, "x1")
    same_dtype(c, "x1", "x2", "gamma")
    shape(c, "x2", c["x1"].shape)
