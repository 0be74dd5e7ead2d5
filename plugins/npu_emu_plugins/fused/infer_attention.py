"""`npu_fused_infer_attention_score`, its second version, and the prompt and incremental operators."""

from __future__ import annotations

import torch

from npu_emu.api import ErrorCode
from npu_emu_plugins._dtypes import cann_name

from ._attention import Sparse
from ._contract import Contract, constraints
from ._infer_shapes import check_shapes

_SOURCE = (
    "Ascend/op-plugin: op_plugin/ops/opapi/FusedInferAttentionScoreKernelNpuOpApi.cpp and the operators' pages; "
    "hicann/ops-transformer: the tilings of fused_infer_attention_score, prompt_ and incre_flash_attention"
)
_SCORES = "npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2"
_LAYOUTS = {
    *("BSH", "BSND", "BNSD", "TND", "NTD", "NSD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "NTD_TND"),
    *("BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD"),
}
_FOR_QUANTISED_QUERIES = "dequant_scale_query", "quant_scale_p", "query_dtype", "dequant_scale_query_dtype"
_PRODUCT_SCALES = ("dequant_scale1", "deq_scale1"), ("quant_scale1",), ("dequant_scale2", "deq_scale2")
_RESERVED = (
    *("padding_mask", "key_rope_antiquant_scale", "dequant_scale_key_rope", "dequant_scale_key_rope_dtype"),
    *("query_rope_dtype", "key_rope_dtype", "key_shared_prefix_dtype", "value_shared_prefix_dtype"),
)
_FLOATS = torch.float16, torch.bfloat16, torch.float32
_PAGED_RANKS = 3, 4, 5
_QUANTISATION_MODES = range(7)
_PRECISE = 10  # added to the prompt operator's sparse_mode, it asks for high precision


def _host_checks(c: Contract) -> None:
    heads = c.first("num_heads", "num_query_heads")
    layout, query, value = c["input_layout"], c["query"], c["value"]
    code = ErrorCode.VALUE
    c.check(heads > 0, f"num_heads should be greater than 0, but the actual value is{heads}", code)
    c.check(
        layout in _LAYOUTS,
        "layout only support BSH, BSND, TND, NTD, BNSD_BSND, BSH_BNSD, BSND_BNSD, NTD_TND, "
        "BSH_NBSD, BSND_NBSD, BNSD_NBSD, TND_NTD, but got BSH",  # upstream prints its default, not the argument
        code,
    )
    c.check(query.dim() == len(layout.partition("_")[0]), "query's dim should be consistent with that of Layout", code)
    if c["block_table"] is None:
        detail = "when Page Attention not enabled, value'dim should equal to query's dim!"
        c.check(value.dim() == query.dim(), detail, code)
    else:
        detail = f"when Page Attention enabled, value's dim should be 3/4/5, but got {value.dim()}"
        c.check(value.dim() in _PAGED_RANKS, detail, code)


def _product_scales(c: Contract) -> None:
    """With an int8 query both products are of int8, with a scale after the first, and before and after the second."""
    query, scales = c["query"], [c.first(*spellings) for spellings in _PRODUCT_SCALES]
    given = [each for each in scales if each is not None]
    if query.element_size() > 1:
        c.tiling(not given, "deqScale1, quantScale1 and deqScale2 must be null unless query is int8.")
        c.emulated(not given, "quant_scale1 or a dequantisation scale of the products, without an int8 query,")
        return
    plain = query.dtype == torch.int8 and "quant_scale1" in c.call.arguments and c.first("query_rope") is None
    c.emulated(plain, f"a query of {query.dtype} in this form")
    c.tiling(len(given) == len(scales), "When query is int8, deqScale1, quantScale1 and deqScale2 are required.")
    c.tiling(all(each.numel() == 1 for each in given), "deqScale1, quantScale1 and deqScale2 are per tensor.")
    c.tiling(c["key"].dtype == query.dtype, "When query is int8, key and value must be int8.")


def _key_dtypes(c: Contract) -> None:
    query, key, value = c["query"], c["key"], c["value"]
    c.tiling(key.dtype == value.dtype, "key and value must have the same dtype.")
    key_scale = c.first("key_antiquant_scale", "dequant_scale_key")
    value_scale = c.first("value_antiquant_scale", "dequant_scale_value")
    c.tiling((key_scale is None) == (value_scale is None), "the scales of key and value must be given together.")
    scaled = key_scale is not None or c.first("antiquant_scale") is not None
    _product_scales(c)
    if query.element_size() == 1:
        c.emulated(not scaled, "an antiquant scale with an int8 query")
    elif key.dtype in _FLOATS:
        detail = f"query dtype {cann_name(query.dtype)} and key dtype {cann_name(key.dtype)} must be the same."
        c.tiling(key.dtype == query.dtype, detail)
        c.doubt(not scaled, "antiquant scales are documented only for quantised keys and values.")
    else:
        c.tiling(scaled, f"key and value of {cann_name(key.dtype) or key.dtype} need antiquant scales.")
    for name in "key", "value":
        mode = c.first(f"{name}_antiquant_mode", f"{name}_quant_mode") or 0
        c.emulated(not scaled or mode in _QUANTISATION_MODES, f"the quantisation mode {mode}")


def _output_scales(c: Contract) -> None:
    scale, offset = c.first("quant_scale2", "quant_scale_out"), c.first("quant_offset2", "quant_offset_out")
    if offset is not None:
        same = scale is not None and (scale.shape, scale.dtype) == (offset.shape, offset.dtype)
        c.tiling(same, "the output's quantisation offset needs a scale of the same shape and dtype.")


def _contract(c: Contract, mode: int) -> None:
    c.kernel = c.fact("kernel", c.kernel)
    for name in (*_FOR_QUANTISED_QUERIES, *_RESERVED):
        c.emulated(c.first(name) is None, name)
    c.listed_dtypes()
    _key_dtypes(c)
    _output_scales(c)
    check_shapes(c, mode)


@constraints(*_SCORES, *(f"{op}.out" for op in _SCORES), kernel="aclnnFusedInferAttentionScoreV3", source=_SOURCE)
def fused_infer_attention_score(c: Contract) -> None:
    """layouts, heads, sequence lengths, pages, rope parts, and the mask that each sparse mode takes"""
    _host_checks(c)
    if (out := c.first("out")) is not None:
        c.check(len(out) == 2, f"expected tuple of 2 elements but got {len(out)}")
    _contract(c, c["sparse_mode"])


@constraints(
    *(f"_{op}_{helper}" for op in _SCORES for helper in ("get_max_workspace", "infer_output")),
    kernel="aclnnFusedInferAttentionScoreV3",
    source=_SOURCE,
)
def score_helper(c: Contract) -> None:
    """a known layout, and tensors of its rank"""
    _host_checks(c)


def _older_ranks(c: Contract, layouts: tuple[str, ...]) -> bool:
    """Whether the layout and the ranks make sense. Here CANN tests them, not op-plugin."""
    layout = c["input_layout"]
    rank = len(layout.partition("_")[0])
    value_ranks = (rank,) if c.first("block_table") is None else _PAGED_RANKS
    return (
        c.tiling(layout in layouts, f"the layout {layout} is not one of {', '.join(layouts)}.")
        and c.tiling(c["num_heads"] > 0, "num head is zero")
        and c.tiling(c["query"].dim() == rank, f"Layout is {layout}, queryDims must be {rank}!")
        and c.tiling(c["value"].dim() in value_ranks, f"value has the wrong number of dims for the layout {layout}.")
    )


def _older_operator(c: Contract, layouts: tuple[str, ...], mode: int) -> None:
    layout = c["input_layout"]
    c.check(layout, "input_layout is empty")
    c.emulated(layout != "SH", "the layout SH")
    if _older_ranks(c, layouts):
        _contract(c, mode)
        c.tiling(layout == "TND" or c["key"].shape == c["value"].shape, "key and value must have the same shape.")


@constraints("npu_prompt_flash_attention", kernel="aclnnPromptFlashAttentionV3", source=_SOURCE)
def prompt_flash_attention(c: Contract) -> None:
    """layouts, heads, sequence lengths, and the mask that each sparse mode takes"""
    mode = c["sparse_mode"]
    layouts = "BSH", "BSND", "BNSD", "BNSD_BSND", "NSD", "TND"
    _older_operator(c, layouts, mode - _PRECISE if Sparse.DEFAULT <= mode - _PRECISE <= Sparse.BAND else mode)


@constraints("npu_incre_flash_attention", kernel="aclnnIncreFlashAttentionV4", source=_SOURCE)
def incre_flash_attention(c: Contract) -> None:
    """one query token in each sequence; layouts, heads, sequence lengths and pages"""
    layout, layouts = c["input_layout"], ("BSH", "BSND", "BNSD")
    if layout in layouts and c["query"].dim() == len(layout):
        tokens = c["query"].shape[layout.index("S")]
        c.tiling(tokens <= 1, f"the S of query must be 1, but is {tokens}.")
    _older_operator(c, layouts, Sparse.DEFAULT.value if c["atten_mask"] is None else Sparse.ALL.value)
