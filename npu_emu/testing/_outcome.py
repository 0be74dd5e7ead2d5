"""How one call on one chip compares with the CPU, and the report made of such outcomes."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from npu_emu.findings import Finding

Verdict = Literal["agrees", "refused", "numerics", "gap", "differs", "crashed"]

_HEADLINES = {
    "agrees": "the result is the CPU's",
    "refused": "the chip refuses the call",
    "numerics": "the chip's arithmetic changes the result",
    "gap": "the emulator lacks something",
    "differs": "the result differs",
    "crashed": "an error was raised that the CPU does not raise",
}
_MOST_SHOWN = 64


def describe(value: Any) -> str:
    """A small tensor as the code that makes it, with any unusual strides beside it."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return repr(value)
    if 0 < value.numel() <= _MOST_SHOWN:
        text = f"torch.tensor({value.tolist()}, dtype={value.dtype})"
    else:
        text = f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    if value.is_contiguous() and not value.storage_offset():
        return text
    return f"{text}  # strides {value.stride()}, storage offset {value.storage_offset()}"


@dataclass(frozen=True, kw_only=True, eq=False)
class Outcome:
    """One call on one chip."""

    soc: str
    inputs: tuple[Any, ...]
    """The arguments, on the CPU."""
    verdict: Verdict
    detail: str = ""
    """The error, or the difference."""
    findings: Sequence[Finding] = ()

    def __str__(self) -> str:
        return f"{self.soc}: {_account(self)}"


def _account(outcome: Outcome) -> str:
    """What happened, without the chip's name."""
    lines = [f"argument {number}: {describe(value)}" for number, value in enumerate(outcome.inputs)]
    lines.append(outcome.detail)
    for finding in outcome.findings:
        if finding.kind not in ("error", "numerics", "gap"):
            continue
        lines.append(f"{finding.file}:{finding.line}: {finding.kind} in {finding.op}")
        if finding.kind == "numerics":  # the message of the others is the error's
            lines.append(f"  {finding.message}")
        if finding.advice:
            lines.append(f"  advice: {finding.advice}")
    return _HEADLINES[outcome.verdict] + "\n" + textwrap.indent("\n".join(lines), "  ")


class Disagreement(AssertionError):
    """A function does not give the CPU's answer. `outcomes` holds the smallest such call for each chip concerned."""

    def __init__(self, name: str, outcomes: Sequence[Outcome], clean: Sequence[str]) -> None:
        super().__init__(name, outcomes, clean)
        self.outcomes = {outcome.soc: outcome for outcome in outcomes}

    def __str__(self) -> str:
        name, outcomes, clean = self.args
        alike: dict[str, list[str]] = {}
        for outcome in outcomes:
            alike.setdefault(_account(outcome), []).append(outcome.soc)
        parts = [f"{name} disagrees with the CPU on {len(outcomes)} of {len(outcomes) + len(clean)} chips."]
        parts += [f"{', '.join(socs)}: {account}" for account, socs in alike.items()]
        if clean:
            parts.append(f"No disagreement was found on {', '.join(clean)}.")
        return "\n\n".join(parts)
