"""What the chip refuses in the fused `npu_*` operators. Each module here that uses `constraints` is found by itself."""

from __future__ import annotations

import pkgutil
from functools import cache, partial
from importlib import import_module

from npu_emu.api import Call, Check, Operator, Profile, Rule, hookimpl

from . import _facts
from ._contract import CONSTRAINTS, Constraints, Contract


@cache
def _constraints() -> dict[str, Constraints]:
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return CONSTRAINTS


def _judge(constraints: Constraints, profile: Profile, call: Call) -> None:
    contract = Contract(call, profile, constraints.kernel)
    contract.tensors_given(constraints.optional)
    try:
        constraints.judge(contract)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        if contract.breach is None:
            raise
        # Later conditions rely on the breached one, so the call makes no sense on any chip.
        call.refuse(contract.breach)
    contract.listed_dtypes()


def _availability(op: Operator, profile: Profile, constraints: Constraints) -> Check | None:
    if _facts.is_documented(profile, op):
        return None
    fact = profile.fused_fact(op.name, "available")
    if fact and fact.value.startswith("no:"):
        text = fact.value.removeprefix("no:").strip()
        return Check(
            lambda call: call.refuse(RuntimeError(text)),
            "refused on this chip",
            source=fact.source,
            confidence="source",
            advice="Use ordinary torch operators on this chip.",
        )
    message = f"{constraints.kernel} is not documented for {profile.name}, so the chip may lack it. It ran here."
    return Check(
        lambda call: call.note("unverified", message),
        "not documented for this chip; runs, unverified",
        only_notes=True,
        once=True,
        source=fact.source if fact else constraints.source,
        confidence="unknown",
    )


@hookimpl
def npu_op_constraints(op: Operator, profile: Profile) -> Rule | None:
    if not op.name.startswith("npu::") or (constraints := _constraints().get(op.name)) is None:
        return None
    contract = Check(
        partial(_judge, constraints, profile),
        (constraints.judge.__doc__ or "its documented contract").strip().splitlines()[0],
        source=constraints.source,
        confidence="source",
        advice=constraints.advice,
    )
    available = _availability(op, profile, constraints)
    return Rule(checks={"available": available, "contract": contract} if available else {"contract": contract})
