"""A process group around each rank of a multi-process test."""

from __future__ import annotations

from functools import wraps
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from npu_emu.testing._upstream.skips import Test, has_devices


class Skip(NamedTuple):
    exit_code: int
    message: str


TEST_SKIPS = {
    "multi-npu": Skip(75, "Multi-NPU condition not satisfied"),
    **{f"multi-npu-{count}": Skip(75, f"Need at least {count} ASCEND devices") for count in range(1, 9)},
    "hccl": Skip(76, "c10d not compiled with HCCL support"),
    "known_issues": Skip(77, "Test skipped due to known issues"),
}


def init_pg(backend: str = "hccl", world_size: int = 1, rank: int = 0, file_name: str = "file://") -> None:
    if backend not in ("hccl", "gloo"):
        raise RuntimeError(f"Backend {backend} not supported!")
    if backend == "hccl":
        if not has_devices(world_size):
            raise RuntimeError(f"Need at least {world_size} ASCEND devices")
        torch.get_device_module("npu").set_device(rank)
    dist.init_process_group(backend, f"file://{file_name}", world_size=world_size, rank=rank)


def with_comms(func: Test) -> Test:
    """For a test whose class has `world_size`, `rank`, `file_name` and `destroy_pg`. Too few devices mean gloo."""

    @wraps(func)
    def in_group(self: Any, *args: Any, **kwargs: Any) -> None:
        init_pg("hccl" if has_devices(self.world_size) else "gloo", self.world_size, self.rank, self.file_name)
        torch.get_device_module("npu").manual_seed(0)
        func(self, *args, **kwargs)
        self.destroy_pg()

    return in_group
