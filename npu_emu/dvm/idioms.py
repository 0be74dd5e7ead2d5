"""Finds chains that one of torch's CPU kernels computes to the last bit or so, to save the host some passes.

Only float32 chains qualify, since a narrower one rounds after each step. A pattern is an operation with its operands,
a constant, or a name that stands for any value.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from npu_emu.dvm.arithmetic import Function
from npu_emu.dvm.graph import Graph
from npu_emu.dvm.ir import FLOATS, DataType, Value
from npu_emu.dvm.stages import Loop, Shortcut

_Bindings = dict[Any, Value]

_LAYER_NORM_PIECE = 1 << 19  # elements for each thread

_LOGISTIC_DIVISOR = ("add", ("exp", ("mul", "x", -1)), 1)
_SQUARE = ("mul", "x", "x")
_GROWTH = ("exp", ("mul", ("minimum", ("maximum", "x", -8.8), 8.8), 2))
_TANH = (
    "select",
    ("less", _SQUARE, 2**-9),
    ("mul", "x", ("add", ("div", _SQUARE, -3), 1)),
    ("div", ("sub", _GROWTH, 1), ("add", _GROWTH, 1)),
)


def _gated(x: Tensor, y: Tensor, *, out: Tensor | None = None) -> Tensor:
    return torch.mul(x, y.neg().sigmoid_(), out=out)


_ELEMENTWISE: list[tuple[Any, Function]] = [
    (_TANH, torch.tanh),
    (("reciprocal", _LOGISTIC_DIVISOR), torch.sigmoid),
    (("div", 1, _LOGISTIC_DIVISOR), torch.sigmoid),
    (("div", "x", _LOGISTIC_DIVISOR), torch._C._nn.silu),
    (("mul", "x", ("reciprocal", _LOGISTIC_DIVISOR)), torch._C._nn.silu),
    (("div", "x", ("add", ("exp", "y"), 1)), _gated),
    (("div", 1, ("sqrt", "x")), torch.rsqrt),
]

_PEAK = ("max", "x")
_WEIGHTS = ("exp", ("sub", "x", _PEAK))
_TOTAL_WEIGHT = ("sum", _WEIGHTS)
_SOFTMAX = ("div", _WEIGHTS, _TOTAL_WEIGHT)

_SUM = ("sum", "x")
_MEAN = ("div", _SUM, "count")
_DEVIATION = ("sub", "x", _MEAN)
_SUM_OF_SQUARES = ("sum", ("mul", _DEVIATION, _DEVIATION))
_SCALE = ("div", 1, ("sqrt", ("add", ("div", _SUM_OF_SQUARES, "count again"), "eps")))
_NORMALIZED = ("mul", _DEVIATION, _SCALE)
_LAYER_NORMS = (("add", ("mul", _NORMALIZED, "weight"), "bias"), _NORMALIZED)


def _match(pattern: Any, value: Value, body: Container[Value], bound: _Bindings) -> _Bindings | None:
    """`bound`, with the value that each part of the pattern stands for. Each operation must be in `body`."""
    if isinstance(pattern, int | float):
        return bound if _constant(value) == pattern else None
    if pattern in bound:
        return bound if bound[pattern] is value else None
    if isinstance(pattern, str):
        return bound | {pattern: value}
    if value.op != pattern[0] or value.dtype not in (DataType.float32, DataType.bool) or value not in body:
        return None
    orders = [value.operands, value.operands[::-1]] if value.op in ("add", "mul") else [value.operands]
    for operands in orders:
        found: _Bindings | None = bound | {pattern: value}
        for part, operand in zip(pattern[1:], operands, strict=True):
            found = found and _match(part, operand, body, found)
        if found:
            return found
    return None


def _constant(value: Value) -> float | None:
    return value.detail if value.op == "number" else None


def shortened(loop: Loop, *, enabled: bool) -> dict[Value, tuple[Function | None, tuple[Value, ...]]]:
    """The steps that a loop needs, in order, each with its operands and, if it ends an idiom, that idiom's function."""
    body = set(loop.body)
    needed = {value for value, _ in loop.stores + loop.reductions}
    steps: dict[Value, tuple[Function | None, tuple[Value, ...]]] = {}
    for value in reversed(loop.steps):
        if value not in needed:
            continue
        steps[value] = None, value.operands
        for pattern, function in _ELEMENTWISE if enabled else ():
            if found := _match(pattern, value, body, {}):
                steps[value] = function, tuple(found[name] for name in ("x", "y") if name in found)
                break
        needed.update(steps[value][1])
    return dict(reversed(steps.items()))


def _reduce_alike(x: Value, *reductions: Value) -> bool:
    """Whether these all reduce the same dimensions of a tensor like `x`, and keep them."""
    dims = reductions[0].detail
    kept = tuple(1 if dim in dims else length for dim, length in enumerate(x.shape))
    return bool(dims) and 0 not in x.shape and all((each.detail, each.shape) == (dims, kept) for each in reductions)


def _compute_softmax(dim: int, x: Tensor, *, out: Tensor) -> None:
    torch._softmax(x, dim, False, out=out)


def _softmax(value: Value, body: Container[Value]) -> Shortcut | None:
    found = _match(_SOFTMAX, value, body, {})
    if not found or not _reduce_alike(found["x"], found[_PEAK], found[_TOTAL_WEIGHT]) or len(found[_PEAK].detail) > 1:
        return None
    return Shortcut(partial(_compute_softmax, found[_PEAK].detail[0]), (found["x"],), (value,))


def _compute_layer_norm(
    rank: int, eps: float, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, out: list[Tensor]
) -> None:
    """torch's kernel allocates its results, so a large tensor goes in pieces that are copied while still in cache."""
    row = x.shape[-rank:]
    # Beside a float32 weight, it gives float32 statistics of a half type too.
    weight = torch.ones(row, dtype=torch.float32, device=x.device) if weight is None else weight.float()
    bias = None if bias is None else bias.float()
    pieces: Iterable[Sequence[Tensor]] = [(x, *out)]
    if x.numel() > (size := _LAYER_NORM_PIECE * torch.get_num_threads()):
        rows = max(size // row.numel(), 1)
        pieces = zip(*(each.reshape(-1, *each.shape[-rank:]).split(rows) for each in (x, *out)), strict=True)
    for source, *targets in pieces:
        for target, result in zip(targets, torch.native_layer_norm(source, row, weight, bias, eps), strict=True):
            target.copy_(result)


def _before_cast(value: Value) -> Value:
    """What a cast between floating-point types is given, or any other value as it is."""
    is_cast = value.op == "cast" and value.dtype in FLOATS and value.operands[0].dtype in FLOATS
    return value.operands[0] if is_cast else value


def _layer_norm(pattern: Any, value: Value, body: Container[Value]) -> Shortcut | None:
    """torch's kernel computes a half type in float32 too, so it also stands for the casts on either side."""
    found = _match(pattern, _before_cast(value), body, {})
    if not found or not _reduce_alike(found["x"], found[_SUM], found[_SUM_OF_SQUARES]):
        return None
    x, dims, eps = found["x"], found[_SUM].detail, _constant(found["eps"])
    row = x.shape[dims[0] :]
    counts = {_constant(found["count"]), _constant(found["count again"])}
    if len(row) != len(dims) or counts != {prod(row)} or eps is None:
        return None
    # The call is made where the mean stands, so it can take only what is in memory by then.
    affine = [_before_cast(found[name]) for name in ("weight", "bias") if name in found]
    if not all(each.op == "load" and each.shape == row and each.number < found[_MEAN].number for each in affine):
        return None
    x = narrow if (narrow := _before_cast(x)).dtype is value.dtype else x
    return Shortcut(partial(_compute_layer_norm, len(row), eps), (x, *affine), (value, found[_MEAN], found[_SCALE]))


def across_stages(graph: Graph) -> dict[Value, Shortcut]:
    """The idioms that hold reductions, by each value that they give."""
    body = set(graph.values)
    shortcuts: dict[Value, Shortcut] = {}
    for value in reversed(graph.values):
        candidates = [_softmax(value, body), *(_layer_norm(pattern, value, body) for pattern in _LAYER_NORMS)]
        for shortcut in filter(None, candidates):
            if shortcuts.keys().isdisjoint(shortcut.results):
                shortcuts.update(dict.fromkeys(shortcut.results, shortcut))
    return shortcuts
