"""Snapshots of the allocator, in the format that torch's memory viewer reads.

Addresses are those of the heap model, so they differ from `data_ptr()`, which points into the host's memory.
"""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Sequence
from typing import Any

from npu_emu.native import library
from npu_emu.runtime import devices, streams


def record_memory_history(
    enabled: str | bool | None = "all",
    context: str | None = "all",
    stacks: str = "all",
    max_entries: int = sys.maxsize,
    device: Any = None,
) -> None:
    """Keep the Python stack of each live block (`"state"`), and a trace of allocations and frees too (`"all"`)."""
    if enabled not in ("all", "state", None, True, False):
        raise ValueError(f"enabled must be 'all', 'state' or None, not {enabled!r}")
    library.call("heap_keep_history", max_entries if enabled in ("all", True) else 0, bool(enabled and context))


def _frames(frames: Sequence[tuple[str, int, str]]) -> list[dict[str, Any]]:
    return [{"filename": file, "line": line, "name": name} for file, line, name in frames]


def _segment(device: int, row: Sequence[Any]) -> dict[str, Any]:
    address, size, stream, pool, small, expandable, blocks = row
    allocated = sum(block[1] for block in blocks if block[3])
    return {
        "device": device,
        "address": address,
        "total_size": size,
        "allocated_size": allocated,
        "active_size": allocated,
        "requested_size": sum(block[2] for block in blocks),
        "stream": streams.handle_of(device, stream),
        "segment_type": "small" if small else "large",
        "segment_pool_id": (0, pool),
        "is_expandable": expandable,
        "frames": [],
        "blocks": [
            {
                "address": start,
                "size": length,
                "requested_size": requested,
                "state": "active_allocated" if in_use else "inactive",
                "frames": _frames(frames),
            }
            for start, length, requested, in_use, frames in blocks
        ],
    }


def _trace(device: int, row: Sequence[Any]) -> dict[str, Any]:
    action, address, size, stream, frames = row
    place = "device_free" if action == "oom" else "addr"
    return {
        "action": action,
        place: address,
        "size": size,
        "stream": streams.handle_of(device, stream),
        "frames": _frames(frames),
    }


def snapshot(device: Any = None, augment_with_fx_traces: bool = False) -> dict[str, Any]:
    """The segments and the recorded history of every device. No frame comes from an FX graph."""
    heaps = [library.call("heap_describe", index) for index in range(devices.device_count())]
    return {
        "segments": [_segment(index, row) for index, (segments, _) in enumerate(heaps) for row in segments],
        "device_traces": [[_trace(index, row) for row in history] for index, (_, history) in enumerate(heaps)],
    }


def memory_snapshot(mempool_id: tuple[int, int] | None = None) -> list[dict[str, Any]]:
    segments = snapshot()["segments"]
    return [segment for segment in segments if mempool_id is None or segment["segment_pool_id"] == tuple(mempool_id)]


def dump_snapshot(
    filename: str | os.PathLike[str] = "dump_snapshot.pickle", augment_with_fx_traces: bool = False
) -> None:
    with open(filename, "wb") as file:
        pickle.dump(snapshot(), file)
