"""Fake kernels, which give the results' shapes and dtypes without their values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_emu import versions
from npu_emu.core import operators
from npu_emu.ops.declared.signature import Signature
from npu_emu.rules import Kernel


def like_inputs(*positions: int) -> Kernel:
    """For an operator whose results are new tensors, shaped like the arguments at `positions`."""

    def fake(*arguments: Any, **_: Any) -> Tensor | tuple[Tensor, ...]:
        results = tuple(arguments[position].new_empty(arguments[position].shape) for position in positions)
        return results if len(results) > 1 else results[0]

    return fake


def no_results(*arguments: Any) -> None:
    """For an operator that only writes to its arguments."""


def _like(tensor: Tensor, device: torch.device | str) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride(), device=device)


def _run(kernel: Kernel, given: tuple[Any, Any]) -> Any:
    """On fake CPU tensors, since a kernel expects those."""
    tensors = {id(each): each for each in tree_leaves(given) if isinstance(each, Tensor)}
    device = next((each.device for each in tensors.values() if not each.is_cpu), "npu")
    lent = {key: each if each.is_meta else _like(each, "cpu") for key, each in tensors.items()}
    owners = {id(each): tensors[key] for key, each in lent.items()}

    def returned(result: Tensor) -> Tensor:
        if (owner := owners.get(id(result))) is None:
            return _like(result, device)
        return owner if owner.shape == result.shape else owner.resize_(result.shape)

    arguments, keywords = tree_map_only(Tensor, lambda each: lent[id(each)], given)
    return tree_map_only(Tensor, returned, kernel(*arguments, **keywords))


def derived(signature: Signature, kernel: Kernel, /, *arguments: Any, **keywords: Any) -> Any:
    """The kernel as its own fake. It need not run if each result is a positional argument."""
    if all(name and name not in keywords for name in signature.returned):
        named = signature.name(arguments, keywords)
        return signature.packed([named[name] for name in signature.returned if name])
    try:
        return _run(kernel, (arguments, keywords))
    except Exception as error:
        if versions.is_compiling() and not torch.compiler.is_exporting():
            # It reads values, or the call is wrong. This breaks the graph, so that it runs or is refused eagerly.
            raise DataDependentOutputException(operators.overload(signature.overload)) from error
        raise
