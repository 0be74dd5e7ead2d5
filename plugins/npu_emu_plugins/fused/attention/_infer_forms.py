"""Which layouts, head sizes, quantisations and extras of inference attention go together.

Some chips have a kernel for only a few forms, which the fact `few_forms` says. All is tested when CANN plans the work.
"""

from __future__ import annotations

import torch

from npu_emu.api import Contract, Sparse
from npu_emu_plugins.fused.attention._infer_features import check_block_size, check_features
from npu_emu_plugins.fused.attention._infer_scales import check_scales
from npu_emu_plugins.fused.attention._infer_shapes import (
    BATCHED,
    COMMON_SIZES,
    LATENT_SIZE,
    LAYOUTS,
    TRANSPOSING,
    Inference,
    check_latent,
)

_LATENT_HEADS = 1, 2, 4, 8, 16, 32, 64, 128
_MOST_PACKED_BLOCK = 512
_EXTRAS = {
    "pse_shift": ("pse_shift",),
    "key_shared_prefix": ("key_shared_prefix",),
    "query_padding_size": ("query_padding_size",),
    "kv_padding_size": ("kv_padding_size",),
    "output_scale": ("quant_scale2", "quant_scale_out"),
}


def _takes_packed_kernel(c: Contract, call: Inference) -> bool:
    """Whether the call goes to the kernel for TND that takes any head size up to 256."""
    mode, quick, sink = c["sparse_mode"], c["inner_precise"], c.first("learnable_sink")
    if sink is not None and (call.query.size, sink.dtype) == (64, torch.bfloat16):
        return False
    if call.heads == call.kv_heads:
        suits = not (quick == 1 and c["query"].dtype == torch.bfloat16) and (mode or c["atten_mask"] is None)
    else:
        suits = not quick
    return bool(
        suits
        and c["input_layout"] == "TND"
        and mode in (Sparse.DEFAULT, Sparse.BOTTOM_RIGHT, Sparse.BAND)
        and call.query.size == call.value.size <= 256
        and not call.has_rope
        and not (call.paged and (c["key"].dim() == 4 or c["block_size"] > _MOST_PACKED_BLOCK))
        and not (c["key"].dim() == 5 and call.query.size in COMMON_SIZES)
    )


def _packed_kernel(c: Contract) -> None:
    mask, mode = c["atten_mask"], c["sparse_mode"]
    text = "When attnMask is not provided, sparseMode must be 0"
    c.tiling("atten_mask.for_mode", mask is not None or not mode, text, quoted=True, fact="few_forms")
    text = "When attnMask is provided, sparseMode must be 3 or 4"
    c.tiling("sparse_mode.for_mask", mode or mask is None or not mask.numel(), text, quoted=True, fact="few_forms")
    c.doubt("pse_shift.packed", c["pse_shift"] is None, "pse_shift is documented as unsupported with TND.")
    if (sink := c.first("learnable_sink")) is not None:
        text = "Input dtype of Q and learnable sink must be consistent"
        c.tiling("learnable_sink.same_dtype", sink.dtype == c["query"].dtype, text, quoted=True, fact="few_forms")
        text = "When learnable sink is enabled, innerPrecise shall not be 1, 2 or 3"
        c.tiling("inner_precise.with_sink", not c["inner_precise"], text, quoted=True, fact="few_forms")


def _general_kernel(c: Contract, call: Inference) -> None:
    text = f"With this head size the layout must be one of {', '.join(LAYOUTS)}."
    if c.tiling("input_layout.form", c["input_layout"] in LAYOUTS, text, fact="few_forms") and not call.has_rope:
        _head_sizes(c, call)
    if call.paged and not call.packed and c.kept("block_size.*", "max_block_size"):
        check_block_size(c, call, "few_forms")
    settled = call.packed and c["key"].dim() != 4  # CANN's versions differ in the kernel for such a cache
    if settled and (sink := c.first("learnable_sink")) is not None:
        text = "With these head sizes, this sparse_mode or rope parts, a sink must be bfloat16."
        c.tiling("learnable_sink.bfloat16", sink.dtype == torch.bfloat16, text, fact="few_forms")


def _latent(c: Contract, call: Inference) -> None:
    check_latent(c, call, "few_forms")
    text = f"With rope parts and the head size {LATENT_SIZE}, the heads of query must be one of {list(_LATENT_HEADS)}."
    c.tiling("query.latent_heads", call.heads in _LATENT_HEADS, text, fact="few_forms")


def _head_sizes(c: Contract, call: Inference) -> None:
    """Without rope parts."""
    layout, size = c["input_layout"], call.query.size
    if size != call.value.size:
        text = "Where query and value differ in head size, these must be 192 and 128."
        c.tiling("value.head_size", (size, call.value.size) == (192, 128), text, fact="few_forms")
    elif layout in TRANSPOSING or (layout == "BNSD_BSND" and call.decodes) or c["key"].dim() == 5:
        text = f"With the layout {layout} and this key, the head size must be 64 or 128."
        c.tiling("query.head_size_for_layout", size in COMMON_SIZES, text, fact="few_forms")
    elif call.packed:
        text = f"With {layout} the head size must be one of {c.fact('packed_head_sizes')}, and 512 needs rope parts."
        holds = c.among("packed_head_sizes", size) and size != LATENT_SIZE
        c.tiling("query.packed_head_size", holds, text, fact="packed_head_sizes")


def _extras(c: Contract, call: Inference) -> None:
    simple = c["input_layout"] in BATCHED and not call.has_rope and call.query.size == call.value.size
    needs = f"one of the layouts {', '.join(BATCHED)}, one head size and no rope parts."
    for name, spellings in _EXTRAS.items():
        absent = c.first(*spellings) is None or (name == "pse_shift" and _takes_packed_kernel(c, call))
        c.tiling(f"{name}.plain_form", absent or simple, f"{name} needs {needs}", fact="few_forms")
    mask, mode = c["atten_mask"], c["sparse_mode"]
    if mask is not None and mask.numel() and mode in (Sparse.DEFAULT, Sparse.ALL):
        text = f"With sparse_mode 0 or 1, a mask of two dimensions needs {needs}"
        c.tiling("atten_mask.matrix", mask.dim() != 2 or simple, text, fact="few_forms")
    text = "sparse_mode 9 needs query_rope and key_rope."
    c.tiling("sparse_mode.tree", mode != Sparse.TREE or call.has_rope, text, fact="few_forms")


def _unquantised(c: Contract, call: Inference) -> None:
    _extras(c, call)
    if call.has_rope and call.value.size == LATENT_SIZE:
        _latent(c, call)
    elif _takes_packed_kernel(c, call):
        _packed_kernel(c)
    else:
        _general_kernel(c, call)


def _quantised_output(c: Contract, call: Inference, scale: torch.Tensor) -> None:
    text = "The output's scale must be float32, or bfloat16 for a bfloat16 query."
    allowed = scale.dtype == torch.float32 or scale.dtype == c["query"].dtype == torch.bfloat16
    c.tiling("output_scale.dtype", allowed, text)
    channels = call.heads * call.value.size * (call.query.size // max(call.key.size, 1) or 1)
    c.tiling("output_scale.size", scale.numel() in (1, channels), f"The output's scale needs 1 or {channels} values.")
    if not call.decodes and c.takes("pre_tokens"):
        text = "With an int8 output and sparse_mode 4, pre_tokens and next_tokens cannot be negative."
        any_window = c.has("feature_checkers") and c["key"].dtype == c["query"].dtype
        holds = any_window or c["sparse_mode"] != Sparse.BAND or min(c["pre_tokens"], c["next_tokens"]) >= 0
        c.tiling("window.with_int8_output", holds, text)
        text = "With an int8 output and several query tokens, the head size must be a multiple of 32."
        c.tiling(
            "query.head_size_for_int8", not c.has("few_forms") or call.query.size % 32 == 0, text, fact="few_forms"
        )


def _strides(c: Contract, call: Inference) -> None:
    if not c.has("strided_keys"):  # CANN then copies them
        return
    takes_strides = call.paged and c.has("feature_checkers")  # between blocks, and between the heads of one
    for name in ("key", "value", "key_rope"):
        if (stored := c[name]) is None:
            continue
        part = stored[:1, :1] if takes_strides and stored.dim() > 3 else stored[:1]
        text = f"Each block of {name} must be contiguous."
        if c.tiling(f"{name}.block_contiguous", not call.paged or part.is_contiguous(), text, fact="strided_keys"):
            text = f"a {name} that is not contiguous is documented as unsupported. Pass `{name}.contiguous()`."
            c.doubt(
                f"{name}.contiguous",
                call.paged or stored.is_contiguous() or name == "key_rope",  # vllm-ascend strides its blocks
                text,
                fact="strided_keys",
            )


def check_forms(c: Contract, call: Inference) -> None:
    query, key = c["query"], c["key"]
    text = f"inner_precise must be 0, 1, 2 or 3, but is {c.first('inner_precise')}."
    c.tiling("inner_precise.value", (c.first("inner_precise") or 0) in range(4), text)
    text = "In a cache of [blocks, block size, H], H cannot exceed 65535."
    c.tiling("key.paged_width", not call.paged or key.dim() != 3 or key.shape[2] <= 65535, text)
    if query.dtype == torch.int8:
        text = "An int8 query needs several tokens, and cannot be paged."
        c.tiling("query.int8_form", not (call.paged or call.decodes), text)
    if (prefix := c.first("key_shared_prefix")) is not None and c.kept("key_shared_prefix.*"):
        c.same_dtype("key", "key_shared_prefix", "value_shared_prefix")
        used, text = (
            c["actual_shared_prefix_len"] or [0],
            "actual_shared_prefix_len must be one length within the prefix.",
        )
        c.tiling("actual_shared_prefix_len.range", len(used) == 1 and 0 <= used[0] <= call.stored(prefix).tokens, text)
        padded = c["kv_padding_size"] is not None and bool(call.key_lengths)
        padded |= c["query_padding_size"] is not None and not call.decodes
        c.tiling("key_shared_prefix.padded", not padded, "A shared prefix cannot have left padding.")
    if (scale := c.first(*_EXTRAS["output_scale"])) is not None:
        _quantised_output(c, call, scale)
    _strides(c, call)
    if not c.kept("*dtype", "key_scale.*", "key_rope.*", "rope*", "sparse_mode.range"):
        return
    if c.has("feature_checkers"):
        check_features(c, call)
    if key.dtype != query.dtype:
        if query.element_size() > 1 and c.kept("*_lengths.*", "block_*"):
            check_scales(c, call)
    elif c.has("few_forms") and query.dtype != torch.int8 and c["input_layout"] != "NSD":
        _unquantised(c, call)
