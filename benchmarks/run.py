"""Prints the emulator's cost as ratios to CPU eager. Both sides of a ratio take turns in one run.

python benchmarks/run.py [--soc NAME] [WORK ...]
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

HERE = Path(__file__).parent
Row = tuple[str, str, str]  # the work, what was measured, the target


def _interleave(first: Callable[[], object], second: Callable[[], object], rounds: int) -> list[tuple[float, float]]:
    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    first(), second()
    return [(seconds(first), seconds(second)) for _ in range(rounds)]


def _ratio(on_cpu: Callable[[], object], on_npu: Callable[[], object], rounds: int) -> str:
    return f"{statistics.median(npu / cpu for cpu, npu in _interleave(on_cpu, on_npu, rounds)):.2f}x"


def _workload(name: str, title: str, target: str, rounds: int, dtype: str = "float32") -> Iterator[Row]:
    import workloads

    make = getattr(workloads, name)
    yield title, _ratio(make("cpu", dtype), make("npu", dtype), rounds), target


def _compiled() -> Iterator[Row]:
    import workloads

    eager, compiled = (workloads.norm_block("npu", compiled=each) for each in (False, True))
    yield "compiled RMSNorm and SiLU", _ratio(eager, compiled, 41), "1.5x emulated eager"


def _python(*arguments: str, **variables: str) -> str:
    command, environment = [sys.executable, *arguments], os.environ | variables
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout


def _imports() -> Iterator[Row]:
    plain = {"NPU_SOC": "", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    ratio = _ratio(lambda: _python("-c", "import torch", **plain), lambda: _python("-c", "import torch"), 9)
    yield "import torch, NPU_SOC set", ratio, "1.15x"
    # Too small to see beside torch's own import, so our step is timed from within.
    code = "import time, torch; t = time.time(); import npu_emu; npu_emu._autoload(); print(time.time() - t)"
    seconds = min(float(_python("-c", code, **plain)) for _ in range(3))
    yield "import torch, NPU_SOC unset", f"+{1000 * seconds:.1f} ms", "+5 ms"


def _memory() -> Iterator[Row]:
    script = str(HERE / "workloads.py")
    cpu, npu = int(_python(script, "cpu", NPU_SOC="")), int(_python(script, "npu"))
    yield "peak resident memory, training", f"{npu / cpu:.2f}x", "1.1x"


def _build() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        _python("-c", "import torch", NPU_EMU_CACHE_DIR=cache, TMPDIR=cache)
        yield "first native build", f"{time.perf_counter() - start:.0f} s", "60 s"


WORK: dict[str, Callable[[], Iterator[Row]]] = {
    "add": lambda: _workload("add", "16-element add", "2.0x", 41),
    "forward": lambda: _workload("forward", "fp32 forward pass", "1.10x", 15),
    "train": lambda: _workload("train", "fp32 training step", "1.10x", 7),
    "generate": lambda: _workload("generate", "fp32 generate", "1.25x", 9),
    "prefill": lambda: _workload("forward", "bf16 prefill", "0.33x without half-precision units", 3, "bfloat16"),
    "decode": lambda: _workload("decode", "bf16 decode", "1.25x", 7, "bfloat16"),
    "compile": _compiled,
    "import": _imports,
    "memory": _memory,
    "build": _build,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--soc", default=os.environ.get("NPU_SOC") or "ascend910b")
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(WORK)} (default: all)")
    options = parser.parse_args()
    if unknown := set(options.work) - WORK.keys():
        parser.error(f"unknown work: {', '.join(sorted(unknown))}")
    os.environ["NPU_SOC"] = options.soc
    print(f"{options.soc:<34}{'measured':>10}  target")
    for name in options.work or WORK:
        for title, measured, target in WORK[name]():
            print(f"{title:<34}{measured:>10}  {target}", flush=True)


if __name__ == "__main__":
    main()
