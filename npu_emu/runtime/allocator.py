"""Sets the native heap model up for a chip, and words its refusals."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from npu_emu import findings
from npu_emu.core import session as sessions
from npu_emu.errors import ErrorCode, c_integer, error_suffix
from npu_emu.native import library
from npu_emu.runtime import allocator_options, memory, snapshots
from npu_emu.runtime.allocator_options import Options
from npu_emu.soc.profile import MOST_DEVICES, Profile

_SOURCE = "Ascend/pytorch: torch_npu/csrc/core/npu/NPUCachingAllocator.cpp"
_MIB, _GIB = 1 << 20, 1 << 30
_UNLIMITED = 2**63 - 1

_options: WeakKeyDictionary[sessions.Session, Options] = WeakKeyDictionary()
_padding_announced = False


class Sizes(NamedTuple):
    """`Sizes` in heap.cpp."""

    capacity: int
    padding: int
    min_block: int
    small_request: int
    small_segment: int
    medium_request: int
    medium_segment: int
    large_rounding: int
    max_split: int
    max_unsplit_waste: int
    small_page: int
    large_page: int
    collect_permille: int
    caching: int


def padding(profile: Profile) -> int:
    unpadded = profile.unpadded_from_cann and profile.cann_version.at_least(profile.unpadded_from_cann)
    return 0 if unpadded else profile.allocation_padding


def _apply(profile: Profile, options: Options) -> None:
    def megabytes(key: str, default: int) -> int:
        return options[key] * _MIB if key in options else default

    medium = megabytes("large_segment_size_mb", profile.medium_segment)
    allocator_options.check(options, medium // _MIB)
    page = medium if medium != profile.medium_segment else megabytes("segment_size_mb", medium)
    huge_pages, expandable = "page_size" in options, options.get("expandable_segments")
    sizes = Sizes(
        capacity=profile.capacity,
        padding=padding(profile),
        min_block=profile.min_block,
        small_request=profile.small_request,
        small_segment=profile.small_segment,
        medium_request=profile.medium_request,
        medium_segment=_GIB if huge_pages else medium,
        large_rounding=_GIB if huge_pages else profile.large_rounding,
        max_split=megabytes("max_split_size_mb", _UNLIMITED),
        max_unsplit_waste=megabytes("max_non_split_rounding_mb", medium),
        small_page=profile.small_segment if expandable else 0,
        large_page=(_GIB if huge_pages else page) if expandable else 0,
        collect_permille=round(1000 * options.get("garbage_collection_threshold", 0)),
        caching=not c_integer("PYTORCH_NO_NPU_MEMORY_CACHING"),
    )
    divisions: Sequence[int] = options.get("roundup_power2_divisions", [0] * 64)
    library.call("heap_configure", (*map(int, sizes), *divisions))


def configure(session: sessions.Session) -> None:
    global _padding_announced
    if session not in _options:
        _options[session] = allocator_options.from_environment()
    options = _options[session]
    _apply(session.profile, options)
    if "segment_size_mb" in options:
        session.warn("`segment_size_mb` is deprecated, please use `large_segment_size_mb` instead.")
    if padding(session.profile) and not _padding_announced:
        _padding_announced = True
        session.warn(
            f"The current CANN and Soc versions require processing for {int(padding(session.profile))} padding size, "
            "with memory allocation."
        )
    library.call("heap_empty_cache")  # another chip's segments
    for device in range(MOST_DEVICES):
        library.call(
            "heap_set_fraction",
            device,
            _fractions(options).get(device, options.get("per_process_memory_fraction", 1.0)),
        )


def _fractions(options: Options) -> dict[int, float]:
    """What the program has set by device, kept with the session's options."""
    return options.setdefault("fractions", {})


def _current_options() -> Options:
    sessions.start()
    return _options[sessions.current()]


def set_allocator_settings(settings: str) -> None:
    options = _current_options()
    changed = options | allocator_options.parse(settings, ("expandable_segments", "max_split_size_mb"))
    _apply(sessions.current().profile, changed)
    options |= changed


def set_per_process_memory_fraction(fraction: float, device: memory.DeviceLike = None) -> None:
    """Let this process reserve no more than a fraction of a device's memory."""
    index = memory.started_index(device)
    if not isinstance(fraction, float):
        raise TypeError(f"Invalid type for fraction argument, must be `float`{error_suffix('PTA', ErrorCode.TYPE)}")
    if not 0 <= fraction <= 1:
        raise ValueError(
            f"Invalid fraction value: {fraction}. Allowed range: 0~1{error_suffix('PTA', ErrorCode.VALUE)}"
        )
    _fractions(_current_options())[index] = fraction
    library.call("heap_set_fraction", index, fraction)


def get_per_process_memory_fraction(device: memory.DeviceLike = None) -> float:
    return library.call("heap_fraction", memory.started_index(device))


def format_size(size: int) -> str:
    if size <= 1024:
        return f"{size} bytes"
    unit, name = (1024, "KiB") if size <= _MIB else (_MIB, "MiB") if size <= _GIB else (_GIB, "GiB")
    return f"{size / unit:.2f} {name}"


def _shortage(device: int, size: int) -> str:
    if size >= 2**60:
        return "NPU out of memory. Tried to allocate more than 1EB memory."
    free, total = memory.mem_get_info(device)
    allocated = format_size(memory.memory_allocated(device))
    fraction = get_per_process_memory_fraction(device)
    allowed = f"{format_size(int(fraction * total))} allowed; " if fraction < 1 else ""
    return (
        f"NPU out of memory. Tried to allocate {format_size(size)} (NPU {device}; {format_size(total)} total capacity; "
        f"{allocated} already allocated; {allocated} current active; {format_size(free)} free; {allowed}"
        f"{format_size(memory.memory_reserved(device))} reserved in total by PyTorch)."
        "If reserved memory is >> allocated memory try setting max_split_size_mb to avoid fragmentation."
    )


@library.handler("out_of_memory")
def _out_of_memory(device: int, size: int) -> None:
    message = _shortage(device, size)
    if c_integer("OOM_SNAPSHOT_ENABLE"):
        name = f"oom_snapshot_{os.getpid()}_{time.strftime('%Y%m%d%H%M%S')}.pickle"
        snapshots.dump_snapshot(Path(os.environ.get("OOM_SNAPSHOT_PATH", "."), name))
    advice = "Use a smaller batch, a half-precision dtype or activation checkpointing, or free tensors sooner."
    findings.report("memory", "allocate", message, source=_SOURCE, advice=advice)
    raise torch.OutOfMemoryError(message)


@library.handler("unallocated")
def _unallocated(needed: int, held: int) -> None:
    problem = "its data is not allocated yet" if held == 0 else f"its storage holds only {held} of {needed} bytes"
    message = f"The tensor has a non-zero number of elements, but {problem}.{error_suffix('OPS', ErrorCode.VALUE)}"
    advice = "Give the storage its size back, with `tensor.untyped_storage().resize_(nbytes)`, before using the tensor."
    source = "Ascend/op-plugin: op_plugin/utils/op_api_common.h"
    raise findings.refusal("storage", RuntimeError(message), source, advice)


def _host_available() -> int | None:
    try:
        lines = Path("/proc/meminfo").read_text().splitlines()
    except OSError:
        return None
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("MemAvailable:", "SwapFree:"))) or None


@library.handler("host_exhausted")
def _host_exhausted(size: int) -> None:
    available = _host_available()
    has = f", which has {format_size(available)} available" if available else ""
    raise findings.gap(
        "allocate",
        f"The host is out of memory, not the emulated chip: the chip has room for {format_size(size)}, but the values "
        f"must be kept on this computer{has}. "
        "Only tensors that are never written, as from torch.empty, cost it nothing.",
    )


@library.handler("host_must_hold")
def _host_must_hold(size: int) -> None:
    """Raise before a write that would bring the kernel's OOM killer."""
    if size > (_host_available() or size):
        _host_exhausted(size)
