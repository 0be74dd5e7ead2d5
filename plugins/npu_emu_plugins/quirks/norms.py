"""Normalisations: those of layers and batches keep statistics in float32, and that of weights broadcasts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_emu.api import Call, Check, Evidence, Kernel, Operator, changes_values
from npu_emu_plugins import _rounding
from npu_emu_plugins._dtypes import dtypes_except
from npu_emu_plugins._errors import OP_API

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = {torch.float32, *_HALVES}
_STATISTICS = ("weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd", "mean", "rstd")
_EVIDENCE = Evidence(OP_API + "LayerNorm*, BatchNorm*", "source")
_UNROUNDED = "Statistics and sums over the batch stay in float32, where the CPU rounds them to the input's half type."


def _float(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float()


def _scale(weight: Tensor | None, input: Tensor, shape: Sequence[int]) -> Tensor:
    """A float32 weight is what makes torch's CPU kernels keep float32 statistics."""
    return input.new_ones(shape, dtype=torch.float32) if weight is None else weight.float()


def _layer_norm(*arguments: Any) -> tuple[Tensor, ...]:
    result, mean, rstd = torch.ops.npu_emu.layer_norm.default(*arguments)
    return (result, mean, rstd) if mean.numel() else (result, mean.flatten(), rstd.flatten())


def _layer_norm_backward(
    grad: Tensor, input: Tensor, shape: Sequence[int], mean: Tensor, rstd: Tensor, weight: Tensor | None, *rest: Any
) -> tuple[Tensor | None, ...]:
    bias, mask = rest
    changes_values(lambda: input.dtype in _HALVES)
    dtype = input.dtype
    if any(mask[1:]) and grad.dtype == dtype:  # torch sums the parameters' gradients in the input's dtype
        grad, input = grad.float(), input.float()
    of_input, *of_parameters = aten.native_layer_norm_backward.default(
        grad, input, shape, mean.float(), rstd.float(), _scale(weight, input, shape), _float(bias), mask
    )
    return of_input if of_input is None else of_input.to(dtype), *of_parameters


def _batch_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    *running, training, momentum, eps = rest
    changes_values(lambda: training and input.dtype in _HALVES)
    wide_mean, wide_var = wide = [_float(each) for each in running]
    scale = _scale(weight, input, input.shape[1:2])
    results = torch.native_batch_norm(input, scale, _float(bias), wide_mean, wide_var, training, momentum, eps)
    for kept, updated in zip(running, wide, strict=True):
        if training and kept is not updated:
            kept.copy_(updated)
    return results


def _batch_norm_backward(grad: Tensor, input: Tensor, weight: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    statistics, scale = map(_float, rest[:4]), _scale(weight, input, input.shape[1:2])
    return aten.native_batch_norm_backward.default(grad, input, scale, *statistics, *rest[4:])


_KERNELS: dict[str, Kernel] = {
    "aten::native_layer_norm": _layer_norm,
    "aten::native_layer_norm_backward": _layer_norm_backward,
    "aten::native_batch_norm": _batch_norm,
    "aten::_native_batch_norm_legit": _batch_norm,
    "aten::native_batch_norm_backward": _batch_norm_backward,
}


def _choose(call: Call) -> Kernel | None:
    input, kernel = call["input"], _KERNELS[call.op.name]
    others = {tensor.dtype for name, tensor in call.tensors() if name in _STATISTICS}
    if not {input.dtype, *others} <= _FLOATS:
        return None
    if kernel is _layer_norm and not others <= {torch.float32} and others != {input.dtype}:
        return None  # the chip refuses this mixture too
    if kernel is _batch_norm and not call["training"] and others == {input.dtype}:
        return None  # which has no statistics
    is_cpus_way = call.arguments["weight"] is not None and others == {torch.float32}
    sums_rows = kernel is _layer_norm_backward and any(call["output_mask"][1:])
    if is_cpus_way and input.numel() and not sums_rows:
        return None
    return torch.ops.npu_emu.layer_norm.default if kernel is _layer_norm and input.numel() else kernel


def _weight_norm(v: Tensor, g: Tensor, dim: int) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _choose_weight_norm(call: Call) -> Kernel | None:
    """torch's CPU kernel takes `g` to have one element for each norm, whatever its shape."""
    norms = [size if axis == call["dim"] else 1 for axis, size in enumerate(call["v"].shape)]
    return None if list(call["g"].shape) == norms else _weight_norm


def checks(op: Operator) -> dict[str, Check]:
    if op.name == "aten::_weight_norm":
        evidence = Evidence(OP_API + "WeightNormKernelNpuOpApi.cpp", "source")
        return {"g.broadcast": Check(_choose_weight_norm, "`g` is broadcast", repeatable=True, **evidence.keywords)}
    if op.name not in _KERNELS:
        return {}
    check = Check(
        _choose,
        "statistics and the gradients of parameters are float32",
        when_outside={name: dtypes_except(*_HALVES) for name in ("input", *_STATISTICS) if name in op.arguments},
        when_empty=op.name == "aten::native_layer_norm",
        in_pieces=True,
        repeatable=True,
        **_EVIDENCE.keywords,
    )
    if _KERNELS[op.name] in (_batch_norm, _layer_norm_backward):
        return {"float32_statistics": check, "unrounded_statistics": _rounding.check(_UNROUNDED, _EVIDENCE)}
    return {"float32_statistics": check}
