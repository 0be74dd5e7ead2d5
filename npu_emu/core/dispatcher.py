"""The core dispatcher: asks the plugins for an operator's rule, and judges the calls that the native layer sends up."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from npu_emu import findings, manager
from npu_emu.core import encoding, operators
from npu_emu.core import session as sessions
from npu_emu.core.session import Session
from npu_emu.errors import NotEmulatedError, ProfileError, did_you_mean
from npu_emu.native import library
from npu_emu.rules import Call, Check, Kernel, Operator, Refusal, Rule, merge

EntryId = tuple[str, str]
"""How the native layer names an operator: its overload and the dispatch key of its CPU kernel."""


def operator_of(entry: EntryId) -> Operator:
    return operators.describe(entry[0], operators.LAYOUT_OF_HOST_KEY[entry[1]])


def placement(session: Session, op: Operator) -> Rule:
    """Where the operator runs. With no policy at all, everything does."""
    return session.ask("npu_fallback_policy", op=op) or Rule(where="pieces" if op.composite else "device")


def answers(session: Session, op: Operator) -> list[Rule]:
    """Each plugin's say on the operator, highest rank first."""
    placed = placement(session, op)
    return [placed, *(session.ask("npu_op_constraints", op=op) if placed.where == "device" else ())]


def rule_for(session: Session, op: Operator) -> Rule:
    if (rule := session.rules.get(op)) is None:
        registered = Rule(kernel=session.kernels.get(op.name) if op.layout == "dense" else None)
        rule = session.rules[op] = merge(Rule, [*answers(session, op), registered])
    return rule


def _lacks_kernel(op: Operator, rule: Rule) -> bool:
    """On the chip this fallback dies in torch's CPU dispatch. A kernel of ours may only serve as another's piece."""
    return (
        rule.where == "cpu"
        and rule.kernel is not None
        and not operators.has_host_kernel(op)
        and op.name.startswith("aten::")
    )


@library.handler("rule")
def _encoded_rule(entry: EntryId) -> tuple[Any, ...]:
    sessions.start()
    session, op = sessions.current(), operator_of(entry)
    rule = rule_for(session, op)
    must_tell = (rule.where == "cpu" and findings.listening()) or (rule.warning and rule.warning not in session.warned)
    return encoding.encode(op, rule, inspect=bool(rule.where == "nowhere" or must_tell or _lacks_kernel(op, rule)))


def _applies(check: Check, call: Call) -> bool:
    """The native layer says that some condition holds, but not which."""
    if not encoding.is_conditional(check):
        return True
    on_device = [(name, tensor) for name, tensor in call.tensors() if tensor.device.type == "npu"]
    for name, usual in (check.when_outside or {}).items():
        value = call.arguments.get(name)
        values = [value] if isinstance(value, torch.dtype | torch.memory_format) else []
        if any(each not in usual for each in values + [tensor.dtype for owner, tensor in on_device if owner == name]):
            return True
    if check.when_rank_above is not None and any(tensor.dim() > check.when_rank_above for _, tensor in on_device):
        return True
    if check.when_mixed:
        devices = {tensor.device for name, tensor in call.tensors() if not check.when_mixed.allows(name, tensor)}
        if len(devices) > 1 or any(device.type != "npu" for device in devices):
            return True
    if check.when_host_generator:
        generators = (value for value in call.arguments.values() if isinstance(value, torch.Generator))
        if any(generator.device.type != "npu" for generator in generators):
            return True
    return check.when_internal_format and any(library.call("has_internal_format", tensor) for _, tensor in on_device)


def _judge(name: str, check: Check, call: Call) -> Kernel | None:
    try:
        return check.judge(replace(call, _evidence=check)) if _applies(check, call) else None
    except (Refusal, NotEmulatedError):
        raise
    except Exception as error:
        raise manager.failure(check.plugin, f"its check {name!r} of {call.op.name}", error) from error


def _inspect(session: Session, op: Operator, values: Sequence[Any]) -> Kernel | None:
    rule = rule_for(session, op)
    call = Call(op, encoding.decode(op, values), session.warn, rule)
    if rule.where == "nowhere":
        call.refuse(rule.refusal() if rule.refusal else RuntimeError(f"Plugin {rule.plugin!r} refuses '{op.name}'."))
    kernel = None if _lacks_kernel(op, rule) else rule.kernel
    for name, check in rule.checks.items():
        kernel = (check and _judge(name, check, call)) or kernel
    if rule.warning and rule.warning not in session.warned:
        session.warn(rule.warning)
        library.call("forget_rules")  # this one no longer needs Python
    if rule.where == "cpu":
        call.note("fallback", rule.warning or f"'{op.name}' runs on the CPU.")
    return kernel


@library.handler("inspect")
def _inspect_call(entry: EntryId, values: Sequence[Any]) -> int:
    try:
        # Checks look at real tensors; the user's modes are not meant to see that.
        with torch._C.DisableTorchFunction():
            return encoding.token(_inspect(sessions.current(), operator_of(entry), values))
    except Refusal as refusal:
        error = refusal.error
    raise error


@library.handler("compute")
def _compute(entry: EntryId, kernel: int, values: Sequence[Any]) -> tuple[Any, ...]:
    with torch._C.DisableTorchFunction():
        return encoding.apply(encoding.kernel_of(kernel), operator_of(entry), values)


def check_operator_names(session: Session) -> None:
    """A profile is loaded without torch, so its operators are checked only now."""
    for key in ("native_operators", "fallback_operators", "host_operators"):
        for name in getattr(session.profile, key):
            full = name if "::" in name else f"aten::{name}"
            if full.startswith("aten::") and full not in operators.aten_names():
                hint = did_you_mean(full, operators.aten_names())
                raise ProfileError(f"{session.profile.file}: key {key!r}: no overload is named {name!r}.{hint}")


def install() -> None:
    findings.on_listening_change.append(lambda: library.call("forget_rules"))
