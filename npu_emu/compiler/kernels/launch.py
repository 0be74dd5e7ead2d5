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
from npu_emu.native import library

_DEVICE = torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1)

Work = Callable[[list[Tensor], list[Tensor], Sequence[float]], None]

_jobs: dict[int, tuple[Work, Sequence[float]]] = {}
_numbers = count()


def _compute(job: int, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    work, scalars = _jobs[job]
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        work(inputs, outputs, scalars)


# As a composite, it is no fallback to the plugins, and no operator of the chip for them to constrain.
_namespace = library.permanent_library("dvm", "FRAGMENT")
_namespace.define("kernel(int job, Tensor[] inputs, Tensor(a!)[] outputs) -> ()")
_namespace.impl("kernel", operators.EXPLICIT, _compute)


@cache
def _operator() -> Callable[..., Any]:
    library.call("claim", "dvm::kernel", "", "PrivateUse1", "CPU", "host")
    return torch._C._dispatch_find_schema_or_throw("dvm::kernel", "").redispatch_boxed


def launch(
    work: Work, inputs: list[Tensor], outputs: list[Tensor], scalars: Sequence[float], *, captured: bool
) -> None:
    """A captured launch is kept for the graph's replays."""
    job = next(_numbers)
    _jobs[job] = work, scalars
    try:
        _operator()(_DEVICE, job, inputs, outputs)
    finally:
        if not captured:
            del _jobs[job]
