"""The `out=` and `*_backward` forms that go with an operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_emu.ops.fused.gradients import above_autograd
from npu_emu.ops.fused.precision import rounded, widened
from npu_emu.ops.fused.registry import fused


def add_out_form(name: str, kernel: Callable[..., Tensor]) -> None:
    def into(*arguments: Any, out: Tensor) -> Tensor:
        result = kernel(*arguments)
        return out.resize_(result.shape).copy_(result)

    into.__doc__ = kernel.__doc__
    fused(f"{name}.out")(into)


def pulled_back(forward: Callable[..., Tensor], incoming: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The gradient of each input of `forward`, for operators that are the backward of another."""
    with torch.inference_mode(False), above_autograd():
        leaves = [widened(each.detach()).clone().requires_grad_() for each in inputs]
        result = forward(*leaves)
        found = torch.autograd.grad(result, leaves, incoming.reshape(result.shape).to(result.dtype))
    return tuple(rounded(each, like).clone() for each, like in zip(found, inputs, strict=True))
