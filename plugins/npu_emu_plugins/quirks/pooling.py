"""Max pooling: indices that are int32, or an int8 mask of another shape, and the operators that read them back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from npu_emu.api import (
    Call,
    Check,
    Contract,
    Kernel,
    Operator,
    Profile,
    Settings,
    chip_error,
    contract_check,
    with_outputs,
)

aten = torch.ops.aten
_with_outputs = cache(with_outputs)  # kernels are remembered by identity

_ADAPTIVE_AVERAGES = ("aten::_adaptive_avg_pool3d", "aten::adaptive_avg_pool3d.out")
_LEGACY_AVERAGE = "Ascend/op-plugin: op_plugin/ops/aclops/AdaptiveAvgPool3dKernelNpu.cpp"
_WITHOUT_JIT = "Call `torch.npu.set_compile_mode(jit_compile=False)`."
_MASK_BLOCK = 16  # outputs to a block of the mask
_MASK_BLOCK_BYTES = 32
_FEWEST_ELEMENTS, _FEWEST_CHANNELS = 1 << 14, 16  # for which moving the channels last is worth two copies


def _uses_mask(profile: Profile, settings: Settings) -> bool:
    return profile.max_pool_mask and not settings.compatible_impl


def _window_area(kernel_size: Sequence[int]) -> int:
    return kernel_size[0] * kernel_size[-1]


def _packed_indices(mask: Tensor, shape: torch.Size) -> Tensor:
    """What CANN calls a mask is a buffer of int32 indices. Here each plane has its own, so that vmap can move them."""
    return mask.flatten(-2).view(torch.int32)[..., : shape[-2:].numel()].view(shape)


def _pool2d(tensor: Tensor, *geometry: Any) -> tuple[Tensor, Tensor]:
    """The indices may have any strides. torch's kernel uses vectors only across channels that are last."""
    pool = torch._C._nn.max_pool2d_with_indices
    is_plain = (
        type(tensor) is Tensor and tensor.ndim in (3, 4) and tensor.is_floating_point() and tensor.is_contiguous()
    )
    if not is_plain or tensor.numel() < _FEWEST_ELEMENTS or tensor.size(-3) < _FEWEST_CHANNELS:
        return pool(tensor, *geometry)
    if tensor.ndim == 3:
        pooled, indices = _pool2d(tensor[None], *geometry)
        return pooled[0], indices[0]
    pooled, indices = pool(tensor.contiguous(memory_format=torch.channels_last), *geometry)
    return pooled.contiguous(), indices


def _pool_with_mask(tensor: Tensor, kernel_size: Sequence[int], *geometry: Any) -> tuple[Tensor, Tensor]:
    pooled, indices = _pool2d(tensor, kernel_size, *geometry)
    (*planes, height, width), area = pooled.shape, _window_area(kernel_size)
    blocks = math.ceil(height * width / _MASK_BLOCK) + 1
    mask = tensor.new_zeros((*planes, area, blocks * _MASK_BLOCK_BYTES), dtype=torch.int8)
    if area > 1:  # a window of one has no room for indices, and no need of them
        _packed_indices(mask, pooled.shape).copy_(indices)
    return pooled, mask


def _pool2d_backward(gradient: Tensor, tensor: Tensor, kernel_size: Sequence[int], *rest: Any) -> Tensor:
    *geometry, indices = rest
    if indices.dtype == torch.int8 and _window_area(kernel_size) > 1:
        indices = _packed_indices(indices.contiguous(), gradient.shape)
    elif indices.dtype == torch.int8:
        _, indices = aten.max_pool2d_with_indices.default(tensor, kernel_size, *geometry)
    return aten.max_pool2d_with_indices_backward.default(gradient, tensor, kernel_size, *geometry, indices.long())


@cache
def _giving_int32(name: str) -> Kernel:
    pool = _pool2d if name == "max_pool2d_with_indices" else getattr(aten, name).default

    def kernel(*arguments: Any) -> tuple[Tensor, Tensor]:
        pooled, indices = pool(*arguments)
        dtype = torch.int64 if pooled.dtype == torch.float64 else torch.int32  # float64 is pooled on the CPU
        return pooled, torch.empty_like(pooled, dtype=dtype).copy_(indices)

    return kernel


def kernel(op: Operator, profile: Profile, settings: Settings) -> Kernel | None:
    name = op.base
    if name == "max_pool2d_with_indices":
        return _with_outputs(_pool_with_mask if _uses_mask(profile, settings) else _giving_int32(name))
    if name == "max_pool2d_with_indices_backward":
        return _with_outputs(_pool2d_backward)
    if name == "max_pool3d_with_indices" or (
        name == "adaptive_max_pool3d" and profile.adaptive_pool_indices == "int32"
    ):
        return _with_outputs(_giving_int32(name))
    return None


def _judge_dilation(aclnn: str, axes: str, call: Call) -> None:
    dilation = call["dilation"]
    if len(dilation) not in (1, len(axes)) or all(step == 1 for step in dilation):
        return
    steps = dilation if len(dilation) == len(axes) else [dilation[0]] * len(axes)
    got = ", ".join(f"dilation{axis}:{step}" for axis, step in zip(axes, steps, strict=True))
    rule = "dilation only support 1" if axes == "HW" else "The value of dilation should be equal 1"
    doubt = f"{aclnn} may refuse a dilation other than 1 on this chip."
    call.breach(chip_error("arguments", aclnn, f"{rule}, but got {got}"), doubt=doubt)


def _dilation_check(aclnn: str, axes: str, profile: Profile) -> Check:
    evidence = profile.grounds("dilated_max_pool")
    return Check(
        partial(_judge_dilation, aclnn, axes),
        "takes no dilation but 1",
        only_notes=evidence.confidence != "source",
        repeatable=True,
        advice="Use dilation=1, or take the maximum over `unfold`'s windows.",
        **evidence.keywords,
    )


def _no_indices_check(profile: Profile) -> Check:
    """It cannot be told here whether the program asked for the indices."""
    message = (
        "On this chip max_pool3d's indices hold the pooled values. Here they are real, so a use of them is unchecked."
    )
    evidence = profile.evidence["max_pool3d_indices"]
    return Check(
        lambda call: call.note("unverified", message),
        "gives the pooled values in place of indices",
        only_notes=True,
        repeatable=True,
        advice="With `return_indices=True`, pool on the CPU. Without it, nothing needs to change.",
        **evidence.keywords,
    )


def _legacy_average(c: Contract) -> None:
    """under jit_compile=True, only to one element"""
    text = "adaptive_avg_pool3d only support D=1 && H=1 && W=1 current!"
    c.check("legacy.output_size", set(c["output_size"]) == {1}, text)


def checks(op: Operator, profile: Profile, settings: Settings) -> dict[str, Check]:
    name = op.base
    if name == "max_pool2d_with_indices" and not profile.dilated_max_pool:
        aclnn = "aclnnMaxPool2dWithMask" if _uses_mask(profile, settings) else "aclnnMaxPool2dWithIndices"
        return {"dilation": _dilation_check(aclnn, "HW", profile)}
    found = {}
    if op.name in _ADAPTIVE_AVERAGES and settings.jit_compile and profile.legacy_kernels:
        found["legacy"] = contract_check(_legacy_average, profile, source=_LEGACY_AVERAGE, advice=_WITHOUT_JIT)
    if name == "max_pool3d_with_indices" and not profile.dilated_max_pool:
        found["dilation"] = _dilation_check("aclnnMaxPool3dWithArgmax", "DHW", profile)
    if name == "max_pool3d_with_indices" and not profile.max_pool3d_indices:
        found["indices"] = _no_indices_check(profile)
    return found
