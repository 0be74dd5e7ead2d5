"""Remembers how calls were judged, so that a finding in a hot loop costs a look-up and not its checks again."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from npu_emu import findings
from npu_emu.core.rests import Doubts
from npu_emu.findings import Finding
from npu_emu.native import library
from npu_emu.rules import Kernel

_MOST_KEPT = 4096
_BY_VALUE = {type(None), bool, int, float, complex, str, torch.device}


class Outcome(NamedTuple):
    """Of putting one call to its rule."""

    kernel: Kernel | None
    refused: Exception | None
    """The chip's first error, if the run keeps going despite it."""
    found: Sequence[Finding]
    repeatable: bool
    """Whether a like call from the same line would fare the same."""
    doubted: Doubts


def _likeness(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        if value._has_symbolic_sizes_strides:  # it is being traced
            return object()
        internal = not value.is_cpu and library.call("has_internal_format", value)
        return value.dtype, value.shape, value.stride(), value.device, internal
    if (kind := type(value)) in _BY_VALUE:
        return kind, value
    return tuple(map(_likeness, value)) if kind in (list, tuple) else object()  # which equals nothing


class Repeats:
    """Valid for as long as the rules and the listeners stay the same."""

    def __init__(self) -> None:
        self._outcomes: dict[Hashable, Outcome] = {}
        self._operators: set[Hashable] = set()

    def clear(self) -> None:
        self._outcomes.clear()
        self._operators.clear()

    @staticmethod
    def _key(operator: Hashable, values: Sequence[Any]) -> Hashable:
        with torch._C.DisableTorchFunction():
            try:
                return operator, findings.current_places(), tuple(map(_likeness, values))
            except RuntimeError:  # a sparse or nested tensor has no strides
                return object()

    def again(self, operator: Hashable, values: Sequence[Any]) -> Outcome | None:
        """The outcome of a like call, whose findings are reported once more."""
        if operator in self._operators and (outcome := self._outcomes.get(self._key(operator, values))):
            for finding in outcome.found:
                findings.publish(finding)
            return outcome
        return None

    def keep(self, operator: Hashable, values: Sequence[Any], outcome: Outcome) -> None:
        if outcome.repeatable and findings.listening():
            if len(self._outcomes) >= _MOST_KEPT:
                self._outcomes.clear()
            self._operators.add(operator)
            self._outcomes[self._key(operator, values)] = outcome
