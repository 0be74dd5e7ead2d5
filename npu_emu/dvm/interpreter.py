"""Runs a kernel's stages on host tensors, computing what the plans cover and nothing else."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_emu import findings
from npu_emu.dvm import arithmetic, coverage, idioms, ir
from npu_emu.dvm.arithmetic import DTYPES, Function
from npu_emu.dvm.graph import Graph
from npu_emu.dvm.ir import Shape, Value
from npu_emu.dvm.nest import Nest, Walk, lifetimes
from npu_emu.dvm.plan import LoopNest, Plan
from npu_emu.dvm.stages import Loop, Schedule, Whole

BATCH = 1 << 18
"""The elements that one thread computes at a time: few enough for its cache, enough to hide Python's cost."""

_View = tuple[int, Shape, Shape, int]  # buffer, lengths, strides, offset


class _Step(NamedTuple):
    """One operation on registers."""

    function: Function
    operands: tuple[int, ...]
    result: int
    into: int | None
    """The register whose memory takes the result, if not new memory."""


def _open(buffers: Sequence[Tensor], view: _View) -> Tensor:
    buffer = buffers[view[0]]
    return buffer.as_strided(view[1], view[2], buffer.storage_offset() + view[3])


def _detached(tensor: Tensor) -> Tensor:
    """A copy of the stretch of memory that a tensor spans."""
    return tensor.as_strided([ir.extent(tensor.shape, tensor.stride())], [1]).clone()


def _copy(x: Tensor, out: Tensor) -> Tensor:
    return out.copy_(x)


class _WholeStage:
    def __init__(self, whole: Whole, saturates: bool) -> None:
        self._whole, self._function = whole, arithmetic.function(whole.value, saturates)

    def __call__(self, buffers: Sequence[Tensor], scalars: Sequence[float]) -> None:
        operands = [_open(buffers, place) for place in self._whole.operands]
        self._function(*operands, out=_open(buffers, self._whole.result))

    def __str__(self) -> str:
        return ir.block("aic()" if self._whole.value.op in ir.MATMULS else "aiv()", [self._whole.value.definition()])


class _LoopStage:
    """A loop nest as steps on registers, of which the first are the windows on its loads and stores.

    A register has length 1 along each axis that its value does not vary along, so a broadcast is never expanded.
    """

    def __init__(self, nest: Nest, plan: Plan, saturates: bool) -> None:
        self._nest, self._plan = nest, plan
        self._registers: list[Any] = [None] * len(nest.walks)
        self._scalars: list[tuple[int, Value]] = []
        self._steps: list[_Step] = []
        self._reductions: list[tuple[Function, Function, int, int]] = []
        self._reduced = [position for position, axis in enumerate(nest.axes) if axis.reduced]
        self._allocate(nest.loop, saturates)
        self._skipped = coverage.skipped(nest.axes, plan)
        boxes = [] if self._skipped else coverage.batches(nest.axes, plan, BATCH * torch.get_num_threads())
        self._batches = [self._batch(box) for box in boxes]

    def _batch(self, box: Sequence[range]) -> tuple[list[_View], Shape, bool]:
        """The windows on a box, its lengths, and whether it is the first to reach its results of a reduction."""
        views = [_window(walk, box) for walk in self._nest.walks]
        return views, tuple(map(len, box)), not any(box[axis].start for axis in self._reduced)

    def _allocate(self, loop: Loop, saturates: bool) -> None:
        """Give each value a register, and the memory of a store or of a dead value where one has its shape."""
        varies = {register: _varies(walk) for register, walk in enumerate(self._nest.walks)}
        where = {value: register for register, value in enumerate(loop.loads)}
        stores = [(value, len(loop.loads) + position) for position, (value, _) in enumerate(loop.stores)]
        holders: dict[int, set[Value]] = {}  # the live values in each register that may be overwritten
        dtypes: dict[int, ir.DataType] = {}
        self._steps += [_Step(_copy, (where[value],), window, window) for value, window in stores if value in where]
        steps, shortcuts = _shortened(loop, saturates)
        for value, dying in lifetimes(steps):
            operands = tuple(where[operand] for operand in steps[value])
            windows = [window for stored, window in stores if stored is value]
            if value.op in ir.REDUCTIONS:  # these run last, so their operands stay as they are
                window = len(loop.loads) + len(stores) + len(self._reductions)
                compute = arithmetic.function(value, saturates)
                self._reductions.append((compute, arithmetic.COMBINE[value.op], operands[0], window))
                continue
            for operand in dying:
                holders.get(where[operand], set()).discard(operand)
            along = frozenset().union(*(varies[operand] for operand in operands))
            if value.op in ("broadcast", "copy"):
                register = operands[0]
            elif value.op in ir.NUMBERS:
                register = self._constant(value)
            else:
                free = (each for each in (*operands, *holders) if holders.get(each) == set())
                spare = [each for each in free if dtypes[each] is value.dtype]
                into = next((each for each in windows + spare if along and varies[each] == along), None)
                register = self._new_register() if into is None else into
                compute = shortcuts.get(value) or arithmetic.function(value, saturates)
                self._steps.append(_Step(compute, operands, register, into))
                if into is None:
                    holders[register], dtypes[register] = set(), value.dtype
            where[value], varies[register] = register, along
            holders.get(register, set()).add(value)
            self._steps += [_Step(_copy, (register,), window, window) for window in windows if window != register]

    def _new_register(self) -> int:
        self._registers.append(None)
        return len(self._registers) - 1

    def _constant(self, value: Value) -> int:
        register = self._new_register()
        if value.op == "scalar":
            self._scalars.append((register, value))
        else:
            self._registers[register] = arithmetic.number(value.detail, value.dtype)
        return register

    def __call__(self, buffers: Sequence[Tensor], scalars: Sequence[float]) -> None:
        registers = self._registers.copy()
        for register, value in self._scalars:
            registers[register] = arithmetic.number(scalars[value.detail], value.dtype)
        if self._skipped:
            self._compute_with_holes(buffers, registers)
        for views, lengths, first in self._batches:
            registers[: len(views)] = [_open(buffers, view) for view in views]
            self._compute(registers, lengths, first)

    def _compute(self, registers: list[Any], lengths: Shape, first: bool) -> None:
        for function, operands, result, into in self._steps:
            if into is None:
                registers[result] = function(*[registers[operand] for operand in operands])
            else:
                function(*[registers[operand] for operand in operands], out=registers[into])
        for function, combine, operand, window in self._reductions:
            source, out = registers[operand].expand(lengths), registers[window]
            if first:
                function(source, self._reduced, True, out=out)
            else:
                combine(out, function(source, self._reduced, True), out=out)

    def _compute_with_holes(self, buffers: Sequence[Tensor], registers: list[Any]) -> None:
        """Gather the elements that the plan covers, compute those, and scatter the results over poison."""
        nest, plan, loads = self._nest, self._plan, len(self._nest.loop.loads)
        message = f"Plugin {plan.plugin!r} gave a plan that skips {self._skipped} elements."
        findings.report("error", ir.OP, f"{message} The axes are {coverage.describe(nest.question)}.")
        taken = [[index for stretch in coverage.covered(axis, plan) for index in stretch] for axis in nest.axes]
        grids = [
            torch.tensor(indices, dtype=torch.int64, device="cpu").view(len(indices), *[1] * (len(taken) - 1 - axis))
            for axis, indices in enumerate(taken)
        ]
        wholes = [_open(buffers, _window(walk, [range(axis.length) for axis in nest.axes])) for walk in nest.walks]
        for whole in wholes[loads:]:
            whole.fill_(arithmetic.poison(whole.dtype))
        if not all(taken):
            return
        zero = grids[0].new_zeros([1] * len(grids))
        picks = [
            tuple(grid if stride else zero for grid, stride in zip(grids, walk.strides, strict=True))
            for walk in nest.walks
        ]
        parts = [whole[pick] for whole, pick in zip(wholes, picks, strict=True)]
        registers[: len(parts)] = parts
        self._compute(registers, tuple(map(len, taken)), True)
        for whole, pick, part in list(zip(wholes, picks, parts, strict=True))[loads:]:
            whole[pick] = part

    def __str__(self) -> str:
        loop, plan = self._nest.loop, self._plan
        tiles, axes = coverage.tile_count(self._nest.axes, plan), coverage.describe(self._nest.question)
        head = f"aiv(tile_num={tiles}; {axes}; grid={dict(plan.grid)}, tiles={dict(plan.tiles)})"
        lines = [f"{value!r} = Load(buffer {place.buffer})" for value, place in loop.loads.items()]
        lines += [value.definition() for value in loop.steps]
        lines += [f"Store(%{value.number}, buffer {place.buffer})" for value, place in loop.stores + loop.reductions]
        return ir.block(head, lines)


def _shortened(loop: Loop, saturates: bool) -> tuple[dict[Value, tuple[Value, ...]], dict[Value, Function]]:
    """The steps that are left, with their operands, once idioms are done in one; and the idioms' functions."""
    body = set(loop.body)
    needed = {value for value, _ in loop.stores + loop.reductions}
    steps: dict[Value, tuple[Value, ...]] = {}
    shortcuts: dict[Value, Function] = {}
    for value in reversed(loop.steps):
        if value in needed:
            steps[value] = value.operands
            if not saturates and (idiom := idioms.match(value, body)):
                shortcuts[value], steps[value] = idiom[0], idiom[1:]
            needed.update(steps[value])
    return dict(reversed(steps.items())), shortcuts


def _varies(walk: Walk) -> frozenset[int]:
    return frozenset(axis for axis, stride in enumerate(walk.strides) if stride)


def _window(walk: Walk, box: Sequence[range]) -> _View:
    pairs = list(zip(box, walk.strides, strict=True))
    lengths = tuple(len(stretch) if stride else 1 for stretch, stride in pairs)
    return walk.buffer, lengths, walk.strides, walk.offset + sum(stretch.start * stride for stretch, stride in pairs)


class _EmptyStage:
    """A loop over no elements. Only a sum has anything to write."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    def __call__(self, buffers: Sequence[Tensor], scalars: Sequence[float]) -> None:
        for _, place in self._loop.reductions:
            _open(buffers, place).zero_()

    def __str__(self) -> str:
        return f"// nothing to do for shape {list(self._loop.shape)}"


class Program:
    """A kernel that is ready to run: typed, cut into stages and planned."""

    def __init__(self, graph: Graph, buffer: int, plan_for: Callable[[LoopNest], Plan]) -> None:
        """`plan_for` must give plans that have passed `coverage.check`."""
        self.graph = graph
        self.results = [(store.shape, DTYPES[store.dtype]) for store in graph.stores]
        self.launches: list[tuple[LoopNest, Plan]] = []
        schedule, saturates = Schedule(graph), graph.dialect.saturates
        self._workspace = [(prod(shape), DTYPES[dtype]) for shape, dtype in schedule.workspace]
        self._stages: list[_WholeStage | _LoopStage | _EmptyStage] = []
        for stage in schedule.stages:
            if isinstance(stage, Whole):
                self._stages.append(_WholeStage(stage, saturates))
            elif 0 in stage.shape:
                self._stages.append(_EmptyStage(stage))
            else:
                nest = Nest(stage, buffer)
                self.launches.append((nest.question, plan_for(nest.question)))
                self._stages.append(_LoopStage(nest, self.launches[-1][1], saturates))

    def run(self, inputs: list[Tensor], outputs: list[Tensor], scalars: Sequence[float]) -> None:
        """Fill outputs that were made for this call. Only where each tensor starts in its storage matters."""
        buffers = inputs + outputs + [torch.empty(size, dtype=dtype, device="cpu") for size, dtype in self._workspace]
        for stage in self._stages:
            stage(buffers, scalars)

    def run_into(self, inputs: list[Tensor], outputs: list[Tensor], scalars: Sequence[float]) -> None:
        """Fill the caller's outputs. One may share memory with an input, or be strided where its store is not."""
        written = {output.untyped_storage().data_ptr() for output in outputs}
        sources = [_detached(tensor) if tensor.untyped_storage().data_ptr() in written else tensor for tensor in inputs]
        targets = [
            output.contiguous() if store.detail.strides is None else output
            for output, store in zip(outputs, self.graph.stores, strict=True)
        ]
        self.run(sources, targets, scalars)
        for output, target in zip(outputs, targets, strict=True):
            if target is not output:
                output.copy_(target)

    def __str__(self) -> str:
        return "\n".join(map(str, self._stages))
