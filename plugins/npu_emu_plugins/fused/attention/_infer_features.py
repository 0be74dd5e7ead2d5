"""Which features of inference attention go together on a chip with the fact `feature_checkers`.

Its one kernel takes most forms, and CANN has a checker for each feature that says what it excludes.
"""

from __future__ import annotations

import torch

from npu_emu.api import Contract, Sparse
from npu_emu_plugins.fused.attention._infer_shapes import (
    BATCHED,
    COMMON_SIZES,
    LATENT_SIZE,
    LAYOUTS,
    TRANSPOSING,
    Inference,
    check_latent,
)

_FACT = "feature_checkers"
_PADDING = "query_padding_size", "kv_padding_size"
_OUTPUT_SCALE = "quant_scale2", "quant_scale_out"
_MOST_LATENT_HEADS = 128
_ROPE_WITHIN = 192, 128  # the head sizes of query and value that CANN takes for 128 and a rope part
_STRIP_BYTES = 32  # of the last axis of a cache that is tiled as NZ


def _require(c: Contract, id: str, holds: object, text: str) -> None:
    c.tiling(id, holds, text, fact=_FACT)


def _has(c: Contract, *names: str) -> bool:
    return any(c.first(name) is not None for name in names)


def _has_mask(c: Contract) -> bool:
    return c["atten_mask"] is not None and c["atten_mask"].numel() > 0


def _latent(c: Contract, call: Inference) -> None:
    check_latent(c, call, _FACT)
    when = f"With rope parts and the head size {LATENT_SIZE},"
    text = f"{when} query may have at most {_MOST_LATENT_HEADS} heads."
    _require(c, "query.most_latent_heads", call.heads <= _MOST_LATENT_HEADS, text)
    text = f"{when} a mask under sparse_mode 0 needs a number of heads that is a power of two."
    _require(c, "atten_mask.latent", call.heads.bit_count() == 1 or c["sparse_mode"] or not _has_mask(c), text)
    _require(c, "padding.latent", not _has(c, *_PADDING), f"{when} there can be no left padding.")
    text = f"{when} the layout TND_NTD cannot have a quantised output."
    _require(c, "output_scale.latent", c["input_layout"] != "TND_NTD" or not _has(c, *_OUTPUT_SCALE), text)


def _head_sizes(c: Contract, call: Inference) -> None:
    """Without rope parts, be they apart or within a head of 192."""
    layout, size = c["input_layout"], call.query.size
    if size != call.value.size:
        when = "Where query and value differ in head size, unless these are 192 and 128,"
        _require(c, "value.uneven_size", max(size, call.value.size) <= 128, f"{when} neither may exceed 128.")
        _require(c, "block_table.uneven_size", not call.paged, f"{when} the cache cannot be paged.")
        holds = c["sparse_mode"] in (Sparse.DEFAULT, Sparse.TOP_LEFT, Sparse.BOTTOM_RIGHT)
        _require(c, "sparse_mode.uneven_size", holds, f"{when} sparse_mode must be 0, 2 or 3.")
        holds = layout not in (*TRANSPOSING, "BNSD_BSND")
        _require(c, "input_layout.uneven_size", holds, f"{when} the layout must be BSH, BSND, BNSD or TND.")
    elif layout in TRANSPOSING:
        text = f"With the layout {layout}, the head size must be 64 or 128."
        _require(c, "query.head_size_for_layout", size in COMMON_SIZES, text)
    elif layout == "BNSD_BSND":
        _require(
            c, "query.aligned_for_layout", size % 16 == 0, f"With {layout}, the head size must be a multiple of 16."
        )


def check_block_size(c: Contract, call: Inference, fact: str) -> None:
    block, key, size = c["block_size"], c["key"], call.query.size
    if key.dtype != c["query"].dtype:
        step, most = _STRIP_BYTES * size // call.key.size // key.element_size(), 512
    elif call.has_rope or size in COMMON_SIZES or size != call.value.size:
        step, most = 16, 1024
    else:
        step, most = (16, 512) if call.longest()[0] <= 1 else (128, 1024)
    text = f"With this key and query, block_size must be a multiple of {step} up to {most}, but is {block}."
    c.tiling("block_size.form", block % step == 0 and block <= most, text, fact=fact)


def _pages(c: Contract, call: Inference) -> None:
    check_block_size(c, call, _FACT)
    text = f"With this layout, the keys need a length for each of the {call.sequences} sequences, and no more."
    _require(c, "key_lengths.paged_count", not call.packed or len(call.key_lengths) == call.sequences, text)
    text = f"block_table must have a row for each of the {call.sequences} sequences, and no more."
    _require(c, "block_table.spare_rows", len(call.block_table) <= call.sequences, text)
    if _has_mask(c) and c["sparse_mode"] in (Sparse.DEFAULT, Sparse.ALL):
        covered = -(-call.longest()[1] // c["block_size"]) * c["block_size"]
        text = f"With a paged cache, atten_mask must cover whole blocks: {covered} keys."
        _require(c, "atten_mask.whole_blocks", c["atten_mask"].shape[-1] >= covered, text)


def _mask(c: Contract, call: Inference) -> None:
    mode, mask = c["sparse_mode"], c["atten_mask"]
    _require(c, "atten_mask.for_mode", _has_mask(c) or not mode, f"sparse_mode {mode} needs a mask, for one token too.")
    if _has_mask(c) and mode in (Sparse.DEFAULT, Sparse.ALL):
        text = "With sparse_mode 0 or 1, atten_mask must be [B or 1, Q_S, KV_S] or [B or 1, 1, Q_S, KV_S]."
        _require(c, "atten_mask.batched", mask.dim() == 3 or (mask.dim() == 4 and mask.shape[1] == 1), text)
    _require(
        c, "sparse_mode.tree", mode != Sparse.TREE or call.has_rope, "sparse_mode 9 needs query_rope and key_rope."
    )


def _sink(c: Contract, call: Inference, sink: torch.Tensor) -> None:
    _require(c, "learnable_sink.same_dtype", sink.dtype == c["query"].dtype, "A sink must have the dtype of query.")
    alone = not _has(c, *_PADDING, *_OUTPUT_SCALE, "key_shared_prefix", "pse_shift") and not c["inner_precise"]
    text = "A sink excludes left padding, a prefix, pse_shift, quantisation and an inner_precise other than 0."
    _require(c, "learnable_sink.alone", alone and c["key"].dtype == c["query"].dtype, text)
    holds = call.query.size in (*COMMON_SIZES, 192) and call.value.size in COMMON_SIZES
    text = "With a sink, the head size must be 64, 128 or 192 for query, and 64 or 128 for value."
    _require(c, "learnable_sink.head_size", holds, text)


def _extras(c: Contract, call: Inference) -> None:
    batched, needs = c["input_layout"] in BATCHED, f"needs one of the layouts {', '.join(BATCHED)}"
    even = call.query.size == call.value.size or c["key"].dtype != c["query"].dtype  # quantised keys may be packed
    with_rope = call.has_rope or (call.query.size, call.value.size) == _ROPE_WITHIN
    text = f"pse_shift {needs}, one head size and no rope parts."
    _require(c, "pse_shift.plain_form", c["pse_shift"] is None or (batched and even and not with_rope), text)
    text = f"A shared prefix {needs}, and no rope parts, be they apart or within a head of 192."
    _require(c, "key_shared_prefix.plain_form", not _has(c, "key_shared_prefix") or (batched and not with_rope), text)
    text = f"Left padding {needs}, and one head size unless there are rope parts."
    _require(c, "padding.plain_form", not _has(c, *_PADDING) or (batched and (even or with_rope)), text)
    if (scale := c.first(*_OUTPUT_SCALE)) is not None and c.kept("output_scale.*"):
        by_channel = scale.numel() > 1 if batched else scale.shape == (call.heads, call.value.size)
        text = "The output's scale must be [1], or have a value for each channel"
        text += "." if batched else f": with this layout, [{call.heads}, {call.value.size}]."
        _require(c, "output_scale.shape", by_channel or (scale.numel() == 1 and scale.dim() <= 1), text)


def _unquantised(c: Contract, call: Inference) -> None:
    layout, key = c["input_layout"], c["key"]
    if call.has_rope and call.value.size == LATENT_SIZE:
        _latent(c, call)
    else:
        text = f"With this head size the layout must be one of {', '.join(LAYOUTS)}."
        _require(c, "input_layout.form", layout in (*LAYOUTS, "NSD"), text)
    if not call.has_rope and (call.query.size, call.value.size) != _ROPE_WITHIN:
        _head_sizes(c, call)
    text = "The last axis of a cache that is tiled as NZ must be 16."
    _require(c, "key.strip", key.dim() != 5 or key.shape[-1] == c["value"].shape[-1] == 16, text)


def _quantised_keys(c: Contract, call: Inference) -> None:
    key, when = c["key"], "With quantised keys,"
    by_channel_or_token = key.dtype == torch.int8 and c.first("key_antiquant_mode", "key_quant_mode") <= 1
    _require(c, "query_rope.quantised", not call.has_rope, f"{when} there can be no rope parts.")
    text = f"{when} sparse_mode must be 0 for one query token."
    _require(c, "sparse_mode.quantised", not (call.decodes and c["sparse_mode"]), text)
    if call.paged:
        text = f"{when} a cache of four dimensions needs the layout BNSD or TND."
        _require(c, "key.quantised_rank", key.dim() != 4 or call.layout in ("BNSD", "TND"), text)
        tiled = key.dim() == 5 and key.shape[-1] == _STRIP_BYTES
        text = "Several query tokens can use a paged int8 cache in the modes 0 and 1 only if it is tiled as NZ."
        _require(c, "key.paged_prefill", call.longest()[0] <= 1 or tiled or not by_channel_or_token, text)
    text = "Several query tokens with int8 keys in the modes 0 and 1 cannot have left padding."
    _require(c, "padding.quantised", call.decodes or not (by_channel_or_token and _has(c, *_PADDING)), text)


def check_features(c: Contract, call: Inference) -> None:
    if c["query"].element_size() == 1:
        return
    if c["key"].dtype == c["query"].dtype:
        _unquantised(c, call)
    else:
        _quantised_keys(c, call)
    _extras(c, call)
    _mask(c, call)
    if call.paged and c.kept("block_size.*", "block_table.*", "*_lengths.*"):
        _pages(c, call)
    if (sink := c.first("learnable_sink")) is not None:
        _sink(c, call, sink)
