"""Keeps tracing from changing the chip's verdicts: it splits and renames operators that the chip runs whole."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

from npu_emu.compiler.steps import Step
from npu_emu.core import dispatcher, operators
from npu_emu.core.session import Session


@cache
def _overloads() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in operators.aten_names():
        found.setdefault(operators.split(name)[0].removeprefix("aten::"), []).append(name)
    return found


def _is_out(name: str) -> bool:
    return any(argument.is_out for argument in operators.describe(name).schema.arguments)


def _where(session: Session, name: str) -> Any:
    return dispatcher.rule_for(session, operators.describe(name)).where


def runs_on_chip(session: Session, target: Any) -> bool:
    """Whether an operator stays on the chip. torch carries a structured one out by its `out` overload."""
    if not isinstance(target, OpOverload):
        return False
    name = target.name()
    where = _where(session, name)
    if where == "pieces" and operators.has_kernel(name, operators.STRUCTURED):
        family = _overloads().get(target.overloadpacket.__name__, ())
        arguments = operators.describe(name).arguments
        twins = [
            each
            for each in family
            if _is_out(each) and operators.describe(each).arguments[: len(arguments)] == arguments
        ]
        return not twins or any(_where(session, twin) in ("device", "pieces") for twin in twins)
    return where in ("device", "pieces")


def is_hidden_piece(session: Session, step: Step) -> bool:
    """Whether the chip would never see this call, because it is part of one that the chip treats as a whole."""
    called = step.origin.called.partition(".")[0]
    if not isinstance(step.target, OpOverload) or step.target.overloadpacket.__name__ == called:
        return False
    forms = [name for name in _overloads().get(called, ()) if not _is_out(name)]
    forms = [name for name in forms if "Dimname" not in name and torch.Tag.generated not in operators.tags(name)]
    places = {_where(session, name) for name in forms}
    if not forms or "pieces" in places:
        return False
    if all(operators.is_differentiated_in_pieces(operators.describe(name)) for name in forms):
        return True  # its rule was applied while it was traced
    return places == {"device"} and not step.origin.backward and not runs_on_chip(session, step.target)
