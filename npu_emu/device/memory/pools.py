"""Private memory pools, and raw allocations."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from npu_emu import findings
from npu_emu.device import devices, streams
from npu_emu.device.devices import DeviceLike
from npu_emu.device.memory import snapshots, statistics
from npu_emu.errors import ErrorCode
from npu_emu.native import cpp

PoolId = tuple[int, int]

_numbers = itertools.count(1)
_raw: dict[int, torch.UntypedStorage] = {}


def new_pool_id() -> PoolId:
    """A token for a pool that graphs can share."""
    return 0, next(_numbers)


def hold(pool: PoolId, holder: object) -> weakref.finalize[..., Any]:
    """Keep `empty_cache` away from a pool until the holder dies or the result is called."""
    cpp.heap_hold_pool(pool[1], 1)
    return weakref.finalize(holder, cpp.heap_hold_pool, pool[1], -1)


class MemPool:
    """Memory that only allocations under `use_mem_pool` draw from."""

    def __init__(self, allocator: object = None, use_on_oom: bool = False, no_split: bool = False) -> None:
        if allocator is not None or use_on_oom or no_split:
            raise findings.gap("torch.npu.MemPool", "A pool's allocator, use_on_oom and no_split are not emulated.")
        self.id = new_pool_id()
        hold(self.id, self)

    def use_count(self) -> int:
        return cpp.heap_hold_pool(self.id[1], 0)

    def snapshot(self) -> list[dict[str, Any]]:
        return snapshots.memory_snapshot(self.id)


@contextmanager
def use_mem_pool(pool: MemPool, device: DeviceLike = None) -> Iterator[None]:
    """Serve this thread's allocations on a device from a pool."""
    index = statistics.started_index(device)
    release = hold(pool.id, pool)
    previous = cpp.heap_use_pool(index, pool.id[1])
    try:
        yield
    finally:
        cpp.heap_use_pool(index, previous)
        release()


def caching_allocator_alloc(size: int, device: DeviceLike = None, stream: torch.Stream | int | None = None) -> int:
    """The address of `size` bytes that stay allocated until `caching_allocator_delete`."""
    if not isinstance(stream, torch.Stream | int | None):
        raise ErrorCode.TYPE.error(
            "Invalid type for stream argument, must be `torch_npu.npu.Stream` or `int` representing a pointer "
            "to a existing stream",
            TypeError,
        )
    chosen = streams.ExternalStream(stream) if isinstance(stream, int) else stream
    with devices.DeviceContext(device), streams.stream(chosen):
        storage = torch.UntypedStorage(size, device="npu")
    _raw[storage.data_ptr()] = storage
    return storage.data_ptr()


def caching_allocator_delete(mem_ptr: int) -> None:
    if _raw.pop(mem_ptr, None) is None and mem_ptr:
        raise ErrorCode.PTR.error(f"invalid device pointer: {mem_ptr:#x}")


def erase_stream(tensor: torch.Tensor, stream: streams.Stream) -> None:
    """Undo `tensor.record_stream(stream)`, so that the tensor's block can be used again as soon as it is freed."""
    for name, value, kind, wanted in (
        ("tensor", tensor, torch.Tensor, "torch.Tensor"),
        ("stream", stream, streams.Stream, "torch_npu.npu.Stream"),
    ):
        if not isinstance(value, kind):
            message = f"{name} should be {wanted}, could not be {type(value)}"
            raise ErrorCode.TYPE.error(message, TypeError)
    cpp.erase_stream(tensor, stream.device_index, stream.stream_id)


class NPUPluggableAllocator:
    def __init__(self, path_to_so_file: str, alloc_fn_name: str, free_fn_name: str) -> None:
        raise findings.gap("torch.npu.NPUPluggableAllocator", "An allocator that calls CANN itself is not emulated.")


def change_current_allocator(allocator: object) -> None:
    raise findings.gap("torch.npu.change_current_allocator", "Replacing the allocator is not emulated.")


def empty_virt_addr_cache() -> None:
    """Address space is not modelled apart from memory, so this only frees what `empty_cache` would."""
    statistics.empty_cache()
