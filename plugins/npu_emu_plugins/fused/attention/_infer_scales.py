"""The scales and offsets of quantised keys and values, and the calls that may have them.

A chip with the fact `feature_checkers` has one checker for them. The others have one for a single query token, one for
several, and one for a cache that is tiled as NZ.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from npu_emu.api import Contract, Sparse
from npu_emu_plugins._narrow import E8M0, MX_BLOCK, factor_kind, kind, kind_of
from npu_emu_plugins.fused.attention._infer_shapes import BATCHED, Inference

_CHANNEL, _TOKEN, _HEAD, _TOKEN_AND_HEAD, _PAGED_TOKEN, _PAGED_TOKEN_AND_HEAD, _GROUP = range(7)
_MIXED = _CHANNEL, _TOKEN  # the one pair of modes that may differ
_KINDS_BY_MODE = {
    _CHANNEL: ("INT8", "INT4", "HIFLOAT8", "FLOAT8_E4M3FN"),
    _TOKEN: ("INT8", "INT4", "FLOAT8_E4M3FN"),
    _HEAD: ("INT8",),
    _TOKEN_AND_HEAD: ("INT8", "INT4"),
    _PAGED_TOKEN: ("INT8", "FLOAT8_E4M3FN"),
    _PAGED_TOKEN_AND_HEAD: ("INT8",),
    _GROUP: ("FLOAT4_E2M1", "FLOAT4_E1M2"),
}
_INTEGERS = "INT8", "INT4"
_MOST_DRAFT_TOKENS = 16
_ATB_PRECISION = 2  # this `inner_precise` selects a kernel with scales of its own
_NOT_WITH_NZ = (
    *("pse_shift", "key_shared_prefix", "query_padding_size", "kv_padding_size", "quant_scale2", "quant_scale_out"),
    *("antiquant_scale", "key_antiquant_offset", "dequant_offset_key"),
)

_Forms = list[tuple[int, ...]]


class _Scaling(NamedTuple):
    """Of the keys, or of the values."""

    scale: Tensor
    offset: Tensor | None
    mode: int


def _apart(c: Contract, name: str) -> _Scaling:
    return _Scaling(
        c.first(f"{name}_antiquant_scale", f"dequant_scale_{name}"),
        c.first(f"{name}_antiquant_offset", f"dequant_offset_{name}"),
        c.first(f"{name}_antiquant_mode", f"{name}_quant_mode"),
    )


def _forms(call: Inference, mode: int, first: int = 1) -> _Forms:
    """The shapes that a scale may have. `first` is 2 if it serves both keys and values."""
    batches, heads, size = call.sequences, call.kv_heads, call.query.size
    tokens = call.longest()[1] if call.packed and not call.paged else call.capacity
    channels = (), (heads * size,), (heads, size), (heads, 1, size), (1, heads, size)
    forms: dict[int, _Forms] = {
        _CHANNEL: [(first, *each) for each in channels],
        _TOKEN: [(first, batches, tokens), *([(batches, tokens)] if first == 1 else [])],
        _HEAD: [(heads,)],
        _TOKEN_AND_HEAD: [(batches, heads, tokens)],
        _PAGED_TOKEN: [(call.key.batches, call.key.tokens)],
        _PAGED_TOKEN_AND_HEAD: [(call.key.batches, heads, call.key.tokens)],
        _GROUP: [(1, batches, heads, tokens, size // MX_BLOCK)],
    }
    return forms[mode]


def _bare_channels(call: Inference) -> dict[str, tuple[int, ...]]:
    """A scale for each channel without a leading 1, in the shape that suits each layout."""
    heads, size = call.kv_heads, call.query.size
    return {"BSH": (heads * size,), "BSND": (heads, size), "BNSD": (heads, 1, size)}


def _form(c: Contract, id: str, scale: Tensor, mode: int, forms: _Forms) -> None:
    """A scale by token may have more tokens than the keys."""
    shape, axis = tuple(scale.shape), {_TOKEN: -1, _TOKEN_AND_HEAD: -1, _GROUP: -2}.get(mode)
    cut = list(shape)
    if axis and len(shape) > 1:
        cut[axis] = min(shape[axis], forms[0][axis])
    wanted = " or ".join(str(list(each)) for each in forms) + (", or have more tokens" if axis else "")
    text = f"In the quantisation mode {mode} and with this query, the scale must be {wanted}, but is {list(shape)}."
    c.tiling(id, tuple(cut) in forms, text)


def _scale_kind(c: Contract, mode: int) -> str:
    return kind(c["query"].dtype) if mode in (_CHANNEL, _HEAD) else E8M0 if mode == _GROUP else "FLOAT"


def _pair(c: Contract, call: Inference, key: _Scaling, value: _Scaling) -> None:
    text = "The offsets of key and value must be given together."
    c.tiling("key_offset.with_value_offset", (key.offset is None) == (value.offset is None), text)
    text = "key and value must have one quantisation mode, unless they have 0 and 1."
    c.tiling("value.same_mode", key.mode == value.mode or (key.mode, value.mode) == _MIXED, text)
    text = "The quantisation modes 4 and 5 need a block_table."
    c.tiling("key.mode_needs_pages", call.paged or key.mode not in (_PAGED_TOKEN, _PAGED_TOKEN_AND_HEAD), text)
    text = "In one quantisation mode, the scales of key and value must have one shape."
    c.tiling("value_scale.shape", key.mode != value.mode or key.scale.shape == value.scale.shape, text)


def _parameters(c: Contract, key: _Scaling, value: _Scaling, *, strict: bool) -> None:
    for name, each in ("key", key), ("value", value):
        scale, offset, wanted = each.scale, each.offset, _scale_kind(c, each.mode)
        holds = kind_of(scale, c.first(f"dequant_scale_{name}_dtype")) == wanted or (scale.numel() == 1 and not strict)
        text = f"In the quantisation mode {each.mode} and with this query, the scale of {name} must be DT_{wanted}."
        c.tiling(f"{name}_scale.dtype", holds, text)
        if offset is not None:
            text = f"The offset of {name} must have the shape of its scale."
            c.tiling(f"{name}_offset.shape", offset.shape == scale.shape, text)
            text = f"The offset of {name} must have the dtype of its scale."
            c.tiling(f"{name}_offset.same_dtype", offset.dtype == scale.dtype or not strict, text)


def _output_is(c: Contract, dtype: torch.dtype) -> bool:
    return c["query"].dtype == dtype and c.first("quant_scale2", "quant_scale_out") is None


def _checked_kinds(c: Contract, key: _Scaling, value: _Scaling, stored: str) -> None:
    mixed = key.mode != value.mode
    allowed = _INTEGERS if mixed else ("INT8",) if key.scale.shape == (1,) else _KINDS_BY_MODE[key.mode]
    text = f"With these quantisation modes and scales, key must be one of {', '.join(allowed)}, but is {stored}."
    c.tiling("key.dtype_for_mode", stored in allowed, text)
    text = "With int8 keys by channel and values by token, query and the output must be float16."
    c.tiling("query.dtype_for_modes", not mixed or stored != "INT8" or _output_is(c, torch.float16), text)
    text = "Only int8 and int4 keys and values can have offsets."
    c.tiling("key_offset.for_integers", key.offset is None or stored in _INTEGERS, text)


def _checked_queries(c: Contract, call: Inference, mode: int, stored: str) -> None:
    layout, tokens = c["input_layout"], call.longest()[0]
    holds = layout in BATCHED[:3] or (layout == "TND" and stored != "INT8") or (layout == "BNSD_BSND" and tokens > 1)
    text = "Quantised keys need BSH, BSND or BNSD, TND unless they are int8, or BNSD_BSND with several query tokens."
    c.tiling("input_layout.quantised", holds, text)
    if tokens <= 1:
        return
    c.tiling("key.int4_prefill", stored != "INT4", "int4 keys need one query token.")
    if stored == "INT8":
        text = "With several query tokens the quantisation mode must be 0 or 1."
        c.tiling("key.mode_for_prefill", mode <= _TOKEN, text)
        text = "With int8 keys and several query tokens, query and the output must be bfloat16."
        c.tiling("query.dtype_for_prefill", _output_is(c, torch.bfloat16), text)
        text = f"With int8 keys there may be at most {_MOST_DRAFT_TOKENS} query tokens."
        c.tiling("query.quantised_tokens", tokens <= _MOST_DRAFT_TOKENS, text)


def _by_checker(c: Contract, call: Inference, key: _Scaling, value: _Scaling) -> None:
    stored = factor_kind(c["key"], c.first("key_dtype"), quantised=False)
    _checked_kinds(c, key, value, stored)
    _checked_queries(c, call, key.mode, stored)
    _parameters(c, key, value, strict=True)
    for name, each in ("key", key), ("value", value):
        bare = _bare_channels(call).values() if each.mode == _CHANNEL else ()
        _form(c, f"{name}_scale.form", each.scale, each.mode, [*_forms(call, each.mode), *bare])


def _tiled_cache(c: Contract, call: Inference, key: _Scaling, value: _Scaling) -> None:
    when, mode, mask = "With a quantised cache that is tiled as NZ,", c["sparse_mode"], c["atten_mask"]
    holds = c["query"].dtype == torch.bfloat16 and c["key"].dtype == torch.int8
    c.tiling("query.dtype_for_nz", holds, f"{when} query must be bfloat16 and the cache int8.")
    holds = (call.query.size, c["key"].shape[-1]) == (128, 32) and c["block_size"] in (128, 512)
    c.tiling("key.nz_shape", holds, f"{when} it must be [blocks, heads, 4, 128 or 512, 32].")
    c.tiling("inner_precise.for_nz", c["inner_precise"] == 1, f"{when} inner_precise must be 1.")
    text = f"{when} there can be no offsets, stacked scales, pse_shift, prefix, left padding or quantised output."
    c.tiling("key.nz_alone", all(c.first(name) is None for name in _NOT_WITH_NZ), text)
    one_token = call.longest()[0] == 1 and mode == Sparse.DEFAULT and mask is None
    causal = not call.decodes and mode == Sparse.BOTTOM_RIGHT and mask is not None and mask.dim() == 2
    text = f"{when} one query token takes sparse_mode 0 without a mask, and several take 3 with a matrix."
    c.tiling("sparse_mode.for_nz", one_token or causal, text)
    holds = key.mode == value.mode and key.mode <= (_CHANNEL if call.packed else _TOKEN)
    if c.tiling("key.mode_for_nz", holds, f"{when} both quantisation modes must be 0, or 1 unless the layout is TND."):
        by_channel = _bare_channels(call)["BSND" if call.packed else call.layout]
        _form(c, "key_scale.form", key.scale, key.mode, _forms(call, _TOKEN)[1:] if key.mode else [by_channel])


def _several_tokens(c: Contract, call: Inference, key: _Scaling, value: _Scaling) -> None:
    text = "With several query tokens the quantisation mode must be 0 or 1, and the same for key and value."
    c.tiling("key.mode_for_prefill", key.mode == value.mode <= _TOKEN, text)
    if call.paged or not c.kept("key.mode_for_prefill"):
        return
    c.tiling("key.int4_prefill", c["key"].dtype != torch.int32, "int4 keys need one query token.")
    padded = any(c.first(name) is not None for name in ("query_padding_size", "kv_padding_size"))
    text = "Several query tokens with quantised keys cannot have left padding."
    c.tiling("padding.quantised", not padded, text)
    forms = _forms(call, _TOKEN)[1:] if key.mode else list(_bare_channels(call).values())
    _form(c, "key_scale.form", key.scale, key.mode, forms)


def _by_kernel(c: Contract, call: Inference, key: _Scaling, value: _Scaling) -> None:
    c.tiling("key.mode_by_group", key.mode != _GROUP, "The quantisation mode must be from 0 to 5.")
    c.tiling("key.paged_int4", not call.paged or c["key"].dtype != torch.int32, "int4 keys cannot be paged.")
    tiled = c["key"].dim() == 5 and c["input_layout"] in (*BATCHED[:3], "TND")
    if tiled and call.longest()[0] <= _MOST_DRAFT_TOKENS:
        _tiled_cache(c, call, key, value)
    elif call.packed:
        text = f"With TND, quantised keys must be tiled as NZ and have at most {_MOST_DRAFT_TOKENS} query tokens."
        c.tiling("input_layout.quantised", c["input_layout"] != "TND", text)
    elif not call.decodes:
        _several_tokens(c, call, key, value)
    elif c["input_layout"] in BATCHED[:3] and c.kept("key.mode_*"):
        _form(c, "key_scale.form", key.scale, key.mode, _forms(call, key.mode))
    _parameters(c, key, value, strict=call.decodes)


def _stacked(c: Contract, call: Inference, scale: Tensor) -> None:
    """One scale for both keys and values. Only the kernel for one query token heeds its mode."""
    mode = (c.first("antiquant_mode") or _CHANNEL) if call.decodes else _CHANNEL
    if call.packed or mode not in _MIXED or c.first("inner_precise") == _ATB_PRECISION:
        return
    _form(c, "antiquant_scale.form", scale, mode, _forms(call, mode, 2))
    if not call.decodes:
        text = "With several query tokens, a bfloat16 query needs the scales of key and value apart."
        c.tiling("antiquant_scale.prefill", c["query"].dtype != torch.bfloat16, text)
        return
    wanted, offset = _scale_kind(c, mode), c["antiquant_offset"]
    text = f"In the quantisation mode {mode} and with this query, antiquant_scale must be DT_{wanted}."
    c.tiling("antiquant_scale.dtype_for_mode", kind_of(scale) == wanted, text)
    text = "antiquant_offset must have the dtype of antiquant_scale."
    c.tiling("antiquant_offset.same_dtype", offset is None or offset.dtype == scale.dtype, text)


def check_scales(c: Contract, call: Inference) -> None:
    """For a call whose keys have another dtype than its query."""
    key, value, has_checker = _apart(c, "key"), _apart(c, "value"), c.has("feature_checkers")
    if has_checker:
        stacked = c.first("antiquant_mode") or any(c.first(f"antiquant_{x}") is not None for x in ("scale", "offset"))
        text = "antiquant_scale, antiquant_offset and antiquant_mode are not supported. Give key and value their own."
        c.tiling("antiquant_scale.stacked", not stacked, text, fact="feature_checkers")
    if key.scale is None:
        if not has_checker and c.first("antiquant_scale") is not None and c.kept("antiquant*"):
            _stacked(c, call, c["antiquant_scale"])
    elif c.kept("*.quantisation_mode"):
        _pair(c, call, key, value)
        if not c.kept("value.same_mode", "key.mode_needs_pages"):
            return
        if has_checker:
            _by_checker(c, call, key, value)
        else:
            _by_kernel(c, call, key, value)
