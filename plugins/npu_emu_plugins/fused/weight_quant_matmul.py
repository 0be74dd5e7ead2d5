"""What the chip refuses in `npu_weight_quant_batchmatmul`, where only the weight is quantised."""

from __future__ import annotations

from math import ceil

from ._contract import Contract, constraints
from ._narrow import (
    PACKED_SCALES,
    extents,
    factor_kind,
    is_flipped,
    kind,
    kind_of,
    require_kind,
)


def _host_checks(c: Contract) -> None:
    x, weight, group = c["x"], c["weight"], c["antiquant_group_size"]
    for name in ("x", "weight"):
        c.check(c[name].dim() >= 2, f"{name} shape do not support dim num less than 2, but it is {c[name].dim()}")
    c.check(min(x.dim(), weight.dim()) == 2 or x.dim() == weight.dim(), "x dim is not the same as weight dim")
    packed_along_k = weight.element_size() == 4 and is_flipped(weight)
    k = weight.shape[-2] * (8 if packed_along_k else 1)
    c.check(
        x.shape[-1] == k, f"The k of x and weight should be equal. but x_k_dim is {x.shape[-1]}, weight_k_dim is {k}"
    )
    c.check(x.dim() != weight.dim() or x.shape[:-2] == weight.shape[:-2], "batch of x is diff from batch of weight")
    c.check(
        group == 0 or (32 <= group < k and group % 32 == 0),
        "antiquant_group_size can be either 0 or a multiple of 32 within the range 32 to weight_k_dim - 1.",
    )
    c.check(
        c["quant_scale"] is not None or c["quant_offset"] is None,
        "Quantization parameters are incorrectly set, quant_offset cannot exist in isolation from quant_scale",
    )
    c.check(c["inner_precise"] in (0, 1), f"inner_precise only support 0 or 1. but is:{c['inner_precise']}")


def _weight_scales(c: Contract, k: int, n: int) -> None:
    scale, offset, group = c["antiquant_scale"], c["antiquant_offset"], c["antiquant_group_size"]
    activations = kind(c["x"].dtype)
    require_kind(c, kind_of(scale), "antiquantScale", (activations, *c.choices("other_scales", "UINT8,INT64")))
    shapes = [(ceil(k / group), n)] if group else [(1,), (1, 1), (n,), (1, n), (n, 1)]
    c.require(scale.shape in shapes, f"antiquantScale's shape should be one of {shapes}, but is {tuple(scale.shape)}.")
    if offset is not None:
        wanted = "INT32" if kind_of(scale) in PACKED_SCALES else activations
        require_kind(c, kind_of(offset), "antiquantOffset", [wanted])
        c.require(offset.shape == scale.shape, "antiquantOffset's shape must be that of antiquantScale.")


def _result_scales(c: Contract, n: int) -> None:
    scale, offset = c["quant_scale"], c["quant_offset"]
    c.require(c.has("quantises_its_result"), "quantScale is not supported on this chip.")
    c.require(scale.numel() in (1, n), f"quantScale must have 1 or {n} elements.")
    c.require(offset is None or offset.shape == scale.shape, "quantOffset's shape differs.")


@constraints(
    "npu_weight_quant_batchmatmul",
    kernel="aclnnWeightQuantBatchMatmulV2",
    source="Ascend/op-plugin: op_plugin/ops/opapi/WeightQuantBatchMatmulV2KernelNpuOpApi.cpp; "
    "hicann/ops-nn: matmul/weight_quant_batch_matmul_v2/docs",
)
def weight_quant_batchmatmul(c: Contract) -> None:
    """16-bit activations, scales of the same dtype by tensor, channel or group, and a float32 bias for bfloat16"""
    _host_checks(c)
    x, weight, bias = c["x"], c["weight"], c["bias"]
    stored = factor_kind(weight, c["weight_dtype"])
    c.listed_dtypes()
    require_kind(c, stored, "weight", "weights")
    c.require(x.dim() == weight.dim() == 2, "x and weight must have two dimensions.")
    k, n = extents(weight, stored)
    c.require(x.numel() and n, "Empty tensors are not supported.")
    c.require(c.within("max_inner_axis", k, n), f"k and n must be in the range [1, {c.fact('max_inner_axis')}].")
    _weight_scales(c, k, n)
    if bias is not None:
        require_kind(c, kind_of(bias), "bias", f"bias:{kind(x.dtype)}")
        found = tuple(bias.shape)
        c.require(found in ((n,), (1, n)), f"bias's shape should be ({n},) or (1, {n}), but is {found}.")
    if c["quant_scale"] is not None:
        _result_scales(c, n)
