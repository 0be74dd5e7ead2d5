"""A long run keeps nothing for each operator."""

import gc
import resource
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import npu_emu

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

OPERATORS_A_STEP = 10


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def run(operators, stream):
    x = torch.ones(4, 4, device="npu")
    for step in range(operators // OPERATORS_A_STEP):
        y = torch.cat([(x @ x).softmax(0), x + step]).view(-1)[: step % 32 + 1].clone().mul_(2)
        torch.rand_like(y).sum()
        if step % 50 == 0:
            torch.fmax(x, x)  # a finding, and a rule that Python judges
            stream.wait_stream(torch.npu.current_stream())
            with torch.npu.stream(stream):
                (x.clone().requires_grad_() * 2).sum().backward()
            stream.synchronize()


@pytest.mark.parametrize("watch", [nullcontext, npu_emu.record])
@pytest.mark.parametrize("operators", [50_000, pytest.param(1_000_000, marks=pytest.mark.sweep)])
def test_memory_does_not_grow(watch, operators):
    with watch():
        run(10_000, stream := torch.npu.Stream())
        before = resident_bytes(), sys.getallocatedblocks(), torch.npu.memory_reserved(), torch.npu.memory_allocated()
        run(operators, stream)
        assert resident_bytes() - before[0] < 1_000_000
        assert sys.getallocatedblocks() - before[1] < 1000
        assert (torch.npu.memory_reserved(), torch.npu.memory_allocated()) == before[2:]
