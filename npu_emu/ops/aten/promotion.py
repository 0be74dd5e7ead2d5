"""Mixtures of dtypes that the chip's kernels convert and torch's CPU kernels refuse."""

from __future__ import annotations

import math
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from npu_emu import findings
from npu_emu.core import operators
from npu_emu.ops.aten.widening import DTYPES, HALVES, Widened
from npu_emu.rules import Call, Check, Kernel, Operator
from npu_emu.soc.profile import Profile

_FLOATS = {torch.float32, *HALVES}
_HALF_MAX = torch.finfo(torch.float16).max
_FILL_SOURCE = "hicann/ops-math: aclnn_masked_fill_scalar.cpp"
# These round their last argument, `value`, to the tensor's dtype without a test.
_FILLS = {
    **dict.fromkeys(("aten::masked_fill_.Scalar", "aten::masked_fill_.Tensor"), _FILL_SOURCE),
    **dict.fromkeys(
        ("aten::index_fill.int_Scalar", "aten::index_fill_.int_Scalar"), "hicann/ops-nn: aclnn_index_fill.cpp"
    ),
    **dict.fromkeys(("aten::scatter_.value", "aten::scatter.value_out"), "hicann/ops-nn: aclnn_scatter.cpp"),
    "aten::constant_pad_nd": "hicann/ops-math: aclnn_constant_pad_nd.cpp",
}
_FILL_ADVICE = "Fill with `torch.finfo(x.dtype).min`."
_FILL_OVERFLOWS = "The fill value does not fit {} and overflows, where the CPU would raise."

# Each product, with the argument whose dtype op-plugin gives the result. `None` leaves it in float32: the promoted
# dtype, or that of gradients which autograd then casts.
_PRODUCTS = {
    **dict.fromkeys(("matmul", "mm", "bmm", "addmm", "addbmm", "baddbmm"), "self"),
    **dict.fromkeys(("convolution", "_convolution"), "input"),
    **dict.fromkeys(("addmv", "convolution_backward"), None),
    "mv": "vec",  # only for a run that keeps going
}


def _promote_factors(model: str | None, call: Call) -> Kernel | None:
    dtypes = {name: tensor.dtype for name, tensor in call.tensors()}
    if not len(present := set(dtypes.values())) > 1 or not present <= _FLOATS:
        return None
    mixture = " and ".join(sorted(map(str, present)))
    call.note("unverified", f"The factors mix {mixture}. CANN promotes them, where the CPU would raise.")
    casts = frozenset((name, dtype, torch.float32) for name, dtype in dtypes.items())
    return Widened(call.op, casts, frozenset([(torch.float32, dtypes[model])] if model else []))


def _overflows(value: Any, dtype: torch.dtype) -> bool:
    return dtype in _FLOATS and not isinstance(value, complex) and torch.finfo(dtype).max < abs(value) < math.inf


def _fill_from_tensor(tensor: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    """Only a kernel can read a tensor's value without waiting for the stream."""
    if value.dim() or not _overflows(value.item(), tensor.dtype):
        return tensor.masked_fill_(mask, value)
    report = partial(findings.report, confidence="inferred", source=_FILL_SOURCE, condition="fill_overflows")
    report("numerics", "aten::masked_fill_.Tensor", _FILL_OVERFLOWS.format(tensor.dtype), advice=_FILL_ADVICE)
    return tensor.masked_fill_(mask, value.to(tensor.dtype))


@cache
def _rounding_value(op: Operator) -> Kernel:
    position = op.arguments.index("value")

    def kernel(*arguments: Any, **out: Tensor) -> Tensor:
        value = torch.tensor(arguments[position], dtype=torch.float64, device="cpu").to(arguments[0].dtype).item()
        return operators.overload(op.name)(*arguments[:position], value, **out)

    return kernel


def _judge_value(call: Call) -> Kernel | None:
    if not _overflows(call["value"], call["self"].dtype):
        return None
    call.note("numerics", _FILL_OVERFLOWS.format(call["self"].dtype))
    return _rounding_value(call.op)


def _softmax_in_float(name: str, *arguments: Any, **out: Tensor) -> Tensor:
    if "_backward" in name:
        return operators.overload(name)(*arguments[:-1], torch.float32).to(arguments[-1])
    return operators.overload(name)(arguments[0].float(), arguments[1], False, **out)


_SOFTMAXES = {
    f"aten::{kind}softmax{form}": partial(_softmax_in_float, f"aten::{kind}softmax{form}")
    for kind in ("_", "_log_")
    for form in ("", ".out", "_backward_data")
}


def _judge_softmax(call: Call) -> Kernel | None:
    if "input_dtype" in call.arguments:
        is_half_to_float = call["input_dtype"] in HALVES and call["grad_output"].dtype == torch.float32
    else:
        is_half_to_float = call["half_to_float"] and call["self"].dtype in _FLOATS
    return _SOFTMAXES[call.op.name] if is_half_to_float else None


@lru_cache(maxsize=4096)
def checks(op: Operator, profile: Profile) -> dict[str, Check]:
    base = operators.split(op.name)[0].removeprefix("aten::").removesuffix("_")
    check: partial[Check] = partial(Check, repeatable=True, in_pieces=True)
    if base in _PRODUCTS and "out_dtype" not in op.arguments and op.name != "aten::convolution_backward.out":
        mixed = check(
            partial(_promote_factors, _PRODUCTS[base]),
            "a mixture of float32, float16 and bfloat16 is promoted, unverified",
            when_dtypes_differ=tuple(each.name for each in op.schema.arguments if "Tensor" in str(each.type)),
            source="hicann/ops-nn: matmul/common/op_host/op_api/matmul_util.cpp",
            confidence="inferred",
            advice="Cast the operands to one dtype, so that the code runs on other devices too.",
        )
        return {"mixed_factors": mixed}
    if source := _FILLS.get(op.name):
        summary = "a value too large for the dtype overflows"
        check = partial(check, summary=summary, source=source, confidence="inferred", advice=_FILL_ADVICE)
        if op.name.endswith(".Tensor"):
            return {"fill_overflows": check(lambda call: _fill_from_tensor, when_dtypes_differ=("self", "value"))}
        return {"fill_overflows": check(_judge_value, when_number_outside={"value": (-_HALF_MAX, _HALF_MAX)})}
    if op.name in _SOFTMAXES:
        check = partial(check, _judge_softmax, "a half type may have a float32 result")
        if "input_dtype" in op.arguments:
            return {"half_to_float": check(when_outside={"input_dtype": DTYPES.difference(HALVES)})}
        return {"half_to_float": check(when_number_outside={"half_to_float": (0, 0)})}
    return {}
