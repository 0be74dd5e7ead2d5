"""The functions of `fla_npu.ops.ascendc`, for the packed sequences that vllm-ascend gives them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_emu import findings

__tracebackhide__ = True  # for pytest

_ACTIVATIONS = None, "silu", "swish"


def _require(name: str, holds: bool, what: str) -> None:
    if not holds:
        raise findings.gap(f"fla_npu.ops.ascendc.{name}", f"fla_npu's {name} is not emulated {what}.")


def _require_packed(name: str, x: Tensor, activation: str | None, others: dict[str, Any], *needed: object) -> None:
    _require(name, not others, f"with {', '.join(others)}")
    _require(name, activation in _ACTIVATIONS, f"with the activation {activation!r}")
    is_packed = x.dim() == 2 and all(each is not None for each in needed)
    _require(name, is_packed, "unless x is a matrix of tokens, with query_start_loc, states and their indices")


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: str | None = "silu",
    pad_slot_id: int = -1,
    null_block_id: int | None = 0,
    head_num: int = 0,
    **others: Any,
) -> Tensor:
    """With `head_num`, the result's axes are heads, tokens and features."""
    _require_packed("causal_conv1d_fn", x, activation, others, conv_states, query_start_loc, cache_indices)
    assert cache_indices is not None
    out = x.new_empty(x.shape)
    resumes = torch.zeros_like(cache_indices) if has_initial_state is None else has_initial_state
    padding = [each for each in (pad_slot_id, null_block_id) if each is not None]
    sequences = query_start_loc, cache_indices, resumes, None, padding
    torch.ops.fla_npu.causal_conv1d(x, weight, bias, conv_states, out, *sequences, bool(activation))
    return out.unflatten(1, (head_num, -1)).transpose(0, 1).contiguous() if head_num > 0 else out


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int | None = 0,
    out: Tensor | None = None,
    **others: Any,
) -> Tensor:
    _require_packed("causal_conv1d_update", x, activation, others, query_start_loc, conv_state_indices)
    _require("causal_conv1d_update", out is not None, "without out")
    assert conv_state_indices is not None and out is not None
    padding = [] if null_block_id is None else [null_block_id]
    sequences = query_start_loc, conv_state_indices, torch.ones_like(conv_state_indices), num_accepted_tokens, padding
    torch.ops.fla_npu.causal_conv1d(x, weight, bias, conv_state, out, *sequences, bool(activation))
    return out


def recurrent_gated_delta_rule(query: Tensor, key: Tensor, value: Tensor, state: Tensor, **options: Any) -> Tensor:
    return torch.ops.fla_npu.recurrent_gated_delta_rule(query, key, value, state, **options)
