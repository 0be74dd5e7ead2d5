"""How the chip's arithmetic departs from the host's: HF32, float32 accumulation, tanh gelu and saturation."""

from __future__ import annotations

import math
import re
from collections.abc import MutableMapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from npu_emu.api import (
    Arithmetic,
    Call,
    Check,
    Evidence,
    Kernel,
    Operator,
    Profile,
    Rule,
    Settings,
    changes_values,
    half_units,
    hookimpl,
)
from npu_emu_plugins import _float32, _foreach, _numbers, _rounding, saturation
from npu_emu_plugins._float32 import HALVES, ROUNDED_ONCE

_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm"), ("self", "mat2")),
    **dict.fromkeys(("addmm", "_addmm_activation"), ("mat1", "mat2")),
    **dict.fromkeys(("addbmm", "baddbmm"), ("batch1", "batch2")),
    "mv": ("self", "vec"),
    "addmv": ("mat", "vec"),
}
_CONVOLUTIONS = {
    *("convolution", "_convolution", "convolution_backward", "convolution_overrideable", "conv_tbc"),
    *("convolution_backward_overrideable", "conv_tbc_backward", "_conv_depthwise2d", "_nnpack_spatial_convolution"),
    *("_slow_conv2d_forward", "_slow_conv2d_backward", "slow_conv_transpose2d", "slow_conv_dilated2d"),
    "slow_conv3d_forward",
}
_CONVOLVED = ("grad_output", "input", "self", "weight")

# torch's narrow kernels round the coordinates and weights of these on the way, and the chip's do not.
_INTERPOLATIONS = re.compile(r"_?upsample_\w*(linear|cubic)|upsample_nearest\w+_backward|grid_sampler_[23]d")
# And each step of these, down to the mean's factor.
_LOSSES = re.compile(r"(binary_cross_entropy|soft_margin_loss)\w*|mse_loss_backward")

# torch's narrow kernels also sum in float32, and below this size converting the weights costs more than it saves.
_FEWEST_ROWS_WORTH_WIDENING = 4

_GELU_DTYPES = torch.float32, torch.float16, torch.bfloat16
_GELU_IS_LINEAR_FROM = 6  # beyond this magnitude both formulas give x or 0
_GELU_SLOPE, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715
_FEWEST_WORTH_A_SIGMOID = 1 << 14  # elements, from which four quick passes beat torch's one slow tanh

_CUBE_SOURCE = Evidence("Ascend/pytorch: torch_npu/csrc/framework/utils/CalcuOpUtil.cpp", "source")
_INTERPOLATION_SOURCE = Evidence(
    "Ascend/op-plugin: the tests in test/test_base_ops expect the float32 result", "inferred"
)
_LOSS_SOURCE = Evidence("hicann/ops-nn: the kernels in loss/, most of them published only for 950", "inferred")
_TANH = "gelu takes the tanh formula whatever `approximate` says, which moves a value by up to 5e-4."

# Values of `CubeMathType`.
_KEEP_DTYPE, _ALLOW_DOWN_PRECISION, _USE_FP16, _USE_HF32 = "0123"


def _cube_math_type(settings: Settings, *, convolution: bool) -> str:
    """As `GetCubeMathType` in upstream's CalcuOpUtil.cpp. Only matrix products heed `cube_math_type`."""
    if not convolution and (chosen := settings.options.get("CUBE_MATH_TYPE")):
        return chosen
    to_half = settings.options.get("ACL_PRECISION_MODE") == "allow_fp32_to_fp16"
    if settings.conv_hf32 if convolution else settings.matmul_hf32:
        return _ALLOW_DOWN_PRECISION if to_half else _USE_HF32
    return _USE_FP16 if to_half else _KEEP_DTYPE


def _widened(base: str) -> tuple[torch.dtype, ...]:
    """The half types that go through float32. torch's other convolutions, and `addbmm`, round on the way."""
    direct = half_units()
    if base in ("convolution", "_convolution", "convolution_backward"):
        direct &= {torch.bfloat16}  # some units for float16 have no backward pass
    elif base in _CONVOLUTIONS or base == "addbmm":
        direct = frozenset()
    return tuple(dtype for dtype in HALVES if dtype not in direct)


def _note_cube(arithmetic: Arithmetic, call: Call) -> None:
    if all(tensor.dtype != torch.float32 for _, tensor in call.tensors()):
        if not arithmetic.widened_from_rows:  # other products are summed in float32 on the CPU too
            call.note("numerics", ROUNDED_ONCE, condition="rounded_once")
    elif arithmetic.through_half:
        call.note("numerics", "float32 factors are rounded to float16.", condition="float16_factors")
    else:
        message = f"float32 factors are rounded to HF32, which keeps {arithmetic.mantissa_bits} of 23 mantissa bits."
        switch = "conv" if arithmetic.factors == _CONVOLVED else "matmul"
        call.note("numerics", message, f"Set `torch.npu.{switch}.allow_hf32 = False` to keep them.", condition="hf32")


def _widen_transposed(call: Call) -> Kernel | None:
    """torch leaves some transposed convolutions to a kernel that rounds on the way, whatever units the host has."""
    is_narrow = all(tensor.dtype == torch.bfloat16 for _, tensor in call.tensors())
    return _float32.widened(call.op) if call["transposed"] and is_narrow else None


def _cube_rule(op: Operator, base: str, profile: Profile, settings: Settings) -> Rule:
    convolution = base in _CONVOLUTIONS
    mode = _cube_math_type(settings, convolution=convolution)
    wants_hf32 = mode in (_USE_HF32, _ALLOW_DOWN_PRECISION)
    hf32 = wants_hf32 and profile.hf32
    arithmetic = Arithmetic(
        factors=_CONVOLVED if convolution else _PRODUCTS[base],
        mantissa_bits=profile.hf32_mantissa_bits if hf32 else 23,
        through_half=mode == _USE_FP16,
        widened=() if "out_dtype" in op.arguments else _widened(base),
        # torch's addbmm rounds after each batch.
        widened_from_rows=0 if convolution or base == "addbmm" else _FEWEST_ROWS_WORTH_WIDENING,
    )
    fate = "rounded to HF32" if hf32 else "rounded to float16" if arithmetic.through_half else "kept as they are"
    evidence = profile.evidence["hf32"] if wants_hf32 else _CUBE_SOURCE
    can_differ = hf32 or arithmetic.through_half or not arithmetic.widened_from_rows
    checks = {"cube_rounding": _rounding.check(partial(_note_cube, arithmetic), evidence)} if can_differ else {}
    if "transposed" in op.arguments and torch.bfloat16 not in arithmetic.widened and not op.schema.is_mutable:
        checks["transposed"] = Check(
            _widen_transposed,
            "a transposed convolution is summed in float32",
            when_number_outside={"transposed": (0, 0)},
            in_pieces=True,
            repeatable=True,
            **_CUBE_SOURCE.keywords,
        )
    return Rule(
        arithmetic=arithmetic,
        checks=checks,
        summary=f"float32 factors are {fate}; sums are in float32",
        **evidence.keywords,
    )


def _formulas_differ(tensor: Tensor, approximate: str) -> bool:
    if approximate == "tanh" or not (tensor.is_cpu and tensor.is_floating_point() and tensor.numel()):
        return False
    if 0 < abs(tensor[(0,) * tensor.ndim].item()) < _GELU_IS_LINEAR_FROM:  # which spares most calls a pass
        return True
    return bool(((tensor != 0) & (tensor.abs() < _GELU_IS_LINEAR_FROM)).any())


def _tanh_gelu(tensor: Tensor, *, approximate: str, out: Tensor) -> Tensor:
    changes_values(lambda: _formulas_differ(tensor, approximate))
    is_plain = type(tensor) is Tensor and (out.shape, out.dtype) == (tensor.shape, tensor.dtype)
    if not is_plain or tensor.dtype not in _GELU_DTYPES or tensor.numel() < _FEWEST_WORTH_A_SIGMOID:
        return torch._C._nn.gelu(tensor, approximate="tanh", out=out)  # type: ignore[call-arg]
    x = tensor.float()
    gate = torch.addcmul(x.new_full((), _GELU_SLOPE), x, x, value=_GELU_SLOPE * _GELU_CUBIC).mul_(x).sigmoid_()
    return torch.mul(gate, x, out=out) if x is tensor else out.copy_(gate.mul_(x))


def _tanh_gelu_backward(gradient: Tensor, tensor: Tensor, *, approximate: str) -> Tensor:
    changes_values(lambda: _formulas_differ(tensor, approximate))
    return torch.ops.aten.gelu_backward.default(gradient, tensor, approximate="tanh")


_TANH_GELU: dict[str, Kernel] = {"aten::gelu.out": _tanh_gelu, "aten::gelu_backward": _tanh_gelu_backward}
_EXACT_GELU: dict[str, Kernel] = {
    "aten::gelu.out": torch.ops.aten.gelu.out,
    "aten::gelu_backward": torch.ops.aten.gelu_backward.default,
}


_compatible_at_first_call: dict[str, bool] = {}


def _keep_first_formula(compatible: bool, call: Call) -> Kernel | None:
    """op-plugin reads the switch into a static variable, one for gelu and one for its backward."""
    first = _compatible_at_first_call.setdefault(call.op.name, compatible)
    if first == compatible or call["approximate"] == "tanh":
        return None
    formula = "exact" if first else "tanh"
    call.note("numerics", f"`use_compatible_impl` changed after the first gelu, which keeps the {formula} formula.")
    return _EXACT_GELU[call.op.name] if first else _TANH_GELU[call.op.name]


def _gelu_rule(op: Operator, profile: Profile, settings: Settings) -> Rule:
    first_call = Check(
        partial(_keep_first_formula, settings.compatible_impl),
        "`use_compatible_impl` is read at the first call only",
        repeatable=True,
        source="Ascend/op-plugin: GeluOutKernelNpuOpApi.cpp, GeluBackwardKernelNpuOpApi.cpp",
        confidence="source",
        advice="Call `torch.npu.use_compatible_impl` before the first gelu.",
    )
    advice = "For the exact formula, call `torch.npu.use_compatible_impl(True)` before the first gelu."
    tanh = replace(_rounding.check(_TANH, profile.evidence["exact_gelu"]), advice=advice)
    if settings.compatible_impl:
        return Rule(checks={"first_formula": first_call})
    return Rule(
        checks={"first_formula": first_call, "tanh_gelu": tanh},
        kernel=_TANH_GELU[op.name],
        summary="uses the tanh formula whatever `approximate` says",
        **profile.evidence["exact_gelu"].keywords,
    )


def _number_rule(base: str, profile: Profile) -> Rule:
    if (arithmetic := _numbers.arithmetic(base, profile)) is None:
        return Rule()
    fate = "is first rounded to float16" if arithmetic.rounds_number_to else "is not rounded to a half type"
    summary = f"a Python number beside a tensor of that dtype {fate}"
    checks = _numbers.checks(arithmetic, profile)
    return Rule(arithmetic=arithmetic, checks=checks, summary=summary, **profile.grounds("uniform_promotion").keywords)


def _widening_rule(evidence: Evidence) -> Rule:
    return Rule(
        arithmetic=Arithmetic(factors=(), widened=HALVES),
        summary="computed in float32 and rounded once",
        checks={"rounded_once": _rounding.check(ROUNDED_ONCE, evidence)},
        **evidence.keywords,
    )


def _formula(op: Operator, base: str, profile: Profile, settings: Settings) -> Rule:
    """How the chip computes a value, overflow aside."""
    if base in _CONVOLUTIONS or base in _PRODUCTS:
        return _cube_rule(op, base, profile, settings)
    if checks := _float32.checks(op) or _foreach.checks(op, profile):
        return Rule(checks=checks)
    if op.arguments[:2] == ["self", "other"] and "rounding_mode" not in op.arguments:
        return _number_rule(base, profile)
    if _INTERPOLATIONS.match(base):
        return _widening_rule(_INTERPOLATION_SOURCE)
    if _LOSSES.fullmatch(base):
        return _widening_rule(_LOSS_SOURCE)
    if op.name in _TANH_GELU and not profile.exact_gelu:
        return _gelu_rule(op, profile, settings)
    return Rule()


@hookimpl
def npu_op_constraints(op: Operator, profile: Profile, settings: Settings) -> Rule | None:
    if op.layout != "dense":
        return None
    base = op.base.removesuffix("_")
    rule = _formula(op, base, profile, settings) if settings.chip_numerics else Rule()
    if settings.saturates(profile):
        checks = saturation.checks(op, base, replace_values=settings.chip_numerics)
        rule = replace(rule, checks={**rule.checks, **checks}, kernel=rule.kernel or saturation.KERNELS.get(op.name))
    return (
        replace(rule, warning="Non finite check and unscale on NPU device!") if op.name == saturation.UNSCALE else rule
    )


@hookimpl
def npu_register_ops(kernels: MutableMapping[str, Kernel]) -> None:
    saturation.attach_flag(kernels)


@hookimpl
def npu_configure() -> None:
    saturation.overflowed.clear()
    _compatible_at_first_call.clear()
