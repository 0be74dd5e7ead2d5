"""Fake kernels that several operators share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor


def nothing(*_: Any, **__: Any) -> None:
    """For an operator that only writes to its arguments."""


def like_inputs(*positions: int) -> Callable[..., Any]:
    """For an operator whose results are new tensors, shaped like the arguments at `positions`."""

    def fake(*arguments: Any, **_: Any) -> Tensor | tuple[Tensor, ...]:
        results = tuple(arguments[position].new_empty(arguments[position].shape) for position in positions)
        return results if len(results) > 1 else results[0]

    return fake
