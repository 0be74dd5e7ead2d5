"""What op-plugin says against the arguments of a scaled product, in its order. Only the first complaint counts."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from npu_emu.errors import ErrorCode, error_suffix
from npu_emu.native import library

SOURCE = "Ascend/op-plugin: op_plugin/ops/opapi/ScaledMmKernelNpuOpApi.cpp, ScaledGroupMmKernelNpuOpApi.cpp"

_SCALES = (torch.float32, torch.float8_e8m0fnu)
_HALF_NAMES = {torch.bfloat16: "BFloat16", torch.float16: "Float16"}


def _wrong_dtype(text: str, dtype: torch.dtype) -> str:
    return f"{text}, but got {library.call('dtype_name', dtype)}" + error_suffix("OPS", ErrorCode.TYPE)


def _of_bias(bias: Tensor, columns: int, out_dtype: torch.dtype) -> Iterator[str]:
    if bias.numel() != columns:
        yield f"Bias must be size {columns} but got {bias.numel()}" + error_suffix("OPS", ErrorCode.PARAM)
    if out_dtype == torch.float32:
        yield "Bias is not supported when out_dtype is set to Float32" + error_suffix("OPS", ErrorCode.TYPE)
    if bias.dtype not in _HALF_NAMES:
        yield _wrong_dtype("Bias must be BFloat16 or Half", bias.dtype)
    if out_dtype in _HALF_NAMES and bias.dtype != out_dtype:
        output = library.call("dtype_name", out_dtype)
        yield _wrong_dtype(f"Bias must be {_HALF_NAMES[out_dtype]} to compute {output} output", bias.dtype)


def of_product(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    bias: Tensor | None,
    scale_result: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Iterator[str]:
    matrices = {"mat_a": left, "mat_b": right}
    for name, matrix in matrices.items():
        if matrix.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
            yield _wrong_dtype(f"{name} must be float8 type (Float8_e4m3fn or Float8_e5m2)", matrix.dtype)
    if left.dtype == right.dtype == torch.float8_e5m2:
        yield "Multiplication of two Float8_e5m2 matrices is not supported" + error_suffix("OPS", ErrorCode.TYPE)
    for name, scale in (("scale_a", left_scale), ("scale_b", right_scale)):
        if scale.dtype not in _SCALES:
            yield _wrong_dtype(f"{name} must be float32 or float8_e8m0 type", scale.dtype)
    if bias is not None:
        yield from _of_bias(bias, right.shape[-1], out_dtype or torch.bfloat16)
    if scale_result is not None:
        yield (
            "scale_result is not supported currently, as output float8 type is not enabled. "
            "scale_result is only utilized when output is float8 type." + error_suffix("OPS", ErrorCode.NOT_SUPPORT)
        )
    if out_dtype is not None and out_dtype not in (torch.float32, *_HALF_NAMES):
        yield _wrong_dtype("out_dtype must be Float32, BFloat16, or Float16", out_dtype)
    for name, matrix in matrices.items():
        if matrix.dim() != 2:
            yield f"{name} must be a matrix, please check {name} dim num." + error_suffix("OPS", ErrorCode.PARAM)
    if left.shape[1] != right.shape[0]:
        shapes = " and ".join(f"{each.shape[0]}x{each.shape[1]}" for each in (left, right))
        yield f"mat_a and mat_b shapes cannot be multiplied ({shapes})" + error_suffix("OPS", ErrorCode.PARAM)


def of_grouped_product(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    offs: Tensor | None,
    bias: Tensor | None,
    scale_result: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Iterator[str]:
    for name, matrix in (("mat_a", left), ("mat_b", right)):
        if matrix.dim() not in (2, 3):
            yield f"{name} dimension must be 2D or 3D, actual dimension: {matrix.dim()}"
    for name, scale in (("scale_a", left_scale), ("scale_b", right_scale)):
        if scale.dtype not in _SCALES:
            yield f"{name} must be float32 or float8_e8m0fnu, but got {scale.dtype}"
        if scale.dtype == torch.float32 and scale.dim() not in (1, 2):
            yield f"{name} dimension must be 1D or 2D for fp8, actual dimension: {scale.dim()}"
    if 3 in (left.dim(), right.dim()) and left.shape[-1] != right.shape[-2]:
        yield "contraction dimension mismatch between mat_a and mat_b"
    for name, unsupported in (("bias", bias), ("scale_result", scale_result)):
        if unsupported is not None:
            yield f"NPU _scaled_grouped_mm does not support {name} yet"
    if (offs is not None) != (2 in (left.dim(), right.dim())):
        yield "offsets required when using 2D input tensor"
    if offs is not None and offs.dim() != 1:
        yield "offsets tensor must be 1D"
    if offs is not None and offs.dtype != torch.int32:
        yield "offsets data type must be int32"
    if out_dtype not in (None, torch.bfloat16):
        yield "_scaled_grouped_mm on NPU only supports BF16 output type"
    if right.dim() == 2 or (left.dim() == 3 and right.shape[0] == 1):
        yield (
            "K_SPLIT (group_type=2) is not supported yet. This occurs when mat_b is 2D or mat_b has only 1 weight "
            f"shared by multiple groups. Current mat_a size: {list(left.shape)}, mat_b size: {list(right.shape)}"
        )
