"""Registers each fused operator's kernel, derivative and fake kernel, once, when the device first starts."""

from __future__ import annotations

import pkgutil
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch

from npu_emu.native import library
from npu_emu.ops import fused
from npu_emu.ops.fused import gradients, misuse, mutation
from npu_emu.ops.fused.registry import OPERATORS, Fused
from npu_emu.ops.registry import KERNELS
from npu_emu.ops.signature import Signature


def _register(namespace: Any, overload: str, declared: Fused) -> None:
    KERNELS[overload] = misuse.explained(overload, declared.kernel)
    fake = partial(Signature.of(overload).call_with_defaults, declared.fake or declared.kernel)
    torch.library.register_fake(overload, fake)
    mutation.install(overload, fake)
    if declared.gradients:
        namespace.impl(overload.removeprefix("npu::"), "Autograd", gradients.Derivative(overload, declared))


@cache
def install() -> None:
    for module in pkgutil.walk_packages(fused.__path__, f"{fused.__name__}."):
        import_module(module.name)
    namespace = library.permanent_library("npu", "FRAGMENT")
    for overload, declared in OPERATORS.items():
        _register(namespace, overload, declared)
