"""`@dvm.kernel`, which builds a kernel of the class that its `ktype` names."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from npu_emu.compiler.kernels.classes import DynGraphSplitKernel, DynKernel, GraphSplitKernel, TorchKernel
from npu_emu.compiler.options import dvm_switch
from npu_emu.dvm.builder import Builder

KERNEL_FACTORY: dict[tuple[str, bool], Callable[[], TorchKernel]] = {
    ("split", False): GraphSplitKernel,
    ("split", True): DynGraphSplitKernel,
    **{
        (name, dynamic): partial(
            DynKernel if dynamic else TorchKernel, ktype, flags | (Builder.F_DYN if dynamic else 0)
        )
        for name, ktype, flags in (
            ("vector", Builder.K_VEC, 0),
            ("spec", Builder.K_VEC, Builder.F_SPEC),
            ("mix", Builder.K_MIX, 0),
        )
        for dynamic in (False, True)
    },
}


def _synchronize(kobj: TorchKernel, given: Sequence[Any]) -> None:
    """What `dvm.config.debug_mode` adds to a call."""
    try:
        torch.accelerator.synchronize()
    except Exception as error:
        kinds = [
            f"Tensor(shape={tuple(each.shape)}, dtype={each.dtype}, device={each.device})"
            if isinstance(each, Tensor)
            else type(each).__name__
            for each in given
        ]
        shapes = ",".join(str(each.shape) for each in given if isinstance(each, Tensor))
        facts = {"kernel_name": kobj.name, "dump_id": shapes, "args": kinds, "dump": kobj.dump(), "das": kobj.das()}
        lines = [f"{name}={fact}" for name, fact in facts.items()]
        print("DVM debug sync failed.", *lines, f"error={type(error).__name__}: {error}", sep="\n", file=sys.stderr)
        raise


def entry_point(kobj: TorchKernel, method: Callable[..., Any]) -> Callable[..., Any]:
    """A method of a kernel as a plain function. Like upstream's, it ignores keywords and heeds `debug_mode`."""

    def call(*given: Any, **ignored: Any) -> Any:
        result = method(*given)
        if dvm_switch("debug_mode"):
            _synchronize(kobj, given)
        return result

    return call


def kernel(ktype: str = "split", dyn_shape: bool = False) -> Callable[[Callable[[Any], object]], Any]:
    """Decorate a function that builds a kernel on its one argument. It runs once, now.

    The result is called with the inputs and returns the outputs. Its `run` takes the outputs too, and its `kobj` is
    the kernel. `ktype` is `vector`, `spec`, `mix` or `split`.
    """
    if callable(ktype):
        raise TypeError("dvm.kernel makes the decorator, so it needs its parentheses: @dvm.kernel()")

    def decorate(build: Callable[[Any], object]) -> Any:
        kobj = KERNEL_FACTORY[ktype, dyn_shape]()
        kobj.name = kobj.fullname = getattr(build, "__name__", "<unknown>")
        build(kobj)
        kobj.setup()

        function: Any = wraps(build)(entry_point(kobj, kobj))
        function.run, function.kobj = entry_point(kobj, kobj.run), kobj
        return function

    return decorate
