"""Normalisations by the root mean square."""

from __future__ import annotations

from torch import Tensor

from npu_emu.api import declare
from npu_emu.ops.arithmetic.precision import rounded, widened
from npu_emu.ops.declared.gradients import ByOperator


def _axes(gamma: Tensor) -> list[int]:
    return list(range(-gamma.dim(), 0))


def root_mean_square_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The unrounded result over the axes that `gamma` covers, and the reciprocal of the root."""
    x = widened(x)
    rstd = (x * x).mean(_axes(gamma), keepdim=True).add_(epsilon).rsqrt_()
    return (x * rstd).mul_(widened(gamma)), rstd.contiguous()


@declare("npu_rms_norm", backward=ByOperator("npu::npu_rms_norm_backward", "input", "gamma", saved={"rstd": 1}))
def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    y, rstd = root_mean_square_norm(x, gamma, epsilon)
    return rounded(y, x), rstd


@declare("npu_rms_norm_backward")
def rms_norm_backward(dy: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    rstd = rstd.reshape(*x.shape[: x.dim() - gamma.dim()], *[1] * gamma.dim())
    unit, incoming = widened(x) * rstd, widened(dy)
    scaled = incoming * widened(gamma)
    dx = scaled.addcmul_(unit, (scaled * unit).mean(_axes(gamma), keepdim=True), value=-1).mul_(rstd)
    return rounded(dx, x), unit.mul_(incoming).sum_to_size(gamma.shape).contiguous()


@declare("npu_gemma_rms_norm")
def gemma_rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    return rms_norm(x, 1 + widened(gamma), epsilon)


@declare("npu_add_rms_norm")
def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    total = widened(x1) + widened(x2)
    y, rstd = root_mean_square_norm(total, gamma, epsilon)
    return rounded(y, x1), rstd, rounded(total, x1)


@declare("npu_add_rms_norm_cast")
def add_rms_norm_cast(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    y, rstd, total = add_rms_norm(x1, x2, gamma, epsilon)
    return y.to(rstd.dtype, copy=True), y, rstd, total


@declare("npu_add_rms_norm_v2_functional")
def add_rms_norm_v2_functional(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    y, rstd, total = add_rms_norm(x1, x2, gamma, epsilon)
    return rstd, y, total


@declare("npu_add_rms_norm_v2")
def add_rms_norm_v2(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
    y, rstd, total = add_rms_norm(x1, x2, gamma, epsilon)
    x1.copy_(y)
    x2.copy_(total)
    return rstd
