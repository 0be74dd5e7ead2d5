"""Autograd for declared operators. By default, backward runs the kernel again on the host and differentiates it.

So only the arguments are kept for backward, and the kernel's intermediates never count as device memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from itertools import compress, repeat
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import Variable
from torch.autograd.forward_ad import _set_fwd_grad_enabled

from npu_emu import findings
from npu_emu.declaration import Declaration
from npu_emu.errors import PluginError, did_you_mean
from npu_emu.ops.arithmetic.precision import copied, rounded, widened
from npu_emu.ops.declared import missing_derivatives, registry
from npu_emu.ops.declared.companions import Companion
from npu_emu.ops.declared.signature import Signature
from npu_emu.soc import tables


def _members(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else (value,)


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    """Those among arguments or results, some of which may be lists."""
    return [each for value in values for each in _members(value) if isinstance(each, Tensor)]


def _replaced(values: Iterable[Any], kind: type, others: Iterator[Any]) -> list[Any]:
    """Arguments or results, with the next of `others` in the place of each object of this kind."""
    return [
        next(others, None)
        if isinstance(value, kind)
        else _replaced(value, kind, others)
        if isinstance(value, (list, tuple))
        else value
        for value in values
    ]


@contextmanager
def above_autograd() -> Iterator[None]:
    """A kernel is reached with autograd's keys turned off."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        torch.set_grad_enabled(True),
    ):
        yield


@contextmanager
def below_autograd() -> Iterator[None]:
    """An autograd function turns both modes off, but the outer levels of `torch.func` must still see its calls."""
    with torch.enable_grad(), _set_fwd_grad_enabled(True), torch._C._AutoDispatchBelowAutograd():
        yield


class ByOperator:
    """The derivative that torch_npu computes with another operator, whose results are those of `gradients`.

    It gets the gradient of the first result and the arguments of the same names. `saved` and `incoming` name the
    arguments that take the result at a position, and that result's gradient. Nothing else is kept for backward.
    """

    def __init__(
        self, overload: str, *gradients: str, saved: Mapping[str, int] = {}, incoming: Mapping[str, int] = {}
    ) -> None:
        self._overload, self._gradients, self._saved, self._incoming = overload, gradients, saved, incoming

    def __call__(self, incoming: Sequence[Any], named: Mapping[str, Any], results: Sequence[Any]) -> Mapping[str, Any]:
        signature = Signature.of(self._overload)
        known = {**named, signature.tensors[0]: incoming[0]}
        for places, values in (self._saved, results), (self._incoming, incoming):
            for name, at in places.items():
                known[name] = values[at]
        return dict(zip(self._gradients, signature.listed(signature.dispatch(known)), strict=True))

    def kept(self, named: Mapping[str, Any], names: Sequence[str], results: Sequence[Any]) -> list[Tensor | None]:
        """The tensors among the arguments of these names and the results, with None for each that it does not need."""
        needed = Signature.of(self._overload).defaults
        arguments = [named[name] if name in needed else None for name in names if named[name] is not None]
        return arguments + [each if at in self._saved.values() else None for at, each in enumerate(results)]


def pulled_back(forward: Callable[..., Tensor], incoming: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The gradient of each input of `forward`, for operators that are the backward of another."""
    with torch.inference_mode(False), above_autograd():
        leaves = [widened(each.detach()).clone().requires_grad_() for each in inputs]
        result = forward(*leaves)
        found = torch.autograd.grad(result, leaves, incoming.reshape(result.shape).to(result.dtype))
    return tuple(rounded(each, like).clone() for each, like in zip(found, inputs, strict=True))


@cache
def _upstream(overload: str, column: str) -> list[str]:
    row = tables.index(tables.SOCS / "tables" / "derivatives.tsv", "op").get((overload.removeprefix("npu::"),))
    return row.listed(column) if row else []


def _tensor_results(signature: Signature) -> list[int]:
    return [position for position, each in enumerate(signature.schema.returns) if "Tensor" in str(each.type)]


def filled_in(declaration: Declaration, signature: Signature) -> Declaration:
    """With the default `gradients` and `differentiable`: torch_npu's in its namespace, and else every tensor."""
    overload, gradients, results = declaration.overload, declaration.gradients, _tensor_results(signature)
    if gradients is None and overload.startswith("npu::"):
        gradients = tuple(_upstream(overload, "gradients"))
    elif gradients is None:
        gradients = () if signature.written or not results else tuple(signature.tensors)
    carriers = declaration.differentiable or tuple(map(int, _upstream(overload, "differentiable"))) or tuple(results)
    for name in set(gradients).difference(signature.tensors):
        hint = did_you_mean(name, signature.tensors)
        raise PluginError(f"The declaration of {overload} names {name!r}, which is none of its tensors.{hint}")
    for position in set(carriers).difference(results):
        raise PluginError(f"The declaration of {overload} names the result {position!r}, which is no tensor.")
    if gradients and signature.written:
        raise PluginError(f"{overload} writes to its arguments, so its declaration can have no gradients.")
    return replace(declaration, gradients=gradients, differentiable=carriers)


def _shapes(signature: Signature, named: Mapping[str, Any], wanted: Sequence[bool], *_: Any) -> Any:
    sources = zip((named[name] for name in signature.tensors), wanted, strict=True)
    return signature.packed([each.new_empty(each.shape) if want else None for each, want in sources])


def _on_host(signature: Signature, named: dict[str, Any], wanted: Sequence[bool], *incoming: Tensor | None) -> Any:
    with above_autograd():
        leaves = {name: named[name].detach().requires_grad_() for name in compress(signature.tensors, wanted)}
        results = signature.listed(signature.call(registry.active(signature.overload).kernel, named | leaves))
        live = [(y, dy) for y, dy in zip(results, incoming, strict=True) if dy is not None and y.requires_grad]
        if not live:
            raise ValueError("torch cannot differentiate its kernel")
        ys, dys = zip(*live, strict=True)
        # As `torch.autograd.grad`, whose checks in Python cost more than a small kernel.
        gradients = Variable._execution_engine.run_backward(ys, dys, False, False, (*leaves.values(),), True, False)
    pairs = zip(leaves.items(), gradients, strict=True)
    found = {name: torch.zeros_like(leaf) if gradient is None else gradient for (name, leaf), gradient in pairs}
    taken = {each.untyped_storage().data_ptr() for each in dys}
    for name, gradient in found.items():  # one that passes straight through would alias an argument
        if (place := gradient.untyped_storage().data_ptr()) in taken or gradient._base is not None:
            found[name] = copied(gradient)
        taken.add(place)
    return signature.packed([found[name].contiguous() if name in found else None for name in signature.tensors])


@cache
def backward_form(signature: Signature) -> Companion:
    """Takes a gradient for each result and gives one for each tensor. It has no list, which `vmap` cannot loop over."""
    leading = "bool[] wanted_gradients", *(f"Tensor? gradient_{each}" for each in range(len(signature.returned)))
    returns = f"({', '.join(['Tensor'] * len(signature.tensors))})"
    return Companion(signature, "backward", leading, returns, partial(_on_host, signature), partial(_shapes, signature))


class Derivative:
    """The autograd kernel of a declared overload."""

    def __init__(self, signature: Signature) -> None:
        self._signature, self._none = signature, missing_derivatives.NoDerivative(signature)

    def __call__(self, keys: torch.DispatchKeySet, /, *arguments: Any, **keywords: Any) -> Any:
        signature = self._signature
        declared = registry.active(signature.overload)
        if not declared.gradients:
            return self._none(keys, *arguments, **keywords)
        named = signature.bind(arguments, keywords)
        self._check_sources(named, declared.gradients)
        # An autograd function returns only a flat tuple of tensors, so the results' structure leaves by this list.
        results: list[Any] = []
        with enable_single_level_autograd_function() if torch._C._are_functorch_transforms_active() else nullcontext():
            outputs = NpuOperator.apply(declared, named, results, *[named[name] for name in declared.gradients])  # type: ignore[attr-defined]
        return signature.packed(_replaced(results, _Slot, iter(outputs)))

    def _check_sources(self, named: Mapping[str, Any], gradients: Sequence[str]) -> None:
        overload = self._signature.overload
        for name in self._signature.tensors:
            if named[name] is None or not any(each.requires_grad for each in _tensors([named[name]])):
                continue
            if name in gradients and not isinstance(named[name], Tensor):
                raise findings.gap(overload, f"A derivative by the list '{name}' of {overload} is not emulated.")
            if name not in gradients and name not in _upstream(overload, "constants"):
                error = RuntimeError(
                    f"The function '{self._signature.schema.name.partition('::')[2]}' is not differentiable with "
                    f"respect to argument '{name}'. This input cannot have requires_grad True."
                )
                advice = f"Pass `{name}.detach()`, or call it under `torch.no_grad()`."
                findings.refuse(
                    overload, error, missing_derivatives.source(overload), advice, condition=f"{name}_requires_grad"
                )


def _gradients(declared: Declaration, named: Mapping[str, Any], incoming: Any, results: Any, wanted: list[str]) -> Any:
    """By argument. `incoming` has a gradient, or a list of them, for each of the results."""
    signature = Signature.of(declared.overload)
    if declared.backward:
        return declared.backward(incoming, named, results)
    carriers = declared.differentiable or ()
    carried = [each if at in carriers else None for at, each in enumerate(incoming)]
    if any(isinstance(each, list) for each in carried):
        raise findings.gap(signature.overload, f"A derivative of the list from {signature.overload} is not emulated.")
    found = backward_form(signature)(named, [name in wanted for name in signature.tensors], *carried)
    return dict(zip(signature.tensors, found if isinstance(found, tuple) else [found], strict=True))


class _Slot:
    """Stands where a tensor was, since tensors must be kept through `save_for_backward`."""


_SLOTS = repeat(_Slot())


class NpuOperator(torch.autograd.function._SingleLevelFunction):
    """It runs inside the dispatcher, where `torch.func` has already chosen the level."""

    @staticmethod
    def forward(ctx: Any, declared: Declaration, named: dict[str, Any], slots: list[Any], *sources: Any) -> Any:
        signature = Signature.of(declared.overload)
        with below_autograd() if torch._C._are_functorch_transforms_active() else torch._C._AutoDispatchBelowAutograd():
            results = signature.listed(signature.dispatch(named))
        given, outputs = [named[name] for name in signature.tensors], _tensors(results)
        slots += _replaced(results, Tensor, _SLOTS)
        chosen = _tensors([results[at] for at in declared.differentiable or ()])
        carriers = {id(each) for each in chosen if each.is_floating_point() or each.is_complex()}
        ctx.mark_non_differentiable(*[each for each in outputs if id(each) not in carriers])
        if isinstance(declared.backward, ByOperator):
            ctx.save_for_backward(*declared.backward.kept(named, signature.tensors, results))
        else:
            ctx.save_for_backward(*_tensors(given), *(outputs if declared.backward else ()))
        ctx.set_materialize_grads(declared.backward is not None and not isinstance(declared.backward, ByOperator))
        ctx.named = named | dict(zip(signature.tensors, _replaced(given, Tensor, _SLOTS), strict=True))
        ctx.declared, ctx.results = declared, slots
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        declared, tensors = ctx.declared, ctx.saved_tensors
        if all(each is None for each in incoming):
            return (None,) * len(ctx.needs_input_grad)
        names, saved = Signature.of(declared.overload).tensors, iter(tensors)
        named = ctx.named | dict(zip(names, _replaced([ctx.named[name] for name in names], _Slot, saved), strict=True))
        results, listed = (_replaced(ctx.results, _Slot, each) for each in (saved, iter(incoming)))
        wanted = list(compress(declared.gradients, ctx.needs_input_grad[3:]))
        with torch.set_grad_enabled(False):
            found = _gradients(declared, named, listed, results, wanted)
        gradients = [found.get(name) if name in wanted else None for name in declared.gradients]
        if torch.is_grad_enabled():
            final = partial(missing_derivatives.final, sources=_tensors([*tensors, *incoming]), op=declared.overload)
            gradients = [None if each is None else final(each) for each in gradients]
        return None, None, None, *gradients
