"""`npu_fusion_attention` and its later versions."""

from __future__ import annotations

import torch

from npu_emu.api import Contract, ErrorCode, Sparse, cann_name, constraints
from npu_emu_plugins.fused.attention._common import COMPRESSED, Sizes, differences, sizes

SOURCES = {
    "wrapper": "Ascend/op-plugin: op_plugin/ops/opapi/FlashAttentionKernelNpuOpApi.cpp",
    "source": "hicann/ops-transformer: attention/flash_attention_score/op_host; the page of npu_fusion_attention",
}
_LAYOUTS = "BSH", "SBH", "BNSD", "BSND", "TND"
_ON_HOST = {"actual_seq_qlen", "actual_seq_kvlen", "seed", "offset"}
ALIBI_ROWS = 1024  # a longer sequence's ALiBi bias is given by this many last rows
_COMPRESSED_PREFIX = 3072, 2048
_EXPLICIT = Sparse.DEFAULT, Sparse.ALL, Sparse.PREFIX  # the modes whose mask has an entry for each score
SLOPES = 2, 3  # the values of `pse_type` for which `pse` holds only ALiBi's slopes

Lengths = list[tuple[int, int]]
"""The number of queries and of keys in each sequence."""


def running_totals(c: Contract, name: str) -> list[int]:
    return c[name].tolist() if isinstance(c[name], torch.Tensor) else list(c[name] or ())


def _host_checks(c: Contract) -> None:
    layout = c["input_layout"]
    if layout.upper() == "TND":
        c.check(
            "actual_seq_qlen.count",
            len(running_totals(c, "actual_seq_qlen")) == len(running_totals(c, "actual_seq_kvlen")) > 0,
            "the size of actual_seq_qlen and actual_seq_kvlen must be the same and cannot be empty.",
        )
    c.check(
        "input_layout.value",
        layout.upper() in _LAYOUTS or not layout,
        f"The input_layout should be BSH/SBH/BNSD/BSND/TND(case-insensitive), but got {layout}",
    )
    c.check(
        "tensors.device",
        all(tensor.device.type == "npu" for name, tensor in c.call.tensors() if name not in _ON_HOST),
        "Expected all tensors to be on the same device. "
        "Expected NPU tensor, please check whether the input tensor device is correct.",
        ErrorCode.TYPE,
    )


def _operands(c: Contract, layout: str) -> tuple[Sizes, Sizes] | None:
    """The sizes of the query and of the key, unless they make no sense."""
    query, key, value, heads = c["query"], c["key"], c["value"], c["head_num"]
    found = [cann_name(each.dtype) for each in (query, key, value)]
    text = f"The data type of query[{found[0]}], key[{found[1]}], value[{found[2]}] are not equal."
    c.require("key.same_dtype", query.dtype == key.dtype == value.dtype, text, quoted=True)
    c.listed_dtypes()
    if not c.kept("input_layout.*", "query.rank", "key.rank", "value.rank"):
        return None
    wrong = next((each.dim() for each in (query, key, value) if each.dim() != len(layout)), None)
    c.require(
        "input_layout.rank", wrong is None, f"not support input_layout {layout} with dim_num {wrong}", quoted=True
    )
    if not (c.kept("input_layout.rank", "head_num.positive") and query.numel() and key.numel()):
        return None
    q = sizes(query, layout, heads)
    if "H" in layout:
        text = f"h1 [{query.shape[2]}] should be a multiple of n1Size [{heads}]."
        if not c.tiling("query.width", query.shape[2] % heads == 0, text, quoted=True):
            return None
    k, v = (sizes(each, layout, max(1, key.shape[2] // q.size)) for each in (key, value))
    text = f"qD and kD should be same, but got qD={q.size} kD={k.size}"
    if c.require("key.head_size", q.size == k.size, text, quoted=True):
        text = f"only support kD >= vD, but got kD={k.size} vD={v.size}"
        c.require("value.head_size", k.size >= v.size, text, quoted=True)
    if limit := c.number("max_head_size"):
        c.require("max_head_size", q.size <= limit, f"Head dim must <= {limit}, but got {q.size}", quoted=True)
    if c.tiling("key.batch", q.batches == k.batches, "query or key shape is invalid", quoted=True):
        c.tiling("value.shape", k.leading == v.leading, "key or value shape is invalid", quoted=True)
    text = f"head_num is [{heads}], but got query dim{layout.find('N')} [{q.heads}]."
    if c.tiling("query.heads", q.heads == heads, text, quoted=True):
        text = f"n1Size [{q.heads}] should be a multiple of n2Size [{k.heads}]."
        c.tiling("key.heads", q.heads % k.heads == 0, text, quoted=True)
    return q, k


def _lengths(c: Contract, layout: str, q: Sizes, k: Sizes) -> Lengths:
    """None at all, if they make no sense."""
    ends = [running_totals(c, name) for name in ("actual_seq_qlen", "actual_seq_kvlen")]
    if layout != "TND":
        what = f"actual_seq_qlen with the layout {layout}"
        if c.has("lengths_need_tnd"):
            text = f"Layout {layout} is not TND, invalid shape, please check"
            c.unsupported("lengths_need_tnd", not all(ends), text, what, quoted=True)
        else:
            c.emulated("actual_seq_qlen.given", not all(ends), what)
        return [(q.tokens, k.tokens)] * q.batches
    if not c.kept("actual_seq_qlen.count"):
        return []
    rows, columns = ([max(0, each) for each in differences(running)] for running in ends)
    c.tiling(
        "actual_seq_qlen.total",
        sum(rows) <= q.tokens and sum(columns) <= k.tokens,
        f"Query T({q.tokens}) and key T({k.tokens}) need larger than respectively "
        f"sum of seqLen({sum(rows)}) and sekvLen({sum(columns)}).",
        quoted=True,
    )
    if sum(rows) < q.tokens and sum(columns) < k.tokens and c.has("spare_tokens_need_zero"):
        last = [running[-1] for running in ends]
        text = (
            "The end of actualSeqQLen & actualSeqKvLen should be 0 in EOD scenario, "
            f"but got ({last[0]}) and ({last[1]})."
        )
        c.tiling("spare_tokens_need_zero", not any(last), text, quoted=True)
    return list(zip(rows, columns, strict=True)) if c.kept("actual_seq_qlen.total") else []


def longest(lengths: Lengths) -> tuple[int, int]:
    return max(rows for rows, _ in lengths), max(columns for _, columns in lengths)


def _mask(c: Contract, layout: str, heads: int, lengths: Lengths) -> None:
    mask, mode, batches = c["atten_mask"], c["sparse_mode"], len(lengths)
    shape = tuple(mask.shape)
    c.tiling(
        "atten_mask.dtype",
        mask.dtype in (torch.bool, torch.uint8),
        f"invalid attenMask dtype[{cann_name(mask.dtype)}], only support bool or uint8.",
        quoted=True,
    )
    c.tiling(
        "atten_mask.rank", mask.dim() in (2, 4), f"atten mask dim should be 2 or 4, but got {mask.dim()}", quoted=True
    )
    if not c.kept("atten_mask.rank", "sparse_mode.*"):
        return
    if lengths and (mask.dim() == 4 or mode in _EXPLICIT):
        rows, columns = longest(lengths)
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
        c.tiling(
            "atten_mask.shape",
            shape in allowed,
            f"get unsupported atten_mask shape, the shape is {list(shape)}. {supported}",
            quoted=True,
        )
    if not c.kept("atten_mask.shape"):
        return
    if mode == Sparse.COMPRESSED_PREFIX:
        detail = "In the prefix attenmask compression, please set the atten_mask_shape to [3072,2048]."
        c.tiling("atten_mask.prefix_shape", shape[-2:] == _COMPRESSED_PREFIX, detail, quoted=True)
    elif mode not in _EXPLICIT:
        detail = "In the attenmask compression, please set the atten_mask_shape to [2048,2048]."
        c.tiling("atten_mask.compressed_shape", shape[-2:] == COMPRESSED, detail, quoted=True)


def _rows_have_keys(c: Contract, live: Lengths, before: int, after: int) -> None:
    """The window must leave a key to each query of a packed sequence."""
    mode, spare = c["sparse_mode"], [columns - rows for rows, columns in live]
    least = {
        Sparse.DEFAULT: min(after, before + min(spare)),
        Sparse.BAND: min(before, after + min(spare)),
        Sparse.BOTTOM_RIGHT_THEN_BAND: min(*spare, after + spare[-1]),
        Sparse.BAND_THEN_TOP_LEFT: after + spare[0],
    }
    text = f"With pre_tokens[{before}] and next_tokens[{after}], a sequence has an invalid row."
    c.tiling("window.rows", least.get(mode, 0) >= 0 or before + after < 0, text, fact="packed_rows_need_keys")


def _explicit_prefix(c: Contract, lengths: Lengths) -> None:
    """CANN passes over a `prefix` that makes no sense, and then takes any mask."""
    prefix, mask, (rows, columns) = c["prefix"] or (), c["atten_mask"], lengths[0]
    heeded = len(prefix) == len(lengths) and all(max(0, columns - rows) <= each <= columns for each in prefix)
    holds = not heeded or len(lengths) == 1 or (mask.dim() == 4 and len(mask) > 1)
    text = "Prefix mode get invalid atten_mask shape, should be [BNSS] or [B1SS]."
    c.tiling("atten_mask.for_prefix", holds, text, quoted=True)


def _window(c: Contract, layout: str, lengths: Lengths) -> None:
    mode = c["sparse_mode"]
    before, after = (c.first(f"{side}_tockens", f"{side}_tokens") for side in ("pre", "next"))
    live = [pair for pair in lengths if all(pair)] or lengths
    if layout == "TND" and lengths and c.has("packed_rows_need_keys"):
        _rows_have_keys(c, live, before, after)
    if mode in (Sparse.DEFAULT, Sparse.BAND):
        detail = f"PreTokens[{before}] and nextTokens[{after}] config error, there is no valid data block."
        if c.tiling("window.empty", before + after >= 0, detail, quoted=True) and lengths and layout != "TND":
            rows, columns = lengths[0]
            to_first, to_last = (rows, columns) if mode == Sparse.DEFAULT else (columns, rows)
            detail = f"With pre_tokens[{before}] and next_tokens[{after}], the window lies outside the scores."
            c.tiling("window.outside", -after < to_first and -before < to_last, detail)
    elif not lengths:
        return
    elif mode == Sparse.PREFIX:
        _explicit_prefix(c, lengths)
    elif mode == Sparse.BOTTOM_RIGHT and layout == "TND":
        for batch, (rows, columns) in enumerate(lengths):
            c.tiling(
                "actual_seq_qlen.within_keys",
                rows <= columns,
                f"Batch[{batch}] s1[{rows}] is larger than s2[{columns}], exist invalid row.",
                quoted=True,
            )
    elif mode == Sparse.COMPRESSED_PREFIX:
        prefix = c["prefix"] or ()
        detail = f"prefixN is invalid, it should be the same size as bSize[{len(lengths)}], but it is {len(prefix)}."
        c.tiling("prefix.count", len(prefix) == len(lengths), detail, quoted=True)
        for batch, (count, (rows, columns)) in enumerate(zip(prefix, lengths, strict=False)):
            detail = f"batch[{batch}] prefixN={count} is invalid, should be in range of"
            c.tiling("prefix.range", 0 <= count <= columns, f"{detail} [0, {columns}]", quoted=True)
            if c.has("prefix_holds_spare_keys"):
                text = f"{detail} [{columns - rows}, {columns}]"
                c.tiling("prefix.least", not 0 <= count < columns - rows, text, fact="prefix_holds_spare_keys")
    elif mode == Sparse.BOTTOM_RIGHT_THEN_BAND:
        c.tiling(
            "window.last_band",
            before >= live[-1][1] and after <= 0,
            f"RightDownCausal_Band mode: pre_tokens[{before}] is smaller than last valid s2[{live[-1][1]}]"
            f"or next_tokens[{after}] is larger than 0, wrong config.",
            quoted=True,
        )
    elif mode == Sparse.BAND_THEN_TOP_LEFT:
        detail = f"Band_LeftUpCausal mode: pre_tokens[{before}] is smaller than first valid s2[{live[0][1]}]."
        c.tiling("window.first_band", before >= live[0][1], detail, quoted=True)


def _slopes_of_pieces(c: Contract, lengths: Lengths) -> None:
    """The modes for a sequence that is cut between devices."""
    mode = c["sparse_mode"]
    text = "INNER Pse does not support sparse mode 7."
    c.tiling("pse.slopes_mode", mode != Sparse.BOTTOM_RIGHT_THEN_BAND, text, quoted=True)
    if mode == Sparse.BAND_THEN_TOP_LEFT:
        (rows, columns), *others = lengths
        first_row, first_column = ((c[name] or [0])[0] for name in ("q_start_idx", "kv_start_idx"))
        holds = first_row + rows == first_column + columns and all(a == b for a, b in others)
        text = (
            "With slopes and sparse_mode 8, the queries and keys of each sequence must end together, "
            "counted for the first from q_start_idx and kv_start_idx."
        )
        c.tiling("pse.slopes_start", holds, text)


def _pse(c: Contract, layout: str, heads: int, lengths: Lengths) -> None:
    pse, batches = c["pse"], len(lengths)
    shape, given = tuple(pse.shape), cann_name(pse.dtype)
    if c.first("pse_type") in SLOPES:
        detail = f"The data type {given} of pse is not invalid in pse type 2 or 3 mode, It must be float32"
        c.require("pse.slopes_dtype", pse.dtype == torch.float32, detail, quoted=True)
        c.tiling(
            "pse.slopes_shape",
            not lengths or shape in ((heads,), (batches, heads)),
            "pse inner mode, unsupported pse shape",
            quoted=True,
        )
        square = all(rows == columns for rows, columns in lengths) or c["sparse_mode"] > Sparse.COMPRESSED_PREFIX
        c.doubt("pse.slopes_square", square, "INNER Pse alibi is supported only when s1Size and s2Size are equal.")
        if c["atten_mask"] is not None and lengths:
            _slopes_of_pieces(c, lengths)
        return
    c.require(
        "pse.same_dtype",
        pse.dtype == c["query"].dtype or not c.kept("query.dtype", "key.same_dtype"),
        f"The data type {given} of pse is not equal to the data type {cann_name(c['query'].dtype)} "
        "of query, key and value.",
        quoted=True,
    )
    if not lengths:
        return
    rows, columns = longest(lengths)
    heights = [ALIBI_ROWS] if layout == "TND" else [1, rows, min(rows, ALIBI_ROWS)]
    allowed: list[tuple[int, ...]] = [(each, heads, height, columns) for each in (1, batches) for height in heights]
    if layout == "TND":
        allowed += [(heads * sum(keys for _, keys in lengths),), (heads * sum(a * b for a, b in lengths),)]
    elif not c.tiling("pse.rank", pse.dim() == 4, f"pse dim should be 4, but got {pse.dim()}", quoted=True):
        return
    if not c.tiling(
        "pse.shape", shape in allowed, f"get unsupported pse shape, the shape is {list(shape)}", quoted=True
    ):
        return
    if pse.dim() == 4 and shape[2] == ALIBI_ROWS and (layout == "TND" or rows > ALIBI_ROWS):
        c.tiling(
            "pse.alibi_square",
            all(a == b for a, b in lengths),
            "Pse alibi only support same S1 S2 when S1 lager than 1024",
            quoted=True,
        )
        c.tiling(
            "pse.alibi_causal",
            c["atten_mask"] is not None and c["sparse_mode"] != Sparse.ALL,
            "Pse alibi only support causal sparse type.",
            quoted=True,
        )


def _extras(c: Contract, layout: str, heads: int, lengths: Lengths) -> None:
    if (sink := c["sink"]) is not None and lengths:
        c.tiling(
            "sink.shape", sink.shape == (heads,), f"the shape of sink must be [{heads}], but got {list(sink.shape)}."
        )
    if (bits := c.first("dropout_mask")) is not None:
        detail = f"invalid dropMask dtype[{cann_name(bits.dtype)}], only support uint8."
        c.tiling("dropout_mask.dtype", bits.dtype == torch.uint8, detail, quoted=True)
        needed = -(-heads * sum(a * b for a, b in lengths) // 8)
        detail = f"Input dropMask shapeSize is invalid, it should not be less than {needed}, but got {bits.numel()}"
        c.tiling("dropout_mask.size", bits.numel() >= needed or not c.kept("dropout_mask.dtype"), detail, quoted=True)
    if c.takes("query_rope"):
        text = "query_rope and key_rope must be given together."
        c.require("key_rope.with_query_rope", (c["query_rope"] is None) == (c["key_rope"] is None), text)
        for name in "query", "key":
            fits = (rope := c[f"{name}_rope"]) is None or not lengths or rope.shape[:-1] == c[name].shape[:-1]
            c.require(f"{name}_rope.shape", fits, f"{name}_rope must match {name} in every axis but the last.")
        text = "only support query_rope and key_rope as input for layout TND."
        c.doubt("query_rope.layout", c["query_rope"] is None or layout == "TND", text)


def check_call(c: Contract, packed_kernel: str) -> Lengths:
    """What both directions require. Without lengths that make sense, the conditions that rely on them are left out."""
    _host_checks(c)
    layout, heads = c["input_layout"].upper(), c["head_num"]
    c.kernel = c.fact("kernel", packed_kernel if layout == "TND" else c.kernel)
    c.emulated(
        "padding_mask.given", c["padding_mask"] is None, "padding_mask, which torch_npu documents as unsupported,"
    )
    c.tiling("pse_type.value", c.first("pse_type") in (None, 0, 1, 2, 3), "pseType value is out of range", quoted=True)
    operands = _operands(c, layout)
    if not (c["query"].numel() and c["key"].numel()):  # CANN then returns at once
        return []
    lengths = _lengths(c, layout, *operands) if operands else []
    if not c.kept("query.heads", "key.batch"):
        lengths = []
    mode = c["sparse_mode"]
    if c["atten_mask"] is not None:
        _mask(c, layout, heads, lengths)
        _window(c, layout, lengths)
    elif c.kept("sparse_mode.*"):
        text = f"Without atten_mask, sparse_mode={mode} has no effect: every query sees every key."
        c.note("sparse_mode.unused", mode <= Sparse.ALL, "numerics", text)
    if c["pse"] is not None and c.kept("pse_type.value"):
        _pse(c, layout, heads, lengths)
    text = f"Get PseInput is nullptr, but pseType is not default, now pseType={c.first('pse_type')}."
    c.doubt("pse_type.without_pse", c["pse"] is not None or c.first("pse_type") not in (0, *SLOPES), text)
    _extras(c, layout, heads, lengths)
    return lengths


# The third version takes its sequence lengths as tensors.
@constraints("npu_fusion_attention", "npu_fusion_attention_v2", kernel="aclnnFlashAttentionScore", **SOURCES)
@constraints("npu_fusion_attention_v3", kernel="aclnnFlashAttentionScore", reads_values=True, **SOURCES)
def fusion_attention(c: Contract) -> None:
    """layouts, head counts and sizes, sequence lengths, and the mask and pse that each sparse mode takes"""
    check_call(c, "aclnnFlashAttentionVarLenScore")
