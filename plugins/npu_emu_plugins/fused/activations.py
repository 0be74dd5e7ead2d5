"""What the chip refuses in activations."""

from __future__ import annotations

from npu_emu.api import ErrorCode

from ._agreement import rank, same_dtype, shape
from ._contract import Contract, constraints

_NN = "hicann/ops-nn: activation"


def _splits_in_two(c: Contract, name: str, dim: int, *, tiling: bool = True) -> None:
    x = c[name]
    c.listed_dtypes()
    rank(c, name, 1, 8)
    c.require(-x.dim() <= dim < x.dim(), f"dim must be in [{-x.dim()}, {x.dim() - 1}], but is {dim}.")
    size = x.shape[dim]
    require = c.tiling if tiling else c.require
    require(size % 2 == 0, f"Axis {dim} of {name} must have an even length, but has {size}.")


def _half_sized(c: Contract, *names: str) -> None:
    same_dtype(c, "input", *names)
    halved = list(c["input"].shape)
    halved[c["dim"]] //= 2
    for name in names:
        shape(c, name, halved)


def _named_approximation(c: Contract) -> None:
    c.check(c["approximate"] in ("none", "tanh"), "NPU error, approximate argument must be either none or tanh.")


def _numbered_approximation(c: Contract) -> None:
    c.tiling(c["approximate"] in (0, 1), f"approximate must be 0 or 1, but is {c['approximate']}.")


@constraints("npu_fast_gelu", "fast_gelu", kernel="aclnnFastGelu", source=f"{_NN}/fast_gelu")
@constraints("npu_silu", "npu_silu_", kernel="Swish", source="Ascend/op-plugin: op_plugin/ops/aclops/SiluKernelNpu.cpp")
@constraints("npu_mish", kernel="Mish", source="Ascend/op-plugin: op_plugin/ops/aclops/MishKernelNpu.cpp")
def elementwise(c: Contract) -> None:
    """a floating tensor of at most 8 dimensions"""
    rank(c, "input", 0, 8)


@constraints("npu_fast_gelu_backward", kernel="aclnnFastGeluBackward", source=f"{_NN}/fast_gelu_grad")
def fast_gelu_backward(c: Contract) -> None:
    """the gradient is like the input"""
    same_dtype(c, "input", "grad")
    shape(c, "grad", c["input"].shape)


@constraints("npu_gelu", kernel="aclnnGeluV2", source=f"{_NN}/gelu_v2")
@constraints("npu_gelu_backward", kernel="aclnnGeluBackwardV2", source=f"{_NN}/gelu_grad_v2")
def gelu(c: Contract) -> None:
    """approximate is none or tanh"""
    _named_approximation(c)
    elementwise(c)


@constraints("npu_swiglu", kernel="aclnnSwiGlu", source=f"{_NN}/swi_glu")
def swiglu(c: Contract) -> None:
    """the axis to split has an even length"""
    dim = c["dim"] + c["input"].dim() if c["dim"] < 0 else c["dim"]
    c.check(0 <= dim < c["input"].dim(), f"dim out of range{dim}")
    _splits_in_two(c, "input", dim)


@constraints("npu_swiglu_backward", kernel="aclnnSwiGluGrad", source=f"{_NN}/swi_glu_grad")
def swiglu_backward(c: Contract) -> None:
    """the gradient is like half the input"""
    _splits_in_two(c, "input", c["dim"])
    _half_sized(c, "grad_output")


@constraints("npu_clipped_swiglu", kernel="aclnnClippedSwiglu", source=f"{_NN}/clipped_swiglu")
def clipped_swiglu(c: Contract) -> None:
    """the axis to split has an even length, and group_index is a vector of int64"""
    _splits_in_two(c, "x", c["dim"])
    if c["group_index"] is not None:
        rank(c, "group_index", 1, 1, tiling=True)


@constraints("npu_geglu", kernel="aclnnGeGluV3", source=f"{_NN}/ge_glu_v2")
def geglu(c: Contract) -> None:
    """the axis to split has an even length, and approximate is 0 or 1"""
    dim, axes = c["dim"], max(c["input"].dim(), 1)
    message = f" Expected npu_swiglu dim value {dim} to be in range [{-axes}, {axes - 1}] but check failed."
    c.check(-axes <= dim < axes, message, ErrorCode.VALUE)
    _splits_in_two(c, "input", dim, tiling=False)
    _numbered_approximation(c)


@constraints("npu_geglu_grad", kernel="aclnnGeGluV3Backward", source=f"{_NN}/ge_glu_grad_v2")
def geglu_grad(c: Contract) -> None:
    """the gradient and gelu are like half the input"""
    _splits_in_two(c, "input", c["dim"], tiling=False)
    _half_sized(c, "grad_output", "gelu")
    _numbered_approximation(c)


@constraints("npu_gelu_mul", kernel="aclnnGeluMul", source=f"{_NN}/gelu_mul")
def gelu_mul(c: Contract) -> None:
    """2 to 8 dimensions, the last even and at most 1024"""
    _named_approximation(c)
    _splits_in_two(c, "input", -1)
    rank(c, "input", 2, 8, tiling=True)
    c.tiling(
        c.within("max_width", c["input"].shape[-1]), f"Last dim size should be no more than {c.fact('max_width')}."
    )
