"""What generated source calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index

from npu_emu.ops.layouts import unchecked
from npu_emu.runtime.streams import StreamContext


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return strided(tensor, dtype, None).contiguous()


def strided(tensor: Tensor, dtype: torch.dtype, strides: Sequence[int] | None) -> Tensor:
    """The tensor as it was traced: itself if it is so already, or else a copy."""
    if tensor.dtype == dtype and (strides is None or tensor.stride() == strides):
        return tensor
    with unchecked():
        tensor = tensor.to(dtype)
        if strides is None:
            return tensor
        lengths = [length if stride else min(length, 1) for length, stride in zip(tensor.shape, strides, strict=True)]
        if not all(
            stride == wanted or length == 1
            for length, stride, wanted in zip(tensor.shape, tensor.stride(), strides, strict=True)
        ):
            source = tensor[tuple(map(slice, lengths))]
            return tensor.new_empty_strided(lengths, strides).copy_(source).as_strided(tensor.shape, strides)
        return tensor.as_strided(tensor.shape, strides)


def piece(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run part of an operator that the chip treats as a whole, so that no rule sees it."""
    with unchecked():
        return operator(*args, **kwargs)


def stream(index: int) -> StreamContext:
    return StreamContext(get_external_object_by_index(index))
