"""What the mixture-of-experts operators refuse."""

from __future__ import annotations

import torch

from npu_emu.api import ErrorCode
from npu_emu_plugins._dtypes import scalar_type

from ._agreement import shape
from ._contract import Contract, constraints
from ._narrow import NPU_INT4

_FLOATS = (torch.float16, torch.float32, torch.bfloat16)
_INDICES = (torch.int32, torch.int64)


def _source(kernel: str, folder: str) -> str:
    return f"Ascend/op-plugin: op_plugin/ops/opapi/{kernel}*; hicann/ops-transformer: moe/{folder}"


def _one_of(c: Contract, name: str, *allowed: int) -> None:
    c.require((c[name] or 0) in allowed, f"{name} should be one of {list(allowed)}, but is {c[name]}.", tiling=True)


def _few_experts_each(c: Contract, per_token: int) -> None:
    if most := c.fact("most_experts_per_token"):
        c.require(per_token <= int(most), f"topK should be at most {most}, but is {per_token}.", tiling=True)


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
    c.require(not c["padded_mode"], "paddedMode only supports false.")
    c.emulated(not c["padded_mode"], "`padded_mode`")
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
    c.require(not c["padded_mode"], "paddedMode only supports false.")
    c.emulated(not c["padded_mode"], "`padded_mode`")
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
    _one_of(c, "drop_pad_mode", 0, 1, 2, 3)
    rank = 2 + (c["drop_pad_mode"] or 0) % 2
    c.require(
        rows.dim() == rank, f"expandedX should be {rank}D in this dropPadMode, but is {rows.dim()}D.", tiling=True
    )
    c.require(places.dim() == 1, f"expandedRowIdx should be 1D, but is {places.dim()}D.", tiling=True)
    c.require(scales is None or scales.dim() == 2, "scales should be 2D.", tiling=True)
    k = scales.shape[1] if scales is not None else max(c["k"] or 1, 1)
    c.require((c["k"] or 1) <= 1 or c["k"] == k, f"k is {c['k']}, but scales has {k} columns.", tiling=True)
    tokens = scales.shape[0] if scales is not None else places.shape[0] // k
    shape(c, "expanded_src_to_dst_row", [tokens * k], tiling=True)
    c.require(c["skip1"] is not None or c["skip2"] is None, "x2 cannot be given without x1.", tiling=True)
    for name in ("skip1", "skip2"):
        shape(c, name, [tokens, rows.shape[-1]], tiling=True)
    if (bias := c["bias"]) is not None:
        shape(c, "bias", [*bias.shape[:1], rows.shape[-1]], tiling=True)
        c.require(c["export_for_source_row"] is not None, "bias cannot be given without expertIdx.", tiling=True)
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
    c.require(c["sorted_expert_for_source_row"].dim() == 1, "sortedExperts should be 1D.", tiling=True)


def _check_float(c: Contract, code: ErrorCode | None, comma: str) -> None:
    dtype = c["x"].dtype
    text = f"float16{comma}float32 or bfloat16 tensor expected but got a tensor with dtype: {scalar_type(dtype)}"
    c.check(dtype in _FLOATS, text, code)


def _check_hash(c: Contract) -> None:
    ids, table = c["input_ids"], c["tid2eid"]
    c.check((ids is None) == (table is None), "input_ids and tid2eid must be both provided or both omitted", None)
    if ids is None:
        return
    c.kernel += "V2"
    for name, rank in (("input_ids", 1), ("tid2eid", 2)):
        text = f"int32 or int64 tensor expected for {name} but got a tensor with dtype: {scalar_type(c[name].dtype)}"
        c.check(c[name].dtype in _INDICES, text, None)
        c.check(c[name].dim() == rank, f"The {name} should be {rank}D", None)
    c.check(len(ids) == len(c["x"]), "The input_ids first dim should be same as x first dim", None)
    c.check(table.shape[1] == c["k"], "The tid2eid second dim should be same as k", None)


@constraints("npu_moe_gating_top_k", kernel="aclnnMoeGatingTopK", source=_source("MoeGatingTopKK", "moe_gating_top_k"))
def gating_top_k(c: Contract) -> None:
    """up to 2048 experts in equal groups, of which those kept hold at least k"""
    x, bias, k, groups, kept = c["x"], c["bias"], c["k"], c["group_count"], c["k_group"]
    c.check(x.dim() == 2, "The x should be 2D", None)
    _check_float(c, None, "、")
    experts = x.shape[1]
    if bias is not None:
        c.check(bias.dtype == x.dtype, "The dtype of x and bias should be same", None)
        c.check(bias.dim() == 1, "The bias should be 1D", None)
        c.check(len(bias) == experts, "The bias first dim should be same as x second dim", None)
    _check_hash(c)
    _one_of(c, "group_select_mode", 0, 1)
    _one_of(c, "renorm", 0, 1)
    _one_of(c, "norm_type", 0, 1, 2)
    c.require(experts <= 2048, f"The number of experts should be at most 2048, but is {experts}.", tiling=True)
    c.require(1 <= kept <= groups, f"k_group should be from 1 to group_count, {groups}, but is {kept}.", tiling=True)
    size, rest = divmod(experts, max(groups, 1))
    detail = f"{experts} experts cannot form {groups} equal groups of more than {c['group_select_mode']}."
    c.require(not rest and size > c["group_select_mode"], detail, tiling=True)
    c.require(1 <= k <= size * kept, f"k should be from 1 to {size * kept}, but is {k}.", tiling=True)
    c.doubt(kept == groups or size == 1 or -(-size // 32) * 32 * groups <= 2048, "its padded groups exceed 2048.")


@constraints(
    "npu_moe_gating_top_k_softmax",
    "npu_moe_gating_top_k_softmax_v2",
    kernel="aclnnMoeGatingTopKSoftmax",
    source=_source("MoeGatingTopKSoftmax", "moe_gating_top_k_softmax"),
)
def gating_top_k_softmax(c: Contract) -> None:
    """two or three dimensions, and k of at most 1024"""
    x, finished, k = c["x"], c["finished"], c["k"]
    second = "renorm" in c.call.arguments  # the second version words the same checks differently
    its = "'s shape" * second
    c.kernel += "V2" * second
    c.check(x.dim() in (2, 3), f"The x{its} should be 2D or 3D")
    _check_float(c, ErrorCode.PARAM, ", ")
    c.check(0 <= k <= x.shape[-1], f"The k{its} should be in [0, {x.shape[-1]}]")
    if finished is not None:
        text = f"bool tensor expected but got a tensor with dtype: {scalar_type(finished.dtype)}"
        c.check(finished.dtype == torch.bool, text)
        rank, rows = "x dims shoud be largs finished dims than 1.", "Input rows shoud be same."
        if second:
            rank, rows = "x.dim() should be 1 more than finished.dim().", "Input rows should be same as finished rows."
        c.check(finished.dim() == x.dim() - 1, rank)
        c.check(finished.shape == x.shape[:-1], rows)
    if second:
        c.check(c["renorm"] in (None, 0, 1), f"renorm must be 0 or 1, but got: {c['renorm']}")
    c.require(k <= 1024 or not x.numel(), f"k should be at most 1024, but is {k}.", tiling=True)


def _check_int4(c: Contract) -> None:
    x, scale, name = c["x"], c["scale"], "INT4 dynamic quantization"
    c.check(c["drop_pad_mode"] == 0, f"{name} only supports drop_pad_mode=0.")
    c.check(x.dtype in _FLOATS[1:], f"{name} only supports float32 or bfloat16 x.", ErrorCode.TYPE)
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
    mode, scale, (tokens, width) = c["quant_mode"], c["scale"], c["x"].shape
    _one_of(c, "quant_mode", *map(int, c.fact("quant_modes", "-1,0,1").split(",")))
    c.emulated(scale is None or mode in (-1, 0, 1, 7, 13), f"`scale` with `quant_mode={mode}`")
    c.emulated(c["offset"] is None or mode in (-1, 0, 1), f"`offset` with `quant_mode={mode}`")
    if mode == 0:
        c.require(scale is not None and c["offset"] is not None, "Static quant needs scale and offset.", tiling=True)
        shape(c, "scale", [1], tiling=True)
        shape(c, "offset", [1], tiling=True)
    elif mode == 1 and scale is not None:
        shape(c, "scale", [1 if len(scale) == 1 else active, width], tiling=True)
    elif mode == -1 and scale is not None:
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
    c.check(mode != 1 or c["x_dtype"] != NPU_INT4, text)
    if mode == 13:
        _check_int4(c)
    active = span[1] - span[0]
    c.check(active >= 0, f"Trying to create tensor with negative dimension {active}: [{active}]", None)
    if not len(x):
        return
    shape(c, "expert_idx", [len(x), c["expert_idx"].shape[1]], tiling=True)
    _one_of(c, "drop_pad_mode", 0, 1)
    _one_of(c, "row_idx_type", 0, 1)
    _one_of(c, "expert_tokens_num_type", 0, 1, 2)
    most = 5120 if c["expert_tokens_num_type"] == 2 else 10240
    c.require(experts <= most, f"expert_num should be at most {most}, but is {experts}.", tiling=True)
    c.require(span[0] >= 0 and (span[1] <= experts or experts < 0), f"{span} is outside the experts.", tiling=True)
    if c["drop_pad_mode"]:
        detail = f"expert_capacity should be from 1 to {len(x)}, but is {c['expert_capacity']}."
        c.require(0 < c["expert_capacity"] <= len(x), detail, tiling=True)
        c.doubt(active == experts, "with drop_pad_mode=1 every expert should be active.")
    elif c.fact("limits_rows") == "no":
        c.doubt(c["active_num"] in (-1, 0, c["expert_idx"].numel()), "active_num cannot limit the rows.")
    _check_quantization(c, active)
