"""One matrix product for each group of rows, or for each stretch of the summed dimension."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from math import ceil
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu_emu.api import declare
from npu_emu.ops.arithmetic import narrow, scaled, unwritten
from npu_emu.ops.arithmetic.groups import Span, spans
from npu_emu.ops.arithmetic.scaled import Scale
from npu_emu.ops.fused.activations import fast_gelu
from npu_emu.products import matmul

_BY_DEPTH = 2  # of `group_type`
_FLOAT_BLOCK = 128  # float8 values along each axis that share a float32 scale

# By `act_type`.
_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    1: torch.relu,
    2: partial(functional.gelu, approximate="tanh"),
    4: fast_gelu,
    5: functional.silu,
}


@dataclass
class _Call:
    x: Sequence[Tensor]
    weight: Sequence[Tensor]
    options: dict[str, Any]

    def __post_init__(self) -> None:
        x, weight = self.x[0], self.weight[0]
        self.formats = (
            narrow.format_of(x, self.options.get("x_dtype"), quantised=False),
            narrow.format_of(weight, self.options.get("weight_dtype"), quantised=weight.dtype != x.dtype),
        )
        wanted = self.options["output_dtype"]
        self.dtype = x.dtype if wanted is None else narrow.storage_dtype(wanted)
        self.stacked = len(self.weight) == 1 and self.weight[0].dim() == 3
        self.by_depth = self.options["group_type"] == _BY_DEPTH
        self.joined = self.options["split_item"] in (2, 3)
        extras = any(self.options.get(name) for name in ("bias", "scale", "antiquant_scale", "per_token_scale"))
        self.is_plain = (
            x.dtype == weight.dtype == self.dtype and x.itemsize > 1 and x.is_floating_point() and not extras
        )

    def head(self, name: str) -> Tensor | None:
        """The first tensor of an optional list. An empty one counts as absent."""
        listed = self.options.get(name)
        return listed[0] if listed and listed[0].numel() else None

    def of(self, name: str, group: int) -> Tensor | None:
        """One group's bias, scale or offset."""
        if (first := self.head(name)) is None:
            return None
        return first[group] if self.stacked else self.options[name][group]

    def matrix(self, group: int) -> Tensor:
        return self.weight[0][group] if self.stacked else self.weight[group]

    def width(self, group: int) -> int:
        matrix = self.matrix(group)
        packed = self.formats[1] in narrow.FOUR_BITS and not scaled.is_transposed(matrix)
        return matrix.shape[-1] * (2 * matrix.element_size() if packed else 1)

    def blank(self, *shape: int) -> Tensor:
        return unwritten.blank(self.x[0], *shape, dtype=self.dtype)


def _token_scale(call: _Call, span: Span, blocks: tuple[int, int]) -> Scale | None:
    """There is one for each row, or else one for each group."""
    if (scale := call.head("per_token_scale")) is None:
        return None
    by_row = len(scale) == sum(len(each) for each in call.x)
    return scaled.left_scale(scale[span.start : span.end] if by_row else scale[span.group].reshape(1), blocks)


def _rows_product(call: _Call, rows: Tensor, span: Span) -> Tensor:
    if call.is_plain:
        return matmul(rows, call.matrix(span.group))
    left = scaled.values(rows, call.formats[0])
    right = scaled.values(call.matrix(span.group), call.formats[1])
    bias, scale, antiquant_scale = (call.of(name, span.group) for name in ("bias", "scale", "antiquant_scale"))
    whole = call.formats[0].startswith("int")
    block = 0 if whole or antiquant_scale is not None else _FLOAT_BLOCK
    by_row = _token_scale(call, span, (1, block))
    if antiquant_scale is not None:
        factors = scaled.right_scale(antiquant_scale, paired=antiquant_scale.dim() > 2)
        right = scaled.antiquantised(right, factors, call.of("antiquant_offset", span.group), rows.dtype)
        whole = False
    if scale is None or call.dtype == torch.int32:
        return scaled.product(left, right, (by_row, None), bias, whole=whole).to(call.dtype)
    by_column = scaled.right_scale(scale, (block, block), paired=scale.dim() > 2)
    if call.formats == ("int8", "int4"):
        result = scaled.product(left - scaled.INT4_SHIFT, right, (None, by_column), bias, whole=True)
        if (offset := call.of("offset", span.group)) is not None:
            result = result + left.sum(-1, keepdim=True) * offset
        result = result if by_row is None else result * by_row.grid
    else:
        result = scaled.product(left, right, (by_row, by_column), bias, whole=whole)
    if call.dtype == torch.int8:
        return scaled.requantised(result, narrow.unpack_scale(scale)[1])
    if act_type := call.options.get("act_type"):
        result = _ACTIVATIONS[act_type](result)
    return result.to(call.dtype)


def _block_scales(call: _Call, span: Span, tokens: Tensor, columns: Tensor) -> tuple[Scale, Scale] | None:
    """A group's part of scales by block, if that is what they are. Blocks start afresh with each group."""
    left = scaled.left_scale(tokens, (1, _FLOAT_BLOCK))
    right = scaled.right_scale(columns, (_FLOAT_BLOCK, _FLOAT_BLOCK), paired=True)
    widths = call.width(0), ceil(call.width(0) / _FLOAT_BLOCK)
    if len(right.grid) != left.grid.shape[1] or right.grid.shape[1] not in widths:
        return None
    block = right.blocks[0]
    per_entry = 2 if block == narrow.MX_BLOCK else 1  # MX scales come in pairs
    first = (span.start // (block * per_entry) + span.group) * per_entry  # each group has one spare entry
    own = slice(first, first + ceil((span.end - span.start) / block))
    return Scale(left.grid[:, own], left.blocks), Scale(right.grid[own], right.blocks)


def _depth_scales(call: _Call, span: Span, count: int) -> tuple[Scale | None, Scale | None]:
    tokens, columns = call.head("per_token_scale"), call.head("scale")
    if columns is None or span.start == span.end:
        return None, None
    if tokens is None:
        return None, scaled.right_scale(columns[span.group])
    rows, depth = call.x[0].shape
    by_block = columns.element_size() == 1 or tokens.shape == (rows, depth // _FLOAT_BLOCK + count)
    if by_block and (scales := _block_scales(call, span, tokens, columns)):
        return scales
    return scaled.left_scale(tokens[span.group]), scaled.right_scale(columns[span.group])


def _by_depth(call: _Call, groups: Sequence[Span]) -> list[Tensor]:
    left = scaled.values(call.x[0], call.formats[0])
    results = []
    for span in groups:
        own = slice(span.start, span.end)
        right = scaled.values(call.weight[0][own] if call.joined else call.weight[span.group], call.formats[1])
        scales = _depth_scales(call, span, len(groups))
        results.append((span.group, scaled.product(left[:, own], right, scales, None, whole=False).to(call.dtype)))
    ordered = [result for _, result in sorted(results, key=lambda pair: pair[0])]
    return [torch.stack(ordered)] if call.joined else ordered


def _end_to_end(tensors: Sequence[Tensor]) -> list[Span]:
    bounds = accumulate((len(each) for each in tensors), initial=0)
    return [Span(group, *pair) for group, pair in enumerate(pairwise(bounds))]


def shapes_only(x: Sequence[Tensor], weight: Sequence[Tensor], **options: Any) -> list[Tensor]:
    call, listed = _Call(x, weight, options), options["group_list"]
    if call.joined:
        groups = (listed.shape[0],) if call.by_depth else ()
        return [call.blank(*groups, sum(each.shape[0] for each in x), call.width(0))]
    if call.by_depth:
        shapes: list[Sequence[int]] = [x[0].shape[:1]] * len(weight)
    elif listed is None or len(x) > 1:
        shapes = [each.shape[:-1] for each in x]
    else:
        shapes = [(end - start,) for start, end in pairwise([0, *listed])]
    return [call.blank(*shape, call.width(group)) for group, shape in enumerate(shapes)]


@declare("npu_grouped_matmul", "npu_grouped_matmul.List", fake=shapes_only)
def grouped_matmul(x: Sequence[Tensor], weight: Sequence[Tensor], **options: Any) -> list[Tensor]:
    """It has no gradient, as upstream. Rows that no group covers are unwritten."""
    call, listed = _Call(x, weight, options), options["group_list"]
    divide = partial(spans, "npu::npu_grouped_matmul", listed, options["group_list_type"])
    if call.by_depth:
        return _by_depth(call, divide(x[0].shape[1]) if call.joined else _end_to_end(weight))
    if listed is None or len(x) > 1 or len(listed) == 0:
        pieces = list(zip(x, _end_to_end(x), strict=True))
    else:
        pieces = [(x[0][span.start : span.end], span) for span in divide(len(x[0]))]
    if not call.joined:
        return [_rows_product(call, *piece).contiguous() for piece in pieces]
    result = call.blank(sum(len(each) for each in x), call.width(0))
    for rows, span in pieces:
        if span.end > span.start:
            result[span.start : span.end] = _rows_product(call, rows, span)
    return [result]
