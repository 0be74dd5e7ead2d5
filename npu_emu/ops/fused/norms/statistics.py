"""Layer, group and batch normalisations, and their statistics."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_emu.api import declare
from npu_emu.ops.arithmetic import unwritten
from npu_emu.ops.arithmetic.precision import rounded, widened
from npu_emu.ops.declared import facts
from npu_emu.ops.declared.fakes import like_inputs
from npu_emu.ops.declared.gradients import ByOperator, pulled_back

Triple = tuple[Tensor, Tensor, Tensor]


def _parameter(given: Tensor | None, shape: Sequence[int], x: Tensor) -> Tensor | None:
    """A weight or a bias, as torch's kernel takes it beside `x`."""
    return None if given is None else rounded(given if given.shape == shape else given.reshape(shape), x)


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Triple:
    """Of a widened tensor. Also gives the mean and the reciprocal of the deviation."""
    return torch.native_layer_norm(x, shape, _parameter(weight, shape, x), _parameter(bias, shape, x), epsilon)


@declare("npu_layer_norm_eval")
def layer_norm_eval(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return rounded(_layer_norm(widened(x), x.shape[-len(shape) :], weight, bias, eps)[0], x)


@declare(
    "npu_add_layer_norm",
    backward=ByOperator(
        "npu::npu_add_layer_norm_backward",
        *("x1", "x2", "gamma", "beta"),
        saved={"mean": 1, "rstd": 2},
        incoming={"dsum_opt": 3},
    ),
)
def add_layer_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, additional: bool
) -> tuple[Tensor, ...]:
    """Without `additional_output` the sum is unwritten."""
    total = widened(x1) + widened(x2)
    y, mean, rstd = _layer_norm(total, gamma.shape, gamma, beta, epsilon)
    like = x1 if x1.dtype == x2.dtype else total
    return rounded(y, like), mean, rstd, rounded(total, like) if additional else unwritten.blank(like, *total.shape)


@declare("npu_deep_norm")
def deep_norm(x: Tensor, gx: Tensor, beta: Tensor, gamma: Tensor, alpha: float, epsilon: float) -> Triple:
    y, mean, rstd = _layer_norm(widened(x) * alpha + widened(gx), gamma.shape, gamma, beta, epsilon)
    return mean, rstd, rounded(y, x)


def _layer_norm_backward(dy: Tensor, total: Tensor, gamma: Tensor, mean: Tensor, rstd: Tensor) -> Triple:
    """The gradients of the normalised tensor, of gamma and of beta, unrounded."""
    kept = [*total.shape[: -gamma.dim()], *[1] * gamma.dim()]
    weight, statistics = rounded(gamma, total), (rounded(each.reshape(kept), total) for each in (mean, rstd))
    given = rounded(dy.expand_as(total), total), total, gamma.shape, *statistics, weight, weight, [True] * 3
    return torch.ops.aten.native_layer_norm_backward.default(*given)


@declare("npu_add_layer_norm_backward")
def add_layer_norm_backward(
    dy: Tensor | None, x1: Tensor, x2: Tensor, rstd: Tensor, mean: Tensor, gamma: Tensor, dsum: Tensor | None
) -> tuple[Tensor, ...]:
    incoming = torch.zeros_like(x1) if dy is None else dy
    dx, dgamma, dbeta = _layer_norm_backward(incoming, widened(x1) + x2, gamma, mean, rstd)
    dx = rounded(dx if dsum is None else dx + dsum, x1)
    return dx, dx.clone(), dgamma, dbeta


@declare("npu_deep_norm_backward")
def deep_norm_backward(
    dy: Tensor, x: Tensor, gx: Tensor, gamma: Tensor, mean: Tensor, rstd: Tensor, alpha: float
) -> tuple[Tensor, ...]:
    dgx, dgamma, dbeta = _layer_norm_backward(dy, widened(x) * alpha + gx, gamma, mean, rstd)
    return rounded(dgx * alpha, x), rounded(dgx, gx), dbeta, dgamma


def _group_norm_swish(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float, slope: float, model: Tensor
) -> Triple:
    """The statistics have the dtype of `model`."""
    values, (batch, channels, *rest) = widened(x), x.shape
    weight, bias = (_parameter(each, (channels,), values) for each in (weight, bias))
    y, mean, rstd = torch.native_group_norm(values, weight, bias, batch, channels, math.prod(rest), groups, eps)
    y = F.silu(y) if slope == 1 else y * (y * slope).sigmoid()
    return rounded(y, x), rounded(mean, model), rounded(rstd, model)


@declare("npu_group_norm_silu")
def group_norm_silu(x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float) -> Triple:
    parameter = bias if weight is None else weight
    model = parameter if parameter is not None and facts.has("npu_group_norm_silu", "promoted_statistics") else x
    return _group_norm_swish(x, weight, bias, groups, eps, 1.0, model)


@declare("npu_group_norm_swish")
def group_norm_swish(
    x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float | None, slope: float | None
) -> Triple:
    return _group_norm_swish(x, weight, bias, groups, 1e-5 if eps is None else eps, 1.0 if slope is None else slope, x)


@declare("batch_norm_reduce")
def batch_norm_reduce(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Each channel's sum and sum of squares. As on the chip, `eps` has no effect."""
    axes = [0, *range(2, x.dim())]
    return x.float().sum(axes), x.float().square().sum(axes)


@declare("batch_norm_gather_stats_update")
def batch_norm_gather_stats_update(
    _: Tensor,
    sums: Tensor,
    squares: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """The running variance is the unbiased one."""
    count = counts.sum()
    mean = widened(sums).sum(0) / count
    variance = widened(squares).sum(0) / count - mean.square()
    for running, batch in (running_mean, mean), (running_variance, variance * count / (count - 1)):
        if running is not None:
            running.copy_(widened(running).lerp(batch, momentum))
    return rounded(mean, sums), rounded((variance + eps).rsqrt(), sums)


@declare("npu_renorm_backward", fake=like_inputs(1))
def renorm_backward(grad: Tensor, x: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    return pulled_back(lambda each: each.renorm(p, dim, maxnorm), grad, x)[0]
