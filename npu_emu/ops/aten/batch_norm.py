"""The steps of synchronised batch normalisation. Channels are dimension 1."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_emu.api import declare
from npu_emu.ops.aten._common import accumulating, with_out


def _all_but_channels(tensor: Tensor) -> list[int]:
    if tensor.dim() < 2:
        raise RuntimeError(f"Batch normalisation expects an input of at least 2 dimensions, but got {tensor.dim()}")
    return [0, *range(2, tensor.dim())]


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return accumulating(values).reshape(like.shape[1], *[1] * (like.dim() - 2))


def _statistics_dtype(input: Tensor, mean: Tensor) -> torch.dtype:
    return torch.float16 if input.dtype == mean.dtype == torch.float16 else torch.float32


@declare("aten::batch_norm_stats")
def _stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(accumulating(input), _all_but_channels(input), correction=0)
    return (mean if input.numel() else mean.zero_()).float(), (variance + eps).rsqrt().float()


@declare("aten::batch_norm_gather_stats_with_counts")
def _gather_stats(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Pools the statistics of several replicas, one a row, and updates the running ones."""
    dtype = _statistics_dtype(input, mean)
    counts = counts.double().reshape(-1, 1)
    present = counts > 0  # a replica with no data has no statistics
    means = mean.double().where(present, 0)
    variances = (invstd.double() ** -2 - eps).where(present, 0)
    total = counts.sum()
    pooled_mean = (means * counts).sum(0) / total
    squares = ((variances + (means - pooled_mean) ** 2) * counts).sum(0)
    for running, value in ((running_mean, pooled_mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.copy_(running.double().lerp(value, momentum))
    return pooled_mean.to(dtype), (squares / total + eps).rsqrt().to(dtype)


@declare("aten::batch_norm_elemt")
def _normalise(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    result = (accumulating(input) - _per_channel(mean, input)) * _per_channel(invstd, input)
    if weight is not None:
        result *= _per_channel(weight, input)
    if bias is not None:
        result += _per_channel(bias, input)
    return result.to(input.dtype)


_normalise_out = declare("aten::batch_norm_elemt.out")(with_out(_normalise))


@declare("aten::batch_norm_backward_reduce")
def _backward_reduce(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    input_g: bool,
    weight_g: bool,
    bias_g: bool,
) -> tuple[Tensor | None, ...]:
    dims, grad = _all_but_channels(input), accumulating(grad_out)
    sum_dy = grad.sum(dims)
    sum_dy_xmu = (grad * (accumulating(input) - _per_channel(mean, input))).sum(dims)
    results = (sum_dy, input_g), (sum_dy_xmu, input_g), (sum_dy_xmu * invstd, weight_g), (sum_dy, bias_g)
    return tuple(value.to(_statistics_dtype(input, mean), copy=True) if wanted else None for value, wanted in results)


@declare("aten::batch_norm_backward_elemt")
def _backward(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    total, scale = count.sum().item(), _per_channel(invstd, input)
    projection = (accumulating(input) - _per_channel(mean, input)) * scale**2 * _per_channel(sum_dy_xmu, input)
    result = (accumulating(grad_out) - (_per_channel(sum_dy, input) + projection) / total) * scale
    return (result if weight is None else result * _per_channel(weight, input)).to(input.dtype)
