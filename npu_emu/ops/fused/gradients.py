"""Autograd for the fused operators. By default, backward runs the kernel again on the host and differentiates it.

So only the arguments are kept for backward, and the kernel's intermediates never count as device memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from npu_emu.core import operators
from npu_emu.core import session as sessions
from npu_emu.ops.fused import companions
from npu_emu.ops.fused.precision import copied
from npu_emu.ops.fused.registry import Fused
from npu_emu.ops.signature import Signature


def _tensors(value: Any) -> list[Tensor]:
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, Tensor)]


@contextmanager
def above_autograd() -> Iterator[None]:
    """A kernel is reached with autograd's keys turned off."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


class Derivative:
    """The autograd kernel of one overload."""

    def __init__(self, overload: str, declared: Fused) -> None:
        self.overload, self.declared, self.signature = overload, declared, Signature.of(overload)
        if unknown := set(declared.gradients) - self.signature.defaults.keys():
            raise ValueError(f"{overload} has no argument {unknown.pop()!r}")
        self._several = len(operators.describe(overload).schema.returns) > 1
        leading = "Tensor?[] result_gradients", "bool[] wanted_gradients"
        self._backward = companions.define(overload, "backward", leading, self._differentiate, self._shapes)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        named = self.signature.bind(arguments, keywords)
        sources = self.sources(named)
        if not (torch.is_grad_enabled() and any(each.requires_grad for each in sources)):
            return self.run(named)
        # An autograd function returns only a flat tuple of tensors, so the results' structure leaves by this list.
        results: list[Any] = []
        outputs = iter(NpuOperator.apply(self, named, results, *sources))
        return tree_map_only(Tensor, lambda _: next(outputs), results.pop())

    def run(self, named: Mapping[str, Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.signature.call(operators.overload(self.overload), named)

    def sources(self, named: Mapping[str, Any]) -> list[Tensor]:
        """The tensors that can get a gradient."""
        return [tensor for name in self.declared.gradients for tensor in _tensors(named.get(name))]

    def listed(self, results: Any) -> Sequence[Any]:
        return results if self._several else (results,)

    def carriers(self, results: Any) -> list[Tensor]:
        """The results that carry a gradient."""
        return [each for position in self.declared.differentiable for each in _tensors(self.listed(results)[position])]

    def gradients(self, named: Mapping[str, Any], incoming: Any, results: Any, wanted: list[bool]) -> list[Any]:
        """One gradient for each source. `incoming` has the results' gradients in the results' own structure."""
        if self.declared.backward:
            found = self.declared.backward(self.listed(incoming), named, self.listed(results))
            by_name: list[list[Any]] = [
                _tensors(found.get(name)) or [None for _ in _tensors(named[name])] for name in self.declared.gradients
            ]
            return [each for gradients in by_name for each in gradients]
        computed = iter(self._backward(named, self.carriers(incoming), wanted))
        return [next(computed) if want else None for want in wanted]

    def _shapes(self, named: Mapping[str, Any], incoming: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
        return [each.new_empty(each.shape) for each, want in zip(self.sources(named), wanted, strict=True) if want]

    def _differentiate(self, named: dict[str, Any], incoming: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
        with above_autograd():
            named |= {name: tree_map_only(Tensor, Tensor.detach, named[name]) for name in self.declared.gradients}
            leaves = [each.requires_grad_() for each, want in zip(self.sources(named), wanted, strict=True) if want]
            outputs = self.carriers(self.signature.call(sessions.current().kernels[self.overload], named))
            live = [pair for pair in zip(outputs, incoming, strict=True) if pair[0].requires_grad]
            found = torch.autograd.grad([y for y, _ in live], leaves, [dy for _, dy in live], materialize_grads=True)
        # A gradient that passes straight through would alias an argument.
        return [copied(each.detach()) for each in found]


class _Slot:
    """Stands where a tensor was, since tensors must be kept through `save_for_backward`."""


def _hollow(tree: Any) -> tuple[list[Tensor], Any]:
    """The tensors of a structure, and a function that puts others in their places."""
    leaves, shape = tree_flatten(tree)
    rest = [_Slot if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return _tensors(leaves), partial(_fill, rest, shape)


def _fill(leaves: list[Any], shape: Any, tensors: Iterator[Tensor | None]) -> Any:
    return tree_unflatten([next(tensors, None) if leaf is _Slot else leaf for leaf in leaves], shape)


class NpuOperator(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, derivative: Derivative, named: Mapping[str, Any], sink: list[Any], *sources: Tensor) -> Any:
        results = derivative.run(named)
        sink.append(results)
        arguments, ctx.arguments = _hollow(named)
        outputs, ctx.results = _hollow(results)
        carriers = {id(each) for each in derivative.carriers(results) if each.is_floating_point()}
        ctx.mark_non_differentiable(*(each for each in outputs if id(each) not in carriers))
        ctx.save_for_backward(*arguments, *(outputs if derivative.declared.backward else ()))
        ctx.derivative = derivative
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        saved = iter(ctx.saved_tensors)
        named, results = ctx.arguments(saved), ctx.results(saved)
        wanted = list(ctx.needs_input_grad[3:])
        return None, None, None, *ctx.derivative.gradients(named, ctx.results(iter(incoming)), results, wanted)
