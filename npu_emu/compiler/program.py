"""Writes a scheduled graph as a Python module, and runs that module."""

from __future__ import annotations

import ast
import itertools
import linecache
import operator
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch._prims_common import is_contiguous_or_false

from npu_emu import findings
from npu_emu.compiler import cases, explanation, placement
from npu_emu.compiler.explanation import FusedKernel, Graph, UnfusedOp
from npu_emu.compiler.grouping import Group
from npu_emu.compiler.lowering import KernelWriter
from npu_emu.compiler.options import Choice, dvm_switch
from npu_emu.compiler.printing import Printer
from npu_emu.compiler.steps import Origin, Step, Trace, aten, leaves, symbols_of
from npu_emu.core.session import Session
from npu_emu.findings import Finding, Place
from npu_emu.native import library

_HEADER = """\
import math
import operator

import torch
from torch_npu._inductor import dvm

from npu_emu.compiler.helpers import dense, piece, stream, strided
"""
_numbers = itertools.count()
_forward = lambda function, /, *args, **kwargs: function(*args, **kwargs)  # noqa: E731  (its code has one line)


@cache
def _caller_at(place: Place | None) -> Callable[..., Any]:
    """A function that calls another from a frame on the user's line, where findings and tracebacks then point."""
    if place is None:
        return _forward
    code = _forward.__code__.replace(co_filename=place[0], co_firstlineno=place[1], co_name="<compiled>")
    return FunctionType(code, {})


def _kernel_name(group: Group, choice: Choice, number: int) -> str:
    if choice.route == "graph":
        return f"dvm_graph_fused_{number}"
    words = dict.fromkeys(step.origin.op.partition("::")[2].partition(".")[0].strip("_") for step in group.steps)
    return f"dvm_fused_{'_'.join(list(words)[:5])}_{number}"


def _members(item: Step | Group) -> list[Step]:
    return item.steps if isinstance(item, Group) else [item]


class _Writer:
    def __init__(self, trace: Trace, order: list[Step | Group], session: Session, choice: Choice) -> None:
        self.show = Printer()
        self.kernels: dict[str, tuple[Group, KernelWriter]] = {}
        self.body: list[tuple[str, Place | None]] = []
        self._session, self._choice = session, choice
        self._symbols: set[Any] = set()
        results = {each for each in leaves(trace.outputs) if isinstance(each, Step)}
        self._laid_out = results | {each for item in order if isinstance(item, Step) for each in item.inputs()}
        last_use = {each: item for item in order for step in _members(item) for each in step.inputs()}

        self._line(f"{self.show(trace.inputs)} = args")
        self._line("args.clear()")
        for step in trace.inputs:
            self._bind(step)
        for item in order:
            inside = set(_members(item))
            if isinstance(item, Group):
                self._launch(item, [step for step in item.steps if step in results or last_use.get(step) is not item])
            else:
                self._call(item)
            read = dict.fromkeys(each for step in _members(item) for each in step.inputs())
            if dead := [
                each.name for each in read if last_use[each] is item and each not in inside and each not in results
            ]:
                self._line(f"del {', '.join(dead)}")
        self._line(f"return {self.show(trace.outputs)}")

    def _line(self, text: str, origin: Origin | None = None, device: torch.device | None = None) -> None:
        blocks = [f"torch.npu.device({device.index})"] if device else []
        if origin and origin.stream is not None:
            blocks.insert(0, f"stream({origin.stream})")
        if blocks:
            self.body.append((f"with {', '.join(blocks)}:", None))
        self.body.append(("    " * bool(blocks) + text, origin.place if origin else None))

    def _bind(self, step: Step) -> None:
        for symbol, text in symbols_of(step):
            if symbol not in self._symbols:
                self._symbols.add(symbol)
                self._line(f"{symbol} = {text}")

    def _restride(self, step: Step, origin: Origin) -> None:
        strides = self.show(tuple(step.value.stride()))
        self._line(f"{step.name} = strided({step.name}, {step.value.dtype}, {strides})", origin)

    def _launch(self, group: Group, stored: list[Step]) -> None:
        name = _kernel_name(group, self._choice, len(self.kernels))
        kernel = KernelWriter(name, group, stored, self._choice, self.show)
        self.kernels[name] = group, kernel
        if dvm_switch("dump_fx_test"):
            cases.dump(_HEADER, name, group, kernel)
        origin, device = group.steps[-1].origin, group.site[0]
        follows_inputs = any(
            operand.device == device
            for step in group.steps
            for operand in step.operands
            if step.operands[operand] not in group.steps
        )
        call = f"{', '.join(step.name for step in stored)} = {name}({', '.join(kernel.arguments)})"
        self._line(call, origin, None if follows_inputs else device)
        for step in stored:
            if step in self._laid_out and not is_contiguous_or_false(step.value):
                self._restride(step, origin)

    def _call(self, step: Step) -> None:
        target, args = step.target, step.args
        if target is operator.getitem:
            self._line(f"{step.name} = {self.show(args[0])}[{self.show(args[1])}]")
        else:
            if target in (aten.view.default, aten._unsafe_view.default):
                target = aten.reshape.default  # the chip's results are often contiguous where the traced ones are not
            elif target is aten.as_strided.default and args[0].target is not None and not args[0].is_view:
                self._restride(args[0], step.origin)
            if not step.is_view and placement.is_hidden_piece(self._session, step):
                function, args = "piece", (target, *args)
            else:
                function = self.show(target)
            self._line(f"{step.name} = {function}({self.show.arguments(args, step.kwargs)})", step.origin)
        self._bind(step)


def _with_places(source: str, places: dict[int, Place]) -> ast.Module:
    """The source's tree, with each line's call made through the user's line."""
    tree = ast.parse(source)
    for statement in ast.walk(tree.body[-1]):
        if (
            isinstance(statement, ast.Assign)
            and isinstance(call := statement.value, ast.Call)
            and statement.lineno in places
        ):
            call.args.insert(0, call.func)
            call.func = ast.copy_location(ast.Name(f"__line{statement.lineno}", ast.Load()), call)
    return tree


def _unfused(order: list[Step | Group]) -> tuple[UnfusedOp, ...]:
    return tuple(
        UnfusedOp(step.origin.op, step.reason, *step.origin.place or ("", 0))
        for step in order
        if isinstance(step, Step)
        and "::" in step.origin.op
        and not step.is_view
        and not isinstance(step.value, torch.SymInt)
    )


def _publish(graph: Graph) -> None:
    """Hand the source, with the first run's plans, to `TORCH_LOGS=output_code` and `run_and_get_code`."""
    text = graph.source
    for kernel in graph.kernels:
        plans = [
            f"# plan: {explanation.describe_launch(loops, plan)}\n# {dict(plan.details)}\n"
            for loops, plan in kernel.launches
        ]
        text = text.replace(kernel.source, "".join(plans) + kernel.source)
    torch._logging.getArtifactLogger("torch._inductor.codecache", "output_code").debug("Output code: \n%s", text)
    if (inductor := sys.modules.get("torch._inductor.graph")) and inductor.GraphLowering.save_output_code:
        inductor.GraphLowering.save_output_code(text)


class Program:
    """A compiled graph, as AOTAutograd calls it."""

    for_capture: Callable[[], Program] | None = None
    """Gives the program to run in its place while a stream is being captured."""

    def __init__(self, name: str, trace: Trace, order: list[Step | Group], session: Session, choice: Choice) -> None:
        writer = _Writer(trace, order, session, choice)
        header = _HEADER if writer.kernels else _HEADER.replace("from torch_npu._inductor import dvm\n", "")
        definitions = (kernel.listing + kernel.source for _, kernel in writer.kernels.values())
        source = "\n\n".join([header, *definitions, "def call(args):\n"])
        places = {line: place for line, (_, place) in enumerate(writer.body, source.count("\n") + 1) if place}
        source += "".join(f"    {text}\n" for text, _ in writer.body)

        file = os.path.join(os.path.dirname(__file__), f"<{name} graph {next(_numbers)}>")
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        namespace = writer.show.constants | {f"__line{line}": _caller_at(place) for line, place in places.items()}
        exec(compile(_with_places(source, places), file, "exec"), namespace)
        self._call = namespace["call"]

        kernels = tuple(
            FusedKernel(
                title,
                kernel.ktype,
                tuple(dict.fromkeys(step.origin.op for step in group.steps)),
                kernel.source,
                namespace[title],
            )
            for title, (group, kernel) in writer.kernels.items()
        )
        self._graph = Graph(name, source, kernels, _unfused(order))
        notes: list[tuple[Finding, Place | None]] = [(note, None) for note in choice.notes if name != "backward"]
        notes += [(note, step.origin.place) for step in trace.steps if step.lowered for note in step.notes]
        self._notes = [partial(_caller_at(place), _report, note) for note, place in notes]
        self._published = False
        self._boxed_call = True  # on the instance, where Dynamo's wrappers copy it from

    def __call__(self, args: list[Any]) -> Any:
        if self.for_capture and library.call("is_capturing"):
            return self.for_capture()(args)
        explanation.running(self._graph)
        if findings.listening():
            for report in self._notes:
                report()
        try:
            return self._call(args)
        finally:
            if not self._published:
                self._published = True
                _publish(self._graph)


def _report(note: Finding) -> None:
    findings.report(
        note.kind, note.op, note.message, confidence=note.confidence, source=note.source, advice=note.advice
    )
