"""What several kernels need."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_emu.rules import Kernel


def accumulating(tensor: Tensor) -> Tensor:
    """The tensor in the precision that a kernel computes in: float32 at least."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def write(out: Tensor, result: Tensor) -> Tensor:
    """Put a result into an `out=` tensor, resizing that as torch's kernels do."""
    if out.shape != result.shape:
        if out.numel():
            warnings.warn(
                f"An output with one or more elements was resized since it had shape {list(out.shape)}, "
                f"which does not match the required output shape {list(result.shape)}.",
                stacklevel=1,
            )
        out.resize_(result.shape)
    return out.copy_(result)


def with_out(functional: Callable[..., Tensor]) -> Kernel:
    """The `out=` form of a kernel."""

    def into(*arguments: Any, out: Tensor, **keywords: Any) -> Tensor:
        result = functional(*arguments, **keywords)
        if out.dtype != result.dtype:
            raise RuntimeError(f"Expected out tensor to have dtype {result.dtype}, but got {out.dtype} instead")
        return write(out, result)

    return into
