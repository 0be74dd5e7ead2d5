"""Which operators refuse a tensor in an internal format, and what `jit_compile=True` rules out."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial

from npu_emu.api import Call, Check, ErrorCode, Operator, Profile, Rule, Settings, error_suffix, hookimpl, read_table
from npu_emu_plugins._dtypes import dtypes_except

_ADVICE = "Cast the tensor back first, with `torch_npu.npu_format_cast(tensor, torch_npu.Format.ND)`."
_FACTORIES = ("aten::empty.memory_format", "aten::empty_strided")


def _refuse(message: str, submodule: str, call: Call) -> None:
    call.refuse(RuntimeError(message + error_suffix(submodule, ErrorCode.NOT_SUPPORT)))


def _note(message: str, call: Call) -> None:
    call.note("unverified", f"The chip probably refuses this internal format, with: {message}")


def _refuse_copy_to_device(call: Call) -> None:
    if not call["self"].is_cpu and call["self"].numel():
        message = (
            "The copy_ operator with internal format tensors is not supported on Ascend950, "
            "only device-to-host copies are supported"
        )
        _refuse(message, "OPS", call)


_COPY = Check(
    _refuse_copy_to_device,
    "a tensor in an internal format can only be copied to the host",
    when_internal_format=True,
    source="Ascend/pytorch: torch_npu/csrc/aten/ops/op_api/CopyKernelOpApi.cpp",
    confidence="source",
    advice=_ADVICE,
)


@cache
def _no_complex() -> Check:
    message = "Current settings do not support Complex dtype. Please try again with jit_compile=False."
    real = {dtype for dtype in dtypes_except() if not dtype.is_complex}
    return Check(
        partial(_refuse, message, "OPS"),
        "no complex dtypes under jit_compile=True",
        when_outside={"dtype": real},
        source="Ascend/pytorch: torch_npu/csrc/aten/common/TensorFactories.cpp",
        confidence="source",
        advice="Call `torch.npu.set_compile_mode(jit_compile=False)`.",
    )


def _refusing(message: str, profile: Profile) -> Check:
    evidence = profile.evidence["format_table"]
    return Check(
        partial(_refuse, message, "PTA"),
        "no tensor may be in an internal format",
        when_internal_format=True,
        source=evidence.source,
        confidence=evidence.confidence,
        advice=_ADVICE,
    )


def _noting(message: str, profile: Profile) -> Check:
    evidence = profile.evidence.get("strict_internal_formats", profile.evidence["legacy_kernels"])
    return Check(
        partial(_note, message),
        "a tensor in an internal format runs, unverified; `strict_internal_formats` refuses it",
        when_internal_format=True,
        only_notes=True,
        source=evidence.source,
        confidence=evidence.confidence,
        advice=_ADVICE,
    )


def _judge_if_copied(clone: Check, call: Call) -> None:
    if not call["self"].is_contiguous(memory_format=call["memory_format"]):
        clone.judge(call)


def _base_formats_only(name: str, profile: Profile) -> Check | None:
    if name == "contiguous":  # it clones a tensor that is not
        clone = _base_formats_only("clone", profile)
        return clone and replace(clone, judge=partial(_judge_if_copied, clone))
    if name == "copy_":
        return None if profile.legacy_kernels else _COPY
    row = read_table(profile.format_table, "op").get((name,))
    if row is None:
        return None
    function = row.get("function") or name.partition(".")[0]
    if row.get("takes_internal") != "legacy":
        return _refusing(f"Current operator {function} do not support internal format. ", profile)
    if profile.legacy_kernels:
        return None
    message = (
        f"Current device only support aclnn operator, and current operator {function} do not support internal format."
    )
    return _refusing(message, profile) if profile.strict_internal_formats else _noting(message, profile)


@hookimpl
def npu_op_constraints(op: Operator, profile: Profile, settings: Settings) -> Rule | None:
    if op.layout != "dense":
        return None
    if op.name in _FACTORIES and settings.jit_compile:
        return Rule(checks={"jit_complex": _no_complex()})
    check = _base_formats_only(op.name.removeprefix("aten::"), profile)
    return Rule(checks={"internal_format": check}) if check else None
