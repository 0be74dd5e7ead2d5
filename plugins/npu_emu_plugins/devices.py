"""Where an operator meets the host: which arguments and results may be there, and when the host must wait."""

from __future__ import annotations

from functools import partial

from npu_emu.api import Call, Check, ErrorCode, Mixing, Operator, Profile, Rule, error_suffix, hookimpl

_ADVICE = "Move every tensor to one device first, with `.to(other.device)`."

# The host needs a value, or a size that depends on values, before it can go on. A copy waits only across the bus.
_SYNCHRONIZING = {
    *("_local_scalar_dense", "copy_", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
_HOST_RESULTS = {"aten::_pack_padded_sequence": (1,)}


def _refuse_mixed(mixing: Mixing, wrapper: bool, call: Call) -> None:
    tensors = [(name, tensor) for name, tensor in call.tensors() if not mixing.allows(name, tensor)]
    if not wrapper and any(tensor.device.type != "npu" for _, tensor in tensors):
        return call.refuse(
            RuntimeError(
                "Expected all tensors to be on the same device. Expected NPU tensor, "
                "please check whether the input tensor device is correct." + error_suffix("OPS", ErrorCode.TYPE)
            )
        )
    devices = [tensor.device for _, tensor in tensors]
    for name, tensor in tensors:
        if tensor.device != devices[0]:
            base, _, overload = call.op.name.partition("::")[2].partition(".")
            method = f"wrapper_NPU_{overload}_{base}"
            return call.refuse(
                RuntimeError(
                    f"Expected all tensors to be on the same device, but got {name} is on {tensor.device}, "
                    f"different from other tensors on {devices[0]} (when checking argument in method {method})"
                )
            )
    return None


def _refuse_generator(call: Call) -> None:
    call.refuse(RuntimeError(f"Expected a 'npu' device type for generator but found '{call['generator'].device.type}'"))


@hookimpl
def npu_op_constraints(op: Operator, profile: Profile) -> Rule:
    row = profile.table_row(op.name, op.layout) or {}
    checker = row.get("devices") or "kernel"
    checks = {}
    if checker != "nobody":
        wrapper = checker == "wrapper"
        mixing = Mixing(host_scalars=not wrapper, host_arguments=frozenset(row.get("host_args", "").split(",")) - {""})
        exceptions = ["0-dim CPU tensors"] * mixing.host_scalars + [
            f"a CPU `{name}`" for name in sorted(mixing.host_arguments)
        ]
        checks["same_device"] = Check(
            partial(_refuse_mixed, mixing, wrapper),
            "tensors share one device" + (f", except {' and '.join(exceptions)}" if exceptions else ""),
            when_mixed=mixing,
            source="Ascend/pytorch: torchnpugen/utils.py"
            if wrapper
            else "Ascend/op-plugin: op_plugin/utils/op_api_common.h",
            confidence="source",
            advice=_ADVICE,
        )
    if "generator" in op.arguments:
        checks["generator"] = Check(
            _refuse_generator,
            "a generator must be an npu generator",
            when_host_generator=True,
            source="Ascend/op-plugin: kernels call at::get_generator_or_default<NPUGeneratorImpl>",
            confidence="source",
            advice='Make the generator with `torch.Generator("npu")`, or draw on the CPU and move the result.',
        )
    base = op.name.removeprefix("aten::").partition(".")[0]
    return Rule(checks=checks, synchronizes=base in _SYNCHRONIZING or None, host_results=_HOST_RESULTS.get(op.name))
