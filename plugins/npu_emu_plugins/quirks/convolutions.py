"""The limits of convolutions, which depend on whether op-plugin sends the call to aclnn or to a legacy kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from npu_emu.api import Call, Check, Contract, ErrorCode, Operator, Profile, Settings, contract_check
from npu_emu_plugins import formats
from npu_emu_plugins._dtypes import dtypes_except

_FORWARD = {
    *("aten::convolution", "aten::_convolution", "aten::convolution_overrideable"),
    *("aten::slow_conv_transpose2d", "aten::slow_conv_transpose2d.out"),
}
_BACKWARD = {"aten::convolution_backward", "aten::convolution_backward_overrideable"}

_MOST_STRIDE, _MOST_PADDING, _MOST_DILATION, _MOST_SPAN = 63, 255, 255, 255
_MOST_KERNEL, _MOST_KERNEL_BACKWARD = 511, 255
_MOST_GROUPS = 65535
_TILED_RESULT = (
    "On the chip this result is in the internal format NC1HWC0. Here it has a base format, so later operators are not "
    "checked against that."
)


class _Axis(NamedTuple):
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        """The padding of the convolution that computes a transposed one."""
        return (self.kernel - 1) * self.dilation - self.padding


def _each_axis(c: Contract, name: str) -> list[int]:
    return list(c[name]) * (c["weight"].ndim - 2 if len(c[name]) == 1 else 1)


def _plane(c: Contract) -> list[_Axis]:
    """The height and the width. Depth has no such limits, and a malformed call is left for torch to refuse."""
    lists = [c["weight"].shape[2:], *(_each_axis(c, name) for name in ("stride", "padding", "dilation"))]
    return [_Axis(*each) for each in zip(*lists, strict=True)][-2:] if len(set(map(len, lists))) == 1 else []


def _is_transposed(c: Contract) -> bool:
    return not c.takes("transposed") or c["transposed"]


def _is_rerouted(profile: Profile, settings: Settings, call: Call) -> bool:
    """Whether the wrapper itself takes the legacy kernel."""
    wants_legacy = settings.allows_internal_formats(profile) and not settings.compatible_impl
    return profile.legacy_kernels and wants_legacy and call["weight"].ndim != 5


def _volume_limits(c: Contract, plane: list[_Axis]) -> None:
    text = "Attrs not satisfying load3d's limits: {0}H={1}, {0}W={2}, which must <= {3}."
    strides, dilations = [each.stride for each in plane], [each.dilation for each in plane]
    c.tiling("stride.limit_3d", max(strides) <= _MOST_STRIDE, text.format("stride", *strides, _MOST_STRIDE))
    holds = max(dilations) <= _MOST_DILATION
    c.tiling("dilation.limit_3d", holds, text.format("dilation", *dilations, _MOST_DILATION))
    paddings, kernels = [each.padding for each in plane], [each.kernel for each in plane]
    c.tiling("padding.limit_3d", max(paddings) <= _MOST_PADDING, text.format("pad", *paddings, _MOST_PADDING))
    text = "Weight shape not satisfy Load3D's limits: kh={}, kw={}, which must <= {}."
    c.tiling("weight.limit_3d", max(kernels) <= _MOST_KERNEL, text.format(*kernels, _MOST_KERNEL))


def _forward(is_legacy: Callable[[Call], object]) -> Callable[[Contract], None]:
    def conditions(c: Contract) -> None:
        """limits on the kernel, the stride, the padding and the dilation"""
        input, weight, plane = c.first("input", "self"), c["weight"], _plane(c)
        if not plane or input.ndim != weight.ndim or not input.shape[1]:
            return
        transposed, is_volume = _is_transposed(c), weight.ndim == 5
        text = "When the SoC version is Ascend310B, x must have 4 dimensions, and transposed must be false."
        c.require("plain_2d", is_legacy(c.call) or (weight.ndim == 4 and not transposed), text)
        if not (input.numel() and weight.numel()):
            return
        if transposed:
            low = "0 <= " * is_volume
            text = f"These parameters must meet the following condition: {low}(filter - 1) * dilations - pads <= 255"
            holds = all(each.span <= _MOST_SPAN and (each.span >= 0 or not is_volume) for each in plane)
            c.require("transposed.span", holds, text)
        elif is_volume and input.shape[2:] != weight.shape[2:]:  # which is a matrix product
            _volume_limits(c, plane)
        elif not is_volume:
            text = f"The documented limit of the padding is {_MOST_PADDING}."
            c.doubt("padding.limit", max(each.padding for each in plane) <= _MOST_PADDING, text)
        text = f"The documented limit of groups is {_MOST_GROUPS}."
        c.doubt("groups.limit", (c.first("groups") or 1) <= _MOST_GROUPS, text)

    return conditions


def _bias_sizes(c: Contract) -> None:
    """The wrapper shapes the bias's gradient by them, where the CPU ignores them."""
    sizes, channels = c["bias_sizes"], list(c["grad_output"].shape[1:2])
    text = "bias_sizes_opt must have value when grad bias is requested"
    c.check("bias_sizes.given", sizes is not None, text, ErrorCode.PARAM)
    if sizes is not None and c["input"].numel() and c["weight"].numel():
        c.require("bias_sizes.channels", list(sizes) == channels, f"The gradBias shape should be equal {channels}")


def _backward(c: Contract) -> None:
    """limits on the kernel, the padding and the dilation"""
    if not (plane := _plane(c)) or not c["input"].shape[1]:
        return
    if c.takes("bias_sizes") and c["output_mask"][2]:
        _bias_sizes(c)
    text = "when transposed=false, the value of outputPadding must be 0"
    c.require("output_padding.zero", c["transposed"] or not any(c["output_padding"]), text, quoted=True)
    if c["transposed"]:
        pairs = zip(_each_axis(c, "output_padding"), _each_axis(c, "stride"), strict=False)
        holds = c["weight"].ndim != 5 or all(extra < stride for extra, stride in pairs)
        text = "when transposed=true, the value of outputPadding must be less than or equal to stride"
        c.require("output_padding.below_stride", holds, text, quoted=True)
    elif c["input"].numel():
        widest = _Axis(*map(max, zip(*plane, strict=True)))
        text = "The documented limit of the {} is {}."
        c.doubt("weight.limit", widest.kernel <= _MOST_KERNEL_BACKWARD, text.format("kernel", _MOST_KERNEL_BACKWARD))
        c.doubt("padding.limit", widest.padding <= _MOST_PADDING, text.format("padding", _MOST_PADDING))
        c.doubt("dilation.limit", widest.dilation <= _MOST_DILATION, text.format("dilation", _MOST_DILATION))
    c.require("input.empty", c["input"].numel(), "[gradOutput,weight] do not support empty tensors", quoted=True)


def _note_format(profile: Profile, settings: Settings, call: Call) -> None:
    if _is_rerouted(profile, settings, call):
        call.note("unverified", _TILED_RESULT)


def _format_check(op: Operator, profile: Profile, settings: Settings) -> dict[str, Check]:
    if op.name != "aten::convolution" or not settings.allows_internal_formats(profile):
        return {}
    check = Check(
        partial(_note_format, profile, settings),
        "while internal formats are allowed, the chip's float16 result is in NC1HWC0",
        when_outside={"input": dtypes_except(torch.float16)},
        only_notes=True,
        once=True,
        source="Ascend/op-plugin: op_plugin/ops/aclops/Conv2dKernelNpu.cpp, ConvTranspose2dKernelNpu.cpp",
        confidence="unknown",
        advice="Set `torch.npu.config.allow_internal_format = False`.",
    )
    return {"tiled_result": check}


def checks(op: Operator, profile: Profile, settings: Settings) -> dict[str, Check]:
    def is_legacy(call: Call) -> object:
        return formats.legacy_doubt(profile, settings, call) or _is_rerouted(profile, settings, call)

    check = partial(contract_check, profile=profile, doubt=is_legacy)
    if op.name in _FORWARD and "transposed" in op.arguments:
        check = partial(
            check,
            when_rank_outside={"weight": (4 if "plain_2d" in profile.conditions(op.name) else 3, 4)},
            when_number_outside={"transposed": (0, 0), "padding": (0, _MOST_PADDING), "groups": (0, _MOST_GROUPS)},
        )
    if op.name in _FORWARD:
        return {"limits": check(_forward(is_legacy), kernel="aclnnConvolution")} | _format_check(op, profile, settings)
    return {"limits": check(_backward, kernel="aclnnConvolutionBackward")} if op.name in _BACKWARD else {}
