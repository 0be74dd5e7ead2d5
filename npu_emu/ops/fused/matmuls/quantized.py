"""Matrix products with quantised factors, and with transposes folded in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_emu.api import declare
from npu_emu.ops.arithmetic import narrow, scaled
from npu_emu.products import matmul


@declare("npu_quant_matmul")
def quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None,
    pertoken_scale: Tensor | None,
    bias: Tensor | None,
    output_dtype: int | None,
    x1_dtype: int | None,
    x2_dtype: int | None,
    pertoken_scale_dtype: int | None,
    scale_dtype: int | None,
    group_sizes: Sequence[int] | None,
    y_scale: Tensor | None,
) -> Tensor:
    """int8 by int4 is summed in float32, where the chip sums its groups in float16."""
    formats = narrow.format_of(x1, x1_dtype), narrow.format_of(x2, x2_dtype)
    left, right = scaled.values(x1, formats[0]), scaled.values(x2, formats[1])
    dtype = torch.int8 if output_dtype is None else narrow.storage_dtype(output_dtype)
    whole, mixed = formats[0].startswith("int"), formats == ("int8", "int4")
    if dtype == torch.int32:
        return scaled.product(left, right, (None, None), bias, whole=True).to(dtype)
    keeps_float_scale = pertoken_scale is not None or (dtype == torch.bfloat16 and whole and not mixed)
    if scale.dtype == torch.float32 and not keeps_float_scale:
        scale = narrow.pack_scale(scale)  # as torch_npu does, which cuts it to 19 bits
    rows, columns, depth = group_sizes or (0, 0, 0)
    by_column = scaled.right_scale(scale, (depth, columns), paired=scale.dim() > 2)
    by_row = None if pertoken_scale is None else scaled.left_scale(pertoken_scale, (rows, depth))
    if mixed:
        result = scaled.product(left - scaled.INT4_SHIFT, right, (None, by_column), offset, whole=True)
        return (result if by_row is None else result * by_row.grid).to(dtype)
    if offset is not None and dtype != torch.int8:  # zero points of the weight, by group
        right = right - scaled.Scale(offset.float(), by_column.blocks).over(right)
    if bias is not None and bias.is_floating_point() and scaled.is_packed(scale):
        bias = bias * by_column.grid  # the cube unit adds it, before it scales
    result = scaled.product(left, right, (by_row, by_column), bias, whole=whole)
    if y_scale is not None:
        result = result * scaled.right_scale(y_scale).grid
    if dtype == torch.int8:
        return scaled.requantised(result, narrow.unpack_scale(scale)[1] if offset is None else offset)
    return result.to(dtype)


@declare("npu_weight_quant_batchmatmul")
def weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None,
    quant_scale: Tensor | None,
    quant_offset: Tensor | None,
    bias: Tensor | None,
    antiquant_group_size: int,
    inner_precise: int,
    weight_dtype: int | None,
) -> Tensor:
    """`inner_precise=1` permits a loss of precision, which is not reproduced."""
    name = narrow.format_of(weight, weight_dtype)
    if antiquant_scale.dim() == 2 and antiquant_scale.shape[-1] == 1 and not antiquant_group_size:
        antiquant_scale = antiquant_scale.mT
        antiquant_offset = None if antiquant_offset is None else antiquant_offset.mT
    scale = scaled.right_scale(antiquant_scale, (antiquant_group_size, 0))
    unshifted = antiquant_offset is None and bias is None and quant_scale is None
    if unshifted and name == "int8" and antiquant_scale.dtype == x.dtype:  # whose dtype holds every step
        return matmul(x, weight.to(dtype=x.dtype).mul_(scale.over(weight).to(dtype=x.dtype)))
    right = scaled.antiquantised(scaled.values(weight, name), scale, antiquant_offset, x.dtype)
    result = scaled.product(x.float(), right, (None, None), bias, whole=False)
    if quant_scale is None:
        return result.to(x.dtype)
    packed = quant_scale if scaled.is_packed(quant_scale) else narrow.pack_scale(quant_scale, quant_offset)
    factor, offset = narrow.unpack_scale(packed)
    return scaled.requantised(result * factor, offset)


@declare("npu_transpose_batchmatmul")
def transpose_batchmatmul(
    x: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None,
    scale: Tensor | None,
    perm_x1: Sequence[int] | None,
    perm_x2: Sequence[int] | None,
    perm_y: Sequence[int] | None,
    batch_split_factor: int | None,
) -> Tensor:
    left, right = x.permute(*perm_x1 or (0, 1, 2)), weight.permute(*perm_x2 or (0, 1, 2))
    result = (left.float() @ right.float()).transpose(0, 1)
    if scale is not None:
        factor, offset = narrow.unpack_scale(scale)
        return scaled.requantised(result.flatten(1) * factor, offset).unsqueeze(1).contiguous()
    if batch_split_factor and batch_split_factor > 1:
        result = result.flatten(1).unflatten(1, (batch_split_factor, -1)).transpose(0, 1)
    return result.to(x.dtype).contiguous()


@declare("npu_transpose_quant_batchmatmul")
def transpose_quant_batchmatmul(x1: Tensor, x2: Tensor, dtype: int, **options: Any) -> Tensor:
    order = tuple(options["perm_x2"] or (0, 1, 2))
    by_row, by_column = options["x1_scale"], options["x2_scale"]
    left = narrow.decode(x1, narrow.format_of(x1, options["x1_dtype"])).transpose(0, 1)
    right = narrow.decode(x2, narrow.format_of(x2, options["x2_dtype"])).permute(order)
    if by_column.dim() == 4:  # MX scales, laid out as their matrices are
        by_row, by_column = by_row.transpose(0, 1), by_column.permute(*order, 3)
    scales = None if by_row is None else scaled.left_scale(by_row), scaled.right_scale(by_column, paired=True)
    result = scaled.product(left, right, scales, None, whole=False).transpose(0, 1).contiguous()
    return (
        narrow.encode(result, "hifloat8")
        if narrow.name_of(dtype) == "hifloat8"
        else result.to(narrow.storage_dtype(dtype))
    )
