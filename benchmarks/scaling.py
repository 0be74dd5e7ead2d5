"""Prints how time and memory grow at ten times the work. Growth in step with the work is 10x.

python benchmarks/scaling.py [WORK ...]

Each measurement is a forked process of its own. Time is CPU time, and memory is the rise in peak resident size.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.setdefault("NPU_SOC", "ascend910b")
os.environ.update(OMP_NUM_THREADS="1", TORCH_NPU_WARNING_DISABLE="1")

import torch

import npu_emu


def tensors(count: int, device: str = "npu") -> None:
    """Many live tensors of mixed sizes, with holes between them, through list operators."""
    live = [torch.ones(1 + index % 300, device=device) for index in range(count)]
    del live[::2]
    torch._foreach_add_(live, torch._foreach_mul(live, 2))
    torch.cat(live).split(100)
    torch.npu.memory_snapshot()


def cpu_tensors(count: int) -> None:
    """For comparison: the host's caches and Python's collector also slow down as tensors multiply."""
    tensors(count, "cpu")


def uncached_tensors(count: int) -> None:
    os.environ["PYTORCH_NO_NPU_MEMORY_CACHING"] = "1"
    with npu_emu.use(os.environ["NPU_SOC"]):
        tensors(count)


def streams(count: int) -> None:
    """Each stream waits for the one before it, while races are looked for."""
    with npu_emu.record():
        x, chain = torch.ones(8, device="npu"), [torch.npu.current_stream()]
        for _ in range(count):
            chain.append(torch.npu.Stream())
            chain[-1].wait_stream(chain[-2])
            with torch.npu.stream(chain[-1]):
                x.record_stream(chain[-1])
                x = x + 1


def _chain(x: torch.Tensor, nodes: int) -> torch.Tensor:
    for _ in range(nodes // 5):
        x = (x * 0.5 + x.exp()).tanh().cumsum(0)  # four nodes that fuse, and one that does not
    return x


def captured_nodes(count: int) -> None:
    x, graph = torch.ones(8, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        _chain(x, count)
    graph.replay()


def compiled_nodes(count: int) -> None:
    torch.compile(_chain, dynamic=False)(torch.ones(8, device="npu"), count)


def fused_nodes(count: int) -> None:
    """One run of nodes that all fuse."""

    def pointwise(x: torch.Tensor, nodes: int) -> torch.Tensor:
        for _ in range(nodes // 4):
            x = (x * 0.5 + x.abs()).neg()
        return x

    torch.compile(pointwise, dynamic=False)(torch.ones(8, device="npu"), count)


def findings(count: int) -> None:
    """A fallback on each of as many lines."""
    x = torch.ones(8, device="npu")
    with npu_emu.record() as found:
        for line in range(count):
            exec(compile("torch.fmax(x, x)", f"/model/{line}.py", "exec"), {"torch": torch, "x": x})
    assert len(found) == count


WORK: dict[str, tuple[Callable[[int], None], int]] = {
    work.__name__: (work, count)
    for work, count in [
        (tensors, 30_000),
        (cpu_tensors, 30_000),
        (uncached_tensors, 30_000),
        (streams, 2_000),
        (captured_nodes, 10_000),
        (compiled_nodes, 100),
        (fused_nodes, 100),
        (findings, 2_000),
    ]
}


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _measure(name: str, count: int) -> tuple[float, int]:
    work = WORK[name][0]
    work(10)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    seconds, size = time.process_time(), _peak_bytes()
    work(count)
    return time.process_time() - seconds, _peak_bytes() - size


def _in_new_process(name: str, count: int) -> tuple[float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_measure, name, count).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(WORK)} (default: all)")
    options = parser.parse_args()
    if unknown := set(options.work) - WORK.keys():
        parser.error(f"unknown work: {', '.join(sorted(unknown))}")
    print(f"{'work':<18}{'from':>7}{'to':>8}{'time':>17}{'memory':>20}")
    for name in options.work or WORK:
        count = WORK[name][1]
        (seconds, size), (more_seconds, more_size) = _in_new_process(name, count), _in_new_process(name, 10 * count)
        time_text = f"{more_seconds / seconds:.1f}x ({more_seconds:.2f} s)"
        memory_text = f"{f'{more_size / size:.1f}x' if size else '-'} ({more_size / 2**20:.1f} MiB)"
        print(f"{name:<18}{count:>7}{10 * count:>8}{time_text:>17}{memory_text:>20}", flush=True)


if __name__ == "__main__":
    main()
