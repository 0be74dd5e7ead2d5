"""`npu_fusion_attention`, its later versions and their gradients."""

from __future__ import annotations

import torch

from npu_emu.api import ErrorCode
from npu_emu_plugins._dtypes import cann_name

from ._agreement import probability
from ._attention import COMPRESSED, Sizes, Sparse, differences, sizes
from ._contract import Contract, constraints

_SOURCE = (
    "Ascend/op-plugin: op_plugin/ops/opapi/FlashAttentionKernelNpuOpApi.cpp and the page of npu_fusion_attention; "
    "hicann/ops-transformer: attention/flash_attention_score/op_host"
)
_LAYOUTS = "BSH", "SBH", "BNSD", "BSND", "TND"
_VERSIONS = "", "_v2", "_v3"
_ON_HOST = {"actual_seq_qlen", "actual_seq_kvlen", "seed", "offset"}
_ALIBI_ROWS = 1024  # a longer sequence's ALiBi bias is given by this many last rows
_COMPRESSED_PREFIX = 3072, 2048
_EXPLICIT = Sparse.DEFAULT, Sparse.ALL, Sparse.PREFIX  # the modes whose mask has an entry for each score
_SLOPES = 2, 3  # the values of `pse_type` for which `pse` holds only ALiBi's slopes
_STATISTIC_COPIES = 8

_Lengths = list[tuple[int, int]]
"""The number of queries and of keys in each sequence."""


def _ends(c: Contract, name: str) -> list[int]:
    return c[name].tolist() if isinstance(c[name], torch.Tensor) else list(c[name] or ())


def _host_checks(c: Contract, *tensors: str) -> None:
    heads, layout, mode, keep = c["head_num"], c["input_layout"], c["sparse_mode"], c["keep_prob"]
    c.check(heads > 0, f"head_num must > 0, but got {heads}")
    for name in tensors:
        rank = c[name].dim()
        c.check(
            rank in (3, 4), f"The shapes of the input {name} should be 3 or 4 dimensional, but got {rank}-dimensional"
        )
    c.check(0 < keep <= 1, f"The keep_prob value must be in range of (0, 1], but got {keep:g}")
    c.check(layout, "input_layout is empty")
    c.check(c["softmax_layout"] in ("", "TND"), "only supported softmax_layout=TND")
    c.check(not c["softmax_layout"] or layout == "TND", "softmax_layout=TND only supported when input_layout_str=TND")
    if layout == "TND":
        c.check(
            0 <= mode <= 8 and mode != 5, f"The sparse_mode value must be in range of [0,5) or (5,8], but got {mode}"
        )
    else:
        c.check(0 <= mode <= 6, f"The sparse_mode value must be in range of [0,6], but got {mode}")
    if layout.upper() == "TND":
        c.check(
            len(_ends(c, "actual_seq_qlen")) == len(_ends(c, "actual_seq_kvlen")) > 0,
            "the size of actual_seq_qlen and actual_seq_kvlen must be the same and cannot be empty.",
        )
    c.check(
        layout.upper() in _LAYOUTS,
        f"The input_layout should be BSH/SBH/BNSD/BSND/TND(case-insensitive), but got {layout}",
    )
    c.check(
        all(tensor.device.type == "npu" for name, tensor in c.call.tensors() if name not in _ON_HOST),
        "Expected all tensors to be on the same device. "
        "Expected NPU tensor, please check whether the input tensor device is correct.",
        ErrorCode.TYPE,
    )


def _operands(c: Contract, layout: str) -> tuple[Sizes, Sizes] | None:
    """The sizes of the query and of the key, unless they make no sense."""
    query, key, value, heads = c["query"], c["key"], c["value"], c["head_num"]
    c.require(
        query.dtype == key.dtype == value.dtype,
        "The data type of query[{}], key[{}], value[{}] are not equal.".format(
            *(cann_name(each.dtype) for each in (query, key, value))
        ),
    )
    c.listed_dtypes()
    wrong_rank = next((each.dim() for each in (query, key, value) if each.dim() != len(layout)), None)
    c.require(wrong_rank is None, f"not support input_layout {layout} with dim_num {wrong_rank}")
    if wrong_rank or not (query.numel() and key.numel()):
        return None
    q = sizes(query, layout, heads)
    if "H" in layout:
        width = query.shape[2]
        if not c.tiling(width % heads == 0, f"h1 [{width}] should be a multiple of n1Size [{heads}]."):
            return None
    k, v = (sizes(each, layout, max(1, key.shape[2] // q.size)) for each in (key, value))
    c.require(q.size == k.size, f"qD and kD should be same, but got qD={q.size} kD={k.size}")
    c.require(k.size >= v.size, f"only support kD >= vD, but got kD={k.size} vD={v.size}")
    if limit := c.number("max_head_size"):
        c.require(q.size <= limit, f"Head dim must <= {limit}, but got {q.size}")
    c.tiling(q.batches == k.batches, "query or key shape is invalid")
    c.tiling(k.leading == v.leading, "key or value shape is invalid")
    c.tiling(q.heads == heads, f"head_num is [{heads}], but got query dim{layout.find('N')} [{q.heads}].")
    c.tiling(q.heads % k.heads == 0, f"n1Size [{q.heads}] should be a multiple of n2Size [{k.heads}].")
    return q, k


def _lengths(c: Contract, layout: str, q: Sizes, k: Sizes) -> _Lengths:
    ends = [_ends(c, name) for name in ("actual_seq_qlen", "actual_seq_kvlen")]
    if layout != "TND":
        if all(ends) and c.has("lengths_need_tnd"):
            c.require(False, f"Layout {layout} is not TND, invalid shape, please check")
        c.emulated(not all(ends), f"actual_seq_qlen with the layout {layout}")
        return [(q.tokens, k.tokens)] * q.batches
    rows, columns = ([max(0, each) for each in differences(running)] for running in ends)
    c.tiling(
        sum(rows) <= q.tokens and sum(columns) <= k.tokens,
        f"Query T({q.tokens}) and key T({k.tokens}) need larger than respectively "
        f"sum of seqLen({sum(rows)}) and sekvLen({sum(columns)}).",
    )
    return list(zip(rows, columns, strict=True))


def _longest(lengths: _Lengths) -> tuple[int, int]:
    return max(rows for rows, _ in lengths), max(columns for _, columns in lengths)


def _mask(c: Contract, layout: str, heads: int, lengths: _Lengths) -> None:
    mask, mode, batches = c["atten_mask"], c["sparse_mode"], len(lengths)
    shape = tuple(mask.shape)
    rows, columns = _longest(lengths)
    c.tiling(
        mask.dtype in (torch.bool, torch.uint8),
        f"invalid attenMask dtype[{cann_name(mask.dtype)}], only support bool or uint8.",
    )
    c.tiling(mask.dim() in (2, 4), f"atten mask dim should be 2 or 4, but got {mask.dim()}")
    if mask.dim() == 4 or mode in _EXPLICIT:
        allowed = [(*leading, rows, columns) for leading in ((), (1, 1), (batches, 1), (batches, heads))]
        if layout == "TND":  # one mask may span all the sequences
            allowed.append(tuple(map(sum, zip(*lengths, strict=True))))
        supported = (
            f"MaxSq=[{rows}], MaxSkv=[{columns}], when input_layout is TND, the supported atten_mask shape is "
            "[MaxSq, MaxSkv]."
            if layout == "TND"
            else f"B=[{batches}], N=[{heads}], Sq=[{rows}], Skv=[{columns}], supported atten_mask shape can be "
            "[B, N, Sq, Skv], [B, 1, Sq, Skv], [1, 1, Sq, Skv] and [Sq, Skv]."
        )
        c.tiling(shape in allowed, f"get unsupported atten_mask shape, the shape is {list(shape)}. {supported}")
    if mode == Sparse.COMPRESSED_PREFIX:
        detail = "In the prefix attenmask compression, please set the atten_mask_shape to [3072,2048]."
        c.tiling(shape[-2:] == _COMPRESSED_PREFIX, detail)
    elif mode not in _EXPLICIT:
        detail = "In the attenmask compression, please set the atten_mask_shape to [2048,2048]."
        c.tiling(shape[-2:] == COMPRESSED, detail)


def _window(c: Contract, layout: str, lengths: _Lengths) -> None:
    mode = c["sparse_mode"]
    before, after = (c.first(f"{side}_tockens", f"{side}_tokens") for side in ("pre", "next"))
    live = [pair for pair in lengths if all(pair)] or lengths
    if mode in (Sparse.DEFAULT, Sparse.BAND):
        detail = f"PreTokens[{before}] and nextTokens[{after}] config error, there is no valid data block."
        c.tiling(before + after >= 0, detail)
    elif mode == Sparse.BOTTOM_RIGHT and layout == "TND":
        for batch, (rows, columns) in enumerate(lengths):
            c.tiling(rows <= columns, f"Batch[{batch}] s1[{rows}] is larger than s2[{columns}], exist invalid row.")
    elif mode == Sparse.COMPRESSED_PREFIX:
        prefix = c["prefix"] or ()
        detail = f"prefixN is invalid, it should be the same size as bSize[{len(lengths)}], but it is {len(prefix)}."
        c.tiling(len(prefix) == len(lengths), detail)
        for batch, (count, (rows, columns)) in enumerate(zip(prefix, lengths, strict=False)):
            detail = f"batch[{batch}] prefixN={count} is invalid, should be in range of"
            c.tiling(0 <= count <= columns, f"{detail} [0, {columns}]")
            c.doubt(count >= columns - rows, f"{detail} [{columns - rows}, {columns}]")
    elif mode == Sparse.BOTTOM_RIGHT_THEN_BAND:
        c.tiling(
            before >= live[-1][1] and after <= 0,
            f"RightDownCausal_Band mode: pre_tokens[{before}] is smaller than last valid s2[{live[-1][1]}]"
            f"or next_tokens[{after}] is larger than 0, wrong config.",
        )
    elif mode == Sparse.BAND_THEN_TOP_LEFT:
        detail = f"Band_LeftUpCausal mode: pre_tokens[{before}] is smaller than first valid s2[{live[0][1]}]."
        c.tiling(before >= live[0][1], detail)


def _pse(c: Contract, layout: str, heads: int, lengths: _Lengths) -> None:
    pse, batches = c["pse"], len(lengths)
    rows, columns = _longest(lengths)
    shape, given = tuple(pse.shape), cann_name(pse.dtype)
    if c.first("pse_type") in _SLOPES:
        detail = f"The data type {given} of pse is not invalid in pse type 2 or 3 mode, It must be float32"
        c.require(pse.dtype == torch.float32, detail)
        c.tiling(shape in ((heads,), (batches, heads)), "pse inner mode, unsupported pse shape")
        return
    c.require(
        pse.dtype == c["query"].dtype,
        f"The data type {given} of pse is not equal to the data type {cann_name(c['query'].dtype)} "
        "of query, key and value.",
    )
    heights = [_ALIBI_ROWS] if layout == "TND" else [1, rows, min(rows, _ALIBI_ROWS)]
    allowed: list[tuple[int, ...]] = [(each, heads, height, columns) for each in (1, batches) for height in heights]
    if layout == "TND":
        allowed += [(heads * sum(keys for _, keys in lengths),), (heads * sum(a * b for a, b in lengths),)]
    else:
        c.tiling(pse.dim() == 4, f"pse dim should be 4, but got {pse.dim()}")
    if not c.tiling(shape in allowed, f"get unsupported pse shape, the shape is {list(shape)}"):
        return
    if pse.dim() == 4 and shape[2] == _ALIBI_ROWS and (layout == "TND" or rows > _ALIBI_ROWS):
        c.tiling(all(a == b for a, b in lengths), "Pse alibi only support same S1 S2 when S1 lager than 1024")
        c.tiling(
            c["atten_mask"] is not None and c["sparse_mode"] != Sparse.ALL, "Pse alibi only support causal sparse type."
        )


def _extras(c: Contract, layout: str, heads: int, lengths: _Lengths) -> None:
    if (sink := c["sink"]) is not None:
        c.tiling(sink.shape == (heads,), f"the shape of sink must be [{heads}], but got {list(sink.shape)}.")
    if (bits := c.first("dropout_mask")) is not None:
        detail = f"invalid dropMask dtype[{cann_name(bits.dtype)}], only support uint8."
        c.tiling(bits.dtype == torch.uint8, detail)
        needed = -(-heads * sum(a * b for a, b in lengths) // 8)
        detail = f"Input dropMask shapeSize is invalid, it should not be less than {needed}, but got {bits.numel()}"
        c.tiling(bits.numel() >= needed, detail)
    ropes = [c.first(name) for name in ("query_rope", "key_rope")]
    c.require((ropes[0] is None) == (ropes[1] is None), "query_rope and key_rope must be given together.")
    for name, rope in zip(("query", "key"), ropes, strict=True):
        fits = rope is None or rope.shape[:-1] == c[name].shape[:-1]
        c.require(fits, f"{name}_rope must match {name} in every axis but the last.")
    c.doubt(ropes[0] is None or layout == "TND", "only support query_rope and key_rope as input for layout TND.")


def _contract(c: Contract, packed_kernel: str, *tensors: str) -> bool:
    """Whether the operands made sense."""
    _host_checks(c, "query", "key", "value", *tensors)
    layout, heads = c["input_layout"].upper(), c["head_num"]
    c.kernel = c.fact("kernel", packed_kernel if layout == "TND" else c.kernel)
    c.emulated(c["padding_mask"] is None, "padding_mask, which torch_npu documents as unsupported,")
    c.tiling(c.first("pse_type") in (None, 0, 1, 2, 3), "pseType value is out of range")
    if (operands := _operands(c, layout)) is None:
        return False
    lengths = _lengths(c, layout, *operands)
    if c["atten_mask"] is not None:
        _mask(c, layout, heads, lengths)
        _window(c, layout, lengths)
    elif c["sparse_mode"] > Sparse.ALL:
        message = f"Without atten_mask, sparse_mode={c['sparse_mode']} has no effect: every query sees every key."
        c.call.note("numerics", message)
    if c["pse"] is not None:
        _pse(c, layout, heads, lengths)
    _extras(c, layout, heads, lengths)
    return True


@constraints(*(f"npu_fusion_attention{each}" for each in _VERSIONS), kernel="aclnnFlashAttentionScore", source=_SOURCE)
def fusion_attention(c: Contract) -> None:
    """layouts, head counts and sizes, sequence lengths, and the mask and pse that each sparse mode takes"""
    _contract(c, "aclnnFlashAttentionVarLenScore")


@constraints(
    *(f"npu_fusion_attention_grad{each}" for each in _VERSIONS), kernel="aclnnFlashAttentionScoreGrad", source=_SOURCE
)
def fusion_attention_grad(c: Contract) -> None:
    """as the forward operator, with its output and statistics"""
    if not _contract(c, "aclnnFlashAttentionUnpaddingScoreGrad", "dy"):
        return
    query, dy, layout = c["query"], c["dy"], c["input_layout"].upper()
    c.tiling(dy.shape[:-1] == query.shape[:-1], "the shape of dy must be that of the forward output.")
    q = sizes(query, layout, c["head_num"])
    expected = (*((q.tokens, q.heads) if layout == "TND" else q.leading), _STATISTIC_COPIES)
    for name, shape in ("softmax_max", expected), ("softmax_sum", expected), ("attention_in", dy.shape):
        c.doubt(c[name] is not None, f"{name} of the forward pass is missing.")
        if c[name] is not None:
            c.tiling(c[name].shape == shape, f"the shape of {name} must be {list(shape)}, not {list(c[name].shape)}.")
    if c["pse"] is not None and c["pse"].requires_grad:
        c.call.note("unverified", "CANN documents the gradient of pse as unused, so the chip may leave it unset.")


@constraints(
    "_npu_dropout_gen_mask.Tensor",
    kernel="aclnnDropoutGenMaskV2",
    source="Ascend/op-plugin: op_plugin/ops/opapi/DropoutGenMaskKernelNpuOpApi.cpp",
)
def dropout_gen_mask(c: Contract) -> None:
    """p is a probability"""
    probability(c)
