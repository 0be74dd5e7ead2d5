"""The small switches and helpers of `torch.npu` that belong to no larger part."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from npu_emu import findings
from npu_emu.core import session as sessions
from npu_emu.errors import ErrorCode, error_suffix
from npu_emu.runtime import options


def current_blas_handle() -> None:
    warnings.warn("NPU does not use blas handle.", stacklevel=2)


def preferred_linalg_library(backend: object = None) -> torch._C._LinalgBackend:
    warnings.warn("torch.npu.preferred_linalg_library isn't implemented!", stacklevel=2)
    return torch._C._LinalgBackend.Default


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


def _only_a_variable(kernel: str, function: Callable[..., Any]) -> Callable[..., Any]:
    variable = "the global" if kernel == "flash" else "Global"
    message = f"Currently, the device operator does not support {kernel} sdp and only sets {variable} variable!"

    def switch(*arguments: bool, **keywords: bool) -> Any:
        warnings.warn(message, stacklevel=2)
        return function(*arguments, **keywords)

    return switch


_SDP_KERNELS = ("flash", "math", "mem_efficient")

SDP_SWITCHES = {
    name: _only_a_variable(kernel, getattr(torch.backends.cuda, name))
    for kernel in _SDP_KERNELS
    for name in (f"{kernel}_sdp_enabled", f"enable_{kernel}_sdp")
}


@contextmanager
def sdp_kernel(
    enable_flash: bool = True, enable_math: bool = True, enable_mem_efficient: bool = True
) -> Iterator[dict[str, Any]]:
    def choose(*choices: bool) -> None:
        for kernel, enabled in zip(_SDP_KERNELS, choices, strict=True):
            SDP_SWITCHES[f"enable_{kernel}_sdp"](enabled)

    before = [SDP_SWITCHES[f"{kernel}_sdp_enabled"]() for kernel in _SDP_KERNELS]
    choose(enable_flash, enable_math, enable_mem_efficient)
    try:
        yield {}
    finally:
        choose(*before)


class _DeterminismBoundary(torch.autograd.Function):
    """Switches deterministic algorithms one way going forward, and back again when the gradient passes."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, enabled: bool) -> Tensor:
        context.enabled = enabled
        torch.use_deterministic_algorithms(enabled)
        return tensor

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        torch.use_deterministic_algorithms(not context.enabled)
        return gradient, None


def enable_deterministic_with_backward(tensor: Tensor) -> Tensor:
    return _DeterminismBoundary.apply(tensor, True)


def disable_deterministic_with_backward(tensor: Tensor) -> Tensor:
    return _DeterminismBoundary.apply(tensor, False)


def set_deterministic_level(level: int) -> None:
    """Every level above 0 means torch's deterministic algorithms."""
    if level not in range(4):
        message = "'torch_npu.npu.set_deterministic_level' supports configuring 0/1/2/3."
        raise RuntimeError(message + error_suffix("PTA", ErrorCode.VALUE))
    if (wanted := level > 0) != torch.are_deterministic_algorithms_enabled():
        warnings.warn(
            "The current configuration value of 'torch_npu.npu.set_deterministic_level' conflicts with "
            "'torch.use_deterministic_algorithms'. "
            f"'torch.use_deterministic_algorithms' has been configured to '{wanted}'.",
            stacklevel=2,
        )
        torch.use_deterministic_algorithms(wanted)
    warnings.warn(
        "After using 'torch_npu.npu.set_deterministic_level', please do not use 'torch.use_deterministic_algorithms' "
        "anymore, as it may cause unknown errors.",
        stacklevel=2,
    )


class AclnnModule(ModuleType):
    """`torch.npu.aclnn`, where `allow_hf32` is another name for `torch.npu.conv.allow_hf32`."""

    @property
    def allow_hf32(self) -> bool:
        return bool(options.conv.allow_hf32)

    @allow_hf32.setter
    def allow_hf32(self, allowed: bool) -> None:
        options.conv.allow_hf32 = bool(allowed)


@contextmanager
def aclnn_flags(allow_hf32: bool = True) -> Iterator[None]:
    before, options.conv.allow_hf32 = options.conv.allow_hf32, bool(allow_hf32)
    try:
        yield
    finally:
        options.conv.allow_hf32 = before


def aclnn_version() -> None:
    warnings.warn("torch.npu.aclnn.version isn't implemented!", stacklevel=2)
