"""Runs a kernel's stages on host tensors, computing what the plans cover and nothing else."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from npu_emu import findings
from npu_emu.dvm import arithmetic, coverage, hazards, idioms, ir
from npu_emu.dvm.arithmetic import DTYPES
from npu_emu.dvm.errors import OP
from npu_emu.dvm.graph import Graph
from npu_emu.dvm.hazards import Buffers
from npu_emu.dvm.ir import Shape
from npu_emu.dvm.nest import Nest
from npu_emu.dvm.plan import LoopNest, Plan
from npu_emu.dvm.registers import Routine
from npu_emu.dvm.stages import Loop, Place, Schedule, Shortcut, Whole

BATCH = 1 << 20
"""The elements that one thread computes at a time: few enough for its cache, enough to hide Python's cost."""

_HOST = torch.device("cpu")
_UNTILED = Plan(grid={}, blocks={}, tiles={})


_Window = Place | int
"""A view of a buffer, or the number of a buffer whose tensor is that view already."""


def _open(buffers: Sequence[Tensor], windows: Sequence[_Window]) -> list[Tensor]:
    tensors = []
    for window in windows:
        if isinstance(window, int):
            tensors.append(buffers[window])
            continue
        number, shape, strides, offset = window
        buffer = buffers[number]
        tensors.append(buffer.as_strided(shape, strides, buffer.storage_offset() + offset if offset else None))
    return tensors


class _Context:
    """What all the stages of a schedule share."""

    def __init__(self, graph: Graph, schedule: Schedule, buffer: int) -> None:
        self.saturate, self.buffer = graph.dialect.saturate, buffer
        self._layouts = [(load.shape, load.detail.strides) for load in graph.loads]
        self._layouts += [(store.shape, None) for store in graph.stores]
        self._layouts += [(shape, None) for shape, _ in schedule.workspace]
        # The tensor of a `view_store` may have any layout, and that of one element any rank.
        self._unknown = {len(graph.loads) + store.detail.position for store in graph.stores if store.detail.strides}
        self._unknown |= {number for number, (shape, _) in enumerate(self._layouts) if prod(shape) == 1}

    def windows(self, places: Iterable[Place]) -> list[_Window]:
        return [place.buffer if self._is_whole(place) else place for place in places]

    def _is_whole(self, place: Place) -> bool:
        shape, strides = self._layouts[place.buffer]
        if place.buffer in self._unknown or place.offset or place.shape != shape:
            return False
        return ir.same_walk(shape, place.strides, strides or ir.dense_strides(shape))


def _part(place: Place, box: Sequence[range]) -> Place:
    """The part of a box that a load or a store touches."""
    pairs = list(zip(box, place.strides, strict=True))
    lengths = tuple(len(stretch) if stride else 1 for stretch, stride in pairs)
    offset = place.offset + sum(stretch.start * stride for stretch, stride in pairs)
    return Place(place.buffer, lengths, place.strides, offset)


class _WholeStage:
    def __init__(self, whole: Whole, context: _Context) -> None:
        self._work = work = whole.work
        self._function = work.function if isinstance(work, Shortcut) else arithmetic.function(work, context.saturate)
        self._operands, self._results = context.windows(whole.operands), context.windows(whole.results)

    def run(self, buffers: Sequence[Tensor], scalars: Sequence[float]) -> None:
        results = _open(buffers, self._results)
        self._function(*_open(buffers, self._operands), out=results[0] if len(results) == 1 else results)

    def __str__(self) -> str:
        value = self._work
        assert isinstance(value, ir.Value)  # a shortcut is never shown
        return ir.block("aic()" if value.op in ir.MATMULS else "aiv()", [value.definition()])


class _Batch(NamedTuple):
    windows: list[_Window]
    lengths: Shape
    first: bool
    """Whether it is the first to reach its results of a reduction."""


def _batch(nest: Nest, box: Sequence[range], context: _Context) -> _Batch:
    first = not any(stretch.start for stretch, axis in zip(box, nest.axes, strict=True) if axis.reduced)
    return _Batch(context.windows(_part(place, box) for place in nest.places), tuple(map(len, box)), first)


class _LoopStage:
    def __init__(self, nest: Nest, plan: Plan, context: _Context) -> None:
        self.nest, self.plan = nest, plan
        self.skipped = coverage.skipped(nest.axes, plan)
        boxes = [] if self.skipped else coverage.batches(nest.axes, plan, BATCH * torch.get_num_threads())
        if len(boxes) == 1:  # on the tensors' own dimensions, most of them need no view
            nest = Nest(nest.loop, context.buffer, merges=False)
            boxes = [tuple(map(range, nest.lengths))]
        self._routine = Routine(nest, context.saturate)
        self._batches = [_batch(nest, box, context) for box in boxes]

    def run(self, buffers: Sequence[Tensor], scalars: Sequence[float]) -> None:
        if self.skipped:
            self._run_with_holes(buffers, scalars)
        for windows, lengths, first in self._batches:
            self._routine.run(_open(buffers, windows), scalars, lengths, first)

    def _run_with_holes(self, buffers: Sequence[Tensor], scalars: Sequence[float]) -> None:
        """Gather the elements that the plan covers, compute those, and scatter the results over poison."""
        nest, plan, loads = self.nest, self.plan, len(self.nest.loop.loads)
        message = f"Plugin {plan.plugin!r} gave a plan that skips {self.skipped} elements."
        axes = coverage.describe(nest.loops)
        findings.report("error", OP, f"{message} The axes are {axes}.", condition="plan_skips_elements")
        wholes = _open(buffers, [_part(place, list(map(range, nest.lengths))) for place in nest.places])
        for whole in wholes[loads:]:
            whole.fill_(arithmetic.poison(whole.dtype))
        taken = [[index for stretch in coverage.covered(axis, plan) for index in stretch] for axis in nest.axes]
        if not all(taken):
            return
        picks = [_index_grids(taken, place) for place in nest.places]
        parts = [whole[pick] for whole, pick in zip(wholes, picks, strict=True)]
        self._routine.run(parts, scalars, tuple(map(len, taken)), first=True)
        for whole, pick, part in zip(wholes[loads:], picks[loads:], parts[loads:], strict=True):
            whole[pick] = part

    def __str__(self) -> str:
        loop, plan = self.nest.loop, self.plan
        tiles, axes = coverage.tile_count(self.nest.axes, plan), coverage.describe(self.nest.loops)
        head = f"aiv(tile_num={tiles}; {axes}; grid={dict(plan.grid)}, tiles={dict(plan.tiles)})"
        lines = [f"{value!r} = Load(buffer {place.buffer})" for value, place in loop.loads.items()]
        lines += [value.definition() for value in loop.steps]
        lines += [f"Store(%{value.number}, buffer {place.buffer})" for value, place in loop.stores + loop.reductions]
        return ir.block(head, lines)


def _index_grids(taken: list[list[int]], place: Place) -> tuple[Tensor, ...]:
    """The index that picks every combination of these positions from a place's window."""
    positions = [indices if stride else [0] for indices, stride in zip(taken, place.strides, strict=True)]
    return torch.meshgrid([torch.tensor(each, device=_HOST) for each in positions], indexing="ij")


class _EmptyStage:
    """A loop over no elements. Only a sum has anything to write."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    def run(self, buffers: Sequence[Tensor], scalars: Sequence[float]) -> None:
        for total in _open(buffers, [place for _, place in self._loop.reductions]):
            total.zero_()

    def __str__(self) -> str:
        return f"// nothing to do for shape {list(self._loop.shape)}"


_Stage = _WholeStage | _LoopStage | _EmptyStage


def _stage(stage: Loop | Whole, context: _Context, plan_for: Callable[[LoopNest], Plan]) -> _Stage:
    if isinstance(stage, Whole):
        return _WholeStage(stage, context)
    if 0 in stage.shape:
        return _EmptyStage(stage)
    nest = Nest(stage, context.buffer)
    return _LoopStage(nest, plan_for(nest.loops), context)


def _snapshot(tensor: Tensor) -> Tensor:
    """The same view of a copy of the memory that a tensor spans."""
    span = tensor.as_strided([ir.extent(tensor.shape, tensor.stride())], [1])
    return span.clone().as_strided(tensor.shape, tensor.stride())


class Program:
    """A kernel that is ready to run: typed, cut into stages and planned."""

    def __init__(self, graph: Graph, buffer: int, plan_for: Callable[[LoopNest], Plan]) -> None:
        """`plan_for` must give plans that have passed `coverage.check`."""
        self.graph = graph
        self.results = [(store.shape, DTYPES[store.dtype]) for store in graph.stores]
        self._schedule = Schedule(graph, {})
        self._prepare(self._schedule, buffer, plan_for)
        self._planned = self._stages
        loops = [stage for stage in self._planned if isinstance(stage, _LoopStage)]
        self.launches = [(loop.nest.loops, loop.plan) for loop in loops]
        # Plans that take each element once give the same values however they cut, so the host may then cut otherwise.
        exact = not graph.dialect.saturate and not any(loop.skipped for loop in loops)
        if exact and (shortcuts := idioms.across_stages(graph)):
            self._prepare(Schedule(graph, shortcuts), buffer, lambda _: _UNTILED)

    def _prepare(self, schedule: Schedule, buffer: int, plan_for: Callable[[LoopNest], Plan]) -> None:
        context = _Context(self.graph, schedule, buffer)
        self._stages = [_stage(stage, context, plan_for) for stage in schedule.stages]
        self._workspace = [(shape, DTYPES[dtype]) for shape, dtype in schedule.workspace]

    def run(self, inputs: list[Tensor], outputs: list[Tensor], scalars: Sequence[float]) -> None:
        """Fill outputs that were made for this call. Each tensor has the shape of its load or its store."""
        buffers = inputs + outputs
        for shape, dtype in self._workspace:
            buffers.append(torch.empty(shape, dtype=dtype, device=_HOST))
        for stage in self._stages:
            stage.run(buffers, scalars)

    def report_hazards(self, inputs: Buffers, outputs: Buffers, *, parallel: bool) -> None:
        one_tile = all(coverage.tile_count(loops.axes, plan) == 1 for loops, plan in self.launches)
        hazards.report(self._schedule.stages, inputs, outputs, one_tile=one_tile, parallel=parallel)

    def run_into(self, inputs: list[Tensor], outputs: list[Tensor], scalars: Sequence[float]) -> None:
        """Fill the caller's outputs. One may share memory with an input, or be strided where its store is not."""
        written = {output.untyped_storage().data_ptr() for output in outputs}
        sources = [_snapshot(tensor) if tensor.untyped_storage().data_ptr() in written else tensor for tensor in inputs]
        targets = [
            output.contiguous() if store.detail.strides is None else output
            for output, store in zip(outputs, self.graph.stores, strict=True)
        ]
        self.run(sources, targets, scalars)
        for output, target in zip(outputs, targets, strict=True):
            if target is not output:
                output.copy_(target)

    def __str__(self) -> str:
        return "\n".join(map(str, self._planned))
