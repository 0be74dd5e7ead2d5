"""Checks the tensors of a call against a DVM kernel. The chip takes their addresses on trust."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from npu_emu import findings
from npu_emu.dvm import ir
from npu_emu.dvm.arithmetic import DTYPES
from npu_emu.dvm.ir import Value, misuse


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    """The one npu that the tensors are on, apart from those on the CPU. With none, it is the current one."""
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    if len(devices) > 1 or any(device.type != "npu" for device in devices):
        raise misuse(f"DVM kernel expects tensors on one npu device, got {' and '.join(sorted(map(str, devices)))}")
    return devices.pop() if devices else torch.device("npu", torch.accelerator.current_device_index())


def check_type(tensor: Tensor, access: Value) -> None:
    """A dynamic kernel binds only the rank."""
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        raise misuse(f"DVM kernel expects {_name(access)} to have memory of its own, got a {type(tensor).__name__}")
    if tensor.dtype != DTYPES[access.dtype] or tensor.layout != torch.strided:
        raise misuse(f"DVM kernel expects {_name(access)} to be a dense {access.dtype} tensor, got {tensor.dtype}")
    if ir.UNKNOWN in access.shape and tensor.dim() != len(access.shape):
        raise misuse(f"DVM kernel expects {_name(access)} of rank {len(access.shape)}, got shape {list(tensor.shape)}")


def _name(access: Value) -> str:
    return f"{'input' if access.op == 'load' else 'output'} {access.detail.position}"


def fitted(tensor: Tensor, access: Value) -> Tensor:
    """The tensor as a load or a store sees it. One with strides of its own may be laid over any contiguous tensor."""
    strides = access.detail.strides
    same_shape = tensor.shape == access.shape or tensor.numel() == prod(access.shape) == 1
    if strides is None or (tensor.shape == access.shape and ir.same_walk(access.shape, tensor.stride(), strides)):
        if not same_shape:
            raise misuse(f"DVM kernel expects {_name(access)} of shape {list(access.shape)}, got {list(tensor.shape)}")
        return tensor
    if not tensor.is_contiguous() or ir.extent(access.shape, strides) > tensor.numel():
        raise misuse(
            f"DVM kernel expects {_name(access)} of shape {list(access.shape)} and strides {list(strides)}, or a "
            f"contiguous tensor that holds such a view, got {list(tensor.shape)} and {list(tensor.stride())}"
        )
    return tensor.as_strided(access.shape, strides)


def as_input(tensor: Tensor, load: Value, device: torch.device, *, makes_contiguous: bool) -> Tensor:
    check_type(tensor, load)
    if tensor.is_cpu:
        tensor, makes_contiguous = tensor.detach().to(device), True
    if load.detail.strides is not None or tensor.is_contiguous():
        return tensor
    if not makes_contiguous:
        error = RuntimeError(
            f"DVM kernel expects {_name(load)} to be contiguous, got strides {list(tensor.stride())} for shape "
            f"{list(tensor.shape)}. The chip would read the wrong elements"
        )
        findings.refuse(ir.OP, error, ir.SOURCE, "Call `.contiguous()` first, or use `view_load`.")
    return tensor.detach().contiguous()


def check_new_output(store: Value) -> None:
    """A call makes each output contiguous and of its value's shape, and a `view_store` must fit into that."""
    strides = store.detail.strides
    if strides is not None and ir.extent(store.shape, strides) > prod(store.shape):
        raise misuse(
            f"DVM kernel stores {_name(store)} of shape {list(store.shape)} and strides {list(strides)}, which a new "
            "contiguous tensor does not hold. Pass a larger one to run()"
        )


def as_output(tensor: Tensor, store: Value) -> Tensor:
    check_type(tensor, store)
    if tensor.is_cpu:
        raise misuse(f"DVM kernel expects {_name(store)} on the npu, got a CPU tensor")
    if store.detail.strides is not None and not tensor.is_contiguous():
        findings.report(
            "unverified",
            ir.OP,
            f"The view_store to {_name(store)} is given a strided tensor, which torch_npu swaps for a contiguous one.",
            confidence="inferred",
            source=ir.SOURCE,
            advice="Pass the contiguous tensor that the view lies in.",
        )
    return fitted(tensor, store)
