"""The operators with which a checkpoint's backward pass draws again what its forward pass drew, for the npu."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state

from npu_emu.runtime import random


@contextmanager
def replaying(state: torch.Tensor, device: torch.device) -> Iterator[None]:
    """Draw from an earlier state of the device's generator, and leave the present one as it is."""
    present = random.get_rng_state(device)
    random.set_rng_state(state, device)
    try:
        yield
    finally:
        random.set_rng_state(present, device)


def _npu_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device | None:
    device = kwargs.get("device") or next((each.device for each in args if isinstance(each, torch.Tensor)), "cpu")
    return torch.device(device) if torch.device(device).type == "npu" else None


def _run_and_save(original: Callable[..., Any], op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (device := _npu_of(args, kwargs)) is None:
        return original(op, *args, **kwargs)
    return random.get_rng_state(device), op(*args, **kwargs)


def _run_with(original: Callable[..., Any], state: Any, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (device := _npu_of(args, kwargs)) is None:
        return original(state, op, *args, **kwargs)
    with replaying(state, device):
        return op(*args, **kwargs)


def install() -> None:
    """torch chooses their kernels from a fixed list of device types."""
    key = torch._C.DispatchKey.BackendSelect
    for operator, kernel in ((run_and_save_rng_state, _run_and_save), (run_with_rng_state, _run_with)):
        operator.py_impl(key)(partial(kernel, operator.py_kernels.pop(key)))
