"""The built-in kernels, by overload."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from npu_emu.rules import Kernel

_Function = TypeVar("_Function", bound=Kernel)

KERNELS: dict[str, Kernel] = {}


def kernel(*overloads: str) -> Callable[[_Function], _Function]:
    """Register a function as the kernel of overloads such as `aten::mm.dtype`."""

    def register(function: _Function) -> _Function:
        KERNELS.update(dict.fromkeys(overloads, function))
        return function

    return register
