"""Operators that torch_npu registers for every chip but that some chips lack."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from npu_emu.api import ErrorCode, Evidence, Operator, Profile, Rule, error_suffix, read_table
from npu_emu_plugins.quirks._common import base_name, ops_error

# What each refusal calls the operator.
_SCALED_MATMULS = {
    "_scaled_mm": "_scaled_mm",
    "_scaled_mm_v2": "_scaled_mm",
    "_scaled_grouped_mm": "This interface",
    "_scaled_grouped_mm_v2": "This interface",
}


def _no_legacy_kernel(op: Operator) -> Exception:
    writes_output = any(argument.is_out for argument in op.schema.arguments)
    name = op.schema.name.partition("::")[2] + "_out" * writes_output
    return RuntimeError(
        f"Current device only support aclnn operator, but current operator {name} do not have aclnn implementation"
        + error_suffix("PTA", ErrorCode.NOT_SUPPORT)
    )


def _nowhere(refusal: Callable[[], Exception], evidence: Evidence, advice: str) -> Rule:
    return Rule(where="nowhere", refusal=refusal, source=evidence.source, confidence=evidence.confidence, advice=advice)


def placement(op: Operator, profile: Profile) -> Rule | None:
    if not profile.legacy_kernels and (op.name,) in read_table(profile.legacy_table, "op"):
        advice = "Write it with operators that have an aclnn kernel, such as `nn.LSTM` in place of `nn.LSTMCell`."
        return _nowhere(partial(_no_legacy_kernel, op), profile.evidence["legacy_kernels"], advice)
    if text := profile.withdrawn_operators.get(op.schema.name):
        advice = "This chip has other operators for the job; see torch_npu's documentation of this one."
        return _nowhere(partial(ops_error, text), profile.evidence["withdrawn_operators"], advice)
    if not profile.scaled_matmul and (subject := _SCALED_MATMULS.get(base_name(op))):
        message = f"{subject} is supported only on the Ascend950 platform and after."
        advice = "Dequantise and use `torch.matmul`, or use `torch_npu.npu_quant_matmul` with int8."
        return _nowhere(partial(ops_error, message, ErrorCode.PARAM), profile.evidence["scaled_matmul"], advice)
    return None
