"""Prints the CPU time of compiled programs as ratios to emulated eager. Both sides take turns in one run.

NPU_SOC=910b OMP_NUM_THREADS=1 python benchmarks/compiled.py [WORK ...]
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import timing
import torch
import transformers

ROUNDS = 21
VOCABULARY = 1000


def _ratio(eager: timing.Step, compiled: timing.Step) -> str:
    compiled()  # the first call compiles
    return f"{statistics.median(timing.time_ratios(eager, compiled, ROUNDS, time.process_time)):.2f}x"


def _forward(model: Any, tokens: torch.Tensor) -> None:
    with torch.no_grad():
        model(tokens)


def _train(model: Any, tokens: torch.Tensor) -> None:
    model(tokens, labels=tokens).loss.backward()
    model.zero_grad()


def _transformer(architecture: str, width: int, batch: int, length: int) -> str:
    """Two layers with random weights."""
    model_class = getattr(transformers, architecture)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = model_class(model_class.config_class(vocab_size=VOCABULARY, use_cache=False, **sizes)).npu()
    compiled, tokens = torch.compile(model), torch.randint(1, VOCABULARY, (batch, length), device="npu")
    figures = []
    for title, step in (("forward", _forward), ("training", _train)):
        model.train(step is _train)
        figures.append(f"{title} {_ratio(partial(step, model, tokens), partial(step, compiled, tokens))}")
    return ", ".join(figures)


def _function(function: Callable[[torch.Tensor], torch.Tensor], *shape: int) -> str:
    """Beside it stands torch's `aot_eager`, which runs the eager operators and so shows what torch itself adds."""
    x = torch.randn(shape, device="npu")
    ours, torchs = (partial(torch.compile(function, backend=backend), x) for backend in ("inductor", "aot_eager"))
    return f"{_ratio(partial(function, x), ours)} (aot_eager {_ratio(partial(function, x), torchs)})"


WORK: dict[str, Callable[[], str]] = {
    "llama": partial(_transformer, "LlamaForCausalLM", 256, 4, 128),
    "bert": partial(_transformer, "BertForMaskedLM", 256, 4, 128),
    "tiny-llama": partial(_transformer, "LlamaForCausalLM", 64, 2, 16),
    "tiny-bert": partial(_transformer, "BertForMaskedLM", 64, 2, 16),
    "softmax": partial(_function, lambda x: x.softmax(-1), 1024, 1024),
    "layer-norm": partial(_function, lambda x: torch.layer_norm(x, [1024]), 1024, 1024),
    "tiny-chain": partial(_function, lambda x: (x * x + 1).relu(), 4, 16),
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - WORK.keys():
        sys.exit(f"Unknown work: {', '.join(sorted(unknown))}. Choose from {', '.join(WORK)}.")
    for name in sys.argv[1:] or WORK:
        torch._dynamo.reset()
        print(f"{name:<12}{WORK[name]()}", flush=True)
