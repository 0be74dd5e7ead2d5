"""The gradient operators of `npu_fusion_attention`. They refuse some calls that the forward pass takes."""

from __future__ import annotations

from itertools import dropwhile

import torch

from npu_emu.api import Contract, Sparse, constraints
from npu_emu_plugins.fused.attention._common import differences, sizes
from npu_emu_plugins.fused.attention.training import (
    ALIBI_ROWS,
    SLOPES,
    SOURCES,
    Lengths,
    check_call,
    longest,
    running_totals,
)

_SOURCES = SOURCES | {"source": "hicann/ops-transformer: attention/flash_attention_score_grad"}
_STATISTIC_COPIES = 8
_GENERAL = "general_gradient_tiling"  # the fact for what only the tiling that takes any shape tests
_WINDOWED = Sparse.DEFAULT, Sparse.BAND, Sparse.BOTTOM_RIGHT_THEN_BAND, Sparse.BAND_THEN_TOP_LEFT


def _forward_results(c: Contract, layout: str) -> None:
    query, dy = c["query"], c["dy"]
    if c.kept("dy.rank"):
        c.tiling("dy.shape", dy.shape[:-1] == query.shape[:-1], "the shape of dy must be that of the forward output.")
    q = sizes(query, layout, c["head_num"])
    expected = (*((q.tokens, q.heads) if layout == "TND" else q.leading), _STATISTIC_COPIES)
    by_head = layout == "TND" and not c["softmax_layout"]
    for name, shape in ("softmax_max", expected), ("softmax_sum", expected), ("attention_in", dy.shape):
        given = c.tiling(f"{name}.missing", c[name] is not None, f"{name} of the forward pass is missing.")
        if given and (name != "attention_in" or c.kept("dy.*")):
            text = f"the shape of {name} must be {list(shape)}, not {list(c[name].shape)}."
            fact = "packed_statistics_shape" if by_head and name != "attention_in" else f"{name}.shape"
            c.tiling(f"{name}.shape", c[name].shape == shape, text, fact=fact)


def _window(c: Contract) -> tuple[int, int]:
    return c.first("pre_tockens", "pre_tokens"), c.first("next_tockens", "next_tokens")


def _packed(c: Contract, lengths: Lengths) -> None:
    ends = [running_totals(c, name) for name in ("actual_seq_qlen", "actual_seq_kvlen")]
    steps = zip(*map(differences, ends), *ends, strict=True)
    holds = not any(all(step[2:]) for step in dropwhile(lambda step: min(step[:2]) >= 0, steps))
    text = "Once actual_seq_qlen or actual_seq_kvlen falls, the rest must be zeros."
    c.tiling("actual_seq_qlen.order", holds, text, fact=_GENERAL)
    if (mask := c["atten_mask"]) is None:
        return
    mode = c["sparse_mode"]
    if mode in (Sparse.DEFAULT, Sparse.ALL) and c.has("gradient_needs_longest_mask") and c.kept("atten_mask.*"):
        text = f"In backward, atten_mask must be as large as the longest sequence, {list(longest(lengths))}."
        c.tiling("gradient_needs_longest_mask", mask.shape[-2:] == longest(lengths), text)
    if mode in _WINDOWED and len(set(lengths)) > 1:  # equal sequences may be taken as a batch
        text = "In backward, the window of packed sequences must hold more than one key."
        c.tiling("window.one_key", sum(_window(c)) != 0, text, fact=_GENERAL)


def _pse(c: Contract, layout: str, lengths: Lengths) -> None:
    shape, (rows, _) = c["pse"].shape, longest(lengths)
    if shape[2] == ALIBI_ROWS and (layout == "TND" or rows > ALIBI_ROWS):
        before, after = _window(c)
        holds = c["sparse_mode"] not in (Sparse.DEFAULT, Sparse.BAND) or (before >= rows and after == 0)
        text = f"In backward, the last {ALIBI_ROWS} rows of ALiBi need a causal window over the whole sequence."
        c.tiling("pse.alibi_window", holds, text)
    else:
        text = "In backward, a pse of one row must have an entry for each batch."
        c.tiling("pse.one_row", shape[2] == rows or shape[0] == len(lengths), text, fact=_GENERAL)


@constraints(
    "npu_fusion_attention_grad", "npu_fusion_attention_grad_v2", kernel="aclnnFlashAttentionScoreGrad", **_SOURCES
)
@constraints("npu_fusion_attention_grad_v3", kernel="aclnnFlashAttentionScoreGrad", reads_values=True, **_SOURCES)
def fusion_attention_grad(c: Contract) -> None:
    """as the forward operator, with its output and statistics, and fewer forms of masks, windows, pse and sinks"""
    if not (lengths := check_call(c, "aclnnFlashAttentionUnpaddingScoreGrad")):
        return
    layout, pse = c["input_layout"].upper(), c["pse"]
    c.same_dtype("query", "dy")
    if c["sink"] is not None and c.has("sink_needs_halves"):
        text = "In backward, a sink needs a query of float16 or bfloat16."
        c.require("sink_needs_halves", c["query"].dtype != torch.float32, text)
    _forward_results(c, layout)
    if layout == "TND":
        _packed(c, lengths)
    if pse is not None:
        if pse.dim() == 4 and c.first("pse_type") not in SLOPES and c.kept("pse*"):
            _pse(c, layout, lengths)
        text = "CANN documents the gradient of pse as unused, so the chip may leave it unset."
        c.note("pse.gradient", not pse.requires_grad, "unverified", text)
