"""Finds chains that one of torch's CPU kernels computes to the last bit or so, to save the host some passes.

Only float32 chains qualify, since a narrower one rounds after each step.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import torch

from npu_emu.dvm.ir import DataType, Value

_X = object()
_LOGISTIC_DIVISOR = ("add", ("exp", ("mul", _X, -1)), 1)
_IDIOMS: list[tuple[tuple[Any, ...], Callable[..., torch.Tensor]]] = [
    (("reciprocal", _LOGISTIC_DIVISOR), torch.sigmoid),
    (("div", 1, _LOGISTIC_DIVISOR), torch.sigmoid),
    (("div", _X, _LOGISTIC_DIVISOR), torch._C._nn.silu),
    (("mul", _X, ("reciprocal", _LOGISTIC_DIVISOR)), torch._C._nn.silu),
    (("div", 1, ("sqrt", _X)), torch.rsqrt),
]


def _bindings(pattern: Any, value: Value, body: Container[Value]) -> set[Value] | None:
    """What stands for `_X` if the value has the pattern's form."""
    if pattern is _X:
        return {value}
    if not isinstance(pattern, tuple):
        return set() if value.op == "number" and value.detail == pattern else None
    if value.op != pattern[0] or value not in body:
        return None
    for operands in (value.operands, value.operands[::-1])[: 2 if value.op in ("add", "mul") else 1]:
        parts = [_bindings(part, operand, body) for part, operand in zip(pattern[1:], operands, strict=True)]
        if None not in parts:
            return set().union(*filter(None, parts))
    return None


def match(value: Value, body: Container[Value]) -> tuple[Callable[..., torch.Tensor], Value] | None:
    """A function and its one operand that give the value."""
    for pattern, function in _IDIOMS if value.dtype is DataType.float32 else ():
        if (found := _bindings(pattern, value, body)) and len(found) == 1:
            return function, found.pop()
    return None
