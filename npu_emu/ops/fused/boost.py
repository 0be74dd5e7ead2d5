"""Kernels of the Ascend Transformer Boost operators. Each writes into its arguments, and reads lengths on the host."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu_emu.ops import atb
from npu_emu.ops.fused.positions import rotary_mul
from npu_emu.ops.fused.precision import widened
from npu_emu.ops.fused.registry import fused

atb.install()


def _nothing(*_: Any, **__: Any) -> None:
    """The fake kernel of an operator that returns nothing."""


def _attend(out: Tensor, heads: int, kv_heads: int, scale: float, sequences: Iterable[tuple[Any, ...]]) -> None:
    """Each sequence is its query, key and value, tokens first, and an additive mask or None."""
    start = 0
    for query, key, value, mask in sequences:
        if len(query) and len(key):
            counts = zip((query, key, value), (heads, kv_heads or heads, kv_heads or heads), strict=True)
            q, k, v = (widened(each).reshape(len(each), count, -1).transpose(0, 1)[None] for each, count in counts)
            result = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
            rows = out[start : start + len(query)]
            rows.copy_(result[0].transpose(0, 1).reshape(rows.shape))
        start += len(query)


def _split(tokens: Tensor, lengths: Tensor) -> list[Tensor]:
    """Tokens after the last sequence are padding."""
    return list(tokens[: int(lengths.sum())].split(lengths.tolist()))


def _paged(cache: Tensor, table: Tensor, lengths: Tensor) -> Iterator[Tensor]:
    for blocks, length in zip(table, lengths.tolist(), strict=False):
        yield cache[blocks[: -(-length // cache.shape[1])].long()].flatten(0, 1)[:length]


@fused("_npu_paged_attention", fake=_nothing)
def paged_attention(query: Tensor, keys: Tensor, values: Tensor, *rest: Any, workspace: Tensor | None = None) -> None:
    """One new token of each sequence attends to its cached ones."""
    kv_heads, heads, scale, table, lengths, out = rest
    cached = zip(query.split(1), _paged(keys, table, lengths), _paged(values, table, lengths), strict=False)
    _attend(out, heads, kv_heads, scale, ((*each, None) for each in cached))


@fused("_npu_paged_attention_get_workspace")
def paged_attention_workspace(query: Tensor, *_: Any) -> Tensor:
    """Empty, since no workspace is needed here. The chip's size is not emulated."""
    return query.new_empty(0, dtype=torch.uint8)


@fused("_npu_paged_attention_mla", fake=_nothing)
def latent_attention(query: Tensor, keys: Tensor, *rest: Any) -> None:
    """The values are the leading features of the keys."""
    *settings, width, out = rest
    paged_attention(query, keys, keys[..., :width], *settings, out)


@fused("_npu_paged_attention_splitfuse", fake=_nothing)
def chunked_attention(query: Tensor, keys: Tensor, values: Tensor, table: Tensor, *rest: Any) -> None:
    """The mask is added to the scores, and has a row for each query token."""
    lengths, mask, new, kv_heads, heads, scale, out = rest
    masks = (widened(rows[:, :length]) for rows, length in zip(_split(mask, new), lengths.tolist(), strict=True))
    cached = (_paged(each, table, lengths) for each in (keys, values))
    _attend(out, heads, kv_heads, scale, zip(_split(query, new), *cached, masks, strict=False))


def _corners(mask: Tensor | None, lengths: Tensor) -> Iterator[Tensor | None]:
    """Each sequence's part of a mask that all share, or that has a leading axis of sequences."""
    for index, length in enumerate(lengths.tolist()):
        if mask is None:
            yield None
            continue
        part = (mask if mask.dim() == 2 else mask[index % len(mask)])[..., :length, :length]
        yield part == 0 if mask.dtype == torch.bfloat16 else widened(part)


@fused("_npu_flash_attention", fake=_nothing)
def flash_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any) -> None:
    """A float16 mask is added to the scores, and a bfloat16 one hides where it is not zero."""
    lengths, scale, heads, kv_heads, out = rest
    parts = (_split(each, lengths) for each in (query, key, value))
    _attend(out, heads, kv_heads, scale, zip(*parts, _corners(mask, lengths), strict=True))


@fused("_npu_flash_attention_unpad", fake=_nothing)
def unmasked_attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> None:
    flash_attention(query, key, value, None, *rest)


@fused("_npu_reshape_and_cache_siso", fake=_nothing)
def store(tokens: Tensor, cache: Tensor, slots: Tensor) -> None:
    """A negative slot is skipped. A cache whose last axes are not the tokens' is taken to be tiled as NZ."""
    by_slot = cache if cache.shape[2:] == tokens.shape[1:] else cache.transpose(1, 2)
    rows = (slots[: len(tokens)] >= 0).nonzero()[:, 0]
    chosen, size = slots[rows].long(), by_slot.shape[1]
    by_slot[chosen // size, chosen % size] = tokens[rows].reshape(-1, *by_slot.shape[2:])


@fused("_npu_reshape_and_cache", fake=_nothing)
def store_both(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    store(key, keys, slots)
    store(value, values, slots)


@fused("_npu_rotary_embedding", fake=_nothing)
def rotary_embedding(positions: Tensor, query: Tensor, key: Tensor, size: int, table: Tensor, neox: bool) -> None:
    """The table has a row of cosines and then sines for each position."""
    halves = table[positions.flatten().long(), None].to(query.dtype).chunk(2, -1)
    cos, sin = (each.repeat(1, 1, 2) if neox else each.repeat_interleave(2, -1) for each in halves)
    for x in query, key:
        turned = rotary_mul(x.reshape(len(cos), -1, size), cos, sin, "half" if neox else "interleave")
        x.copy_(turned.view(x.shape))


@fused("_npu_matmul_add_fp32", fake=_nothing)
def accumulate_product(x: Tensor, weight: Tensor, total: Tensor) -> None:
    """The first factor is transposed, as for a weight's gradient."""
    total.add_(widened(x).mT @ widened(weight))


@fused("_npu_quantize_per_tensor", fake=_nothing)
def quantize(x: Tensor, scale: Tensor, zero_point: Tensor, y: Tensor) -> None:
    steps = (widened(x) / scale).round()
    y.copy_((steps + zero_point if zero_point.numel() else steps).clamp(-128, 127))
