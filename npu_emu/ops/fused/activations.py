"""Activations, plain and gated."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_emu.api import declare
from npu_emu.ops.arithmetic import unwritten
from npu_emu.ops.arithmetic.precision import rounded, widened
from npu_emu.ops.declared.gradients import ByOperator
from npu_emu.ops.fused.quantization.scales import dynamic_mx_quant

aten = torch.ops.aten

_ALTERNATING = 1  # of `swiglu_mode`: 0 is plain, and 2 clips the halves
_FAST_GELU_SLOPE = 1.702
_APPROXIMATIONS = ("none", "tanh")


def _halves(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    half = x.shape[dim] // 2
    gate, linear, _ = widened(x).split_with_sizes([half, half, x.shape[dim] - 2 * half], dim)
    return gate, linear


def _alternate(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    gate, linear = widened(x).unflatten(dim, (-1, 2)).unbind(dim + 1)
    return gate, linear


def _clipped(gate: Tensor, linear: Tensor, alpha: float, limit: float, bias: float) -> Tensor:
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (linear.clamp(-limit, limit) + bias)


def _first_rows(result: Tensor, rows: torch.Size, count: Tensor) -> Tensor:
    return unwritten.outside(torch.arange(math.prod(rows), device=result.device).view(rows) < count, result)


@declare("npu_fast_gelu", "fast_gelu", backward=ByOperator("npu::npu_fast_gelu_backward", "input"))
def fast_gelu(x: Tensor) -> Tensor:
    values = widened(x)
    return rounded((values * _FAST_GELU_SLOPE).sigmoid_().mul_(values), x)


@declare("npu_fast_gelu_backward")
def fast_gelu_backward(grad: Tensor, x: Tensor) -> Tensor:
    return rounded(aten.silu_backward(widened(grad), _FAST_GELU_SLOPE * widened(x)), x)


@declare("npu_gelu", backward=ByOperator("npu::npu_gelu_backward", "input"))
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    return F.gelu(x.contiguous(), approximate=approximate)  # torch too computes a half type in float32


@declare("npu_gelu_backward")
def gelu_backward(grad: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    if (grad.shape, grad.dtype) == (x.shape, x.dtype):
        return aten.gelu_backward.default(grad.contiguous(), x.contiguous(), approximate=approximate)
    result = aten.gelu_backward(*torch.broadcast_tensors(widened(grad), widened(x)), approximate=approximate)
    return result.to(torch.result_type(grad, x)).contiguous()


@declare("npu_silu")
def silu(x: Tensor) -> Tensor:
    return rounded(F.silu(widened(x)), x)


@declare("npu_silu_")
def silu_(x: Tensor) -> Tensor:
    return x.copy_(silu(x))


@declare("npu_mish")
def mish(x: Tensor) -> Tensor:
    return rounded(F.mish(widened(x)), x)


@declare("npu_swiglu", backward=ByOperator("npu::npu_swiglu_backward", "input"))
def swiglu(x: Tensor, dim: int) -> Tensor:
    gate, linear = _halves(x, dim)
    return rounded(F.silu(gate).mul_(linear), x)


@declare("npu_swiglu_backward")
def swiglu_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    gate, linear = _halves(x, dim)
    incoming = widened(grad)
    halves = aten.silu_backward.default(incoming * linear, gate), F.silu(gate).mul_(incoming)
    return torch.cat([rounded(each, x) for each in halves], dim)


@declare("npu_clipped_swiglu")
def clipped_swiglu(
    x: Tensor, *, group_index: Tensor | None, dim: int, alpha: float, limit: float, bias: float, interleaved: bool
) -> Tensor:
    """Rows beyond the groups are unwritten."""
    dim %= x.dim()
    y = _clipped(*(_alternate(x, dim) if interleaved else _halves(x, dim)), alpha, limit, bias)
    return rounded(y if group_index is None else _first_rows(y, x.shape[:dim], group_index.sum()), x)


@declare("npu_swiglu_mx_quant")
def swiglu_mx_quant(
    x: Tensor,
    *,
    group_index: Tensor | None,
    activate_dim: int,
    activate_left: bool,
    swiglu_mode: int,
    clamp_limit: float,
    glu_alpha: float,
    glu_bias: float,
    group_mode: int,
    max_dtype_value: float,
    **quantization: Any,
) -> tuple[Tensor, ...]:
    """The activation is rounded to the dtype of `x` before it is quantised. Rows beyond the groups are unwritten."""
    dim = activate_dim % x.dim()
    gate, linear = _alternate(x, dim) if swiglu_mode == _ALTERNATING else _halves(x, dim)[:: 1 if activate_left else -1]
    y = _clipped(gate, linear, glu_alpha, clamp_limit, glu_bias) if swiglu_mode else F.silu(gate) * linear
    results = dynamic_mx_quant(rounded(y, x), **quantization)
    if group_index is None:
        return results
    count = group_index[-1] if group_mode else group_index.sum()
    return tuple(_first_rows(each, x.shape[:-1], count) for each in results)


@declare("npu_geglu", backward=ByOperator("npu::npu_geglu_grad", "input", saved={"gelu": 1}))
def geglu(x: Tensor, dim: int, approximate: int, activate_left: bool) -> tuple[Tensor, Tensor]:
    gate, linear = _halves(x, dim)[:: 1 if activate_left else -1]
    activated = F.gelu(gate, approximate=_APPROXIMATIONS[approximate])
    return rounded(activated * linear, x), rounded(activated, x)


@declare("npu_geglu_grad")
def geglu_grad(grad: Tensor, x: Tensor, activated: Tensor, dim: int, approximate: int, activate_left: bool) -> Tensor:
    order = 1 if activate_left else -1
    gate, linear = _halves(x, dim)[::order]
    incoming = widened(grad)
    of_gate = aten.gelu_backward.default(incoming * linear, gate, approximate=_APPROXIMATIONS[approximate])
    return torch.cat([rounded(each, x) for each in (of_gate, incoming * activated)][::order], dim)


@declare("npu_gelu_mul")
def gelu_mul(x: Tensor, *, approximate: str) -> Tensor:
    return geglu(x, -1, _APPROXIMATIONS.index(approximate), activate_left=True)[0]
