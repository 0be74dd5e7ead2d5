"""The one judge of an operator's call. Checks only make remarks; it orders them as the device would, and acts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, get_args

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

from npu_emu import entry_points, findings, manager
from npu_emu.errors import NotEmulatedError, Stage
from npu_emu.findings import Finding
from npu_emu.rules import Call, Check, Operator, Refused, Remark, Ruling

__tracebackhide__ = True  # pytest then ends a refusal's traceback at the user's call

NO_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
"""What a check meets if it reads the values of a fake tensor."""

_STAGES = get_args(Stage)
_MOST_TENSORS = 6  # that a finding describes


def _run(name: str, check: Check, call: Call) -> None:
    ruling = call._ruling
    ruling.repeatable &= check.repeatable
    try:
        kernel = check.judge(replace(call, _check=check, _name=name))
        if not (kernel is None or callable(kernel)):
            raise TypeError(f"it must return a kernel or None, not {kernel!r}")
        ruling.kernel = kernel or ruling.kernel
    except Refused:
        pass
    except (NotEmulatedError, *NO_VALUES) as error:
        ruling.failure = ruling.failure or error
    except Exception as error:
        if ruling.failure is None:
            ruling.failure = manager.failure(check.plugin, f"its check {name!r} of {call.op.name}", error)
            ruling.failure.__cause__ = error


def examine(call: Call, checks: Mapping[str, Check]) -> Ruling:
    """Run the checks. Nothing is reported or raised, so this also serves to ask what a call would meet."""
    ruling = call._ruling
    with torch._C.DisableTorchFunction():  # the user's modes are not meant to see a check's work
        for name, check in checks.items():
            _run(name, check, call)
    ruling.remarks.sort(key=lambda remark: _STAGES.index(remark.stage))
    if any(remark.error for remark in ruling.remarks):
        # A check may trip over what another refuses, and a refused call lacks nothing.
        ruling.failure, ruling.remarks = None, [remark for remark in ruling.remarks if remark.kind != "gap"]
        ruling.kernel = next((remark.instead for remark in ruling.remarks if remark.instead), ruling.kernel)
    return ruling


def look_earlier(call: Call, checks: Mapping[str, Check]) -> None:
    """A refused call never reaches the CPU's kernel, so run the checks of earlier stages that wait for it to fail."""
    if first := next((remark for remark in call._ruling.remarks if remark.error), None):
        earlier = _STAGES[: _STAGES.index(first.stage)]
        examine(call, {name: each for name, each in checks.items() if each.when_host_fails and each.stage in earlier})


def _operands(call: Call) -> str:
    """Such as `self: float16[2, 3], other: float32[3] on cpu`."""
    tensors = list(islice(call.tensors(), _MOST_TENSORS + 1))
    several = len({tensor.device for _, tensor in tensors}) > 1
    words = []
    for name, tensor in tensors[:_MOST_TENSORS]:
        shape = "[nested]" if tensor.is_nested else list(tensor.shape)
        layout = "" if tensor.layout == torch.strided else f"{tensor.layout} "
        words.append(f"{name}: {layout}{tensor.dtype}{shape}" + (f" on {tensor.device}" if several else ""))
    if dtype := call.arguments.get("dtype"):
        words.append(f"dtype={dtype}")
    if len(tensors) > _MOST_TENSORS:
        words.append("...")
    return ", ".join(words).replace("torch.", "")


def finding_of(op: Operator, remark: Remark) -> Finding:
    """It has no line yet."""
    return Finding(
        kind=remark.kind,
        op=op.name,
        message=findings.unstamped(remark.message),
        confidence=remark.evidence.confidence,
        source=remark.evidence.source,
        advice=remark.advice,
        condition=remark.condition,
        weight=remark.weight if remark.kind in ("numerics", "unverified") else "usual",
        clamped=(remark.clamped,) if remark.clamped else (),
        plugin=entry_points.third_party(remark.plugin),
    )


def _report(call: Call, remark: Remark) -> Finding | None:
    if not findings.listening():
        return None
    finding = finding_of(call.op, remark)
    with torch._C.DisableTorchFunction():
        finding.operands = tuple(filter(None, [_operands(call)]))
    findings.publish(finding := findings.placed_here(finding))
    return finding


class Outcome(NamedTuple):
    """Of a call that goes on."""

    found: list[Finding]
    refused: Exception | None
    """The chip's first error, if the run keeps going despite it."""


def _announce(call: Call, on_finding: Callable[[str], None]) -> Outcome:
    ruling, found = call._ruling, []
    errors = []
    for remark in ruling.remarks:
        if finding := _report(call, remark):
            found.append(finding)
            on_finding(remark.check)
        if remark.error:
            errors.append(findings.reported_as(finding, remark.error))
            if not findings.keep_going:
                break
    if not all(map(findings.goes_on, errors)):
        ruling.failure = errors[0]
    return Outcome(found, errors[0] if errors else None)


def pronounce(call: Call, on_finding: Callable[[str], None] = lambda check: None) -> Outcome:
    """Report an examined call's findings up to the chip's first error, and raise it. `npu-emu check` hears them all."""
    ruling = call._ruling
    outcome = _announce(call, on_finding)
    if ruling.failure is None:
        return outcome
    try:
        raise ruling.failure
    finally:  # the error's frames hold the call's tensors, and must not hold the error in turn
        ruling.failure, ruling.remarks = None, []
        del outcome
