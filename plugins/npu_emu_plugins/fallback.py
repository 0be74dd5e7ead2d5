"""Where an operator runs: on the chip, in pieces, on the CPU with a warning, or nowhere."""

from __future__ import annotations

from functools import partial

from npu_emu.api import Check, Evidence, Operator, Profile, Rule, Settings, hookimpl
from npu_emu_plugins._errors import absent, ops_error

_CATCH_ALL = "Ascend/pytorch: torch_npu/csrc/aten/VariableFallbackKernel.cpp"
_CSR_REDUCTIONS = "Ascend/pytorch: torch_npu/csrc/aten/ops/SparseCsrReductionFallbackKernelNpu.cpp"
_NO_FAST_PATH = "Call `torch.backends.mha.set_fastpath_enabled(False)` once, and the layer stays on the chip."
_UNFUSED = "Pass `fused=False` to the optimiser, and its step stays on the chip."
_REMEDIES = {
    "_transformer_encoder_layer_fwd": _NO_FAST_PATH,
    "_nested_tensor_from_mask": _NO_FAST_PATH,
    "_nested_tensor_from_mask_left_aligned": _NO_FAST_PATH,
    **dict.fromkeys(("_fused_adam", "_fused_adamw", "_fused_adagrad"), _UNFUSED),
}
# The same values from operators that the chip runs, in terms of the operands `x` and `y`.
_FORMULAS = {
    "fmax": "torch.where(x.isnan() | (y > x), y, x)",
    "fmin": "torch.where(x.isnan() | (y < x), y, x)",
    "copysign": "torch.where((y < 0) | (1 / y < 0), -x.abs(), x.abs())",  # some chips' `signbit` misses -0.0
    "hypot": "(x * x + y * y).sqrt()",
    "heaviside": "torch.where(x == 0, y, (x > 0).to(x.dtype))",
    "huber_loss": "delta * F.smooth_l1_loss(x, y, beta=delta)",
    "lcm": "(x * y).abs() // torch.gcd(x, y).clamp(min=1)",
    "_logcumsumexp": "(x - x.amax(dim, keepdim=True)).exp().cumsum(dim).log() + x.amax(dim, keepdim=True)",
    "special_entr": "-torch.xlogy(x, x)",
    "special_xlog1py": "torch.where(x == 0, 0, x * y.log1p())",
    "special_ndtri": "2**0.5 * torch.erfinv(2 * x - 1)",
    "log_normal": "x.normal_(mean, std).exp_()",
}
_FOR_THE_CHIP = "npu::", "_C_ascend::", "fla_npu::"  # packages that have only npu kernels
_DENSE_ADVICE = "Use a dense, unquantised tensor for this step, as from `.to_dense()`, or run it on the CPU."
_BACKENDS = {"sparse_csr": "SparseCsrnpu", "quantized": "Quantizednpu", "nested": "NestedTensornpu"}


def _advice(op: Operator) -> str:
    if op.layout != "dense":
        return _DENSE_ADVICE
    if not op.name.startswith("aten::"):
        return "Its library has no npu kernel. Use the library's plain PyTorch path, or register one for PrivateUse1."
    base = op.base.removesuffix("_").removesuffix("_backward")
    if formula := _FORMULAS.get(base):
        return f"Write `{formula}`, which stays on the chip."
    return _REMEDIES.get(base, "Each call copies to the host and back. Batch the calls, or keep them out of hot loops.")


def _on_cpu(op: Operator, settings: Settings, *, route: str, warning: str, evidence: Evidence) -> Rule:
    if settings.cpu_fallback:
        return Rule(where="cpu", warning=warning, advice=_advice(op), **evidence.keywords)
    message = (
        f"The operator '{op.name}' would execute its main computation on CPU through {route}, "
        "but CPU fallback is disabled by TORCH_NPU_FALLBACK_CPU_DISABLE=1."
    )
    return absent(partial(ops_error, message), evidence, _advice(op))


def _catch_all(op: Operator, settings: Settings, grounds: Evidence) -> Rule:
    """`grounds` are those for saying that the chip has no kernel."""
    evidence = Evidence(_CATCH_ALL, "source") if grounds.confidence == "source" else grounds
    caution = f"CAUTION: The operator '{op.name}' is not currently supported on the NPU backend"
    if op.layout == "dense":
        return _on_cpu(
            op,
            settings,
            route="dispatcher backend fallback because no kernel is registered for the NPU PrivateUse1 backend",
            warning=f"{caution} and will fall back to run on the CPU. This may have performance implications.",
            evidence=evidence,
        )
    if op.layout == "sparse_coo":
        return absent(partial(ops_error, f"{caution}."), evidence, _advice(op))
    # No catch-all is registered for the other layouts, so torch's own error is raised.
    message = (
        f"Could not run '{op.name}' with arguments from the '{_BACKENDS[op.layout]}' backend. "
        "This could be because the operator doesn't exist for this backend."
    )
    return absent(partial(NotImplementedError, message), evidence, _advice(op))


def _unknown(op: Operator, profile: Profile) -> Rule:
    source = f"torch_npu {profile.torch_npu_version} is built for a torch that has no such overload"
    message = f"Nothing is known of '{op.name}' on the chip, so it ran unchecked: {source}."
    check = Check(
        lambda call: call.note("unverified", message),
        "not in this release's torch; runs, unverified",
        only_notes=True,
        repeatable=True,
        source=source,
        confidence="unknown",
        advice="Check with the torch that you deploy. If the chip has no kernel, it falls back to the CPU.",
    )
    return Rule(where="device", checks={"other_torch": check}, source=source, confidence="unknown")


@hookimpl(trylast=True)  # it answers for every operator
def npu_fallback_policy(op: Operator, profile: Profile, settings: Settings) -> Rule:
    listing = profile.listing(op) if op.layout == "dense" else None
    if listing == "fallback_operators":
        return _catch_all(op, settings, profile.grounds("fallback_operators"))
    row = profile.table_row(op.name, op.layout)
    if row and row.get("runs") == "cpu":
        return _on_cpu(
            op,
            settings,
            route="explicit CPU kernel because torch_npu currently provides only a CPU implementation "
            "for this Sparse CSR reduction",
            warning="CPU fallback is allowed because TORCH_NPU_FALLBACK_CPU_DISABLE=0. Since the NPU interface "
            f"does not support operator '{op.name}', the operator will fall back to CPU.",
            evidence=Evidence(_CSR_REDUCTIONS, profile.grounds("operator_table").confidence),
        )
    if listing == "native_operators":
        return Rule(where="device", **profile.evidence["native_operators"].keywords)
    evidence = profile.evidence["operator_table"]
    if row or op.name.startswith(_FOR_THE_CHIP):
        return Rule(where="device", **evidence.keywords)
    if op.composite:
        return Rule(where="pieces", **evidence.keywords)
    if profile.predates(op.name):
        return _unknown(op, profile)
    return _catch_all(op, settings, profile.grounds("operator_table"))
