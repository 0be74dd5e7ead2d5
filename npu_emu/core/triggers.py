"""Hands the `when_` conditions of checks to the native layer, which alone tests them (trigger.h)."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import IntFlag
from functools import cache, reduce
from math import inf
from typing import Any

import torch

from npu_emu.core import encoding
from npu_emu.native import cpp
from npu_emu.rules import Check, Mixing, Operator

_ANY_RANK = 2**62
_LAST_GROUP = 62


class _Flag(IntFlag):
    """`Trigger::Flag`."""

    ALWAYS = 1
    MIXED_DEVICES = 2
    INTERNAL_FORMAT = 4
    HOST_GENERATOR = 8
    EMPTY = 16
    NUMBERS = 32


_conditions = operator.attrgetter(*(each.name for each in dataclasses.fields(Check) if each.name.startswith("when_")))


def _is_conditional(check: Check) -> bool:
    return any(value is not None and value is not False for value in _conditions(check))


def _on_host(mixing: Mixing, name: str) -> int:
    """`Trigger::OnHost`."""
    if name in mixing.written:
        return 0
    return 2 if name in mixing.host_arguments else int(mixing.host_scalars)


def _limits(name: str, checks: Sequence[Check]) -> tuple[float, ...]:
    """The fields of `Trigger::Limits`: the narrowest that any check sets."""

    def given(field: str) -> list[Any]:
        return [limits[name] for check in checks if name in (limits := getattr(check, field) or {})]

    ranks = [(0, check.when_rank_above) for check in checks if check.when_rank_above is not None]
    least, most = zip((0, _ANY_RANK), *ranks, *given("when_rank_outside"), strict=True)
    low, high = zip((-inf, inf), *given("when_number_outside"), strict=True)
    groups = [check.when_dtypes_differ for check in checks if check.when_dtypes_differ]
    alike = enumerate(group for check in checks for group in check.when_sizes_differ or ())
    axes = [(axis, min(bit, _LAST_GROUP)) for bit, group in alike for owner, axis in group if owner == name]
    return (
        reduce(operator.and_, map(encoding.mask, given("when_outside")), -1),
        int(max(least)),
        int(min(most)),
        min((_on_host(check.when_mixed, name) for check in checks if check.when_mixed), default=0),
        sum({1 << min(bit, _LAST_GROUP) for bit, group in enumerate(groups) if name in group}),
        float(max(low)),
        float(min(high)),
        len(axes),
        *(field for axis in axes for field in axis),
    )


@cache
def _define(*fields: float) -> int:
    return cpp.define_trigger(*fields)


def define(op: Operator, checks: Collection[Check], *, always: bool = False) -> int:
    """The address of a trigger that fires whenever that of any check does."""
    before = [check for check in checks if not (check.when_non_finite or check.when_changed or check.when_host_fails)]
    flags = {
        _Flag.ALWAYS: always or not all(map(_is_conditional, before)),
        _Flag.MIXED_DEVICES: any(check.when_mixed for check in before),
        _Flag.INTERNAL_FORMAT: any(check.when_internal_format for check in before),
        _Flag.HOST_GENERATOR: any(check.when_host_generator for check in before),
        _Flag.EMPTY: any(check.when_empty for check in before),
        _Flag.NUMBERS: any(check.when_number_outside for check in before),
    }
    limits = (field for name in op.arguments for field in _limits(name, before))
    return _define(sum(flag.value for flag, wanted in flags.items() if wanted), *limits)


def _own_trigger(op: Operator, check: Check) -> int:
    """It is kept on the check, so that it goes when the rule does."""
    known = vars(check).setdefault("_triggers", {})
    return known.get(op) or known.setdefault(op, define(op, [check]))


def _values(op: Operator, arguments: Mapping[str, Any]) -> Iterator[Any]:
    """Each value that a trigger can look at, after its argument's position. A number for a tensor is none."""
    for position, argument in enumerate(op.schema.arguments):
        value = arguments.get(argument.name)
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, torch.Tensor) or torch.Generator in type(item).__mro__:
                yield from (position, item)
            elif isinstance(item, torch.dtype | torch.memory_format):
                yield from (position, encoding.number(item))
            elif isinstance(item, int | float | complex) and "Tensor" not in str(argument.type):
                yield from (position, item)


def fired(op: Operator, checks: Mapping[str, Check], arguments: Mapping[str, Any]) -> dict[str, Check]:
    """The checks that are to see a call before it runs."""
    checks = {name: check for name, check in checks.items() if not (check.when_host_fails or check.when_changed)}
    conditional = {name: _own_trigger(op, check) for name, check in checks.items() if _is_conditional(check)}
    if not conditional:
        return dict(checks)
    answers = cpp.test_triggers(len(conditional), *conditional.values(), *_values(op, arguments))
    unmet = {name for name, answer in zip(conditional, answers, strict=True) if answer == "0"}
    return {name: check for name, check in checks.items() if name not in unmet}
