"""`npu_fused_infer_attention_score`, its second version, and the prompt and incremental operators."""

from __future__ import annotations

import torch

from npu_emu.api import ErrorCode
from npu_emu_plugins._dtypes import cann_name

from ._attention import COMPRESSED, Sizes, differences, planned, sizes
from ._contract import Contract, constraints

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
_HALF = torch.float16, torch.bfloat16
_TREE, _PRECISE = 9, 10


class _Call:
    """The sizes of a call whose tensors have the ranks of their layouts."""

    def __init__(self, c: Contract) -> None:
        self.layout, self.table = c["input_layout"].partition("_")[0], c.first("block_table")
        self.packed, self.rope = "T" in self.layout, c.first("query_rope") is not None
        self.heads = c.first("num_heads", "num_query_heads")
        self.kv_heads = c["num_key_value_heads"] or self.heads
        self.query = sizes(c["query"], self.layout, self.heads)
        self.key, self.value = self.stored(c["key"]), self.stored(c["value"])
        self.decodes = self.query.tokens == 1 and not self.packed
        self.query_lengths = list(c.first("actual_seq_lengths", "actual_seq_qlen") or ())
        self.key_lengths = list(c.first("actual_seq_lengths_kv", "actual_seq_kvlen", "actual_seq_lengths") or ())
        self.sequences = len(self.query_lengths) if self.packed else self.query.batches
        self.capacity = self.key.tokens * (1 if self.table is None else self.table.shape[-1])

    def stored(self, x: torch.Tensor) -> Sizes:
        if self.table is None:
            return sizes(x, self.layout, self.kv_heads)
        if x.dim() == 5:
            return Sizes(x.shape[0], x.shape[1], x.shape[3], x.shape[2] * x.shape[4])
        return sizes(x, "BSH" if x.dim() == 3 else "BNSD", self.kv_heads)

    def longest(self) -> tuple[int, int]:
        """The most queries and keys that a mask or a bias has to cover."""
        rows = max(differences(self.query_lengths), default=0) if self.packed else self.query.tokens
        lengths = differences(self.key_lengths) if self.packed and self.table is None else self.key_lengths
        return rows, max(lengths, default=self.capacity)


def _host_checks(c: Contract) -> None:
    heads, layout, query, value = c.first("num_heads", "num_query_heads"), c["input_layout"], c["query"], c["value"]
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
        c.check(value.dim() in (3, 4, 5), detail, code)


def _product_scales(c: Contract) -> bool:
    """Whether both products are of int8, with a scale after the first, before the second and after the second."""
    query, scales = c["query"], [c.first(*spellings) for spellings in _PRODUCT_SCALES]
    given = [each for each in scales if each is not None]
    if query.element_size() > 1:
        planned(c, not given, "deqScale1, quantScale1 and deqScale2 must be null unless query is int8.")
        c.emulated(not given, "quant_scale1 or a dequantisation scale of the products, without an int8 query,")
        return False
    plain = query.dtype == torch.int8 and "quant_scale1" in c.call.arguments and c.first("query_rope") is None
    c.emulated(plain, f"a query of {query.dtype} in this form")
    planned(c, len(given) == len(scales), "When query is int8, deqScale1, quantScale1 and deqScale2 are required.")
    planned(c, all(each.numel() == 1 for each in given), "deqScale1, quantScale1 and deqScale2 are per tensor.")
    planned(c, c["key"].dtype == query.dtype, "When query is int8, key and value must be int8.")
    return True


def _dtypes(c: Contract) -> None:
    query, key, value = c["query"], c["key"], c["value"]
    for name in (*_FOR_QUANTISED_QUERIES, *_RESERVED):
        c.emulated(c.first(name) is None, name)
    c.listed_dtypes()
    planned(c, key.dtype == value.dtype, "key and value must have the same dtype.")
    scales = [c.first(f"{name}_antiquant_scale", f"dequant_scale_{name}") for name in ("key", "value")]
    planned(c, (scales[0] is None) == (scales[1] is None), "the scales of key and value must be given together.")
    scaled = scales[0] is not None or c.first("antiquant_scale") is not None
    if _product_scales(c):
        c.emulated(not scaled, "an antiquant scale with an int8 query")
    elif key.dtype in (*_HALF, torch.float32):
        detail = f"query dtype {cann_name(query.dtype)} and key dtype {cann_name(key.dtype)} must be the same."
        planned(c, key.dtype == query.dtype, detail)
        c.doubt(not scaled, "antiquant scales are documented only for quantised keys and values.")
    else:
        planned(c, scaled, f"key and value of {cann_name(key.dtype) or key.dtype} need antiquant scales.")
    for name in "key", "value":
        mode = c.first(f"{name}_antiquant_mode", f"{name}_quant_mode") or 0
        c.emulated(not scaled or 0 <= mode <= 6, f"the quantisation mode {mode}")
    scale, offset = (c.first(f"quant_{name}2", f"quant_{name}_out") for name in ("scale", "offset"))
    if offset is not None:
        same = scale is not None and (scale.shape, scale.dtype) == (offset.shape, offset.dtype)
        planned(c, same, "the output's quantisation offset needs a scale of the same shape and dtype.")


def _heads(c: Contract, call: _Call) -> None:
    q, k, v, heads, kv_heads = call.query, call.key, call.value, call.heads, call.kv_heads
    planned(c, kv_heads > 0, f"numHeads({heads}) or numKeyValueHeads({kv_heads}) is negative!")
    planned(c, heads % kv_heads == 0, f"numHeads({heads}) must be divisible by numKeyValueHeads({kv_heads})!")
    planned(c, q.heads == heads, f"numHeads({q.heads}) in query shape must be equal to numHeads({heads}) in attr!")
    detail = f"numHeads({k.heads}) in key shape do not match numKeyValueHeads({kv_heads}) in attr!"
    planned(c, k.heads == kv_heads, detail)
    planned(c, k[:3] == v[:3], f"the shapes of key {list(c['key'].shape)} and value {list(c['value'].shape)} differ.")
    planned(c, call.table is not None or q.batches == k.batches, "query, key and value must have the same batch size.")
    if "H" in call.layout:
        planned(c, c["query"].shape[2] % heads == 0, f"the query's H must be a multiple of numHeads({heads}).")
    packing = {torch.int32: (8,), torch.uint8: (1, 2), torch.float4_e2m1fn_x2: (2,)}.get(c["key"].dtype, (1,))
    detail = f"the head dim of query({q.size}) and of key({k.size}) must be equal."
    planned(c, q.size in (k.size * each for each in packing), detail)
    if limit := c.fact("largest_head_size"):
        detail = f"D should be less than or equal to {limit} of Q/KV shape! but now D = {q.size}."
        planned(c, q.size <= int(limit), detail)
    if (step := c.fact("head_size_step")) and q.tokens > 1 and not call.packed:
        planned(c, q.size % int(step) == 0, f"D should be {step} elements aligned when with FP16/BF16 dtype!")
    if (listed := c.fact("packed_head_sizes")) and call.packed:
        c.doubt(str(q.size) in listed.split(","), f"the head sizes documented for {call.layout} are {listed}.")
    if (limit := c.fact("largest_group")) and not call.rope:
        c.doubt(heads <= int(limit) * kv_heads, f"numHeads / numKeyValueHeads cannot be larger than {limit}")


def _rope(c: Contract, call: _Call) -> None:
    query, key = c.first("query_rope"), c.first("key_rope")
    if (
        not planned(c, (query is None) == (key is None), "query_rope and key_rope must be given together.")
        or key is None
    ):
        return
    if not planned(
        c, (query.dim(), key.dim()) == (c["query"].dim(), c["key"].dim()), "a rope part has the wrong rank."
    ):
        return
    q, k = sizes(query, call.layout, call.heads), call.stored(key)
    fits = q[:3] == call.query[:3] and k[:3] == call.key[:3] and q.size == k.size
    planned(c, fits, "query_rope and key_rope must match query and key in every axis but D, and each other in D.")
    planned(c, query.dtype == c["query"].dtype, "query_rope must have the dtype of query.")
    if listed := c.fact("rope_head_sizes"):
        detail = f"with rope parts, the head sizes must be one of {listed}, but are {call.query.size}+{q.size}."
        planned(c, f"{call.query.size}+{q.size}" in listed.split(","), detail)


def _each_length(c: Contract, lengths: list[int], owner: str, count: int, most: int) -> None:
    planned(
        c,
        len(lengths) <= 1 or len(lengths) >= count,
        f"Dim({len(lengths)}) of the {owner}'s actual sequence lengths must equal to 1 "
        f"or greater than or equal to batch size({count})!",
    )
    for index, each in enumerate(lengths[:count]):
        if not 0 <= each <= most:
            planned(c, False, f"The {owner}'s actual sequence lengths[{index}]({each}) must be in range[0, {most}]!")


def _lengths(c: Contract, call: _Call) -> None:
    rows, columns, when = call.query_lengths, call.key_lengths, f"When layout is {c['input_layout']}"
    if not call.packed and not call.decodes:
        _each_length(c, rows, "query", call.sequences, call.query.tokens)
    if not call.packed or call.table is not None:
        _each_length(c, columns, "key/value", call.sequences, call.capacity)
    if not call.packed:
        return
    for name, lengths in ("Q", rows), ("KV", columns):
        if not planned(
            c, lengths, f"{when}, actualSequenceLength{name} is required, but the number of element in it is 0!"
        ):
            return
    planned(c, min(differences(rows)) >= 0, f"{when}, the query's actual sequence lengths must be not decreasing")
    detail = (
        f"{when}, queryT({call.query.tokens}) must be equal to the last element of actualSequenceLengthQ({rows[-1]})"
    )
    planned(c, rows[-1] == call.query.tokens, detail)
    if call.table is None:
        planned(
            c,
            len(rows) == len(columns),
            f"{when}, the length of actualSequenceLengthQ({len(rows)}) and "
            f"actualSequenceLengthKV({len(columns)}) must be equal.",
        )
        detail = f"{when}, the key/value's actual sequence lengths must be not decreasing"
        planned(c, min(differences(columns)) >= 0, detail)
        detail = (
            f"{when} and PA not enabled, keyT({call.key.tokens}) and valueT({call.value.tokens}) "
            f"must be equal to the last element of actualSeqenceLengthKV({columns[-1]})"
        )
        planned(c, columns[-1] <= call.key.tokens, detail)
        c.doubt(columns[-1] >= call.key.tokens, detail)


def _pages(c: Contract, call: _Call) -> None:
    table, block = call.table, c["block_size"]
    planned(c, table.dtype == torch.int32, "blockTable only support int32 when PA enable")
    detail = f"block table shape should be [{call.sequences}, >=1], now is {list(table.shape)} when PA enable"
    planned(c, len(table) >= call.sequences, detail)
    planned(c, call.key_lengths, "the key/value's actual sequence lengths are required when PA enable")
    planned(c, block, "When Page Attention is enabled, input attribute blocksize can not be 0.")
    detail = f"the blocks of key {list(c['key'].shape)} must hold blocksize({block}) tokens when PA enable"
    planned(c, block == call.key.tokens, detail)
    if limit := c.fact("largest_block"):
        step = 32 // c["key"].element_size()
        detail = f"block size({block}) should be a multiple of {step}, and can't greater than {limit} when PA enable"
        planned(c, block % step == 0 and block <= int(limit), detail)
    padded = any(c.first(name) is not None for name in ("query_padding_size", "kv_padding_size"))
    planned(c, not padded, "when page attention is used, left padding is not supported!")
    planned(c, c.first("key_shared_prefix") is None, "when page attention is used, a prefix is not supported!")


def _covers(c: Contract, call: _Call, name: str, table: torch.Tensor) -> None:
    rows, columns = call.longest()
    if (prefix := c.first("key_shared_prefix")) is not None:
        columns += (c["actual_shared_prefix_len"] or [call.stored(prefix).tokens])[0]
    shape = (1, 1, *table.shape)
    batches = len(table) if table.dim() > (0 if call.decodes else 2) else 1
    planned(
        c,
        2 <= table.dim() <= 4 and batches in (1, call.sequences) and shape[-2] >= rows and shape[-1] >= columns,
        f"{name} batch({batches}) must be 1 or {call.sequences}, {name} Q_S({shape[-2]}) must be larger than "
        f"sQ({rows}), {name} KV_S({shape[-1]}) must be larger than sK({columns}), please check",
    )


def _mask(c: Contract, call: _Call, mode: int) -> None:
    mask, windowed = c["atten_mask"], call.rope or not call.decodes
    known = 0 <= mode <= 4 or (mode == _TREE and "num_query_heads" in c.call.arguments)
    planned(c, known or not windowed, f"sparse_mode = {mode} is out of range.")
    compressed = (
        f"attenMask shape must be (2048, 2048) or (1, 2048, 2048) or (1, 1, 2048, 2048) when sparse mode = {mode}"
    )
    if mask is None or not mask.numel():
        if mode and call.query.tokens > 1:
            planned(c, False, compressed if mode in (2, 3, 4) else f"attenMask is required when sparse mode = {mode}")
        return
    detail = f"invalid maskType dtype[{cann_name(mask.dtype)}], maskType should be bool, int8 or uint8"
    planned(c, mask.element_size() == 1, detail)
    is_compressed = mask.shape[-2:] == COMPRESSED and mask.numel() == COMPRESSED[0] * COMPRESSED[1]
    if mode == _TREE:
        squares = sum(each * each for each in differences(call.query_lengths))
        shape = (squares,) if call.packed else (call.sequences, call.query.tokens, call.query.tokens)
        planned(c, mask.shape == shape, f"attenMask shape must be {list(shape)} when sparse mode = {mode}")
    elif mode in (2, 3, 4) and (windowed or is_compressed):
        planned(c, is_compressed, compressed)
    else:
        _covers(c, call, "attenMask", mask)
        c.doubt(not call.packed, "When Layout is TND, sparseMode = 0 not support attentionMask.")
    if mode in (0, 4) and windowed:
        planned(c, c["pre_tokens"] + c["next_tokens"] >= 0, "nexttoken line should be higher than pretoken line.")


def _prefix(c: Contract, call: _Call) -> None:
    key, value = c.first("key_shared_prefix"), c.first("value_shared_prefix")
    planned(c, (key is None) == (value is None), "key_shared_prefix and value_shared_prefix must be given together.")
    if key is None or value is None:
        return
    planned(c, key.dim() == value.dim() == c["key"].dim(), "a shared prefix must have the number of dims of key.")
    tokens = call.stored(key).tokens
    fits = [call.stored(key), call.stored(value)] == [
        each._replace(batches=1, tokens=tokens) for each in (call.key, call.value)
    ]
    planned(c, fits, "the shared prefixes must have a batch of 1, one length, and the heads of key and value.")


def _extras(c: Contract, call: _Call) -> None:
    if (pse := c["pse_shift"]) is not None:
        dtype = torch.float16 if c["query"].dtype == torch.int8 else c["query"].dtype
        fits = pse.dim() == 4 and pse.shape[1] == call.heads and pse.dtype == dtype
        planned(c, fits, f"pse_shift must have the dtype {cann_name(dtype)} and the shape [B or 1, Q_N, Q_S, KV_S].")
        _covers(c, call, "pseShift", pse)
    if (sink := c.first("learnable_sink")) is not None:
        planned(c, sink.shape == (call.heads,), f"the shape of learnable_sink must be [{call.heads}].")
        c.doubt(call.packed, "Only layout TND/NTD_TND and valueD = 128/64 supported learnable_sink")
    for name, owner, lengths in ("query", "Query", call.query_lengths), ("kv", "KV", call.key_lengths):
        if (padding := c.first(f"{name}_padding_size")) is not None:
            planned(c, padding.numel() == 1, f"{owner} PaddingSize input is invalid!")
            planned(c, not call.packed, "when layout is TND, left padding is not supported!")
            c.doubt(lengths, f"if {owner} has leftpadding, its actual sequence lengths are required!")


def _contract(c: Contract, mode: int) -> None:
    c.kernel = c.fact("kernel", c.kernel)
    _dtypes(c)
    if not planned(c, c["key"].dim() == c["value"].dim(), "key and value must have the same number of dims."):
        return
    if not (c["query"].numel() and c["key"].numel()):
        return
    if (table := c.first("block_table")) is not None:
        planned(c, table.dim() == 2, "the dim of block table must be 2 when PA enable")
    call = _Call(c)
    _heads(c, call)
    if call.table is not None:
        _pages(c, call)
    _lengths(c, call)
    _rope(c, call)
    _prefix(c, call)
    _mask(c, call, mode)
    _extras(c, call)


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


def _older_operator(c: Contract, layouts: tuple[str, ...], mode: int) -> None:
    layout = c["input_layout"]
    c.check(layout, "input_layout is empty")
    c.emulated(layout != "SH", "the layout SH")
    rank = len(layout.partition("_")[0])
    if (
        planned(c, layout in layouts, f"the layout {layout} is not one of {', '.join(layouts)}.")
        and planned(c, c["num_heads"] > 0, "num head is zero")
        and planned(c, c["query"].dim() == rank, f"Layout is {layout}, queryDims must be {rank}!")
        and planned(
            c,
            c["value"].dim() in ((rank,) if c.first("block_table") is None else (3, 4, 5)),
            f"value has the wrong number of dims for the layout {layout}.",
        )
    ):
        _contract(c, mode)
        same = layout == "TND" or c["key"].shape == c["value"].shape
        planned(c, same, "key and value must have the same shape.")


@constraints("npu_prompt_flash_attention", kernel="aclnnPromptFlashAttentionV3", source=_SOURCE)
def prompt_flash_attention(c: Contract) -> None:
    """layouts, heads, sequence lengths, and the mask that each sparse mode takes"""
    mode = c["sparse_mode"]
    layouts = "BSH", "BSND", "BNSD", "BNSD_BSND", "NSD", "TND"
    _older_operator(c, layouts, mode - _PRECISE if _PRECISE <= mode <= _PRECISE + 4 else mode)


@constraints("npu_incre_flash_attention", kernel="aclnnIncreFlashAttentionV4", source=_SOURCE)
def incre_flash_attention(c: Contract) -> None:
    """one query token in each sequence; layouts, heads, sequence lengths and pages"""
    if (layout := c["input_layout"]) in (layouts := ("BSH", "BSND", "BNSD")) and c["query"].dim() == len(layout):
        tokens = c["query"].shape[layout.index("S")]
        planned(c, tokens <= 1, f"the S of query must be 1, but is {tokens}.")
    _older_operator(c, layouts, 1 if c["atten_mask"] is not None else 0)
