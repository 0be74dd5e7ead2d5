"""Python source text for the values in a graph."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._sympy.printers import PythonPrinter

from npu_emu.compiler.steps import SYMBOLIC, Step


def header(*, with_dvm: bool) -> str:
    """The imports of a generated module. `steps.RESERVED` has the names that they bind."""
    dvm = "from torch_npu._inductor import dvm\n" if with_dvm else ""
    helpers = "from npu_emu.compiler.helpers import dense, piece, stream, strided\n"
    return f"import math\nimport operator\n\nimport torch\n{dvm}\n{helpers}"


class Printer:
    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        """What has no source text, by the name that it is given."""
        self._symbolic = PythonPrinter()

    def __call__(self, value: Any) -> str:
        if isinstance(value, Step):
            return value.name
        if isinstance(value, SYMBOLIC):
            return self._symbolic.doprint(value.node.expr)
        if isinstance(value, list):
            return f"[{', '.join(map(self, value))}]"
        if isinstance(value, tuple):
            return f"({', '.join(map(self, value))}{',' * (len(value) == 1)})"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self(key)}: {self(each)}' for key, each in value.items())}}}"
        if isinstance(value, slice):
            return f"slice{self((value.start, value.stop, value.step))}"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or type(value) in (bool, int, float, str, torch.dtype, torch.layout, torch.memory_format):
            return repr(value)
        if isinstance(value, torch.device):
            return f"torch.device('{value}')"
        if isinstance(value, OpOverload):
            return f"torch.ops.{value}"
        label = getattr(value, "__name__", "")
        if getattr(operator, label, None) is value:
            return f"operator.{label}"
        name = f"{label if label.isidentifier() else 'constant'}__{len(self.constants)}"
        self.constants[name] = value
        return name

    def arguments(self, args: Any, kwargs: dict[str, Any]) -> str:
        return ", ".join([*map(self, args), *(f"{name}={self(value)}" for name, value in kwargs.items())])

    def call(self, step: Step) -> str:
        return f"{step.name} = {self(step.target)}({self.arguments(step.args, step.kwargs)})"

    def restride(self, step: Step) -> str:
        """A statement that gives a step's tensor the strides that it was traced with."""
        return f"{step.name} = strided({step.name}, {step.value.dtype}, {self(tuple(step.value.stride()))})"
