"""Times what users wait for besides operators, each against its counterpart on the CPU. Both sides take turns.

NPU_SOC=910b OMP_NUM_THREADS=1 python benchmarks/waits.py [WORK ...]
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import timing
import torch
import torch.distributed as dist

Row = tuple[str, timing.Step, timing.Step]  # the work, the baseline and ours
_ROUNDS = 5
_SIZES = {"16 elements": (16, 200), "16 MiB": (1 << 22, 1)}  # elements, and calls in a round
_PROGRAM = "import torch; torch.nn.Linear(4, 4, device={0!r})(torch.ones(4, device={0!r})).sum().backward()"
_TESTS = """import pytest, torch

@pytest.mark.parametrize("size", range(1, 51))
def test_layer(size):
    x = torch.ones(size, device={0!r})
    assert torch.nn.Linear(size, 2, device={0!r})(x).shape == (2,)
"""


def _python(*arguments: str | Path, **variables: str) -> timing.Step:
    command = [sys.executable, *arguments]
    return partial(subprocess.run, command, env=os.environ | variables, check=True, capture_output=True)


_plain = partial(_python, NPU_SOC="")


def _start(folder: Path) -> Iterator[Row]:
    on_cpu, on_npu = _plain("-c", _PROGRAM.format("cpu")), ("-c", _PROGRAM.format("npu"))
    yield "a program of one step", on_cpu, _python(*on_npu)
    check = "-m", "npu_emu", "check", "--soc", os.environ["NPU_SOC"], "--", sys.executable
    yield "the same under check", on_cpu, _plain(*check, *on_npu)


def _commands(folder: Path) -> Iterator[Row]:
    for command in "--help", "socs", "explain add", "releases 2.10.0 2.13.0":
        yield (
            f"npu-emu {command}, to import torch",
            _plain("-c", "import torch"),
            _plain("-m", "npu_emu", *command.split()),
        )


def _matrix(folder: Path) -> Iterator[Row]:
    for device in "cpu", "npu":
        (folder / f"test_{device}.py").write_text(_TESTS.format(device))
    on_cpu, on_npu = (("-m", "pytest", "--rootdir", folder, folder / f"test_{each}.py") for each in ("cpu", "npu"))
    yield "50 tests on four chips, to one run", _plain(*on_cpu), _plain(*on_npu, "--npu-soc", "all")


def _save_and_load(state: dict[str, torch.Tensor], file: Path) -> None:
    torch.save(state, file)
    torch.load(file)


def _checkpoints(folder: Path) -> Iterator[Row]:
    for count, size in (1000, 16), (16, 1 << 20):
        states = ({str(at): torch.ones(size, device=device) for at in range(count)} for device in ("cpu", "npu"))
        on_cpu, on_npu = (partial(_save_and_load, state, folder / "state.pt") for state in states)
        yield f"save and load {count} tensors of {size}", on_cpu, on_npu


def _all_reduce(group: dist.ProcessGroup | None, tensor: torch.Tensor, times: int) -> None:
    for _ in range(times):
        dist.all_reduce(tensor, group=group)
    tensor[0].item()


def _ranks_rows(rank: int, folder: Path) -> Iterator[Row]:
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", (folder / "store").as_uri(), rank=rank, world_size=2)
    gloo = dist.new_group(backend="gloo")
    for title, (size, times) in _SIZES.items():
        sides = (gloo, torch.zeros(size)), (None, torch.zeros(size, device="npu"))
        on_cpu, on_npu = (partial(_all_reduce, group, tensor, times) for group, tensor in sides)
        yield f"all_reduce of {title} by two ranks, to gloo", on_cpu, on_npu
    dist.destroy_process_group()


def _second_rank(_: int, folder: Path) -> None:
    for _title, baseline, ours in _ranks_rows(1, folder):
        timing.time_ratios(baseline, ours, _ROUNDS)


def _collectives(folder: Path) -> Iterator[Row]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    other = torch.multiprocessing.spawn(_second_rank, (folder,), join=False)
    yield from _ranks_rows(0, folder)
    other.join()


WORK: dict[str, Callable[[Path], Iterator[Row]]] = {
    "start": _start,
    "commands": _commands,
    "pytest": _matrix,
    "checkpoints": _checkpoints,
    "collectives": _collectives,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - WORK.keys():
        sys.exit(f"Unknown work: {', '.join(sorted(unknown))}. Choose from {', '.join(WORK)}.")
    for name in sys.argv[1:] or WORK:
        with tempfile.TemporaryDirectory() as scratch:
            for title, baseline, ours in WORK[name](Path(scratch)):
                print(f"{title:<52}{timing.summary(timing.time_ratios(baseline, ours, _ROUNDS))}", flush=True)
