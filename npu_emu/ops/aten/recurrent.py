"""Recurrent layers, which the chip runs whole, and the fused gates of cells, which torch asks of any accelerator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_emu.api import declare
from npu_emu.ops.arithmetic.precision import rounded, widened
from npu_emu.ops.aten._common import accumulating

_KEPT_BY_LSTM, _KEPT_BY_GRU = 7, 5  # tensors of the output's size that op-plugin keeps for the backward pass


def _empty_layer(x: Tensor, states: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], *states.shape[1:]), states.new_empty(states.shape)


@declare(
    "npu_emu::rnn_layer(Tensor x, Tensor states, Tensor kept, bool reverse, Tensor input_weight, Tensor hidden_weight, "
    "Tensor? input_bias=None, Tensor? hidden_bias=None) -> (Tensor, Tensor)",
    fake=_empty_layer,
)
def _layer(x: Tensor, states: Tensor, kept: Tensor, reverse: bool, *parameters: Tensor | None) -> tuple[Tensor, Tensor]:
    """One layer in one direction: an LSTM has two states, and a GRU one. `kept` only takes up the chip's memory."""
    weights = [widened(each) for each in parameters if each is not None]
    steps, first = widened(x.flip(0) if reverse else x), widened(states).split(1)
    layer = weights, len(weights) == len(parameters), 1, 0.0, torch.is_grad_enabled(), False, False
    output, *last = torch.lstm(steps, first, *layer) if len(first) == 2 else torch.gru(steps, first[0], *layer)
    return rounded(output.flip(0) if reverse else output, x), rounded(torch.cat(last), x)


def _is_plain(x: Tensor, states: Sequence[Tensor], parameters: Sequence[Tensor], passes: int, biased: bool) -> bool:
    """Other calls are left to torch's pieces: projections, mistakes, and the tensors of a trace or of `torch.func`."""
    tensors = x, *states, *parameters
    return (
        all(type(each) in (Tensor, torch.nn.Parameter) and each.numel() for each in tensors)
        and not torch._C._are_functorch_transforms_active()
        and len({(each.dtype, each.device) for each in tensors}) == 1
        and x.is_floating_point()
        and x.dim() == states[0].dim() == 3
        and len(parameters) == passes * (4 if biased else 2)
        and all(each.shape == (passes, *states[0].shape[1:]) for each in states)
    )


@declare("aten::lstm.input", "aten::gru.input")
def _layers(x: Tensor, hx: Tensor | Sequence[Tensor], parameters: Sequence[Tensor], *options: Any) -> Any:
    biased, layers, dropout, train, bidirectional, batch_first = options
    op, states, kept = (
        (torch.ops.aten.gru, [hx], _KEPT_BY_GRU) if isinstance(hx, Tensor) else (torch.ops.aten.lstm, hx, _KEPT_BY_LSTM)
    )
    directions = (False, True)[: 1 + bidirectional]
    if not _is_plain(x, states, parameters, layers * len(directions), biased):
        return op.input._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, x, hx, parameters, *options)
    x, first, last = x.transpose(0, 1) if batch_first else x, torch.stack(tuple(states), 1).unbind(), list[Tensor]()
    count = len(parameters) // len(first)
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, train and layer > 0), []
        for reverse in directions:
            room = x.new_empty(kept * train, x.shape[0], *states[0].shape[1:])
            own = parameters[count * len(last) :][:count]
            output, state = torch.ops.npu_emu.rnn_layer.default(x, first[len(last)], room, reverse, *own)
            outputs.append(output)
            last.append(state)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last, strict=True))


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return accumulating(gates) if bias is None else accumulating(gates) + bias


@declare("aten::_thnn_fused_lstm_cell")
def _lstm_cell(
    input_gates: Tensor, hidden_gates: Tensor, cx: Tensor, input_bias: Tensor | None, hidden_bias: Tensor | None
) -> tuple[Tensor, ...]:
    """Returns the hidden state, the cell state, and the four activated gates for the backward pass."""
    ingate, forget, cell, outgate = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(4, 1)
    gates = ingate, forget, cell, outgate = ingate.sigmoid(), forget.sigmoid(), cell.tanh(), outgate.sigmoid()
    cy = forget * cx + ingate * cell
    return tuple(each.to(input_gates.dtype) for each in (outgate * cy.tanh(), cy, torch.cat(gates, 1)))


@declare("aten::_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(
    grad_hy: Tensor | None, grad_cy: Tensor | None, cx: Tensor, cy: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    if grad_hy is None and grad_cy is None:
        return None, None, None
    ingate, forget, cell, outgate = accumulating(workspace).chunk(4, 1)
    squashed = accumulating(cy).tanh()
    hidden, state = (torch.zeros_like(squashed) if grad is None else accumulating(grad) for grad in (grad_hy, grad_cy))
    state = state + hidden * outgate * (1 - squashed**2)
    gates = torch.cat(
        [
            state * cell * ingate * (1 - ingate),
            state * cx * forget * (1 - forget),
            state * ingate * (1 - cell**2),
            hidden * squashed * outgate * (1 - outgate),
        ],
        1,
    )
    dtype = workspace.dtype
    return gates.to(dtype), (state * forget).to(dtype), gates.sum(0).to(dtype) if has_bias else None


@declare("aten::_thnn_fused_gru_cell")
def _gru_cell(
    input_gates: Tensor, hidden_gates: Tensor, hx: Tensor, input_bias: Tensor | None, hidden_bias: Tensor | None
) -> tuple[Tensor, None]:
    """Autograd differentiates this through its pieces, as on the chip, so there is no workspace."""
    input_reset, input_update, input_new = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    hy = new + (input_update + hidden_update).sigmoid() * (hx - new)
    return hy.to(torch.promote_types(input_gates.dtype, hx.dtype)), None
