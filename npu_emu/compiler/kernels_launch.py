"""Launches a DVM program as one operator of the device.

The native layer then treats it like any other: it runs on the current stream, the race detector sees what it reads
and writes, a graph can capture it, and what it allocates on the way is not the device's memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from typing import Any

import torch
from torch import Tensor

from npu_emu.core import operators
from npu_emu.dvm.interpreter import Program
from npu_emu.native import library

_DEVICE = torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1)

_jobs: dict[int, tuple[Program, Sequence[float]]] = {}
_numbers = count()


def _compute(job: int, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    program, scalars = _jobs[job]
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        program.run(inputs, outputs, scalars)


@cache
def _operator() -> Callable[..., Any]:
    """As a composite, it is no fallback to the plugins, and no operator of the chip for them to constrain."""
    namespace = library.permanent_library("dvm", "FRAGMENT")
    namespace.define("kernel(int job, Tensor[] inputs, Tensor(a!)[] outputs) -> ()")
    namespace.impl("kernel", operators.EXPLICIT, _compute)
    library.call("claim", "dvm::kernel", "", "PrivateUse1", "CPU", "host")
    return torch._C._dispatch_find_schema_or_throw("dvm::kernel", "").redispatch_boxed


def launch(
    program: Program, inputs: list[Tensor], outputs: list[Tensor], scalars: Sequence[float], *, captured: bool
) -> None:
    """A captured launch is kept for the graph's replays. It has no scalars, so one entry serves all of a program's."""
    job = -id(program) if captured else next(_numbers)
    _jobs[job] = program, scalars
    try:
        _operator()(_DEVICE, job, inputs, outputs)
    finally:
        if not captured:
            del _jobs[job]
