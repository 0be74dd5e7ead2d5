"""Operators built on a softmax: masking, the loss, and filtering before sampling."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from npu_emu.api import declare
from npu_emu.ops.arithmetic.precision import rounded, widened
from npu_emu.ops.declared.gradients import ByOperator

_MASKED = -10000.0  # finite, so a row that is masked throughout comes out uniform


def _hidden(x: Tensor, mask: Tensor, fixed_triu_mask: bool) -> Tensor:
    return x.new_ones(x.shape[-2:], dtype=torch.bool).triu(1) if fixed_triu_mask else mask.bool()


@declare("npu_scaled_masked_softmax")
def scaled_masked_softmax(x: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool) -> Tensor:
    return rounded((widened(x) * scale).masked_fill_(_hidden(x, mask, fixed_triu_mask), _MASKED).softmax(-1), x)


@declare("npu_scaled_masked_softmax_backward")
def scaled_masked_softmax_backward(
    grad: Tensor, y: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool
) -> Tensor:
    shares = widened(y)
    dx = torch._softmax_backward_data(rounded(grad, shares), shares, -1, shares.dtype).mul_(scale)
    return rounded(dx.masked_fill_(_hidden(y, mask, fixed_triu_mask), 0), grad)


def _class_weights(
    log_prob: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's class and its weight, zero if ignored; which rows count; and each class's share of the smoothing."""
    classes = log_prob.shape[1]
    weight = log_prob.new_ones(classes) if weight is None else weight.to(log_prob.dtype)
    counted = target != ignore_index
    chosen = target.long().where(counted, 0)
    return chosen[:, None], weight.gather(0, chosen) * counted, counted, weight * (smoothing / classes)


@declare("npu_cross_entropy_loss")
def cross_entropy_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    zloss_scale: float,
    return_zloss: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The z-loss, which the chip does not compute either, is not emulated."""
    log_prob = widened(x).log_softmax(1)
    if weight is None and not label_smoothing:
        loss = functional.nll_loss(log_prob, target.long(), ignore_index=ignore_index, reduction=reduction)
        return rounded(loss.reshape(-1), x), rounded(log_prob, x), x.new_empty(0), x.new_empty(0)
    chosen, weights, counted, shares = _class_weights(log_prob, target, weight, ignore_index, label_smoothing)
    loss = -log_prob.gather(1, chosen)[:, 0] * weights * (1 - label_smoothing)
    if label_smoothing:
        loss = loss - (log_prob * shares).sum(1)
    loss = loss.where(counted, 0)
    if reduction != "none":
        loss = loss.sum(0, keepdim=True) / (weights.sum() if reduction == "mean" else 1)
    return rounded(loss, x), rounded(log_prob, x), x.new_empty(0), x.new_empty(0)


@declare("npu_cross_entropy_loss_backward")
def cross_entropy_loss_backward(
    grad: Tensor,
    log_prob: Tensor,
    target: Tensor,
    weight: Tensor | None,
    grad_zloss: Tensor | None,
    lse_for_zloss: Tensor | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    zloss_scale: float,
) -> Tensor:
    """The z-loss is not emulated."""
    result = widened(log_prob).exp()
    chosen, weights, counted, shares = _class_weights(result, target, weight, ignore_index, label_smoothing)
    factor = (widened(grad).flatten() / (weights.sum() if reduction == "mean" else 1)).where(counted, 0)[:, None]
    of_target = factor * weights[:, None] * (1 - label_smoothing)
    if label_smoothing:
        result.mul_(of_target + factor * shares.sum()).addcmul_(factor, shares, value=-1)
    else:
        result.mul_(of_target)
    return rounded(result.scatter_add_(1, chosen, -of_target), grad)


@declare("npu_top_k_top_p")
def top_k_top_p(logits: Tensor, p: Tensor | None, k: Tensor | None) -> Tensor:
    ascending, order = logits.sort(dim=-1, stable=True)
    if k is not None:
        size = logits.shape[1]
        lowest_kept = (size - k.long()).where((k > 0) & (k < size), 0)
        ascending = ascending.masked_fill(ascending < ascending.gather(1, lowest_kept[:, None]), -torch.inf)
    if p is not None:
        dropped = widened(ascending).softmax(-1).cumsum(-1) <= 1 - widened(p)[:, None]
        dropped[:, -1:].fill_(False)
        ascending = ascending.masked_fill(dropped, -torch.inf)
    return logits.new_empty(logits.shape).scatter_(1, order, ascending)


@declare(
    "npu_softmax_cross_entropy_with_logits",
    backward=ByOperator("npu::npu_softmax_cross_entropy_with_logits_backward", "input"),
)
def soft_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """As on the chip, the gradient assumes that each row of labels sums to one."""
    return rounded(-(functional.log_softmax(widened(logits), -1) * labels).sum(-1), logits)


@declare("npu_softmax_cross_entropy_with_logits_backward")
def soft_loss_backward(grad: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    return rounded((widened(logits).softmax(-1) - labels) * grad.unsqueeze(-1), logits)
