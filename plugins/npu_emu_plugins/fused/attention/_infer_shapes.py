"""The shapes and lengths that the inference attention operators take. CANN tests them all when it plans the work."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_emu.api import Contract, Sparse, cann_name
from npu_emu_plugins.fused.attention._common import COMPRESSED, Sizes, differences, sizes

BATCHED = "BSH", "BSND", "BNSD", "BNSD_BSND"
TRANSPOSING = "NTD", "BSH_BNSD", "BSND_BNSD", "NTD_TND"
LAYOUTS = *BATCHED, "TND", *TRANSPOSING
"""Those of all but latent attention, which has rope parts and the head size `LATENT_SIZE`."""
LATENT_SIZE = 512
COMMON_SIZES = 64, 128

_LATENT_LAYOUTS = "BSH", "BSND", "BNSD", "TND", "BNSD_NBSD", "BSND_NBSD", "BSH_NBSD", "TND_NTD"
_LATENT_MODES = Sparse.DEFAULT, Sparse.BOTTOM_RIGHT, Sparse.BAND, Sparse.TREE
_BLOCK_BYTES = 32
_TRIANGULAR = Sparse.TOP_LEFT, Sparse.BOTTOM_RIGHT, Sparse.BAND
_SIZES = "*heads*", "query.width", "key.batch", "key.head_size", "value.shape"  # what `Inference` relies on
_VALUES_PER_ELEMENT = {torch.int32: (8,), torch.uint8: (1, 2), torch.float4_e2m1fn_x2: (2,)}


class Inference:
    """The sizes of a call whose tensors have the ranks of their layouts."""

    def __init__(self, c: Contract) -> None:
        self.layout = c["input_layout"].partition("_")[0]
        self.packed = "T" in self.layout
        self.block_table = c.first("block_table")
        self.paged = self.block_table is not None
        self.has_rope = c.first("query_rope") is not None
        self.heads = c.first("num_heads", "num_query_heads")
        self.kv_heads = c["num_key_value_heads"] or self.heads
        self.query = sizes(c["query"], self.layout, self.heads)
        self.key = self.stored(c["key"])
        self.value = self.stored(c["value"])
        self.splits_heads = "H" in self.layout or (self.paged and c["key"].dim() == 3)
        self.decodes = self.query.tokens == 1 and not self.packed
        self.query_lengths = list(c.first("actual_seq_lengths", "actual_seq_qlen") or ())
        self.key_lengths = list(c.first("actual_seq_lengths_kv", "actual_seq_kvlen", "actual_seq_lengths") or ())
        self.sequences = len(self.query_lengths) if self.packed else self.query.batches
        self.capacity = self.key.tokens * (self.block_table.shape[-1] if self.paged else 1)

    def stored(self, x: Tensor) -> Sizes:
        """Of keys or values. In a paged cache each block counts as a batch."""
        if not self.paged:
            return sizes(x, self.layout, self.kv_heads)
        if x.dim() == 5:
            blocks, heads, strips, tokens, width = x.shape
            return Sizes(blocks, heads, tokens, strips * width)
        return sizes(x, "BSH" if x.dim() == 3 else "BNSD", self.kv_heads)

    def longest(self) -> tuple[int, int]:
        """The most queries and keys that a mask or a bias has to cover."""
        rows = max(differences(self.query_lengths), default=0) if self.packed else self.query.tokens
        lengths = differences(self.key_lengths) if self.packed and not self.paged else self.key_lengths
        return rows, max(lengths, default=self.capacity)


def check_shapes(c: Contract, mode: int) -> bool:
    """Whether the sizes make sense."""
    if c.kept("value.*rank", "query.rank"):
        c.tiling("key.rank", c["key"].dim() == c["value"].dim(), "key and value must have the same number of dims.")
    if not (c["query"].numel() and c["key"].numel()):
        return False
    if (table := c.first("block_table")) is not None:
        c.tiling("block_table.rank", table.dim() == 2, "the dim of block table must be 2 when PA enable", quoted=True)
    if c.kept("*rank", "input_layout.*", "num_heads.positive"):
        _sizes(c, Inference(c), mode)
        return c.kept(*_SIZES, "max_head_size")
    _table_dtype(c)
    _mask_dtype(c)
    return False


def check_latent(c: Contract, call: Inference, fact: str) -> None:
    when = f"With rope parts and the head size {LATENT_SIZE},"
    text = f"{when} the layout must be one of {', '.join(_LATENT_LAYOUTS)}."
    c.tiling("input_layout.latent", c["input_layout"] in _LATENT_LAYOUTS, text, fact=fact)
    c.tiling("key.latent_heads", call.kv_heads == 1, f"{when} key must have one head.", fact=fact)
    text = f"{when} sparse_mode must be 0, 3, 4 or 9."
    c.tiling("sparse_mode.latent", c["sparse_mode"] in _LATENT_MODES, text, fact=fact)


def _sizes(c: Contract, call: Inference, mode: int) -> None:
    _heads(c, call)
    if c.kept("*heads*", "query.width") or not call.splits_heads:
        _head_sizes(c, call)
    if call.paged:
        _pages(c, call)
    _lengths(c, call)
    _rope(c, call)
    _prefix(c, call)
    _mask(c, call, mode)
    _biases(c, call)
    _padding(c, call)


def _heads(c: Contract, call: Inference) -> None:
    q, k, v = call.query, call.key, call.value
    heads, kv_heads = call.heads, call.kv_heads
    text = f"numHeads({heads}) or numKeyValueHeads({kv_heads}) is negative!"
    if c.tiling("num_key_value_heads.positive", kv_heads > 0, text, quoted=True):
        text = f"numHeads({heads}) must be divisible by numKeyValueHeads({kv_heads})!"
        c.tiling("num_key_value_heads.divides", heads % kv_heads == 0, text, quoted=True)
    c.tiling(
        "query.heads",
        q.heads == heads or not c.kept("num_key_value_heads.divides"),
        f"numHeads({q.heads}) in query shape must be equal to numHeads({heads}) in attr!",
        quoted=True,
    )
    c.tiling(
        "key.heads",
        k.heads == kv_heads or not c.kept("*heads*"),
        f"numHeads({k.heads}) in key shape do not match numKeyValueHeads({kv_heads}) in attr!",
        quoted=True,
    )
    c.tiling(
        "value.shape",
        k.leading == v.leading or not c.kept("key.heads"),
        f"the shapes of key {list(c['key'].shape)} and value {list(c['value'].shape)} differ.",
    )
    c.tiling(
        "key.batch",
        call.paged or q.batches == k.batches or not c.kept("value.shape"),
        "query, key and value must have the same batch size.",
    )
    if "H" in call.layout and c.kept("*heads*"):
        c.tiling(
            "query.width", c["query"].shape[2] % heads == 0, f"the query's H must be a multiple of numHeads({heads})."
        )
    if (limit := c.number("max_group_size")) and not call.has_rope and c.kept("*heads*"):
        holds, text = heads <= limit * kv_heads, f"numHeads / numKeyValueHeads cannot be larger than {limit}"
        if (q.size in COMMON_SIZES or call.packed) and c.has("few_forms"):  # the newer kernels do not test it
            c.doubt("key.group_size", holds, text, fact="max_group_size")
        else:
            c.tiling("max_group_size", holds, text, quoted=True)


def _head_sizes(c: Contract, call: Inference) -> None:
    size, stored = call.query.size, call.key.size
    key_sizes = [stored * count for count in _VALUES_PER_ELEMENT.get(c["key"].dtype, (1,))]
    c.tiling(
        "key.head_size",
        size in key_sizes or not c.kept("key.dtype", "value.same_dtype"),
        f"the head dim of query({size}) and of key({stored}) must be equal.",
    )
    if not c.kept("key.head_size"):
        return
    if limit := c.number("max_head_size"):
        c.tiling(
            "max_head_size",
            size <= limit,
            f"D should be less than or equal to {limit} of Q/KV shape! but now D = {size}.",
            quoted=True,
        )
    if (multiple := c.number("head_size_multiple")) and not (call.decodes or call.packed):
        c.tiling(
            "head_size_multiple",
            size % multiple == 0,
            f"D should be {multiple} elements aligned when with FP16/BF16 dtype!",
            quoted=True,
        )


def _table_dtype(c: Contract) -> None:
    if (table := c.first("block_table")) is not None:
        c.tiling(
            "block_table.dtype", table.dtype == torch.int32, "blockTable only support int32 when PA enable", quoted=True
        )


def _pages(c: Contract, call: Inference) -> None:
    table, block = call.block_table, c["block_size"]
    _table_dtype(c)
    c.tiling(
        "block_table.rows",
        len(table) >= call.sequences,
        f"block table shape should be [{call.sequences}, >=1], now is {list(table.shape)} when PA enable",
    )
    c.tiling(
        "key_lengths.paged", call.key_lengths, "the key/value's actual sequence lengths are required when PA enable"
    )
    c.tiling(
        "block_size.zero", block, "When Page Attention is enabled, input attribute blocksize can not be 0.", quoted=True
    )
    c.tiling(
        "block_size.of_key",
        block in (0, call.key.tokens),
        f"the blocks of key {list(c['key'].shape)} must hold blocksize({block}) tokens when PA enable",
    )
    if (limit := c.number("max_block_size")) and c.kept("block_size.*"):
        step = _BLOCK_BYTES // c["key"].element_size()
        c.tiling(
            "max_block_size",
            block % step == 0 and block <= limit,
            f"block size({block}) should be a multiple of {step}, and can't greater than {limit} when PA enable",
            quoted=True,
        )
    padded = any(c.first(name) is not None for name in ("query_padding_size", "kv_padding_size"))
    c.tiling("padding.paged", not padded, "when page attention is used, left padding is not supported!", quoted=True)
    c.tiling(
        "key_shared_prefix.paged",
        c.first("key_shared_prefix") is None,
        "when page attention is used, a prefix is not supported!",
    )


def _each_length(c: Contract, lengths: list[int], owner: str, count: int, most: int) -> None:
    whose = "query" if owner == "query" else "key/value"
    c.tiling(
        f"{owner}_lengths.count",
        len(lengths) <= 1 or len(lengths) >= count,
        f"Dim({len(lengths)}) of the {whose}'s actual sequence lengths must equal to 1 "
        f"or greater than or equal to batch size({count})!",
        quoted=True,
    )
    for index, each in enumerate(lengths[:count]):
        c.tiling(
            f"{owner}_lengths.range",
            0 <= each <= most,
            f"The {whose}'s actual sequence lengths[{index}]({each}) must be in range[0, {most}]!",
            quoted=True,
        )


def _running_totals(c: Contract, call: Inference) -> None:
    """Packed sequences are given by where they end. Paged keys are the exception, with a length each."""
    rows, columns = call.query_lengths, call.key_lengths
    when = f"When layout is {c['input_layout']}"
    for owner, name, ends in ("query", "Q", rows), ("key", "KV", columns):
        text = f"{when}, actualSequenceLength{name} is required, but the number of element in it is 0!"
        c.tiling(f"{owner}_lengths.required", ends or not c.kept(f"{owner}_lengths.paged"), text, quoted=True)
    if not (rows and columns):
        return
    c.tiling(
        "query_lengths.order",
        min(differences(rows)) >= 0,
        f"{when}, the query's actual sequence lengths must be not decreasing",
        quoted=True,
    )
    c.tiling(
        "query_lengths.total",
        rows[-1] == call.query.tokens or not c.kept("query_lengths.order"),
        f"{when}, queryT({call.query.tokens}) must be equal to the last element of actualSequenceLengthQ({rows[-1]})",
        quoted=True,
    )
    if call.paged:
        return
    c.tiling(
        "key_lengths.packed_count",
        len(rows) == len(columns),
        f"{when}, the length of actualSequenceLengthQ({len(rows)}) and "
        f"actualSequenceLengthKV({len(columns)}) must be equal.",
        quoted=True,
    )
    c.tiling(
        "key_lengths.order",
        min(differences(columns)) >= 0,
        f"{when}, the key/value's actual sequence lengths must be not decreasing",
        quoted=True,
    )
    detail = (
        f"{when} and PA not enabled, keyT({call.key.tokens}) and valueT({call.value.tokens}) "
        f"must be equal to the last element of actualSeqenceLengthKV({columns[-1]})"
    )
    c.tiling("key_lengths.total", columns[-1] <= call.key.tokens, detail, quoted=True)
    if c.has("exact_lengths") and c.kept("key_lengths.*"):
        c.tiling("key_lengths.short", columns[-1] >= call.key.tokens, detail, fact="exact_lengths")


def _lengths(c: Contract, call: Inference) -> None:
    if not call.packed and not call.decodes and c.kept("query.tokens", "key.batch"):
        _each_length(c, call.query_lengths, "query", call.sequences, call.query.tokens)
    if (not call.packed or call.paged) and c.kept("key.batch"):
        _each_length(c, call.key_lengths, "key", call.sequences, call.capacity)
    if call.packed:
        _running_totals(c, call)


def _rope(c: Contract, call: Inference) -> None:
    query, key = c.first("query_rope"), c.first("key_rope")
    if query is None or key is None:
        return
    if not c.tiling(
        "rope.rank", query.dim() == c["query"].dim() and key.dim() == c["key"].dim(), "a rope part has the wrong rank."
    ):
        return
    q, k = sizes(query, call.layout, call.heads), call.stored(key)
    c.tiling(
        "rope.shape",
        (q.leading, k.leading, q.size) == (call.query.leading, call.key.leading, k.size) or not c.kept(*_SIZES),
        "query_rope and key_rope must match query and key in every axis but D, and each other in D.",
    )
    c.tiling(
        "query_rope.same_dtype",
        query.dtype == c["query"].dtype or not c.kept("query.dtype", "key.same_dtype"),
        "query_rope must have the dtype of query.",
    )
    if c["key"].dtype == c["query"].dtype and c["key"].element_size() > 1:
        c.tiling("key_rope.same_dtype", key.dtype == c["key"].dtype, "key_rope must have the dtype of key.")
    if not c.kept("rope.shape", *_SIZES):
        return
    found = f"{call.query.size}+{q.size}"
    c.tiling(
        "rope_head_sizes",
        c.among("rope_head_sizes", found),
        f"with rope parts, the head sizes must be one of {c.fact('rope_head_sizes')}, but are {found}.",
    )


def _prefix(c: Contract, call: Inference) -> None:
    key, value = c.first("key_shared_prefix"), c.first("value_shared_prefix")
    if key is None or value is None:
        return
    text = "a shared prefix must have the number of dims of key."
    c.tiling("key_shared_prefix.rank", key.dim() == value.dim() == c["key"].dim(), text)
    if not c.kept("key_shared_prefix.*", *_SIZES):
        return
    found = [call.stored(key), call.stored(value)]
    wanted = [each._replace(batches=1, tokens=found[0].tokens) for each in (call.key, call.value)]
    c.tiling(
        "key_shared_prefix.shape",
        found == wanted,
        "the shared prefixes must have a batch of 1, one length, and the heads of key and value.",
    )


def _covers_scores(c: Contract, call: Inference, argument: str, name: str) -> None:
    """A mask or a bias may be larger than the scores. For one token, its first axis is always the batch."""
    if not c.kept("*_lengths.*", "query.tokens", "key_shared_prefix.*", "key.batch", "value.shape", "block_size.*"):
        return
    table, (rows, columns) = c[argument], call.longest()
    if (prefix := c.first("key_shared_prefix")) is not None:
        columns += (c["actual_shared_prefix_len"] or [call.stored(prefix).tokens])[0]
    height, width = (1, 1, *table.shape)[-2:]
    if argument == "pse_shift" and height == 1 < rows and c.has("feature_checkers"):
        c.doubt("pse_shift.one_row", False, "pse_shift is documented to need a row for each query token.")
        rows = 1
    batches = len(table) if table.dim() > (0 if call.decodes else 2) else 1
    c.tiling(
        f"{argument}.covers",
        2 <= table.dim() <= 4 and batches in (1, call.sequences) and height >= rows and width >= columns,
        f"{name} batch({batches}) must be 1 or {call.sequences}, {name} Q_S({height}) must be larger than "
        f"sQ({rows}), {name} KV_S({width}) must be larger than sK({columns}), please check",
        quoted=True,
    )


def _tree_mask(c: Contract, call: Inference, mask: Tensor) -> None:
    """A square for each sequence's draft tokens. Those of packed sequences are laid end to end."""
    if call.packed:
        shape = [sum(each * each for each in differences(call.query_lengths))]
    else:
        shape = [call.sequences, call.query.tokens, call.query.tokens]
    c.tiling(
        "atten_mask.tree_shape",
        list(mask.shape) == shape,
        f"attenMask shape must be {shape} when sparse mode = {Sparse.TREE.value}",
        quoted=True,
    )


def _mask_dtype(c: Contract) -> None:
    if (mask := c["atten_mask"]) is not None and mask.numel():
        text = f"invalid maskType dtype[{cann_name(mask.dtype)}], maskType should be bool, int8 or uint8"
        c.tiling("atten_mask.dtype", mask.element_size() == 1, text, quoted=True)


def _mask(c: Contract, call: Inference, mode: int) -> None:
    mask = c["atten_mask"]
    heeds_mode = call.has_rope or not call.decodes or c.has("feature_checkers")  # a path for one token has no window
    second_version = c.takes("num_query_heads")
    known = Sparse.DEFAULT <= mode <= Sparse.BAND or (mode == Sparse.TREE and second_version)
    c.tiling("sparse_mode.range", known or not heeds_mode, f"sparse_mode = {mode} is out of range.", quoted=True)

    when = f"when sparse mode = {mode}"
    needs_triangle = f"attenMask shape must be (2048, 2048) or (1, 2048, 2048) or (1, 1, 2048, 2048) {when}"
    if mask is None or not mask.numel():
        detail = needs_triangle if mode in _TRIANGULAR else f"attenMask is required {when}"
        c.tiling(
            "atten_mask.required",
            mode == Sparse.DEFAULT or call.query.tokens <= 1 or not c.kept("sparse_mode.range"),
            detail,
            quoted=mode in _TRIANGULAR,
        )
        return
    _mask_dtype(c)
    if not c.kept("sparse_mode.range"):
        return
    compressed = mask.shape[-2:] == COMPRESSED and mask.shape[:-2].numel() == 1
    if mode == Sparse.TREE:
        _tree_mask(c, call, mask)
    elif mode in _TRIANGULAR and (heeds_mode or compressed):
        c.tiling("atten_mask.compressed_shape", compressed, needs_triangle, quoted=True)
    else:
        _covers_scores(c, call, "atten_mask", "attenMask")
        text = "When Layout is TND, sparseMode = 0 not support attentionMask."
        c.doubt("atten_mask.packed", not call.packed or c.has("feature_checkers"), text)
    if mode in (Sparse.DEFAULT, Sparse.BAND) and heeds_mode:
        c.tiling(
            "window.empty",
            c["pre_tokens"] + c["next_tokens"] >= 0,
            "nexttoken line should be higher than pretoken line.",
            quoted=True,
        )


def _biases(c: Contract, call: Inference) -> None:
    if (pse := c["pse_shift"]) is not None:
        dtype = torch.float16 if c["query"].dtype == torch.int8 else c["query"].dtype
        c.tiling(
            "pse_shift.form",
            pse.dim() == 4 and pse.shape[1] == call.heads and pse.dtype == dtype,
            f"pse_shift must have the dtype {cann_name(dtype)} and the shape [B or 1, Q_N, Q_S, KV_S].",
        )
        if c.kept("pse_shift.form"):
            _covers_scores(c, call, "pse_shift", "pseShift")
    if (sink := c.first("learnable_sink")) is not None:
        c.tiling(
            "learnable_sink.shape", sink.shape == (call.heads,), f"the shape of learnable_sink must be [{call.heads}]."
        )
        text = "Only layout TND/NTD_TND and valueD = 128/64 supported learnable_sink"
        c.doubt("learnable_sink.layout", call.packed or c.has("feature_checkers"), text)


def _padding(c: Contract, call: Inference) -> None:
    for name, owner, lengths in ("query", "Query", call.query_lengths), ("kv", "KV", call.key_lengths):
        if (padding := c.first(f"{name}_padding_size")) is not None:
            c.tiling(
                f"{name}_padding_size.size", padding.numel() == 1, f"{owner} PaddingSize input is invalid!", quoted=True
            )
            c.tiling(
                f"{name}_padding_size.packed",
                not call.packed,
                "when layout is TND, left padding is not supported!",
                quoted=True,
            )
            c.doubt(
                f"{name}_padding_size.lengths",
                lengths,
                f"if {owner} has leftpadding, its actual sequence lengths are required!",
            )
