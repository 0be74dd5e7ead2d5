"""Attention that keeps what the chip's fused kernel keeps, for the calls that torch's fused CPU kernel cannot take."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def _bit_values(like: Tensor) -> Tensor:
    return 2 ** torch.arange(8, dtype=torch.uint8, device=like.device)


def _pack(flags: Tensor) -> Tensor:
    """Eight flags to a byte. Their number is a multiple of eight."""
    return (flags.view(-1, 8) * _bit_values(flags)).sum(1, dtype=torch.uint8)


def _unpack(bits: Tensor, shape: torch.Size) -> Tensor:
    return (bits.unsqueeze(1) & _bit_values(bits) != 0).view(-1)[: shape.numel()].view(shape)


@dataclass(frozen=True)
class _Scores:
    """Works on one batch entry and one key head at a time, in float32, so that few scores exist at once."""

    query: Tensor
    key: Tensor
    mask: Tensor | None
    causal: bool
    scale: float

    def blocks(self) -> list[tuple[tuple[int, slice], tuple[int, int]]]:
        """Each block's place in the query, and in the key and the value."""
        batch, key_heads = self.key.shape[:2]
        group = self.query.size(1) // key_heads
        return [
            ((entry, slice(head * group, (head + 1) * group)), (entry, head))
            for entry in range(batch)
            for head in range(key_heads)
        ]

    def weights(self, queries: tuple[int, slice], keys: tuple[int, int]) -> Tensor:
        scores = self.query[queries].float() @ self.key[keys].float().mT * self.scale
        if self.causal:
            visible = torch.ones(scores.shape[1:], dtype=torch.bool, device=scores.device).tril_()
        elif self.mask is not None:
            visible = self.mask.expand(*self.query.shape[:3], self.key.size(2))[queries]
        else:
            return scores.softmax(-1)
        # A finite floor, since a row that sees nothing must give zeros, and some chips have no infinity.
        return scores.masked_fill_(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible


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
        ctx.options, ctx.keep = (causal, 1 / math.sqrt(query.size(3)) if scale is None else scale), 1 - dropout
        scores = _Scores(query, key, mask, *ctx.options)
        output = query.new_empty((*query.shape[:3], value.size(3)))
        kept = []
        for queries, keys in scores.blocks():
            weights = scores.weights(queries, keys)
            if dropout:
                kept.append(_pack(torch.rand(math.ceil(weights.numel() / 8) * 8, device=query.device) < ctx.keep))
                weights = weights * _unpack(kept[-1], weights.shape) / ctx.keep
            output[queries] = weights @ value[keys].float()
        ctx.save_for_backward(query, key, value, mask, torch.stack(kept) if kept else None)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, kept = ctx.saved_tensors
        scores = _Scores(query, key, mask, *ctx.options)
        of_query, of_key, of_value = (each.new_empty(each.shape) for each in (query, key, value))
        for number, (queries, keys) in enumerate(scores.blocks()):
            weights, of_output = scores.weights(queries, keys), gradient[queries].float()
            factor = 1 if kept is None else _unpack(kept[number], weights.shape) / ctx.keep
            of_weights = of_output @ value[keys].float().mT * factor
            of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * scores.scale
            of_query[queries] = of_scores @ key[keys].float()
            of_key[keys] = (of_scores.mT @ query[queries].float()).sum(0)
            of_value[keys] = ((weights * factor).mT @ of_output).sum(0)
        return of_query, of_key, of_value, None, None, None, None
