"""The derivatives that torch_npu lacks: forward mode, second derivatives, and any of an operator that declares none.

The chip drops each of them, at most with a warning, so a program that asks for one computes wrong values there.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from npu_emu import findings, versions
from npu_emu.native import library
from npu_emu.ops.declared.signature import Signature

_SOURCE = "Ascend/op-plugin: op_plugin/config/derivatives.yaml"
_ADVICE = (
    "Compute this step with ordinary torch operators, or `.detach()` its arguments if they are meant as constants."
)
_BACKWARD_OPERATOR = re.compile(r"_backward|_grad(_|$)|bk$")


def _library(op: str) -> str:
    return "torch_npu" if op.startswith(("npu::", "aten::", "npu_emu::")) else op.partition("::")[0]


def source(op: str) -> str:
    """What says which derivatives the operator has."""
    return _SOURCE if _library(op) == "torch_npu" else "its declaration"


def _refuse(op: str, derivative: str, condition: str) -> NoReturn:
    message = (
        f"{_library(op)} has no {derivative} of {op.partition('::')[2]}. The chip leaves it out of the result without "
        "an error, which is not emulated."
    )
    raise findings.gap(op, message, _ADVICE, condition=condition)


@library.handler("forward_mode")
def refuse_forward_mode(op: str) -> NoReturn:
    _refuse(op, "forward-mode derivative", "forward_mode")


class _Final(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(op: str, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.op = inputs[0]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        _refuse(ctx.op, "second derivative", "second_derivative")


def final(gradient: Tensor, sources: Sequence[Tensor], op: str) -> Tensor:
    """The gradient, raising if it is differentiated again. `sources` are all the tensors that it depends on.

    torch's `once_differentiable` looks only at the incoming gradient, and so lets a Hessian come out as zeros.
    """
    return _Final.apply(op, gradient, *sources) if torch.is_grad_enabled() else gradient


class NoDerivative:
    """The autograd kernel of an overload without a derivative. As on the chip, backward warns and passes nothing."""

    def __init__(self, signature: Signature) -> None:
        self._overload, self._signature = signature.overload, signature
        self._warning_kernel = torch.library.get_kernel(signature.overload, "AutogradPrivateUse1")

    def __call__(self, keys: torch.DispatchKeySet, /, *arguments: Any, **keywords: Any) -> Any:
        if self._signature.written and torch._C._are_functorch_transforms_active():  # they would lose the hooks below
            _refuse(self._overload, "derivative", "no_derivative")
        results = self._warning_kernel.call_boxed(keys, *arguments, **keywords)
        named = self._signature.bind(arguments, keywords)
        outputs = tree_leaves([results, *(named[name] for name in self._signature.written)])
        for node in {each.grad_fn for each in outputs if isinstance(each, Tensor) and each.grad_fn}:
            node.register_prehook(self._before_backward)
        return results

    def _before_backward(self, _: Any) -> None:
        op = self._overload
        # The compiler traces a backward pass whether or not one will run.
        if not versions.is_compiling() and (torch.is_grad_enabled() or _BACKWARD_OPERATOR.search(op)):
            _refuse(op, "derivative", "no_derivative")
        message = f"{_library(op)} has no derivative of this operator, so backward leaves it out, here as on the chip."
        findings.report("numerics", op, message, source=source(op), advice=_ADVICE, condition="no_derivative")


def install() -> None:
    """`torch.ops.npu_emu.final` is for plugins."""
    namespace = library.permanent_library("npu_emu", "FRAGMENT")
    namespace.define("final(Tensor gradient, Tensor[] sources, str op) -> Tensor")
    namespace.impl("final", "CompositeImplicitAutograd", final)
