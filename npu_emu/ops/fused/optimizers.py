"""Optimiser steps. Their `out=` tensors are the weights and moments, which they read as well as write."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_emu.core import operators
from npu_emu.errors import ErrorCode
from npu_emu.findings import failed_check
from npu_emu.native import library
from npu_emu.ops.fused.precision import widened
from npu_emu.ops.fused.registry import fused

State = tuple[Tensor, Tensor, Tensor]


def _unchanged(*_: Any, var: Tensor, m: Tensor, v: Tensor) -> State:
    return var, m, v


def _as_sent(scalars: tuple[float, ...], like: Tensor) -> tuple[Tensor, ...]:
    """torch_npu sends each scalar as a tensor in the weights' dtype, where 0.999 may round to 1."""
    return widened(torch.tensor(scalars, dtype=like.dtype)).unbind()


def _moments(m: Tensor, v: Tensor, grad: Tensor, beta1: Tensor, beta2: Tensor) -> tuple[Tensor, Tensor]:
    return widened(m) * beta1 + grad * (1 - beta1), widened(v) * beta2 + grad.square() * (1 - beta2)


@fused("npu_apply_adam_w.out", fake=_unchanged)
def apply_adam_w(*arguments: Any, var: Tensor, m: Tensor, v: Tensor) -> State:
    """The powers of the betas are those of the previous step."""
    power1, power2, lr, decay, beta1, beta2, epsilon = _as_sent(arguments[:7], var)
    grad, peak, amsgrad, maximize = arguments[7:]
    mean, square = _moments(m, v, -widened(grad) if maximize else widened(grad), beta1, beta2)
    spread = (square.maximum(widened(peak)) if amsgrad else square) / (1 - power2 * beta2)
    step = lr * mean / (1 - power1 * beta1) / (spread.sqrt() + epsilon)
    return var.copy_(widened(var) * (1 - lr * decay) - step), m.copy_(mean), v.copy_(square)


@fused("npu_apply_adam.out", fake=_unchanged)
def apply_adam(*arguments: Any, var: Tensor, m: Tensor, v: Tensor) -> State:
    """The powers of the betas are those of this step. `use_locking` changes no value."""
    power1, power2, lr, beta1, beta2, epsilon = _as_sent(arguments[:6], var)
    grad, _, nesterov = arguments[6:]
    mean, square = _moments(m, v, widened(grad), beta1, beta2)
    direction = mean * beta1 + widened(grad) * (1 - beta1) if nesterov else mean
    step = lr * (1 - power2).sqrt() / (1 - power1) * direction / (square.sqrt() + epsilon)
    return var.copy_(widened(var) - step), m.copy_(mean), v.copy_(square)


def _refuse(name: str, message: str) -> Exception:
    return failed_check(f"npu::{name}", message, "OPS", ErrorCode.PARAM, "Ascend/op-plugin: op_plugin/ops/opapi")


def _add_other_forms(name: str) -> None:
    """Callers pass the state as one tuple, `out=(var, m, v)`, and may not leave it out."""

    @fused(name)
    def without_state(*_: Any) -> State:
        """Refused on every chip: only the form with `out=(var, m, v)` exists."""
        raise _refuse(name, f"{name} is not implemented for Tensor")

    def with_tuple(*arguments: Any, out: list[Tensor]) -> Any:
        if len(out) != 3:
            raise _refuse(name, f"expected tuple of 3 elements but got {len(out)}")
        return separate(*arguments, var=out[0], m=out[1], v=out[2])

    separate = operators.overload(f"npu::{name}.out")
    leading = str(separate._schema).partition("(")[2].partition(", *")[0]
    namespace = library.permanent_library("npu", "FRAGMENT")
    namespace.define(f"{name}.out_tuple({leading}, *, Tensor[] out) -> (Tensor, Tensor, Tensor)")
    namespace.impl(f"{name}.out_tuple", operators.IMPLICIT, with_tuple)
    torch._ops._refresh_packet(separate.overloadpacket)


_add_other_forms("npu_apply_adam_w")
_add_other_forms("npu_apply_adam")
