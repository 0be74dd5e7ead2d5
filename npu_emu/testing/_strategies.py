"""Hypothesis strategies. Each shrinks towards the plainest case: float32, no dimensions, contiguous, zeros."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from hypothesis import strategies as st

from npu_emu import manager

_Value = TypeVar("_Value")
Shape = tuple[int, ...]

_DTYPES = {
    "floating": (torch.float32, torch.float16, torch.bfloat16),
    "integer": (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
    "bool": (torch.bool,),
    "double": (torch.float64,),
    "complex": (torch.complex64, torch.complex128),
}
_ORDINARY = 8  # the magnitude of the values that are no edge
_MOST_DRAWN = 64


def as_strategy(value: _Value | st.SearchStrategy[_Value]) -> st.SearchStrategy[_Value]:
    return value if isinstance(value, st.SearchStrategy) else st.just(value)


def socs() -> st.SearchStrategy[str]:
    """The name of a chip, shipped or from an installed plugin, for `npu_emu.use`."""
    return st.sampled_from(manager.catalog().names())


def dtypes(*kinds: str) -> st.SearchStrategy[torch.dtype]:
    """A dtype of the kinds `floating`, `integer` and `bool`, or of those named. `double` and `complex` are the rest."""
    for kind in kinds:
        if kind not in _DTYPES:
            raise ValueError(f"Unknown kind of dtype {kind!r}. The kinds are {', '.join(_DTYPES)}.")
    return st.sampled_from([dtype for kind in kinds or ("floating", "integer", "bool") for dtype in _DTYPES[kind]])


def shapes(*, min_rank: int = 0, max_rank: int = 4, min_side: int = 0, max_side: int = 4) -> st.SearchStrategy[Shape]:
    """A shape. Empty ones are drawn less often than the others, since most code does nothing with them."""
    if not (0 <= min_rank <= max_rank and 0 <= min_side <= max_side):
        raise ValueError("Expected 0 <= min_rank <= max_rank and 0 <= min_side <= max_side.")
    filled, any_shape = (
        st.lists(st.integers(least, max_side), min_size=min_rank, max_size=max_rank).map(tuple)
        for least in (max(min_side, min(1, max_side)), min_side)
    )
    return filled | any_shape


@st.composite
def strides(draw: st.DrawFn, shape: Sequence[int]) -> Shape:
    """Strides for a shape: contiguous, or permuted, with gaps as after slicing and zeros as after `expand`."""
    inner_first, steps = list(reversed(range(len(shape)))), [1] * len(shape)
    if draw(st.booleans()):
        inner_first = draw(st.permutations(inner_first))
        steps = [draw(st.sampled_from((1, 1, 2, 0))) for _ in shape]
    chosen, span = [0] * len(shape), 1
    for axis in inner_first:
        if steps[axis]:
            chosen[axis] = span * steps[axis]
            span = chosen[axis] * max(shape[axis], 1)
    return tuple(chosen)


def edge_values(dtype: torch.dtype) -> st.SearchStrategy[Any]:
    """A number that the dtype holds exactly and at which kernels tend to go wrong."""
    if dtype == torch.bool:
        return st.booleans()
    if dtype.is_complex:
        part = edge_values(dtype.to_real())
        return st.builds(complex, part, part)
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        # 256 squared and exp(12) overflow float16, and exp(89) overflows float32.
        sizes = 0.0, 1.0, 0.5, 12.0, 89.0, 256.0, 1 + info.eps, info.tiny, info.tiny * info.eps, info.max, math.inf
        signed = [value for size in sizes for value in (size, -size)]
        return st.sampled_from(torch.tensor([*signed, math.nan], dtype=torch.float64).to(dtype).tolist())
    limits = torch.iinfo(dtype)
    # The first integers that float16, float32, int32 and float64 cannot hold.
    values = 0, 1, -1, 2**11 + 1, 2**24 + 1, 2**31, 2**53 + 1, limits.max, limits.min
    return st.sampled_from([value for value in dict.fromkeys(values) if limits.min <= value <= limits.max])


def _ordinary_values(dtype: torch.dtype) -> st.SearchStrategy[Any]:
    if dtype == torch.bool:
        return st.booleans()
    if dtype.is_complex:
        part = _ordinary_values(dtype.to_real())
        return st.builds(complex, part, part)
    whole = st.integers(-_ORDINARY if dtype.is_signed else 0, _ORDINARY)
    if not dtype.is_floating_point:
        return whole
    return whole | st.integers(-_ORDINARY * 1000, _ORDINARY * 1000).map(lambda thousandths: thousandths / 1000)


@st.composite
def tensors(
    draw: st.DrawFn,
    dtype: torch.dtype | st.SearchStrategy[torch.dtype] | None = None,
    shape: Sequence[int] | st.SearchStrategy[Shape] | None = None,
    *,
    elements: st.SearchStrategy[Any] | None = None,
    edges: bool = True,
    strided: bool = True,
) -> torch.Tensor:
    """A CPU tensor. Its values come from `elements`, or else lie within 8 of zero, mixed with `edge_values`."""
    chosen = draw(dtypes() if dtype is None else as_strategy(dtype))
    if elements is None:
        elements = _ordinary_values(chosen)
        if edges and draw(st.booleans()):
            elements |= edge_values(chosen)
    # The values repeat to fill the tensor, so that they and the shape can shrink without regard to each other.
    values = torch.tensor(draw(st.lists(elements, min_size=1, max_size=_MOST_DRAWN)), dtype=chosen, device="cpu")
    sizes = tuple(draw(shapes() if shape is None else as_strategy(shape)))
    steps = draw(strides(sizes)) if strided else torch.empty(sizes, device="meta").stride()
    offset = draw(st.integers(0, 1)) if strided else 0

    span = 0 if 0 in sizes else 1 + sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))
    storage = values.repeat(math.ceil((offset + span) / len(values)))[: offset + span].clone()
    return storage.as_strided(sizes, steps, offset).detach()
