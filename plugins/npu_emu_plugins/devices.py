"""Where an operator meets the host: which arguments and results may be there, and when the host must wait."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path

import torch

from npu_emu.api import Call, Check, ErrorCode, Mixing, Operator, Profile, Rule, hookimpl, read_table
from npu_emu_plugins._errors import ops_error

_WRAPPERS = "Ascend/pytorch: torchnpugen/utils.py"
_KERNELS = "Ascend/op-plugin: op_plugin/utils/op_api_common.h"
_ADVICE = "Move every tensor to one device first, with `.to(other.device)`."
_WAIT_ADVICE = "Keep sizes independent of values: use `torch.where` for a mask, and give `output_size`."

# The host needs a value, or a size that depends on values, before it can go on. A copy waits only across the bus.
_SYNCHRONIZING = {
    *("_local_scalar_dense", "copy_", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
_INDEX_PUTS = ("aten::index_put", "aten::index_put_", "aten::_index_put_impl_")
_HOST_RESULTS = {"aten::_pack_padded_sequence": (1,), "aten::_nested_tensor_size": (0,)}


def _kernel_error(tensor: torch.Tensor, *, is_output: bool) -> Exception:
    if is_output:
        return ops_error(f"output with device {tensor.device} doesn't match the desired device NPU", ErrorCode.PARAM)
    return ops_error(
        "Expected all tensors to be on the same device. Expected NPU tensor, "
        "please check whether the input tensor device is correct.",
        ErrorCode.TYPE,
    )


def _wrapper_error(op: Operator, argument: str, device: torch.device, common: torch.device) -> Exception:
    namespace, _, name = op.name.partition("::")
    base, _, overload = name.partition(".")
    prefix = "wrapper_NPU" if namespace == "aten" else "wrapper"
    return RuntimeError(
        f"Expected all tensors to be on the same device, but got {argument} is on {device}, different "
        f"from other tensors on {common} (when checking argument in method {prefix}_{overload}_{base})"
    )


def _judge_put_on_host(call: Call) -> None:
    """A CPU tensor is left to torch's own kernel, which gets the indices and can fetch a single value."""
    values = call["values"]
    if values.dim() and not values.is_cpu:
        message = "Expected all tensors to be on the same device, but found at least two devices"
        call.refuse(RuntimeError(f"{message}, cpu and {values.device}!"))


def _judge_mixed(mixing: Mixing, by_wrapper: bool, call: Call) -> None:
    if call.op.name in _INDEX_PUTS and call["self"].is_cpu:
        _judge_put_on_host(call)
        return
    # Indices are fetched from wherever they are, another npu included.
    fetched = {"indices"}.intersection(mixing.host_arguments)
    tensors = [(name, each) for name, each in call.tensors() if name not in fetched and not mixing.allows(name, each)]
    # Both the wrapper and a kernel look at `out` arguments first.
    outputs = {argument.name for argument in call.op.schema.arguments if argument.is_out}
    tensors.sort(key=lambda named: named[0] not in outputs)
    if not by_wrapper:
        for name, tensor in tensors:
            if tensor.device.type != "npu":
                call.refuse(_kernel_error(tensor, is_output=name in outputs))
    for name, tensor in tensors:
        if tensor.device != (common := tensors[0][1].device):
            call.refuse(_wrapper_error(call.op, name, tensor.device, common))


def _host_arguments(profile: Profile, row: Mapping[str, str]) -> frozenset[str]:
    names = row.get("host_args", "").split(",")
    since = profile.host_operands_from_cann
    if since and profile.cann_version.at_least(since):
        names += row.get("moved_args", "").split(",")
    return frozenset(name.strip() for name in names if name)


def _same_device(op: Operator, profile: Profile, row: Mapping[str, str]) -> Check:
    by_wrapper = row.get("devices") == "wrapper"
    mixing = Mixing(
        host_scalars=not by_wrapper,
        host_arguments=_host_arguments(profile, row),
        written=frozenset(each.name for each in op.schema.arguments if each.alias_info and each.alias_info.is_write),
    )
    exceptions = ["0-dim CPU tensors"] if mixing.host_scalars else []
    exceptions += [f"a CPU `{name}`" for name in sorted(mixing.host_arguments)]
    return Check(
        partial(_judge_mixed, mixing, by_wrapper),
        "tensors share one device" + (f", except {' and '.join(exceptions)}" if exceptions else ""),
        when_mixed=mixing,
        source=_WRAPPERS if by_wrapper else _KERNELS,
        confidence="source",
        advice=_ADVICE,
    )


def _refuse_generator(call: Call) -> None:
    call.refuse(RuntimeError(f"Expected a 'npu' device type for generator but found '{call['generator'].device.type}'"))


def _without_values(*arguments: object, **keywords: object) -> None:
    raise RuntimeError("The result's size depends on values that were never computed.")


def _wait_for_the_size(call: Call) -> None:
    if call.arguments.get("output_size") is None:
        device = next(tensor.device for _, tensor in call.tensors() if not tensor.is_cpu)
        try:
            torch.accelerator.current_stream(device).synchronize()
        except RuntimeError as refused:  # as during graph capture
            call.refuse(refused, instead=_without_values)


def _waiting(op: Operator) -> Check | None:
    """For operators whose result has a data-dependent size only with some arguments."""
    if op.name in ("aten::index.Tensor", "aten::index.Tensor_out"):
        summary, usual = "a mask makes the host wait for the result's size", {"indices": (torch.int64, torch.int32)}
        source = "Ascend/op-plugin: op_plugin/utils/AdvancedIndex.cpp"
        return Check(
            _wait_for_the_size, summary, when_outside=usual, source=source, confidence="source", advice=_WAIT_ADVICE
        )
    if op.name in ("aten::repeat_interleave.Tensor", "aten::repeat_interleave.self_Tensor"):
        summary = "without `output_size`, the host waits for the result's size"
        source = "Ascend/op-plugin: op_plugin/ops/opapi/RepeatInterLeaveKernelNpuOpApi.cpp"
        return Check(_wait_for_the_size, summary, source=source, confidence="source", advice=_WAIT_ADVICE)
    return None


@cache
def _npu_rows(table: Path) -> dict[str, Mapping[str, str]]:
    rows = read_table(table, "schema")
    return {f"npu::{schema.partition('(')[0]}": row for (schema,), row in rows.items()}


def _row(op: Operator, profile: Profile) -> Mapping[str, str]:
    if op.name.startswith("npu::"):
        return _npu_rows(profile.npu_operator_table).get(op.name, {"devices": "nobody"})
    return profile.table_row(op.name, op.layout) or {}


@hookimpl
def npu_op_constraints(op: Operator, profile: Profile) -> Rule:
    row = _row(op, profile)
    checks = {}
    if row.get("devices") != "nobody":
        checks["same_device"] = _same_device(op, profile, row)
    if "generator" in op.arguments:
        checks["generator"] = Check(
            _refuse_generator,
            "a generator must be an npu generator",
            when_host_generator=True,
            source="Ascend/op-plugin: kernels call at::get_generator_or_default<NPUGeneratorImpl>",
            confidence="source",
            advice='Make the generator with `torch.Generator("npu")`, or draw on the CPU and move the result.',
        )
    if waiting := _waiting(op):
        checks["waits"] = waiting
    base = op.name.removeprefix("aten::").partition(".")[0]
    return Rule(checks=checks, synchronizes=base in _SYNCHRONIZING or None, host_results=_HOST_RESULTS.get(op.name))
