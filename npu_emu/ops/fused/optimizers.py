"""Optimiser steps. Their `out=` tensors are the weights and moments, which they read as well as write."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_emu.errors import ErrorCode
from npu_emu.findings import failed_check
from npu_emu.ops.fused.registry import fused
from npu_emu.ops.fused.rounding import wide
from npu_emu.rules import Kernel

State = tuple[Tensor, Tensor, Tensor]


def _unchanged(*_: Any, var: Tensor, m: Tensor, v: Tensor) -> State:
    return var, m, v


def _as_sent(scalars: tuple[float, ...], like: Tensor) -> tuple[Tensor, ...]:
    """torch_npu sends each scalar as a tensor in the weights' dtype, where 0.999 may round to 1."""
    return wide(torch.tensor(scalars, dtype=like.dtype)).unbind()


def _moments(m: Tensor, v: Tensor, grad: Tensor, beta1: Tensor, beta2: Tensor) -> tuple[Tensor, Tensor]:
    return wide(m) * beta1 + grad * (1 - beta1), wide(v) * beta2 + grad.square() * (1 - beta2)


@fused("npu_apply_adam_w.out", fake=_unchanged)
def apply_adam_w(*arguments: Any, var: Tensor, m: Tensor, v: Tensor) -> State:
    """The powers of the betas are those of the previous step."""
    power1, power2, lr, decay, beta1, beta2, epsilon = _as_sent(arguments[:7], var)
    grad, peak, amsgrad, maximize = arguments[7:]
    mean, square = _moments(m, v, -wide(grad) if maximize else wide(grad), beta1, beta2)
    spread = (square.maximum(wide(peak)) if amsgrad else square) / (1 - power2 * beta2)
    step = lr * mean / (1 - power1 * beta1) / (spread.sqrt() + epsilon)
    return var.copy_(wide(var) * (1 - lr * decay) - step), m.copy_(mean), v.copy_(square)


@fused("npu_apply_adam.out", fake=_unchanged)
def apply_adam(*arguments: Any, var: Tensor, m: Tensor, v: Tensor) -> State:
    """The powers of the betas are those of this step. `use_locking` changes no value."""
    power1, power2, lr, beta1, beta2, epsilon = _as_sent(arguments[:6], var)
    grad, _, nesterov = arguments[6:]
    mean, square = _moments(m, v, wide(grad), beta1, beta2)
    direction = mean * beta1 + wide(grad) * (1 - beta1) if nesterov else mean
    step = lr * (1 - power2).sqrt() / (1 - power1) * direction / (square.sqrt() + epsilon)
    return var.copy_(wide(var) - step), m.copy_(mean), v.copy_(square)


def _needs_out(name: str) -> Kernel:
    def kernel(*_: Any) -> State:
        """Refused on every chip: only the form with `out=(var, m, v)` exists."""
        message = f"{name} is not implemented for Tensor"
        raise failed_check(f"npu::{name}", message, "OPS", ErrorCode.PARAM, "Ascend/op-plugin: op_plugin/ops/opapi")

    return kernel


for _name in ("npu_apply_adam_w", "npu_apply_adam"):
    fused(_name)(_needs_out(_name))
