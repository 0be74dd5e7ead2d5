"""torch_npu's own dtype casts. Unlike `Tensor.to`, they always copy, and they reach float64."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_emu import findings
from npu_emu.core import encoding
from npu_emu.errors import ErrorCode
from npu_emu.findings import failed_check
from npu_emu.ops.custom import require_npu
from npu_emu.ops.registry import kernel
from npu_emu.runtime.dtype_codes import CODES

_CAST = "npu::npu_dtype_cast"

# Casts know torch's own dtypes, and these, which travel in uint8.
_PACKED = ("int4", "hifloat8", "float4_e2m1", "float4_e1m2")
_UNKNOWN = ("string", "uint1", "float6_e3m2", "float6_e2m3")
_ACL_DTYPES = {code: name.removesuffix("fn_x2") for name, code in CODES.items() if name not in _UNKNOWN}


def storage_dtype(code: int) -> torch.dtype:
    """The torch dtype that holds values of a dtype given by number, as torch or as torch_npu numbers it."""
    if name := _ACL_DTYPES.get(code):
        return torch.uint8 if name in _PACKED else getattr(torch, name)
    if (dtype := encoding.dtype_of(code)) is None:
        advice = "Pass a dtype of torch or of torch_npu, such as `torch.float16`."
        raise failed_check(_CAST, f"Unsupported data type: {code}", "PTA", ErrorCode.NOT_SUPPORT, advice=advice)
    return dtype


def _dtype(given: int | torch.dtype) -> torch.dtype:
    if isinstance(given, torch.dtype):
        return given
    if _ACL_DTYPES.get(given) in _PACKED:
        raise findings.gap(_CAST, f"Casts to and from {_ACL_DTYPES[given]} are not emulated.")
    return storage_dtype(given)


class NpuDtypeCast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = tensor.dtype
        return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _cast_gradient(gradient, ctx.dtype), None


@kernel("npu::npu_dtype_cast", "npu::_npu_dtype_cast")
def _dtype_cast(tensor: Tensor, dtype: int | torch.dtype, input_dtype: int | None = None) -> Tensor:
    require_npu(_CAST, tensor.device)
    if input_dtype is not None and _dtype(input_dtype) != tensor.dtype:
        tensor = tensor.view(_dtype(input_dtype))
    return NpuDtypeCast.apply(tensor, _dtype(dtype))


@kernel("npu::npu_dtype_cast_backward", "npu::_npu_dtype_cast_backward")
def _cast_gradient(
    gradient: Tensor, dtype: int | torch.dtype, grad_dtype: int | None = None, input_dtype: int | None = None
) -> Tensor:
    if torch.is_grad_enabled() and gradient.is_floating_point() and not gradient.requires_grad:
        gradient = gradient.detach().requires_grad_()  # upstream makes the result differentiable in any case
    return _dtype_cast(gradient, dtype if input_dtype is None else input_dtype, grad_dtype)


@kernel("npu::npu_dtype_cast_")
def _dtype_cast_into(tensor: Tensor, source: Tensor) -> Tensor:
    """With equal dtypes upstream copies nothing."""
    require_npu("npu::npu_dtype_cast_", tensor.device)
    return tensor if tensor.dtype == source.dtype else tensor.copy_(source)
