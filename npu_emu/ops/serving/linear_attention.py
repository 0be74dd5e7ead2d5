"""The kernels of flash-linear-attention-npu that a gated delta network needs. Sequences lie one after another."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu_emu.api import declare
from npu_emu.ops.arithmetic import unwritten
from npu_emu.ops.arithmetic.precision import widened
from npu_emu.ops.declared.fakes import like_inputs, no_results
from npu_emu.ops.declared.misuse import OutOfBounds
from npu_emu.ops.fused.attention import delta_rule

_LONGEST_STEP = 8  # tokens of one sequence in the recurrent kernel
_SPECULATIVE_WIDTH = 4


def _convolved(window: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    result = (widened(window).unfold(0, len(weight), 1) * widened(weight).T).sum(2)
    result = result if bias is None else result + bias
    return functional.silu(result) if silu else result


@declare(
    "fla_npu::causal_conv1d(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) states, Tensor(b!) out, Tensor starts, "
    "Tensor slots, Tensor resumes, Tensor? accepted, int[] padding_slots, bool silu) -> ()",
    fake=no_results,
)
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    out: Tensor,
    starts: Tensor,
    slots: Tensor,
    resumes: Tensor,
    accepted: Tensor | None,
    padding_slots: list[int],
    silu: bool,
) -> None:
    """A state holds a sequence's last tokens. With `accepted` it holds the drafts too, of which so many were right."""
    past, room = len(weight) - 1, states.shape[1]
    speculates = accepted is not None and len(weight) == _SPECULATIVE_WIDTH
    for sequence, (start, end) in enumerate(pairwise(starts.tolist())):
        if start >= end or (slot := int(slots[sequence])) in padding_slots:
            continue
        if not (0 <= slot < len(states) and start >= 0 and end <= len(x)):
            where = f"{len(x)} tokens or {len(states)} states"
            raise OutOfBounds(f"The tokens {start} to {end}, with the state {slot}, are outside {where}.")
        first = min(max(int(accepted[sequence]) - 1, 0), room - past) if accepted is not None and speculates else 0
        history = states[slot, first : first + past] if resumes[sequence] else x.new_zeros(past, x.shape[1])
        window = torch.cat([history, x[start:end]])
        out[start:end] = _convolved(window, weight, bias, silu)
        kept = window[1:] if speculates and len(window) - 1 <= room else window[-past:]
        states[slot, : len(kept)] = kept


@declare(
    "fla_npu::recurrent_gated_delta_rule(Tensor query, Tensor key, Tensor value, Tensor(a!) state, *, Tensor beta, "
    "float scale=1.0, Tensor actual_seq_lengths, Tensor ssm_state_indices, Tensor? num_accepted_tokens=None, "
    "Tensor? g=None, Tensor? gk=None) -> Tensor",
    fake=like_inputs(2),
)
def recurrent_gated_delta_rule(query: Tensor, key: Tensor, value: Tensor, state: Tensor, **options: Any) -> Tensor:
    """As torch_npu's, except that the first of the lengths counts tokens to pass over."""
    lengths, output = options["actual_seq_lengths"], unwritten.blank(value, *value.shape)
    if (lengths[1:] > _LONGEST_STEP).any():
        raise ValueError(f"the kernel stops at a sequence of more than {_LONGEST_STEP} tokens.")
    rest = slice(int(lengths[0]), None)
    for name in "beta", "g", "gk", "ssm_state_indices":
        options[name] = None if options[name] is None else options[name][rest]
    options["actual_seq_lengths"] = lengths[1:]
    output[rest] = delta_rule.recurrent_gated_delta_rule(query[rest], key[rest], value[rest], state, **options)
    return output
