"""Tensors and storages: their formats in copies and in print, and the threads of a backward pass."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_emu import findings, versions
from npu_emu.core import places
from npu_emu.device import streams
from npu_emu.device.aliases import as_bytes
from npu_emu.native import cpp
from npu_emu.ops.formats import layouts
from npu_emu.patches.records import around

__tracebackhide__ = True  # for pytest


@around("torch:TypedStorage._deepcopy", upstream=True)
def _keep_format(original: Callable[..., Any], storage: torch.TypedStorage, memo: dict[Any, Any]) -> Any:
    """A deep copy keeps its storage's format."""
    copied = original(storage, memo)
    if storage._untyped_storage.device.type == "npu":
        layouts.copy_tag(as_bytes(storage._untyped_storage), as_bytes(copied._untyped_storage))
    return copied


@around("torch:Tensor.__repr__", upstream=True)
def _print_from_host(original: Callable[..., str], tensor: Tensor, **keywords: Any) -> str:
    """Printing calls operators that refuse an internal format, so a CPU copy is printed."""
    with torch._C.DisableTorchFunction():
        internal = tensor.device.type == "npu" and cpp.has_internal_format(tensor)
    return original(tensor.detach().cpu() if internal else tensor, **keywords)


@around("torch:Tensor.record_stream", upstream=False)
def _refuse_external(original: Callable[..., None], tensor: Tensor, s: torch.Stream) -> None:
    """The allocator cannot follow an `ExternalStream`, which the native layer does not tell from any other."""
    streams.refuse_external(s, "record_stream")
    original(tensor, s)


def _can_stay(roots: Sequence[Any]) -> bool:
    if findings.listening() or not torch._C._is_multithreading_enabled():
        return False
    return all(type(root) is Tensor and not root.is_cpu for root in roots) and cpp.can_stay_on_thread(*roots)


@around("torch.autograd:_engine_run_backward graph._engine_run_backward", upstream=False)
def _run_backward(original: Callable[..., Any], roots: Sequence[Any], /, *arguments: Any, **keywords: Any) -> Any:
    """A small pass that runs none of the program's code stays on this thread. A finding on one of autograd's threads
    belongs to the line that called `backward()`.

    torch hands the objects that a thread has stashed on to the threads that run its backward pass.
    """
    if _can_stay(roots):
        torch._C._set_multithreading_enabled(False)
        try:
            return original(roots, *arguments, **keywords)
        finally:
            torch._C._set_multithreading_enabled(True)
    key, outer = places.BACKWARD_CALLERS, places.backward_callers()
    versions.stash(key, (threading.get_ident(), *outer))
    try:
        return original(roots, *arguments, **keywords)
    finally:
        versions.stash(key, outer) if outer else versions.unstash(key)
