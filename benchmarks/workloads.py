"""The programs that are timed. Each function sets one up for a device and returns a step to repeat.

As a script it writes one figure to a file: a workload's time as a ratio to the CPU's, or its peak resident memory.

python benchmarks/workloads.py {time,memory} WORKLOAD DEVICE DTYPE FILE
"""

from __future__ import annotations

import resource
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timing
import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Step = Callable[[], object]

logging.disable_progress_bar()


def _model(device: str, dtype: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype)).to(device)


def _tokens(device: str, count: int) -> torch.Tensor:
    return torch.randint(100, 40_000, (1, count), generator=torch.Generator().manual_seed(0)).to(device)


def add(device: str, dtype: str) -> Step:
    x = torch.ones(16, device=device, dtype=getattr(torch, dtype))

    def step() -> None:
        for _ in range(10_000):
            x + x

    return step


def fallback(device: str, dtype: str) -> Step:
    """The worst case for `npu-emu check`: nothing but a tiny operator, each call of which leaves a finding."""
    x = torch.ones(16, device=device, dtype=getattr(torch, dtype))

    def step() -> None:
        for _ in range(10_000):
            torch.fmax(x, x)

    return step


def norm_block(device: str, *, compiled: bool) -> Step:
    x, weight = torch.randn(1024, 1024, device=device), torch.randn(1024, device=device)

    def block(x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.silu(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight)

    function = torch.compile(block) if compiled else block
    return lambda: function(x)


def forward(device: str, dtype: str) -> Step:
    model, tokens = _model(device, dtype), _tokens(device, 128)
    return torch.no_grad()(lambda: model(tokens))


def train(device: str, dtype: str) -> Step:
    model, tokens = _model(device, dtype).train(), _tokens(device, 128)
    # The default differs by device, and the two forms need different amounts of memory.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, foreach=True)

    def step() -> None:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _generate(device: str, dtype: str, prompt_length: int) -> Step:
    model, tokens = _model(device, dtype), _tokens(device, prompt_length)
    mask = torch.ones_like(tokens)
    return lambda: model.generate(tokens, attention_mask=mask, min_new_tokens=24, max_new_tokens=24, do_sample=False)


def generate(device: str, dtype: str) -> Step:
    return _generate(device, dtype, 16)


def decode(device: str, dtype: str) -> Step:
    return _generate(device, dtype, 1)


def main(what: str, workload: str, device: str, dtype: str, file: str) -> None:
    make = globals()[workload]
    step = make(device, dtype)
    if what == "time":
        figure = statistics.median(timing.time_ratios(make("cpu", dtype), step, rounds=5))
    else:
        for _ in range(3):
            step()
        figure = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    Path(file).write_text(str(figure))


if __name__ == "__main__":
    main(*sys.argv[1:])
