"""Optimiser steps. Their `out=` tensors are the weights and moments, which they read as well as write."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_emu.errors import ErrorCode
from npu_emu.findings import failed_check
from npu_emu.ops.fused.precision import widened
from npu_emu.ops.fused.registry import fused

State = tuple[Tensor, Tensor, Tensor]


def unchanged(*_: Any, out: State) -> State:
    return out[0], out[1], out[2]


def as_sent(scalars: tuple[float, ...], like: Tensor) -> tuple[Tensor, ...]:
    """torch_npu sends each scalar as a tensor in the weights' dtype, where 0.999 may round to 1."""
    return widened(torch.tensor(scalars, dtype=like.dtype)).unbind()


def next_moments(m: Tensor, v: Tensor, grad: Tensor, beta1: Tensor, beta2: Tensor) -> tuple[Tensor, Tensor]:
    return widened(m) * beta1 + grad * (1 - beta1), widened(v) * beta2 + grad.square() * (1 - beta2)


@fused("npu_apply_adam_w.out", fake=unchanged)
def apply_adam_w(*arguments: Any, out: State) -> State:
    """The powers of the betas are those of the previous step."""
    var, m, v = out
    power1, power2, lr, decay, beta1, beta2, epsilon = as_sent(arguments[:7], var)
    grad, peak, amsgrad, maximize = arguments[7:]
    mean, square = next_moments(m, v, -widened(grad) if maximize else widened(grad), beta1, beta2)
    spread = (square.maximum(widened(peak)) if amsgrad else square) / (1 - power2 * beta2)
    step = lr * mean / (1 - power1 * beta1) / (spread.sqrt() + epsilon)
    return var.copy_(widened(var) * (1 - lr * decay) - step), m.copy_(mean), v.copy_(square)


@fused("npu_apply_adam.out", fake=unchanged)
def apply_adam(*arguments: Any, out: State) -> State:
    """The powers of the betas are those of this step. `use_locking` changes no value."""
    var, m, v = out
    power1, power2, lr, beta1, beta2, epsilon = as_sent(arguments[:6], var)
    grad, _, nesterov = arguments[6:]
    mean, square = next_moments(m, v, widened(grad), beta1, beta2)
    direction = mean * beta1 + widened(grad) * (1 - beta1) if nesterov else mean
    step = lr * (1 - power2).sqrt() / (1 - power1) * direction / (square.sqrt() + epsilon)
    return var.copy_(widened(var) - step), m.copy_(mean), v.copy_(square)


def without_state(name: str) -> None:
    @fused(name)
    def refused(*_: Any) -> State:
        """Refused on every chip: only the form with `out=(var, m, v)` exists."""
        source = "Ascend/op-plugin: op_plugin/ops/opapi"
        raise failed_check(f"npu::{name}", f"{name} is not implemented for Tensor", "OPS", ErrorCode.PARAM, source)


without_state("npu_apply_adam_w")
without_state("npu_apply_adam")
