"""Which of an overload's aclnn kernels a call reaches."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from npu_emu.api import Call
from npu_emu_plugins.quirks import host_paths

from .tables import Route

_NUMBER = (bool, int, float, complex)


def on_device(value: object, *, with_empty: bool = False) -> list[torch.Tensor]:
    """The npu tensors in an argument. Many operators return before their kernel if those are empty."""
    items = value if isinstance(value, list | tuple) else [value]
    tensors = (item for item in items if isinstance(item, torch.Tensor) and item.device.type == "npu")
    return [tensor for tensor in tensors if with_empty or tensor.numel()]


def is_promoted(tensor: torch.Tensor, operand: object) -> bool:
    if not isinstance(operand, (torch.Tensor, *_NUMBER)):
        return False
    try:
        return torch.result_type(tensor, operand) != tensor.dtype
    except RuntimeError:  # torch promotes neither float8 nor the wide unsigned dtypes
        return False


def numbers(call: Call) -> list[object]:
    """The operands that are Python numbers or on the host. A scale such as `alpha` takes no part in promotion."""
    operands: list[object] = []
    for argument in call.op.schema.arguments:
        is_operand = "number" in str(argument.type) or "Tensor" in str(argument.type)
        if is_operand and argument.name not in ("alpha", "beta"):
            value = call[argument.name]
            values = value if isinstance(value, list) else [value]
            operands += [each for each in values if not on_device(each)]
    return operands


def _has_scalar_operand(call: Call) -> bool:
    operand = call[call.op.arguments[1]]
    return not isinstance(operand, torch.Tensor) or operand.is_cpu


def _is_fusable(call: Call) -> bool:
    """torch's test for a foreach kernel: lists of dense tensors, alike in dtype and layout, that no scalar promotes."""
    lists = [value for value in call.arguments.values() if isinstance(value, list) and on_device(value)]
    if not lists or any(len(on_device(tensors)) != len(lists[0]) for tensors in lists):
        return False
    first = lists[0][0]
    return all(
        tensor.dtype == first.dtype and tensor.is_contiguous() and tensor.shape == peer.shape
        for tensors in lists
        for tensor, peer in zip(tensors, lists[0], strict=False)
    ) and not any(is_promoted(first, number) for number in numbers(call))


_CONDITIONS: dict[str, Callable[[Call], bool]] = {
    "": lambda call: True,
    "scalar": _has_scalar_operand,
    "fused": _is_fusable,
    "no_dtype": lambda call: call["dtype"] is None,
    "filled": lambda call: all(tensor.numel() for name, tensor in call.tensors() if name != "indices"),
    "same_size": lambda call: list(call["grad_output"].shape) == list(call["input_size"]),
}


def first_fitting(routes: Sequence[Route], call: Call) -> Route | None:
    return next((route for route in routes if _CONDITIONS[route.when](call)), None)


def route_taken(routes: Sequence[Route], call: Call) -> Route | None:
    """The route of a call, or nothing if op-plugin sends it to no kernel that the tables know."""
    if getattr(call.arguments.get("device"), "type", "npu") != "npu":  # as in `ones_like(x, device="cpu")`
        return None
    if host_paths.is_taken(call):  # as in `x.std(correction=0.5)`
        return None
    route = first_fitting(routes, call)
    tensors = (each for name in route.parameters for each in on_device(call[name], with_empty=True)) if route else ()
    return None if route and any(tensor.dtype in route.bypass for tensor in tensors) else route
