"""Statistics of device memory and pinned memory."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from typing_extensions import deprecated

from npu_emu.core import session as sessions
from npu_emu.device import devices
from npu_emu.device.devices import DeviceLike
from npu_emu.native import cpp

_COLUMNS = ("current", "peak", "allocated", "freed")
_RENAMED = "torch_npu.npu.{} has been renamed to torch_npu.npu.{}"
_RESETS_ALL = "torch_npu.npu.{} now calls torch_npu.npu.reset_peak_memory_stats, which resets /all/ peak memory stats."


def started_index(device: DeviceLike) -> int:
    sessions.start()
    return devices.valid_index(device)


def _flat(nested: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, int]]:
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def memory_stats_as_nested_dict(device: DeviceLike = None) -> dict[str, Any]:
    return torch._C._accelerator_getDeviceStats(started_index(device)) if sessions.is_started() else {}


def memory_stats(device: DeviceLike = None) -> OrderedDict[str, int]:
    """The allocator's counters, keyed like `allocated_bytes.all.peak`. Empty until the device has started."""
    return OrderedDict(sorted(_flat(memory_stats_as_nested_dict(device))))


def _total(counter: str, column: str, device: DeviceLike) -> int:
    stats = memory_stats_as_nested_dict(device)
    return stats[counter]["all"][column] if stats else 0


def memory_allocated(device: DeviceLike = None) -> int:
    return _total("allocated_bytes", "current", device)


def max_memory_allocated(device: DeviceLike = None) -> int:
    return _total("allocated_bytes", "peak", device)


def memory_reserved(device: DeviceLike = None) -> int:
    return _total("reserved_bytes", "current", device)


def max_memory_reserved(device: DeviceLike = None) -> int:
    return _total("reserved_bytes", "peak", device)


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The device's free and total bytes."""
    return torch._C._accelerator_getMemoryInfo(started_index(device))


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    torch._C._accelerator_resetPeakStats(started_index(device))


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    torch._C._accelerator_resetAccumulatedStats(started_index(device))


@contextmanager
def counted_apart() -> Iterator[None]:
    """Give a block peaks and totals of its own, and add them to the outer ones afterwards."""
    cpp.heap_set_statistics_aside()
    try:
        yield
    finally:
        cpp.heap_merge_statistics()


def empty_cache() -> None:
    """Wait for the devices in use, and give every unused segment back to its device."""
    if sessions.is_started():
        cpp.heap_wait_and_empty_cache()
    else:  # waiting would start the device
        cpp.heap_empty_cache()


def get_allocator_backend() -> str:
    return "native"


@deprecated(_RENAMED.format("memory_cached", "memory_reserved"))
def memory_cached(device: DeviceLike = None) -> int:
    return memory_reserved(device)


@deprecated(_RENAMED.format("max_memory_cached", "max_memory_reserved"))
def max_memory_cached(device: DeviceLike = None) -> int:
    return max_memory_reserved(device)


@deprecated(_RESETS_ALL.format("reset_max_memory_allocated"))
def reset_max_memory_allocated(device: DeviceLike = None) -> None:
    reset_peak_memory_stats(device)


@deprecated(_RESETS_ALL.format("reset_max_memory_cached"))
def reset_max_memory_cached(device: DeviceLike = None) -> None:
    reset_peak_memory_stats(device)


_SUMMARY_ROWS = {
    "allocated_bytes": "Allocated memory",
    "active_bytes": "Active memory",
    "reserved_bytes": "NPU reserved memory",
    "inactive_split_bytes": "Non-releasable memory",
    "allocation": "Allocations",
    "active": "Active allocs",
    "segment": "NPU reserved segments",
    "inactive_split": "Non-releasable allocs",
    "oversize_allocations": "Oversize allocations",
    "oversize_segments": "Oversize NPU segments",
}


def _cell(value: int, total: int, *, size: bool) -> str:
    """A pool's figure takes the unit of the total above it."""
    step, units = (1024, ["B ", "KB", "MB", "GB", "TB", "PB"]) if size else (1000, ["  ", "K ", "M "])
    power = 0
    while power + 1 < len(units) and total >= 0.75 * step ** (power + 2):  # the next unit, from three digits of it
        power += 1
    return f"{value // step**power:7d} {units[power]}"


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    """The allocator's counters as a table."""
    index = started_index(device)
    stats = memory_stats_as_nested_dict(index)
    lines = [
        "=" * 75,
        f"{'':18}PyTorch NPU memory summary, device ID {index}",
        "-" * 75,
        f"{'':12}NPU OOMs: {stats['num_ooms']:<13} |{'':8}npuMalloc retries: {stats['num_alloc_retries']}",
        "=" * 75,
        "        Metric         | Cur Usage  | Peak Usage | Tot Alloc  | Tot Freed",
    ]
    for counter, title in _SUMMARY_ROWS.items():
        total = stats[counter].get("all", stats[counter])
        rows = {title: total}
        if "all" in stats[counter] and not abbreviated:
            rows |= {f"      from {pool} pool": stats[counter][f"{pool}_pool"] for pool in ("large", "small")}
        lines.append("-" * 75)
        for name, row in rows.items():
            cells = (_cell(row[column], total[column], size=counter.endswith("bytes")) for column in _COLUMNS)
            lines.append(f" {name:<21} | {' | '.join(cells)}")
    return "".join(f"|{line:<75}|\n" for line in [*lines, "=" * 75])


def host_memory_stats_as_nested_dict() -> dict[str, Any]:
    counters, allocs, frees = cpp.pinned_statistics()
    names = ("active_requests", "active_bytes", "allocations", "allocated_bytes")
    nested = {name: dict(zip(_COLUMNS, values, strict=True)) for name, values in zip(names, counters, strict=True)}
    return {**nested, "num_host_alloc": allocs, "num_host_free": frees}


def host_memory_stats() -> OrderedDict[str, int]:
    """The pinned allocator's counters."""
    return OrderedDict(sorted(_flat(host_memory_stats_as_nested_dict())))


def host_empty_cache() -> None:
    cpp.pinned_empty_cache()


def reset_peak_host_memory_stats() -> None:
    cpp.pinned_reset(True)


def reset_accumulated_host_memory_stats() -> None:
    cpp.pinned_reset(False)
