"""Lets a doubted dtype pass natively for a while, once an operator has long said nothing new about it.

On a chip with few firm dtype lists, nearly every call of a model leaves an `unverified` finding, each through Python.
"""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import replace

import torch

from npu_emu import findings
from npu_emu.native import library
from npu_emu.rules import Call, Check

PATIENCE = 64
"""Calls of one operator with the same dtypes, during which no operator at all has left a new finding."""
SECONDS = 2.0
"""Both on the clock and of CPU time, so that neither a busy machine nor many threads cut a rest short."""

Doubts = frozenset[tuple[str, str, torch.dtype]]
"""Each is an operator's name, a check's name and a dtype."""

tolerated_by: findings.Listener | None = None
"""The listener that can do with lower bounds, and that calls `end`. While any other listens, nothing rests."""

_calls: Counter[Doubts] = Counter()
_resting: dict[tuple[str, str, torch.dtype], tuple[float, float]] = {}


def doubts(name: str, check: Check, call: Call) -> Doubts:
    """What may rest, of a check that has just left `unverified` findings and nothing else."""
    if not (check.only_notes and check.repeatable and check.when_outside):
        return frozenset()
    tensors = (tensor for argument, tensor in call.tensors() if argument in check.when_outside and not tensor.is_cpu)
    return frozenset((call.op.name, name, tensor.dtype) for tensor in tensors)


def count(doubted: Doubts) -> None:
    _calls[doubted] += 1
    if _calls[doubted] == PATIENCE and findings.listeners() == (tolerated_by,):
        _resting.update(dict.fromkeys(doubted, (time.monotonic(), time.process_time())))
        library.call("forget_rule", next(iter(doubted))[0])


def eased(op: str, name: str, check: Check) -> Check:
    """The check as the native layer is to test it now."""
    dtypes = [dtype for *owner, dtype in tuple(_resting) if owner == [op, name]]
    if not (dtypes and check.when_outside):
        return check
    return replace(check, when_outside={key: [*usual, *dtypes] for key, usual in check.when_outside.items()})


def end() -> None:
    _calls.clear()
    ops = {op for op, *_ in tuple(_resting)}
    _resting.clear()
    for op in ops:
        library.call("forget_rule", op)


def end_if_due() -> None:
    clock, cpu = time.monotonic() - SECONDS, time.process_time() - SECONDS
    if any(began < clock and spent < cpu for began, spent in tuple(_resting.values())):
        end()
