"""Asks the plugins for an operator's rule, and brings the calls that the native layer sends up before the judge."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from npu_emu import entry_points, findings, manager, products
from npu_emu.core import encoding, judge, operators, repeats, schemas, triggers
from npu_emu.core import session as sessions
from npu_emu.core.session import Session
from npu_emu.errors import PluginError
from npu_emu.native import cpp, library
from npu_emu.rules import ByShape, Call, Check, Kernel, Operator, Refused, Rule, Ruling, merge
from npu_emu.soc.profile import Profile

__tracebackhide__ = True  # pytest then ends a refusal's traceback at the user's call

_HOST_RESULTS = {"aten::_pack_padded_sequence": (1,), "aten::_nested_tensor_size": (0,)}
"""Results that torch wants on the CPU, whatever the device."""

_NO_CHECKS, _CHECKS_OF_PIECES, _CHECKS_OF_CHANGES, _CHECKS_OF_CHANGED_PIECES = 0, 1, 3, 4  # `Scope` in verdict.cpp

_spent: set[tuple[Operator, str]] = set()
"""The `once` checks that have left a finding since the last listener came."""

conversions: list[Callable[[Operator, Profile], Mapping[str, Check]]] = []
"""Each gives checks that convert a call's dtypes for torch's CPU kernel. They hold whichever plugins are on."""

EntryId = tuple[str, str]
"""How the native layer names an operator: its overload and the dispatch key of its CPU kernel."""


def operator_of(entry: EntryId) -> Operator:
    return operators.describe(entry[0], operators.LAYOUT_OF_HOST_KEY[entry[1]])


def placement(session: Session, op: Operator) -> Rule:
    """Where the operator runs. With no policy at all, everything does."""
    if rule := session.ask("npu_fallback_policy", op=op):
        return rule
    return Rule(where="pieces" if op.composite and not session.profile.table_row(op.name, op.layout) else "device")


def answers(session: Session, op: Operator) -> list[Rule]:
    """Each plugin's say on the operator, highest rank first."""
    placed = placement(session, op)
    return [placed, *(session.ask("npu_op_constraints", op=schemas.tabled(op)) if placed.where == "device" else ())]


def chip_rule(session: Session, op: Operator) -> Rule:
    """The plugins' rule, without the registered kernels, so that the device need not have started."""
    return merge(Rule, answers(session, op))


def _conversions(op: Operator, profile: Profile) -> dict[str, Check]:
    makers = conversions if op.layout == "dense" and op.name.startswith("aten::") else ()
    return {name: check for make in makers for name, check in make(op, profile).items()}


def _held_to_schema(session: Session, op: Operator, rule: Rule, said: Sequence[Rule]) -> Rule:
    """A third party's kernel that cannot take the operator's arguments fails in that party's name."""
    author = session.plugin_kernels.get(op.name) or next((each.plugin for each in said if each.kernel), None)
    if rule.kernel is None or not entry_points.third_party(author):
        return rule
    if not (why := manager.kernel_misfit(rule.kernel, schemas.tabled(op))):
        return rule

    def fail(*arguments: Any, **keywords: Any) -> None:
        raise PluginError(f"Plugin {author!r} failed in {op.name}: {why}.")

    return replace(rule, kernel=fail)


def rule_for(session: Session, op: Operator) -> Rule:
    if (rule := session.rules.get(op)) is None:
        registered = Rule(
            kernel=session.kernels.get(op.name if op.layout == "dense" else f"{op.name}@{op.layout}"),
            host_results=_HOST_RESULTS.get(op.name),
        )
        # A kernel of ours is only a default, but one that a plugin registers replaces any other.
        overriding = [registered] if op.name in session.plugin_kernels else []
        rule = merge(Rule, [*overriding, *(said := answers(session, op)), registered])
        if rule.kernel is None and op.layout == "dense" and not operators.has_host_kernel(op):  # a gap says it all
            rule = replace(
                rule, checks={name: each for name, each in rule.checks.items() if each and not each.only_notes}
            )
        elif rule.kernel is None and rule.where == "device":
            rule = replace(rule, checks={**_conversions(op, session.profile), **rule.checks})
        session.rules[op] = rule = _held_to_schema(session, op, rule, said)
    return rule


def _lacks_kernel(op: Operator, rule: Rule) -> bool:
    """On the chip this fallback dies in torch's CPU dispatch. A kernel of ours may only serve as another's piece."""
    return (
        rule.where == "cpu"
        and rule.kernel is not None
        and not operators.has_host_kernel(op)
        and op.name.startswith("aten::")
    )


def due_checks(op: Operator, rule: Rule) -> dict[str, Check]:
    """The checks that could have something to say, now."""
    return {
        name: check
        for name, check in rule.checks.items()
        if check and (findings.listening() or not check.only_notes) and (op, name) not in _spent
    }


@library.handler("rule")
def _encoded_rule(entry: EntryId) -> tuple[int, ...]:
    session, op = sessions.ready(), operator_of(entry)
    rule = rule_for(session, op)
    checks = due_checks(op, rule)
    must_tell = (rule.where == "cpu" and findings.listening()) or (rule.warning and rule.warning not in session.warned)
    always = bool(rule.where == "nowhere" or must_tell or _lacks_kernel(op, rule))
    return (
        *encoding.encode(op, replace(rule, checks=checks)),
        triggers.define(op, checks.values(), always=always),
        triggers.define(op, [check for check in checks.values() if check.in_pieces]),
    )


def _spend(op: Operator, rule: Rule, name: str) -> None:
    if (check := rule.checks.get(name)) and check.once:
        _spent.add((op, name))
        cpp.forget_rule(op.name)


def _inspect(op: Operator, arguments: Mapping[str, Any], *, as_piece: bool = False) -> tuple[Ruling, judge.Outcome]:
    session = sessions.ready()
    rule = rule_for(session, op)
    kernel = None if _lacks_kernel(op, rule) and not as_piece else rule.kernel
    call = Call(
        schemas.tabled(op), schemas.translated(op, arguments), session.warn, rule, _ruling=Ruling(kernel=kernel)
    )
    checks = {name: check for name, check in due_checks(op, rule).items() if check.in_pieces or not as_piece}
    if rule.where == "nowhere" and not as_piece:
        unworded = RuntimeError(f"Plugin {rule.plugin!r} refuses '{op.name}'.")
        with suppress(Refused):
            call.refuse(rule.refusal() if rule.refusal else unworded)
    if rule.where == "cpu" and not as_piece:
        call.note("fallback", rule.warning or f"'{op.name}' runs on the CPU.")
    ruling = judge.examine(call, triggers.fired(op, checks, arguments))
    judge.look_earlier(call, checks)
    outcome = judge.pronounce(call, partial(_spend, op, rule))
    if rule.warning and rule.warning not in session.warned and not as_piece:
        session.warn(rule.warning)
        cpp.forget_rule(op.name)  # it no longer needs Python
    return ruling, outcome


_last = threading.local()
"""`refused`: the error of the call that this thread is about to compute anyway."""


@cache
def _despite_refusal(op: Operator, kernel: Kernel | None) -> Kernel:
    def compute(*arguments: Any, **keywords: Any) -> Any:
        # A graph replays this kernel long after the refusal.
        with findings.despite(vars(_last).pop("refused", None)):
            return (kernel or operators.overload(op.name))(*arguments, **keywords)

    return compute


def require_on_chip(name: str) -> None:
    """For an operator that never passes through the native layer: raise if the chip lacks it."""
    op = operators.describe(name)
    if rule_for(sessions.ready(), op).where == "nowhere":
        _inspect(op, {})


def inspect(name: str, arguments: Mapping[str, Any]) -> Exception | None:
    """Put a call that does not pass through the native layer to the operator's rule. Arguments are by name.

    A run that keeps going gets the chip's error back, for `with findings.despite(error):` around the computation.
    """
    return _inspect(operators.describe(name), arguments)[1].refused


def preview(session: Session, op: Operator, arguments: Mapping[str, Any]) -> Ruling:
    """What the checks would make of a call, without a finding, a warning or an error. Its tensors may be fake."""
    rule = chip_rule(session, op)
    checks = {name: check for name, check in rule.checks.items() if check}
    call = Call(schemas.tabled(op), schemas.translated(op, arguments), lambda text: None, rule)
    return judge.examine(call, triggers.fired(op, checks, arguments))


def conversion(session: Session, op: Operator, arguments: Mapping[str, Any]) -> Kernel | None:
    """The kernel that converts a call's dtypes, if it needs one. Nothing is reported, and tensors may be fake."""
    if not (checks := _conversions(op, session.profile)) or placement(session, op).where != "device":
        return None
    return judge.examine(Call(op, arguments, lambda text: None, Rule()), triggers.fired(op, checks, arguments)).kernel


@library.handler("inspect")
def _inspect_call(entry: EntryId, values: Sequence[Any], scope: int) -> list[int]:
    """The fields of `Verdict` in verdict.h, and whether it holds for like calls."""
    op = operator_of(entry)
    if scope in (_CHECKS_OF_CHANGES, _CHECKS_OF_CHANGED_PIECES):
        found = _inspect_change(op, encoding.decode(op, values), as_piece=scope == _CHECKS_OF_CHANGED_PIECES)
        return [0, False, repeats.keep(found, None), True]
    if scope == _NO_CHECKS:
        ruling, (found, refused) = Ruling(kernel=rule_for(sessions.ready(), op).kernel), judge.Outcome([], None)
    else:
        ruling, (found, refused) = _inspect(op, encoding.decode(op, values), as_piece=scope == _CHECKS_OF_PIECES)
    kernel = ruling.kernel
    if refused is not None:
        kernel, _last.refused = _despite_refusal(op, kernel), refused
    elif isinstance(kernel, ByShape):
        with torch._C.DisableTorchFunction():
            kernel = encoding.call(kernel.choose, op, values)
    number = repeats.keep(found, refused) if ruling.repeatable else 0
    return [encoding.token(kernel), ruling.waits, number, ruling.repeatable]


def _inspect_change(op: Operator, arguments: Mapping[str, Any], *, as_piece: bool) -> list[findings.Finding]:
    """Its findings stand for calls of any shapes, and so describe no operands."""
    session = sessions.ready()
    rule = rule_for(session, op)
    call = Call(schemas.tabled(op), schemas.translated(op, arguments), session.warn, rule)
    checks = {name: check for name, check in due_checks(op, rule).items() if check.when_changed}
    judge.examine(call, {name: check for name, check in checks.items() if check.in_pieces or not as_piece})
    return judge.pronounce(replace(call, arguments={})).found


@library.handler("repeat")
def _repeat(number: int, place: int, module: int, forward_place: int) -> bool:
    if (again := repeats.report(number, place, module, forward_place)) and again.refused:
        error = copy(again.refused)
        for finding in again.found:
            if finding.kind == "error":
                findings.reported_as(finding, error)
        findings.go_on_or_raise(error)
        _last.refused = error
    return again is not None


@library.handler("host_failed")
def _inspect_failure(entry: EntryId, values: Sequence[Any]) -> None:
    """Raise the chip's error in place of the CPU's, if a check knows it."""
    session, op = sessions.ready(), operator_of(entry)
    rule = rule_for(session, op)
    if checks := {name: check for name, check in due_checks(op, rule).items() if check.when_host_fails}:
        call = Call(op, encoding.decode(op, values), session.warn, rule)
        judge.examine(call, checks)
        if refused := judge.pronounce(call).refused:  # in a run that keeps going, which cannot compute this call
            raise copy(refused)


@library.handler("non_finite")
def _inspect_results(entry: EntryId, values: Sequence[Any], results: Sequence[torch.Tensor]) -> None:
    op = operator_of(entry)
    inspect_results(op, encoding.decode(op, values), results)


def inspect_results(op: Operator, arguments: Mapping[str, Any], results: Sequence[torch.Tensor]) -> None:
    """Put the results of a call that hold an inf or a nan to the checks with `when_non_finite`."""
    session = sessions.ready()
    rule = rule_for(session, op)
    call = Call(schemas.tabled(op), schemas.translated(op, arguments), session.warn, rule, results)
    with torch.no_grad():
        judge.examine(call, {name: check for name, check in due_checks(op, rule).items() if check.when_non_finite})
    judge.pronounce(call, partial(_spend, op, rule))


@cache
def _launched(entry: EntryId, kernel: int) -> tuple[Kernel, Operator]:
    return encoding.kernel_of(kernel), operator_of(entry)


@library.handler("compute")
def _compute(entry: EntryId, kernel: int, values: Sequence[Any]) -> list[Any]:
    with torch._C.DisableTorchFunction():
        return encoding.apply(*_launched(entry, kernel), values)


@library.handler("large_product")
def _large_product(values: Sequence[Any]) -> torch.Tensor:
    """Of the arguments of `mm` or of `addmm`."""
    with torch._C.DisableTorchFunction():
        if len(values) == 2:
            return products.in_blocks(*values)
        addend, left, right, beta, alpha = values
        return products.in_blocks(left, right, addend, beta, alpha)


@library.handler("cannot_capture")
def _cannot_capture(name: str, deed: str) -> None:
    raise findings.gap(name, f"Capturing '{name}' in a graph is not emulated where it {deed}.")


def start_afresh(session: Session | None = None) -> None:
    _spent.clear()
    _launched.cache_clear()
    repeats.forget()
    cpp.forget_rules()
