"""The checks of an operator that the kernel table joins to aclnn kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch

from npu_emu.api import Call, Check, ErrorCode, Operator, Profile, Settings, chip_error
from npu_emu_plugins import formats
from npu_emu_plugins._dtypes import cpp_type, dtypes_except, scalar_type
from npu_emu_plugins._errors import ops_error

from . import verdicts
from .routes import first_fitting, is_promoted, numbers, on_device, route_taken
from .tables import Route

_CAVEATS = {
    "undocumented": "{kernel} is not documented for {chip}. It ran here, but the chip may lack it.",
    "absent": "By its source, {chip} lacks {kernel}. It ran here, since a legacy kernel may stand in.",
    "reported": "{kernel} has been reported to fail on a device of the family of {chip}. It ran here.",
}
_WEIGHTS: dict[str, Literal["quiet", "reported"]] = {"undocumented": "quiet", "reported": "reported"}
_REPORT = "candle-org/candle pull request 115"


def _outranks(peer: torch.Tensor, tensor: torch.Tensor) -> bool:
    """Between two tensors CANN promotes by dtype alone, where torch passes over one without axes."""
    try:
        return torch.promote_types(tensor.dtype, peer.dtype) != tensor.dtype
    except RuntimeError:  # torch promotes neither float8 nor the wide unsigned dtypes
        return False


def _computes_in_another_dtype(route: Route, call: Call, tensor: torch.Tensor) -> bool:
    peers = [call[name] for name, support in route.supports.items() if support.promotes]
    return (
        call.arguments.get("dtype") not in (None, tensor.dtype)
        or any(is_promoted(tensor, operand) for operand in (*peers, *numbers(call)))
        or any(_outranks(peer, tensor) for peer in on_device(peers))
    )


def _caveat(route: Route) -> str:
    return next((support.caveat for support in route.supports.values()), "")


@dataclass(frozen=True)
class _Judge:
    """Of one overload's calls on one chip."""

    profile: Profile
    routes: Sequence[Route]
    doubt: Callable[[Call], str]
    """Why a call may not reach its aclnn kernel, if it may not."""

    def dtype(self, argument: str, call: Call) -> None:
        route = route_taken(self.routes, call)
        if not route or not (support := route.supports.get(argument)):
            return
        positions = {call[argument]: 0} if isinstance(call[argument], torch.dtype) else {}
        for position, tensor in enumerate(on_device(call[argument], with_empty=argument in route.empty)):
            if not (support.promotes and _computes_in_another_dtype(route, call, tensor)):
                positions.setdefault(tensor.dtype, position)  # one finding is enough for a list of like tensors
        doubt = self.doubt(call)
        for dtype, position in positions.items():
            verdicts.judge_dtype(call, self.profile, support, dtype, position, doubt)

    def rank(self, call: Call) -> None:
        if route := route_taken(self.routes, call):
            doubt = self.doubt(call)
            for argument, support in route.supports.items():
                if tensors := on_device(call[argument], with_empty=argument in route.empty):
                    highest = max(tensors, key=torch.Tensor.dim)
                    verdicts.judge_rank(call, self.profile, support, route.parameters[argument], highest, doubt)

    def before_kernel(self, argument: str, call: Call) -> None:
        route = first_fitting(self.routes, call)
        for dtype in dict.fromkeys(tensor.dtype for tensor in on_device(call[argument])):
            if route and dtype in route.refuses:
                text = route.error.format(cpp_type=cpp_type(dtype), scalar_type=scalar_type(dtype))
                evidence = self.profile.grounds("kernel_table")
                call.breach(
                    ops_error(text, ErrorCode.TYPE),
                    evidence=evidence.weakened() if self.doubt(call) else evidence,
                )

    def availability(self, kernel: str, caveat: str, is_firm: bool, call: Call) -> None:
        if not (route := route_taken(self.routes, call)) or route.kernel != kernel:
            return
        if is_firm and not self.doubt(call):
            text = f"{self.profile.name} has no such kernel."
            call.breach(chip_error("arguments", kernel, text, quoted=False))
        else:
            call.note("unverified", _CAVEATS[caveat].format(kernel=kernel, chip=self.profile.name))


def _usual(routes: Sequence[Route], argument: str) -> list[torch.dtype]:
    """The dtypes that every route takes."""
    lists = [
        [dtype for dtype in route.supports[argument].dtypes if dtype not in route.refuses]
        for route in routes
        if argument in route.supports
    ]
    return [dtype for dtype in lists[0] if all(dtype in other for other in lists)]


def _op_plugin_check(judge: _Judge, refusing: Sequence[Route]) -> Check:
    argument, evidence = next(iter(refusing[0].parameters)), judge.profile.grounds("kernel_table")
    refused = dict.fromkeys(dtype for route in refusing for dtype in route.refuses)
    return Check(
        partial(judge.before_kernel, argument),
        f"op-plugin refuses a `{argument}` of {verdicts.names(refused)}",
        when_outside={argument: dtypes_except(*refused)},
        stage="wrapper",
        repeatable=True,
        advice="Convert to float32 for this step, or run it on the CPU.",
        **evidence.keywords,
    )


def _availability_check(judge: _Judge, doubted: Route, *, takes_aclnn: bool) -> Check:
    caveat = _caveat(doubted)
    is_firm = caveat == "absent" and takes_aclnn
    return Check(
        partial(judge.availability, doubted.kernel, caveat, is_firm),
        f"{doubted.kernel} {'is' if is_firm else 'may be'} missing from this chip ({caveat})",
        only_notes=not is_firm,
        repeatable=True,
        once=not is_firm and caveat != "reported",
        weight=_WEIGHTS.get(caveat, "usual"),
        stage="dispatch",
        source=_REPORT if caveat == "reported" else verdicts.sources(doubted.supports.values()),
        confidence="source" if is_firm else "unknown",
        advice="Run this step on the CPU." if is_firm else "Try this operator on the device before relying on it.",
    )


def checks(op: Operator, profile: Profile, settings: Settings, routes: Sequence[Route]) -> dict[str, Check]:
    judge, found = _Judge(profile, routes, partial(formats.legacy_doubt, profile, settings)), {}
    if refusing := [route for route in routes if route.refuses]:
        found["op_plugin_dtype"] = _op_plugin_check(judge, refusing)
    for argument in dict.fromkeys(argument for route in routes for argument in route.supports):
        found[f"dtype:{argument}"] = verdicts.dtype_check(
            partial(judge.dtype, argument),
            argument,
            [route.supports[argument] for route in routes if argument in route.supports],
            _usual(routes, argument),
        )
    of_tensors = [support for route in routes for name, support in route.supports.items() if name != "dtype"]
    if of_tensors:
        found["rank"] = verdicts.rank_check(judge.rank, profile, of_tensors)
    # Each kernel has a check of its own, so that one's finding does not spend another's.
    doubted = list({route.kernel: route for route in routes if _caveat(route)}.values())
    for route in doubted:
        name = "availability" if route is doubted[-1] else f"availability:{route.when}"
        # CANN chooses the default of `jit_compile`, so a legacy kernel may stand in until the program has set it.
        takes_aclnn = settings.options.get("jitCompile") == "disable" or not formats.has_legacy_kernel(op, profile)
        check = _availability_check(judge, route, takes_aclnn=takes_aclnn)
        found[name if check.only_notes else name.replace("availability", "absent")] = check  # a doubt is spent by name
    return found
