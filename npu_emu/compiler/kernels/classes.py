"""The kernel classes: DVM bound to the active chip, its tiling plugins and its devices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from operator import is_
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from npu_emu import findings
from npu_emu.compiler import chips
from npu_emu.compiler.kernels import arguments
from npu_emu.compiler.kernels.launch import launch
from npu_emu.compiler.options import dvm_switch
from npu_emu.config import Settings
from npu_emu.core import session as sessions
from npu_emu.core.session import Session
from npu_emu.dvm import coverage, ir
from npu_emu.dvm.builder import Builder
from npu_emu.dvm.graph import Dialect
from npu_emu.dvm.interpreter import Program
from npu_emu.dvm.ir import misuse
from npu_emu.dvm.plan import LoopNest, Plan
from npu_emu.errors import PluginError
from npu_emu.native import library

_KEPT_PROGRAMS, _KEPT_PLANS = 256, 4096

_Kept = TypeVar("_Kept")
_plans: WeakKeyDictionary[Session, dict[tuple[Settings, LoopNest], Plan]] = WeakKeyDictionary()


def _dialect(session: Session, casts_back: bool) -> Dialect:
    profile, settings = session.profile, session.settings
    if not profile.dvm:
        raise findings.refusal(ir.OP, *chips.lacking_dvm(profile))
    saturates = settings.chip_numerics and settings.saturates(profile)
    return Dialect(profile.dvm_promotes_bf16, casts_back, not settings.chip_numerics, saturates, profile.dvm_gathers)


def _keep(cache: dict[Any, _Kept], key: object, value: _Kept, limit: int) -> _Kept:
    """Dynamic shapes may never repeat, so the oldest entry goes when there are too many."""
    if len(cache) >= limit:
        cache.pop(next(iter(cache)), None)
    cache[key] = value
    return value


def _plan(session: Session, loops: LoopNest) -> Plan:
    known = _plans.setdefault(session, {})
    if plan := known.get((session.settings, loops)):
        return plan
    if (plan := session.ask("npu_tile", loops=loops)) is None:
        raise PluginError(f"No plugin answers npu_tile for the axes {coverage.describe(loops)}. Is 'tiling' disabled?")
    coverage.check(loops, plan)
    return _keep(known, (session.settings, loops), plan, _KEPT_PLANS)


class TorchKernel(Builder):
    """A kernel of fixed shapes. Build it, call `setup()`, then call it or `run` it."""

    _DYNAMIC = False

    def __init__(self, ktype: int, flags: int) -> None:
        session = sessions.current()
        session.refresh()
        self._casts_back = dvm_switch("bf16_vector_keep_promoted")
        dialect = _dialect(session, self._casts_back)
        super().__init__(ktype, flags, dialect, dynamic=self._DYNAMIC, cores=session.profile.vector_cores)
        self.name = self.fullname = "dvm"
        self._made_for = session.settings
        self._programs: dict[object, Program] = {}
        self._checked: dict[object, tuple[Program, torch.device]] = {}
        self._latest: Program | None = None

    @property
    def launches(self) -> list[tuple[LoopNest, Plan]]:
        """Each loop nest of the latest call with the plan that it ran under."""
        return list(self._latest.launches) if self._latest else []

    def set_kernel_info(self, name: str, fullname: str) -> None:
        self.name, self.fullname = name, fullname

    @staticmethod
    def set_deterministic(enable: bool) -> None:
        """Reductions always add in one order here."""

    @staticmethod
    def set_online_tuning(enable: bool) -> None:
        """Plans come from `npu_tile`, and nothing is timed."""

    def dump(self) -> str:
        """The typed values. A dynamic kernel shows those of its latest call."""
        program = self._shown()
        tiles = sum(coverage.tile_count(loops.axes, plan) for loops, plan in program.launches) if program else 0
        graph = program.graph if program else self._graph
        return ir.block(f"vgraph(tile_num={tiles})", (value.definition() for value in graph.values))

    def das(self) -> str:
        """The stages and their plans. A dynamic kernel has none until it is called."""
        program = self._shown()
        programs = max((prod(plan.grid.values()) for _, plan in program.launches), default=0) if program else 0
        return f"// target={self.name}, block_dim={programs}\n{program or ''}"

    def _shown(self) -> Program | None:
        self._follow_session()
        return self._latest if self._dynamic else self._program((), ())

    def _follow_session(self) -> None:
        """Drop what was made for another chip. Each session has its own settings, and replaces them on a change."""
        if self._made_for is not (settings := sessions.current().settings):
            self._made_for, self._programs, self._checked = settings, {}, {}

    def _program(self, inputs: Sequence[Tensor], scalars: Sequence[float]) -> Program:
        session = sessions.current()
        walks = tuple((tensor.shape, tensor.stride()) for tensor in inputs) if self._dynamic else ()
        key = walks, *self._lengths_among(scalars)
        if (known := self._programs.get(key)) is None:
            graph = self._specialise(_dialect(session, self._casts_back), walks, scalars)
            buffer = session.profile.unified_buffer - session.profile.dvm_reserved_buffer
            return _keep(self._programs, key, Program(graph, buffer, partial(_plan, session)), _KEPT_PROGRAMS)
        return known

    def _lengths_among(self, scalars: Sequence[float]) -> list[tuple[float, type]]:
        return [(scalars[slot], type(scalars[slot])) for slot in self._shape_scalars]

    def _sort(self, given: Sequence[Any], *, with_outputs: bool) -> tuple[list[Tensor], list[float]]:
        """The tensors and the scalars of a call."""
        expected = len(self._graph.loads) + with_outputs * len(self._graph.stores)
        if len(given) != expected:
            call = "DVM kernel run expects {} tensors" if with_outputs else "Call expects {} input tensors"
            raise misuse(f"{call.format(expected)}, got {len(given)}")
        for position, argument in enumerate(given):
            if not isinstance(argument, Tensor):
                raise misuse(f"DVM kernel expects a tensor at arg[{position}], got {type(argument).__name__}")
        return list(given), []

    def _is_captured(self) -> bool:
        return library.call("is_capturing")

    @torch._disable_dynamo  # a launch inside a compiled function is a graph break
    def _execute(self, given: Sequence[Any], *, with_outputs: bool) -> list[Tensor]:
        if not self._ready:
            raise misuse("DVM kernel is not set up. Call setup() after building it")
        sessions.start()
        captured = self._is_captured()
        tensors, scalars = self._sort(given, with_outputs=with_outputs)
        self._follow_session()
        kinds = [(each.shape, each.stride(), each.dtype, each.device, type(each)) for each in tensors]
        signature = *kinds, *self._lengths_among(scalars)
        count = len(self._graph.loads)
        if checked := self._checked.get(signature):
            (program, device), inputs = checked, tensors[:count]
        else:
            device = arguments.device_of(tensors)
            program, inputs = self._admit(tensors[:count], scalars, device, makes_contiguous=with_outputs)
        stores = program.graph.stores
        targets = outputs = tensors[count:] or [
            torch.empty(shape, dtype=dtype, device=device) for shape, dtype in program.results
        ]
        if not checked:
            check = arguments.as_output if with_outputs else arguments.fitted
            targets = [check(tensor, store) for tensor, store in zip(outputs, stores, strict=True)]
            if tensors and all(map(is_, inputs + targets, tensors[:count] + outputs)):  # so a like call needs no look
                _keep(self._checked, signature, (program, device), _KEPT_PROGRAMS)
        self._latest = program
        launch(program.run_into if with_outputs else program.run, inputs, targets, scalars, captured=captured)
        return outputs

    def _admit(
        self, given: list[Tensor], scalars: Sequence[float], device: torch.device, *, makes_contiguous: bool
    ) -> tuple[Program, list[Tensor]]:
        """Check a call's inputs, and find the program for them."""
        inputs = [
            arguments.as_input(tensor, load, device, makes_contiguous=makes_contiguous)
            for tensor, load in zip(given, self._graph.loads, strict=True)
        ]
        program = self._program(inputs, scalars)
        return program, list(map(arguments.fitted, inputs, program.graph.loads))

    def __call__(self, *inputs: Any) -> Any:
        """Return the one output, or a tuple of them in the order of the stores."""
        outputs = self._execute(inputs, with_outputs=False)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(self, *inputs_and_outputs: Any) -> None:
        self._execute(inputs_and_outputs, with_outputs=True)


class DynKernel(TorchKernel):
    """A kernel that takes its lengths, its strides and its scalars from each call."""

    _DYNAMIC = True
    _CAPTURE = "DynKernel does not support stream capture: dynamic shape requires runtime CodeGen."

    def _is_captured(self) -> bool:
        if super()._is_captured():
            raise misuse(self._CAPTURE)
        return False

    def _sort(self, given: Sequence[Any], *, with_outputs: bool) -> tuple[list[Tensor], list[float]]:
        loads, stores = len(self._graph.loads), with_outputs * len(self._graph.stores)
        if len(given) != (expected := loads + stores + len(self._scalars)):
            raise misuse(f"{'DynKernel' if with_outputs else 'Dynamic call'} expects {expected} args, got {len(given)}")
        tensors: list[Tensor] = []
        scalars: list[float] = []
        for position, argument in enumerate(given):
            if isinstance(argument, Tensor):
                tensors.append(argument)
            elif isinstance(argument, int | torch.SymInt):
                scalars.append(int(argument))
            elif isinstance(argument, float | torch.SymFloat):
                scalars.append(float(argument))
            elif with_outputs:
                raise misuse("Unsupported dynamic input type for DynKernel.")
            else:
                raise misuse(
                    f"Unsupported dynamic input type at arg[{position}]. Expected one of: Tensor, c10::SymFloat, "
                    f"c10::SymInt, float, int. Got Python type: {type(argument).__name__}"
                )
        if len(tensors) != loads + stores:
            raise misuse(f"Dynamic call expects {loads} tensor inputs, got {len(tensors) - stores}")
        return tensors, scalars


def _no_run(name: str) -> Exception:
    return misuse(f"{name}::Run is unsupported. Use Call/__call__ to create outputs internally.")


class GraphSplitKernel(TorchKernel):
    """A kernel that may hold anything, and allocates its outputs itself."""

    def __init__(self) -> None:
        super().__init__(self.K_SPLIT, 0)

    def run(self, *inputs_and_outputs: Any) -> None:
        raise _no_run("GraphSplitKernel")


class DynGraphSplitKernel(DynKernel):
    _CAPTURE = "DynGraphSplitKernel does not support stream capture: dynamic shape requires runtime Infer."

    def __init__(self) -> None:
        super().__init__(self.K_SPLIT, self.F_DYN)

    def run(self, *inputs_and_outputs: Any) -> None:
        raise _no_run("DynGraphSplitKernel")
