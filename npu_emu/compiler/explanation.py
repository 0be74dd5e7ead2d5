"""What fused, what did not and why, and each kernel's plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from npu_emu.dvm.plan import LoopNest, Plan


def describe_launch(loops: LoopNest, plan: Plan) -> str:
    axes = {axis.name: axis.length for axis in loops.axes}
    return f"axes {axes}, grid {dict(plan.grid)}, blocks {dict(plan.blocks)}, tiles {dict(plan.tiles)}"


@dataclass(frozen=True)
class FusedKernel:
    name: str
    ktype: str
    ops: tuple[str, ...]
    """The graph's operators that it covers, wholly or in part."""
    source: str
    function: Any = field(repr=False, compare=False)

    @property
    def launches(self) -> list[tuple[LoopNest, Plan]]:
        """The loops and the plan of each vector stage in the latest call."""
        return list(self.function.kobj.launches)


@dataclass(frozen=True)
class UnfusedOp:
    op: str
    reason: str
    file: str
    line: int


@dataclass(frozen=True, eq=False)
class Graph:
    name: str
    """`inference`, `forward` or `backward`."""
    source: str
    kernels: tuple[FusedKernel, ...]
    unfused: tuple[UnfusedOp, ...]
    """Views and arithmetic on sizes are left out, since they launch nothing."""

    def __str__(self) -> str:
        lines = [f"{self.name} graph: kernels {len(self.kernels)}, unfused operators {len(self.unfused)}"]
        for kernel in self.kernels:
            lines.append(f"  {kernel.name} ({kernel.ktype}): {', '.join(kernel.ops)}")
            lines += [f"    plan: {describe_launch(*launch)}" for launch in kernel.launches]
        for each, count in Counter(self.unfused).items():
            place, repeats = f" at {each.file}:{each.line}" if each.file else "", f" (x{count})" if count > 1 else ""
            lines.append(f"  not fused: {each.op}{place}{repeats}: {each.reason}")
        return "\n".join(lines)


@dataclass(eq=False)
class Explanation:
    graphs: list[Graph] = field(default_factory=list)

    @property
    def kernels(self) -> list[FusedKernel]:
        return [kernel for graph in self.graphs for kernel in graph.kernels]

    @property
    def unfused(self) -> list[UnfusedOp]:
        return [each for graph in self.graphs for each in graph.unfused]

    def __str__(self) -> str:
        return "\n".join(map(str, self.graphs)) or "No compiled graph ran on the npu."


_open: list[Explanation] = []


@contextmanager
def explain() -> Iterator[Explanation]:
    """Gather the compiled npu graphs that run in a block, whenever they were compiled. Print the result."""
    explanation = Explanation()
    _open.append(explanation)
    try:
        yield explanation
    finally:
        _open.remove(explanation)


def running(graph: Graph) -> None:
    for explanation in _open:
        if graph not in explanation.graphs:
            explanation.graphs.append(graph)
