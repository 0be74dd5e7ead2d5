"""Errors for the calls that pass every known check of the chip, and still cannot be computed.

Many of CANN's checks are not published, and it never looks at the values of indices.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from npu_emu import findings
from npu_emu.core import operators
from npu_emu.ops.signature import Signature
from npu_emu.rules import Kernel

_MOST_ITEMS = 8  # of a list that an error shows


class OutOfBounds(Exception):
    """`explained` adds the operator's name, which kernels do not know."""


def require_inside(indices: Tensor, size: int, argument: str, place: str) -> None:
    """`place` completes the message, as in "a cache of 16 slots"."""
    if (outside := indices[(indices < 0) | (indices >= size)]).numel():
        raise OutOfBounds(f"{argument} holds {int(outside[0])}, which is outside {place}.")


def _shown(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, list | tuple):
        items = [*map(_shown, value[:_MOST_ITEMS]), *(["..."] if len(value) > _MOST_ITEMS else [])]
        return f"[{', '.join(items)}]"
    return repr(value)


def _unusable(overload: str, named: Mapping[str, Any], error: Exception) -> RuntimeError:
    schema = operators.describe(overload).schema
    name = schema.name.removeprefix("npu::")
    for each in schema.arguments:
        if isinstance(each.type, torch.TensorType) and named[each.name] is None:
            return RuntimeError(f"{name} needs a tensor for {each.name}, but got None.")
    given = ", ".join(f"{key}={_shown(value)}" for key, value in named.items() if value is not None)
    return RuntimeError(f"{name} cannot be computed from {given}: {error}")


def explained(overload: str, kernel: Kernel) -> Kernel:
    """The kernel, failing in the terms of the user's call and not with an error from deep inside it."""

    @wraps(kernel)
    def run(*arguments: Any, **keywords: Any) -> Any:
        try:
            return kernel(*arguments, **keywords)
        except OutOfBounds as error:
            message = f"{error} The chip does not check this and touches other memory, which is not emulated."
            raise findings.gap(overload, message) from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise _unusable(overload, Signature.of(overload).bind(arguments, keywords), error) from error

    return run
