"""What the chip refuses in the operators that carry tokens to their experts and back."""

from __future__ import annotations

import torch

from npu_emu.api import ErrorCode

from ._agreement import one_of, shape
from ._contract import Contract, constraints
from ._narrow import NPU_INT4

_UNQUANTISED, _STATIC, _DYNAMIC, _SCALED_HIFLOAT8, _DYNAMIC_INT4 = -1, 0, 1, 7, 13  # values of `quant_mode`
_PAIRS = 2  # the `expert_tokens_num_type` that lists each busy expert with its count


def _source(kernel: str, folder: str) -> str:
    return f"Ascend/op-plugin: op_plugin/ops/opapi/{kernel}*; hicann/ops-transformer: moe/{folder}"


def _few_experts_each(c: Contract, per_token: int) -> None:
    if limit := c.number("max_experts_per_token"):
        c.tiling(per_token <= limit, f"topK should be at most {limit}, but is {per_token}.")


@constraints(
    "npu_moe_token_permute",
    kernel="aclnnMoeTokenPermute",
    source="Ascend/op-plugin: op_plugin/utils/KernelNpuOutputSize.cpp; hicann/ops-transformer: moe/moe_token_permute",
)
def token_permute(c: Contract) -> None:
    """a matrix of tokens, a row of indices for each, and no padded_mode"""
    tokens, indices = c["tokens"], c["indices"]
    c.check(tokens.dim() == 2, f"The dims of input tokens should be 2 dimensional, but got {tokens.dim()}-dimensional.")
    c.check(
        indices.dim() in (1, 2),
        f"The dims of input indices should be 2 or 1 dimensional, but got {indices.dim()}-dimensional.",
    )
    c.unsupported(not c["padded_mode"], "paddedMode only supports false.", "`padded_mode`")
    shape(c, "indices", [tokens.shape[0], *indices.shape[1:]], tiling=True)
    _few_experts_each(c, indices.shape[1] if indices.dim() == 2 else 1)


@constraints(
    "npu_moe_token_unpermute", kernel="aclnnMoeTokenUnpermute", source=_source("MoeTokenUnp", "moe_token_unpermute")
)
def token_unpermute(c: Contract) -> None:
    """a matrix of tokens, one int32 index for each of probs, and no padded_mode"""
    for name, rank in (("probs", 2), ("permuted_tokens", 2), ("sorted_indices", 1)):
        if (tensor := c[name]) is not None:
            text = f"The dims of input {name} should be {rank} dimensional, but got {tensor.dim()}-dimensional."
            c.check(tensor.dim() == rank, text)
    c.unsupported(not c["padded_mode"], "paddedMode only supports false.", "`padded_mode`")
    if (probs := c["probs"]) is not None:
        text = "The topk should be greater than zero in npu_moe_token_unpermute_out_size, but got 0"
        c.check(probs.shape[1] > 0, text)
        shape(c, "sorted_indices", [probs.numel()], tiling=True)
        _few_experts_each(c, probs.shape[1])


@constraints(
    "npu_moe_finalize_routing",
    kernel="aclnnMoeFinalizeRoutingV2",
    source=_source("MoeFinalizeRoutingV2", "moe_finalize_routing_v2"),
)
def finalize_routing(c: Contract) -> None:
    """shapes that agree on the rows, the experts and the width"""
    rows, places, scales = c["expanded_permuted_rows"], c["expanded_src_to_dst_row"], c["scales"]
    one_of(c, "drop_pad_mode", 0, 1, 2, 3)
    rank = 3 if c["drop_pad_mode"] in (1, 3) else 2  # these modes pad each expert to one capacity
    c.tiling(rows.dim() == rank, f"expandedX should be {rank}D in this dropPadMode, but is {rows.dim()}D.")
    c.tiling(places.dim() == 1, f"expandedRowIdx should be 1D, but is {places.dim()}D.")
    c.tiling(scales is None or scales.dim() == 2, "scales should be 2D.")
    k = scales.shape[1] if scales is not None else max(c["k"] or 1, 1)
    c.tiling((c["k"] or 1) <= 1 or c["k"] == k, f"k is {c['k']}, but scales has {k} columns.")
    tokens = scales.shape[0] if scales is not None else places.shape[0] // k
    shape(c, "expanded_src_to_dst_row", [tokens * k], tiling=True)
    c.tiling(c["skip1"] is not None or c["skip2"] is None, "x2 cannot be given without x1.")
    for name in ("skip1", "skip2"):
        shape(c, name, [tokens, rows.shape[-1]], tiling=True)
    if (bias := c["bias"]) is not None:
        shape(c, "bias", [*bias.shape[:1], rows.shape[-1]], tiling=True)
        c.tiling(c["export_for_source_row"] is not None, "bias cannot be given without expertIdx.")
        shape(c, "export_for_source_row", [tokens, k], tiling=True)
    for name, parameter in (("skip1", "x1"), ("skip2", "x2"), ("bias", "bias")):
        c.dtype(c[name], parameter, [rows.dtype])


@constraints(
    "npu_moe_compute_expert_tokens",
    kernel="aclnnMoeComputeExpertTokens",
    source="Ascend/op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_moe_compute_expert_tokens.md",
)
def compute_expert_tokens(c: Contract) -> None:
    """a vector of int32 expert numbers"""
    c.tiling(c["sorted_expert_for_source_row"].dim() == 1, "sortedExperts should be 1D.")


def _check_int4(c: Contract) -> None:
    x, scale, name = c["x"], c["scale"], "INT4 dynamic quantization"
    c.check(c["drop_pad_mode"] == 0, f"{name} only supports drop_pad_mode=0.")
    c.check(x.dtype in (torch.float32, torch.bfloat16), f"{name} only supports float32 or bfloat16 x.", ErrorCode.TYPE)
    c.check(c["offset"] is None, f"{name} does not support offset.")
    c.check(x.shape[1] % 2 == 0, f"{name} requires the hidden size of x to be even.")
    text = "The optional parameter x_dtype must be torch_npu.int4 or None when quant_mode=13."
    c.check(c["x_dtype"] in (None, NPU_INT4), text)
    if scale is not None:
        c.check(scale.dtype == torch.float32, f"The scale dtype must be float32 in {name}.", ErrorCode.TYPE)
        c.check(scale.dim() == 2, f"The scale shape supports only 2D in {name}.")
        c.check(len(scale) == 1, f"The first dim of scale must be 1 in {name}.")
        text = f"The second dim of scale should be the same as the second dim of x in {name}."
        c.check(scale.shape[1] == x.shape[1], text)


def _check_quantization(c: Contract, active: int) -> None:
    mode, scale = c["quant_mode"], c["scale"]
    tokens, width = c["x"].shape
    one_of(c, "quant_mode", *map(int, c.choices("quant_modes", "-1,0,1")))
    if mode not in (_UNQUANTISED, _STATIC, _DYNAMIC):
        c.emulated(scale is None or mode in (_SCALED_HIFLOAT8, _DYNAMIC_INT4), f"`scale` with `quant_mode={mode}`")
        c.emulated(c["offset"] is None, f"`offset` with `quant_mode={mode}`")
    elif mode == _STATIC:
        c.tiling(scale is not None and c["offset"] is not None, "Static quant needs scale and offset.")
        shape(c, "scale", [1], tiling=True)
        shape(c, "offset", [1], tiling=True)
    elif mode == _DYNAMIC and scale is not None:
        shape(c, "scale", [1 if scale.shape[:1] == (1,) else active, width], tiling=True)
    elif mode == _UNQUANTISED and scale is not None:
        shape(c, "scale", [tokens, *(scale.shape[1:] if scale.itemsize == 1 else ())], tiling=True)


@constraints(
    "npu_moe_init_routing_v2",
    kernel="aclnnMoeInitRoutingV3",
    source=_source("MoeInitRoutingV2", "moe_init_routing_v3"),
)
def init_routing_v2(c: Contract) -> None:
    """int32 experts for each row, a range within expert_num, and the chip's quantisation modes"""
    x, experts, mode = c["x"], c["expert_num"], c["quant_mode"]
    for name in ("x", "expert_idx"):
        c.check(c[name].dim() == 2, f"The {name} should be 2-Dimension, current is {c[name].dim()}-Dimension.")
    span = c["active_expert_range"] or [0, experts]
    c.check(len(span) == 2, f"The length of list active_expert_range should be 2, current is {len(span)}.")
    text = "INT4 dynamic quantization uses quant_mode=13. quant_mode=1 only supports INT8 dynamic quantization."
    c.check(mode != _DYNAMIC or c["x_dtype"] != NPU_INT4, text)
    if mode == _DYNAMIC_INT4:
        _check_int4(c)
    active = span[1] - span[0]
    c.check(active >= 0, f"Trying to create tensor with negative dimension {active}: [{active}]", None)
    if not len(x):
        return
    shape(c, "expert_idx", [len(x), c["expert_idx"].shape[1]], tiling=True)
    one_of(c, "drop_pad_mode", 0, 1)
    one_of(c, "row_idx_type", 0, 1)
    one_of(c, "expert_tokens_num_type", 0, 1, 2)
    most = 5120 if c["expert_tokens_num_type"] == _PAIRS else 10240
    c.tiling(experts <= most, f"expert_num should be at most {most}, but is {experts}.")
    c.tiling(span[0] >= 0 and (span[1] <= experts or experts < 0), f"{span} is outside the experts.")
    if c["drop_pad_mode"]:
        detail = f"expert_capacity should be from 1 to {len(x)}, but is {c['expert_capacity']}."
        c.tiling(0 < c["expert_capacity"] <= len(x), detail)
        c.doubt(active == experts, "with drop_pad_mode=1 every expert should be active.")
    elif c.has("keeps_every_row"):
        c.doubt(c["active_num"] in (-1, 0, c["expert_idx"].numel()), "active_num cannot limit the rows.")
    _check_quantization(c, active)
