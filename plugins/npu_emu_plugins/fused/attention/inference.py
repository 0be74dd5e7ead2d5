"""`npu_fused_infer_attention_score`, its second version, and the prompt and incremental operators."""

from __future__ import annotations

import torch

from npu_emu.api import Contract, Sparse, cann_name, constraints
from npu_emu_plugins.fused.attention._infer_forms import check_forms
from npu_emu_plugins.fused.attention._infer_shapes import Inference, check_shapes

_SOURCES = {
    "wrapper": "Ascend/op-plugin: op_plugin/ops/opapi/{FusedInferAttentionScore,FlashAttention}*",
    "source": "hicann/ops-transformer: attention/{fused_infer,prompt_flash,incre_flash}_attention*; their pages",
}
_SCORES = "npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2"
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


def _product_scales(c: Contract) -> None:
    """With an int8 query both products are of int8, with a scale after the first, and before and after the second."""
    query, scales = c["query"], [c.first(*spellings) for spellings in _PRODUCT_SCALES]
    given = [each for each in scales if each is not None]
    if query.element_size() > 1:
        text = "deqScale1, quantScale1 and deqScale2 must be null unless query is int8."
        what = "quant_scale1 or a dequantisation scale of the products, without an int8 query,"
        c.tiling("product_scales.need_int8", not given, text)
        c.emulated("product_scales.need_int8", not given, what)
        return
    plain = query.dtype == torch.int8 and c.takes("quant_scale1") and c.first("query_rope") is None
    c.emulated("query.form", plain, f"a query of {query.dtype} in this form")
    c.tiling(
        "product_scales.required",
        len(given) == len(scales),
        "When query is int8, deqScale1, quantScale1 and deqScale2 are required.",
    )
    c.tiling(
        "product_scales.size",
        all(each.numel() == 1 for each in given),
        "deqScale1, quantScale1 and deqScale2 are per tensor.",
    )
    c.tiling("key.int8", c["key"].dtype == query.dtype, "When query is int8, key and value must be int8.")


def _key_dtypes(c: Contract) -> None:
    query, key, value = c["query"], c["key"], c["value"]
    c.tiling(
        "value.same_dtype",
        key.dtype == value.dtype or not c.kept("key.dtype"),
        "key and value must have the same dtype.",
    )
    key_scale = c.first("key_antiquant_scale", "dequant_scale_key")
    value_scale = c.first("value_antiquant_scale", "dequant_scale_value")
    c.tiling(
        "key_scale.with_value_scale",
        (key_scale is None) == (value_scale is None),
        "the scales of key and value must be given together.",
    )
    scaled = key_scale is not None or c.first("antiquant_scale") is not None
    _product_scales(c)
    if query.element_size() == 1:
        c.emulated("key_scale.with_int8", not scaled, "an antiquant scale with an int8 query")
    elif key.dtype in _FLOATS:
        detail = f"query dtype {cann_name(query.dtype)} and key dtype {cann_name(key.dtype)} must be the same."
        c.tiling("key.same_dtype", key.dtype == query.dtype or not c.kept("*.dtype", "value.same_dtype"), detail)
        text = "antiquant scales are only for quantised keys and values."
        if c.has("feature_checkers"):
            c.tiling("key_scale.unused", not scaled, text, fact="feature_checkers")
        else:
            c.doubt("key_scale.unused", not scaled, text)
    elif c.kept("key.dtype", "value.same_dtype", "key_scale.*"):
        c.tiling(
            "key_scale.required", scaled, f"key and value of {cann_name(key.dtype) or key.dtype} need antiquant scales."
        )
    for name in "key", "value":
        mode = c.first(f"{name}_antiquant_mode", f"{name}_quant_mode") or 0
        if scaled and mode not in _QUANTISATION_MODES:
            what = f"the quantisation mode {mode}"
            c.tiling(f"{name}.quantisation_mode", key_scale is None, f"{what} does not exist.")
            c.emulated(f"{name}.quantisation_mode", False, what)


def _contract(c: Contract, mode: int) -> None:
    c.kernel = c.fact("kernel", c.kernel)
    for name in (*_FOR_QUANTISED_QUERIES, *_RESERVED):
        c.emulated(f"{name}.given", c.first(name) is None, name)
    c.listed_dtypes()
    _key_dtypes(c)
    if check_shapes(c, mode):
        check_forms(c, Inference(c))


@constraints(*_SCORES, *(f"{op}.out" for op in _SCORES), kernel="aclnnFusedInferAttentionScoreV3", **_SOURCES)
def fused_infer_attention_score(c: Contract) -> None:
    """layouts, heads, sequence lengths, pages, rope parts, and the mask that each sparse mode takes"""
    if c.takes("out"):
        c.unpack("out", "attention_out", "softmax_lse")
    _contract(c, c["sparse_mode"])


def _older_operator(c: Contract, layouts: tuple[str, ...], mode: int) -> None:
    """Here CANN tests the layout and the ranks, not op-plugin."""
    layout = c["input_layout"]
    rank = len(layout.partition("_")[0])
    c.check("input_layout.empty", layout, "input_layout is empty")
    c.emulated("input_layout.sh", layout != "SH", "the layout SH")
    c.tiling("input_layout.value", layout in (*layouts, ""), f"the layout {layout} is not one of {', '.join(layouts)}.")
    c.tiling("num_heads.positive", c["num_heads"] > 0, "num head is zero", quoted=True)
    if c.kept("input_layout.*"):
        c.tiling("query.rank", c["query"].dim() == rank, f"Layout is {layout}, queryDims must be {rank}!", quoted=True)
    if c.kept("input_layout.*", "query.rank"):
        ranks = (rank,) if c.first("block_table") is None else _PAGED_RANKS
        c.tiling(
            "value.rank", c["value"].dim() in ranks, f"value has the wrong number of dims for the layout {layout}."
        )
    _contract(c, mode)
    if layout != "TND" and c.kept("*rank", "key.*size", "key.heads", "key.batch", "value.shape"):
        c.tiling("value.same_shape", c["key"].shape == c["value"].shape, "key and value must have the same shape.")


@constraints("npu_prompt_flash_attention", kernel="aclnnPromptFlashAttentionV3", **_SOURCES)
def prompt_flash_attention(c: Contract) -> None:
    """layouts, heads, sequence lengths, and the mask that each sparse mode takes"""
    mode = c["sparse_mode"]
    layouts = "BSH", "BSND", "BNSD", "BNSD_BSND", "NSD", "TND"
    _older_operator(c, layouts, mode - _PRECISE if Sparse.DEFAULT <= mode - _PRECISE <= Sparse.BAND else mode)


@constraints("npu_incre_flash_attention", kernel="aclnnIncreFlashAttentionV4", **_SOURCES)
def incre_flash_attention(c: Contract) -> None:
    """one query token in each sequence; layouts, heads, sequence lengths and pages"""
    layouts = "BSH", "BSND", "BNSD"
    _older_operator(c, layouts, Sparse.DEFAULT.value if c["atten_mask"] is None else Sparse.ALL.value)
