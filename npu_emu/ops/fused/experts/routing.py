"""Mixture of experts: carrying tokens to their experts, and the results back.

A route is one token's choice of one expert. Routes are numbered token by token.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_emu.api import declare
from npu_emu.ops.arithmetic import unwritten
from npu_emu.ops.arithmetic.precision import rounded, widened
from npu_emu.ops.declared.misuse import extent
from npu_emu.ops.fused.experts import routing_quantization

_UNQUANTISED, _DYNAMIC = -1, 1  # values of `quant_mode`


def _numbers(like: Tensor, count: int) -> Tensor:
    return torch.arange(count, device=like.device)


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter(0, order, _numbers(order, order.numel()))


def _all_inside(places: Tensor, count: int) -> bool:
    """Whether that is known, which spares a mask. A fake tensor has no values."""
    if type(places) is not Tensor or places.is_meta or not count:
        return False
    low, high = extent(places)
    return low >= 0 and high < count


def _rows(table: Tensor, places: Tensor) -> Tensor:
    """The rows at `places`, and zeros where a place is outside the table, as a dropped route's is."""
    count = table.shape[0]
    raw = table.view(torch.uint8) if table.itemsize == 1 else table  # the CPU cannot pad every float8 dtype
    if not _all_inside(places, count):
        raw = torch.cat([raw, raw.new_zeros(1, *raw.shape[1:])])
        places = torch.where((places >= 0) & (places < count), places, count)
    found = raw.index_select(0, places)
    return found.view(table.dtype) if table.itemsize == 1 else found


@declare("npu_moe_token_permute")
def token_permute(tokens: Tensor, indices: Tensor, num_out_tokens: int | None, padded: bool) -> tuple[Tensor, Tensor]:
    order = indices.flatten().argsort(stable=True)
    per_token = indices.shape[1] if indices.dim() == 2 else 1
    sums = tokens.requires_grad and torch.is_grad_enabled()  # a token's gradients are summed in float32
    permuted = (widened(tokens) if sums else tokens).index_select(0, order[: num_out_tokens or None] // per_token)
    return rounded(permuted, tokens), order.argsort().int()


@declare("npu_moe_token_unpermute")
def token_unpermute(
    permuted: Tensor, places: Tensor, probs: Tensor | None, padded: bool, restore_shape: Sequence[int] | None
) -> Tensor:
    rows = _rows(permuted, places)
    if probs is None:
        return rows
    return rounded((widened(rows).unflatten(0, (-1, probs.shape[1])) * probs.unsqueeze(-1)).sum(1), permuted)


@declare("npu_moe_finalize_routing")
def finalize_routing(
    expanded: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    places: Tensor,
    experts: Tensor | None,
    drop_pad_mode: int | None,
    k: int | None,
) -> Tensor:
    per_token = scales.shape[1] if scales is not None else max(k or 1, 1)
    token_by_token = drop_pad_mode in (2, 3)  # the other modes list every first choice, then every second
    by_token = places.view(-1, per_token) if token_by_token else places.view(per_token, -1).T
    routes = widened(_rows(expanded.flatten(0, -2), by_token.flatten()))
    if bias is not None and experts is not None:
        routes = routes + _rows(bias, experts.flatten())
    routes = routes.unflatten(0, by_token.shape)
    total = (routes if scales is None else routes * scales.unsqueeze(-1)).sum(1)
    return sum((skip for skip in (skip1, skip2) if skip is not None), total).to(expanded.dtype)


@declare("npu_moe_compute_expert_tokens")
def compute_expert_tokens(sorted_experts: Tensor, experts: int) -> Tensor:
    ends = torch.searchsorted(sorted_experts.contiguous(), _numbers(sorted_experts, experts), right=True)
    return ends.to(sorted_experts.dtype)


def _summary(counts: Tensor, kind: int, first: int, experts: int) -> Tensor:
    """The routes of each active expert: as running totals, as counts, or as pairs for the experts that have any."""
    if kind < 2:
        return counts.cumsum(0) if kind == 0 else counts.clone()
    busy_first = (counts == 0).int().argsort(stable=True)
    pairs = torch.stack([busy_first + first, counts[busy_first]], 1)
    return _rows(pairs * (pairs[:, 1:] > 0), _numbers(counts, experts))


def _sorted_routes(expert_idx: Tensor, first: int, active: int) -> tuple[Tensor, Tensor, Tensor]:
    """The routes' experts in order, counted from `first`; the routes' numbers in that order; and each expert's count.

    The experts outside the range count as one more after the last.
    """
    chosen = expert_idx.flatten().long() - first
    experts, order = chosen.masked_fill(chosen < 0, 2**31).sort(stable=True)  # those before the range go last
    experts = experts.clamp(max=active)
    return experts, order, experts.new_zeros(active + 1).scatter_add(0, experts, torch.ones_like(experts))


def _by_slot(values: Tensor, slots: Tensor, length: int) -> Tensor:
    """Each route's value at its slot, and -1 at an empty one."""
    inside = torch.where((slots >= 0) & (slots < length), slots, length)
    return values.new_full((length + 1,), -1).scatter(0, inside, values)[:length]


@declare("npu_moe_init_routing_v2")
def init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None,
    offset: Tensor | None,
    active_num: int,
    expert_capacity: int,
    expert_num: int,
    drop_pad_mode: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    quant_mode: int,
    active_expert_range: Sequence[int],
    row_idx_type: int,
    x_dtype: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Unwritten are the rows and scales beyond the active experts' routes, the scales if none is given or found, and
    the counts without `expert_tokens_num_flag`.
    """
    first, end = active_expert_range or (0, expert_num)
    active = end - first
    experts, order, counts = _sorted_routes(expert_idx, first, active)

    # A slot is a row of the result. Each route, in sorted order, gets one, or -1 if it is dropped.
    slots = _numbers(x, order.numel())
    if drop_pad_mode:
        length = expert_num * expert_capacity
        turn = slots - (counts.cumsum(0) - counts)[experts]  # its place among the routes of its expert
        slots = torch.where(turn < expert_capacity, experts * expert_capacity + turn, -1)
    else:
        length = order.numel() if active_num <= 0 else min(active_num, order.numel())
    slots = torch.where(experts < active, slots, -1)

    tokens = _by_slot(order // expert_idx.shape[1], slots, length)
    expanded = _rows(x, tokens)
    if quant_mode == _UNQUANTISED:
        scales = unwritten.blank(x, length, dtype=torch.float32) if scale is None else _rows(scale, tokens)
        scales = scales.view(torch.uint8) if scales.itemsize == 1 else scales
    else:
        if quant_mode == _DYNAMIC and scale is not None and scale.dim() == 2 and scale.shape[0] != 1:
            scale = _rows(scale, _by_slot(experts, slots, length))  # each expert smooths its own rows
        expanded, scales = routing_quantization.quantize(expanded, quant_mode, scale, offset)
        expanded = _rows(expanded, torch.where(tokens < 0, -1, _numbers(x, length)))  # empty slots are zero again
    if drop_pad_mode:  # which pads with zeros
        expanded = expanded.unflatten(0, (expert_num, expert_capacity))
    elif not _all_inside(tokens, x.shape[0]):
        expanded, scales = (unwritten.outside(tokens >= 0, each) for each in (expanded, scales))
    # Each slot's route, or each route's slot.
    row_idx = order if row_idx_type == 1 else slots[_inverse(order)]
    summary = _summary(counts[:active], expert_tokens_num_type, first, expert_num)
    return expanded, row_idx.int(), unwritten.unless(expert_tokens_num_flag, summary), scales
