"""What the topics share."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from npu_emu.api import Kernel, Operator

OP_API = "Ascend/op-plugin: op_plugin/ops/opapi/"


def base_name(op: Operator) -> str:
    """`add` for `aten::add.out`. An operator outside aten keeps its namespace, so that it matches no table."""
    return op.name.removeprefix("aten::").partition(".")[0]


@cache
def with_outputs(functional: Kernel) -> Kernel:
    """Lets a kernel without keyword arguments serve its operator's `out` overload too."""

    def kernel(*arguments: Any, **outputs: torch.Tensor) -> Any:
        results = functional(*arguments)
        if not outputs:
            return results
        single = isinstance(results, torch.Tensor)
        for output, result in zip(outputs.values(), [results] if single else results, strict=True):
            output.resize_(result.shape).copy_(result)
        return next(iter(outputs.values())) if single else tuple(outputs.values())

    return kernel
