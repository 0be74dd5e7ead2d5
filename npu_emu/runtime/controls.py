"""Calls of `torch.npu` that steer the chip's queues and handles. Eager work leaves them little to do."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

from npu_emu import findings
from npu_emu.core import session as sessions


def current_blas_handle() -> None:
    warnings.warn("NPU does not use blas handle.", stacklevel=2)


def ipc_collect() -> None:
    """Shared bytes are freed as soon as their last user goes, so nothing waits to be collected."""
    sessions.start()


def set_op_timeout_ms(timeout: int) -> None:
    """No emulated operator times out: host time says nothing about the chip's."""
    sessions.start()
    if timeout < 0:
        raise OverflowError("can't convert negative value to unsigned int")
    if timeout >= 2**32:
        raise RuntimeError("Overflow when unpacking unsigned int")


def sleep(cycles: int) -> None:
    """Work is finished once it is launched, so a stream cannot be kept busy."""
    sessions.start()


def subscribe_report(op_stream: torch.Stream) -> None:
    """Host functions run on the caller's thread, so none has to be started or stopped for them."""


def launch_host_func(op_stream: torch.Stream, fn: Callable[[Any], object], user_data: Any) -> None:
    """All earlier work of the stream has finished, so the function runs at once."""
    if op_stream.is_capturing():
        raise findings.gap("torch.npu._launch_host_func", "Capturing a host function in a graph is not emulated.")
    fn(user_data)
