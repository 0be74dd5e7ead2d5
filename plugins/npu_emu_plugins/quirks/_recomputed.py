"""Attention that keeps what the chip's fused kernel keeps, for the calls that torch's fused CPU kernel cannot take."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from npu_emu.api import declare

_SCORES_PER_BLOCK = 1 << 18  # enough to hide the cost of Python, and few enough to stay in the cache

_ARGUMENTS = "Tensor query, Tensor key, Tensor value, Tensor? mask, float keep, bool causal, float scale"

_Block = tuple[slice, slice]
"""Some batch entries and some key heads."""


@cache
def _bit_values() -> Tensor:
    return 2 ** torch.arange(8, dtype=torch.float32, device="cpu")


@lru_cache(maxsize=16)
def _factors_by_byte(keep: float) -> Tensor:
    return (torch.arange(256, device="cpu").unsqueeze(1) & _bit_values().long() != 0).float() / keep


def _draw_bits(count: int, keep: float, generator: torch.Generator | None) -> Tensor:
    """At least `count` bits, eight to a byte, each set with the probability `keep`."""
    flags = torch.rand(math.ceil(count / 8), 8, generator=generator).lt_(keep)
    return (flags @ _bit_values().to(flags.dtype)).to(torch.uint8)


def _dropout_factors(bits: Tensor, keep: float, shape: torch.Size) -> Tensor:
    """`1 / keep` for each bit that is set, and 0 for the others."""
    return _factors_by_byte(keep).index_select(0, bits.int()).view(-1)[: shape.numel()].view(shape)


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    """A view of shape [batch, key heads, heads that share a key head, length, size]."""
    return tensor.unflatten(1, (key_heads, -1))


class _Scores:
    """Works on one block at a time, in float32, so that few scores exist at once."""

    def __init__(self, query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float) -> None:
        batch, heads, length, _ = query.shape
        _, key_heads, key_length, _ = key.shape
        self.query, self.key, self.scale = _by_key_head(query, key_heads), key.unsqueeze(2), scale
        if causal:
            mask = query.new_ones(length, key_length, dtype=torch.bool).tril_()
        self.visible = None if mask is None else _by_key_head(mask.expand(batch, heads, length, key_length), key_heads)

    def blocks(self) -> list[_Block]:
        batch, key_heads, group, length, _ = self.query.shape
        heads = max(_SCORES_PER_BLOCK // (group * length * self.key.size(-2)), 1)
        entries = max(heads // key_heads, 1)
        return [
            (slice(entry, entry + entries), slice(head, head + heads))
            for entry in range(0, batch, entries)
            for head in range(0, key_heads, heads)
        ]

    def weights(self, block: _Block) -> Tensor:
        scores = (self.query[block].float() @ self.key[block].float().mT).mul_(self.scale)
        if self.visible is None:
            return scores.softmax(-1)
        # A finite floor, since a row that sees nothing must give zeros, and some chips have no infinity.
        visible = self.visible[block]
        return scores.where(visible, torch.finfo(scores.dtype).min).softmax(-1).mul_(visible)


def _bytes_by_block(query: Tensor, key: Tensor) -> list[int]:
    scores = _Scores(query, key, None, False, 1)
    sizes = (len(range(query.size(0))[entries]) * len(range(key.size(1))[heads]) for entries, heads in scores.blocks())
    return [math.ceil(size * math.prod(scores.query.shape[2:4]) * key.size(2) / 8) for size in sizes]


def _empty_results(query: Tensor, key: Tensor, value: Tensor, mask: Any, keep: float, *_: Any) -> tuple[Tensor, Tensor]:
    bits = query.new_empty(sum(_bytes_by_block(query, key)) if keep < 1 else 0, dtype=torch.uint8)
    return query.new_empty((*query.shape[:3], value.size(3))), bits


def _empty_gradients(gradient: Tensor, bits: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in inputs[:3])


@declare(f"npu_emu::blocked_attention({_ARGUMENTS}, Generator? generator) -> (Tensor, Tensor)", fake=_empty_results)
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    keep: float,
    causal: bool,
    scale: float,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor]:
    """One operator, as on the chip, so that the blocks are no part of the device's memory."""
    scores, (output, all_bits) = _Scores(query, key, mask, causal, scale), _empty_results(query, key, value, mask, keep)
    outputs, values = _by_key_head(output, key.size(1)), value.unsqueeze(2)
    bits = all_bits.split(_bytes_by_block(query, key)) if keep < 1 else None
    for number, block in enumerate(scores.blocks()):
        weights = scores.weights(block)
        if bits:
            bits[number].copy_(_draw_bits(weights.numel(), keep, generator))
            weights *= _dropout_factors(bits[number], keep, weights.shape)
        outputs[block] = weights @ values[block].float()
    return output, all_bits


@declare(
    f"npu_emu::blocked_attention_backward(Tensor gradient, Tensor bits, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    fake=_empty_gradients,
)
def differentiate(
    gradient: Tensor,
    all_bits: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    keep: float,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`of_x` is the gradient with respect to `x`."""
    scores = _Scores(query, key, mask, causal, scale)
    bits = all_bits.split(_bytes_by_block(query, key)) if keep < 1 else None
    of_query, of_key, of_value = _empty_gradients(gradient, all_bits, query, key, value)
    of_outputs, of_queries = _by_key_head(gradient, key.size(1)), _by_key_head(of_query, key.size(1))
    for number, block in enumerate(scores.blocks()):
        kept_weights = weights = scores.weights(block)
        if bits:
            kept_weights = _dropout_factors(bits[number], keep, weights.shape).mul_(weights)
        of_output = of_outputs[block].float()
        of_value[block] = (kept_weights.mT @ of_output).sum(2)
        # The derivative of softmax: w * g - w * sum(w * g), where dropout has scaled g.
        weighted = (of_output @ value[block].unsqueeze(2).float().mT).mul_(kept_weights)
        of_scores = weighted.addcmul_(weights, weighted.sum(-1, keepdim=True), value=-1)
        of_queries[block] = of_scores @ scores.key[block].float() * scale
        of_key[block] = (of_scores.mT @ scores.query[block].float()).sum(2) * scale
    return of_query, of_key, of_value


class RecomputedAttention(torch.autograd.Function):
    """Keeps its inputs and, under dropout, one bit for each score. The backward pass computes the scores again."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        dropout: float,
        causal: bool,
        scale: float | None,
    ) -> Tensor:
        ctx.options = 1 - dropout, causal, 1 / math.sqrt(query.size(3)) if scale is None else scale
        output, bits = torch.ops.npu_emu.blocked_attention(query, key, value, mask, *ctx.options, None)
        ctx.save_for_backward(bits, query, key, value, mask)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        with torch.no_grad():
            found = torch.ops.npu_emu.blocked_attention_backward(gradient, *saved, *ctx.options)
        sources, name = [gradient, *saved[1:4]], "aten::scaled_dot_product_attention"
        return *(torch.ops.npu_emu.final(each, sources, name) for each in found), None, None, None, None
