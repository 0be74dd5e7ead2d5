"""The checks of an operator that the kernel table joins to aclnn kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch

from npu_emu.api import Call, Check, ErrorCode, Profile
from npu_emu_plugins._dtypes import cpp_type, dtypes_except, scalar_type
from npu_emu_plugins._errors import ops_error

from . import verdicts
from .tables import Route
from .verdicts import on_device

_NUMBER = (bool, int, float, complex)
_CAVEATS = {
    "undocumented": "{kernel} is not documented for {chip}. It ran here, but the chip may lack it.",
    "reported": "{kernel} has been reported to fail on a device of the family of {chip}. It ran here.",
}
_REPORT = "candle-org/candle pull request 115"


def _is_promoted(tensor: torch.Tensor, operand: object) -> bool:
    if not isinstance(operand, (torch.Tensor, *_NUMBER)):
        return False
    try:
        return torch.result_type(tensor, operand) != tensor.dtype
    except RuntimeError:  # torch promotes neither float8 nor the wide unsigned dtypes
        return False


def _numbers(call: Call) -> list[object]:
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
    ) and not any(_is_promoted(first, number) for number in _numbers(call))


_CONDITIONS: dict[str, Callable[[Call], bool]] = {
    "": lambda call: True,
    "scalar": _has_scalar_operand,
    "fused": _is_fusable,
    "no_dtype": lambda call: call["dtype"] is None,
}


def _route_taken(routes: Sequence[Route], call: Call) -> Route | None:
    """The route of a call, or nothing if op-plugin sends it to no kernel that the tables know."""
    if getattr(call.arguments.get("device"), "type", "npu") != "npu":  # as in `ones_like(x, device="cpu")`
        return None
    route = next((route for route in routes if _CONDITIONS[route.when](call)), None)
    if route and any(tensor.dtype in route.bypass for name in route.parameters for tensor in on_device(call[name])):
        return None
    return route


def _computes_in_another_dtype(route: Route, call: Call, tensor: torch.Tensor) -> bool:
    peers = [call[name] for name, support in route.supports.items() if support.promotes]
    return call.arguments.get("dtype") not in (None, tensor.dtype) or any(
        _is_promoted(tensor, operand) for operand in (*peers, *_numbers(call))
    )


def _judge_dtype(profile: Profile, routes: Sequence[Route], argument: str, call: Call) -> None:
    route = _route_taken(routes, call)
    if not route or not (support := route.supports.get(argument)):
        return
    if isinstance(call[argument], torch.dtype):
        verdicts.judge_dtype(call, profile, support, call[argument])
    judged = set()  # one finding is enough for a list of like tensors
    for position, tensor in enumerate(on_device(call[argument])):
        if tensor.dtype not in judged and not (support.promotes and _computes_in_another_dtype(route, call, tensor)):
            judged.add(tensor.dtype)
            verdicts.judge_dtype(call, profile, support, tensor.dtype, position)


def _judge_rank(profile: Profile, routes: Sequence[Route], call: Call) -> None:
    if route := _route_taken(routes, call):
        for argument, support in route.supports.items():
            for tensor in on_device(call[argument]):
                verdicts.judge_rank(call, profile, support, route.parameters[argument], tensor)


def _judge_before_kernel(route: Route, argument: str, call: Call) -> None:
    if not _CONDITIONS[route.when](call):
        return
    for tensor in on_device(call[argument]):
        if tensor.dtype in route.refuses:
            text = route.error.format(cpp_type=cpp_type(tensor.dtype), scalar_type=scalar_type(tensor.dtype))
            call.refuse(ops_error(text, ErrorCode.TYPE))


def _caveat(route: Route) -> str:
    return next((support.caveat for support in route.supports.values()), "")


def _note_caveat(profile: Profile, routes: Sequence[Route], call: Call) -> None:
    if (route := _route_taken(routes, call)) and (caveat := _caveat(route)):
        call.note("unverified", _CAVEATS[caveat].format(kernel=route.kernel, chip=profile.name))


def _usual(routes: Sequence[Route], argument: str) -> list[torch.dtype]:
    """The dtypes that every route takes."""
    lists = [
        [dtype for dtype in route.supports[argument].dtypes if dtype not in route.refuses]
        for route in routes
        if argument in route.supports
    ]
    return [dtype for dtype in lists[0] if all(dtype in other for other in lists)]


def _op_plugin_check(profile: Profile, route: Route) -> Check:
    argument = next(iter(route.parameters))
    return Check(
        partial(_judge_before_kernel, route, argument),
        f"op-plugin refuses a `{argument}` of {verdicts.names(route.refuses)}",
        when_outside={argument: dtypes_except(*route.refuses)},
        source=profile.evidence["kernel_table"].source,
        confidence="source",
        advice="Convert to float32 for this step, or run it on the CPU.",
    )


def _availability_check(profile: Profile, routes: Sequence[Route], doubted: Route) -> Check:
    return Check(
        partial(_note_caveat, profile, routes),
        f"{doubted.kernel} may be missing from this chip ({_caveat(doubted)})",
        only_notes=True,
        once=True,
        source=_REPORT if _caveat(doubted) == "reported" else verdicts.sources(doubted.supports.values()),
        confidence="unknown",
        advice="Try this operator on the device before relying on it.",
    )


def checks(profile: Profile, routes: Sequence[Route]) -> dict[str, Check]:
    found = {}
    for route in routes:
        if route.refuses:
            found["op_plugin_dtype"] = _op_plugin_check(profile, route)
    for argument in dict.fromkeys(argument for route in routes for argument in route.supports):
        found[f"dtype:{argument}"] = verdicts.dtype_check(
            partial(_judge_dtype, profile, routes, argument),
            argument,
            [route.supports[argument] for route in routes if argument in route.supports],
            _usual(routes, argument),
        )
    of_tensors = [support for route in routes for name, support in route.supports.items() if name != "dtype"]
    if of_tensors:
        found["rank"] = verdicts.rank_check(partial(_judge_rank, profile, routes), profile, of_tensors)
    if doubted := next((route for route in routes if _caveat(route)), None):
        found["availability"] = _availability_check(profile, routes, doubted)
    return found
