"""Compares a result of the npu with the CPU's, allowing only for the rounding that the chip is known to add."""

import os
import re
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten, tree_map

import npu_emu

# Relative to the largest element of the result.
HF32 = 2e-3  # both factors keep 11 bits of mantissa
TANH_GELU = 1e-3  # the formula is off by up to 4.8e-4, and its slope by 8.7e-4
NETWORK = 1e-2  # a few layers of both, relative to the norm of all results


def copy_to(device, tree):
    """Copies whole storages, so that strides, offsets and aliasing survive."""
    storages = {}

    def copy(value):
        if isinstance(value, str | torch.device) and str(value) == "cpu":
            return device
        if not isinstance(value, torch.Tensor):
            return value
        if value.layout != torch.strided:
            return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
        storage = value.untyped_storage()
        if storage._cdata not in storages:
            storages[storage._cdata] = torch.empty(0, dtype=torch.uint8).set_(storage).to(device, copy=True)
        result = torch.empty(0, dtype=value.dtype, device=device)
        result.set_(storages[storage._cdata].untyped_storage(), value.storage_offset(), value.shape, value.stride())
        return (result.conj() if value.is_conj() else result).requires_grad_(value.requires_grad)

    return tree_map(copy, tree)


@contextmanager
def host_numerics():
    with mock.patch.dict(os.environ, NPU_EMU_NUMERICS="host"), npu_emu.use(os.environ["NPU_SOC"]):
        yield


def allowance(name, dtype):
    """The extra error that the operator of that name may have."""
    if "gelu" in name:
        return TANH_GELU
    return HF32 if "conv" in name and dtype in (torch.float32, torch.complex64) else 0


def sums_in_float32(name, result):
    """torch's half-precision kernels for these round partial sums or coordinates. The chip rounds once, at the end."""
    pattern = r"conv|addbmm|interpolate\.\w*(linear|cubic)|upsample_bilinear|grid_sample"
    pattern += r"|index_(put|add)|\.(nll_loss|binary_cross_entropy|soft_margin_loss)"
    sums = re.search(rf"{pattern}|(batch|instance)_norm(?!_with_update)|native_layer_norm", name)
    return sums and getattr(tree_flatten(result)[0][0], "dtype", None) in (torch.float16, torch.bfloat16)


def as_on_the_chip(name, ours, theirs):
    """The CPU's result in the dtype that upstream's source gives it, or None for a mask that no CPU result matches."""
    if name in ("double", "to", "float_power") and (ours.dtype, theirs.dtype) == (torch.float32, torch.float64):
        return theirs.float()
    if name == "native_layer_norm" and ours.shape == (0,) and theirs.shape[-1:] == (1,):  # statistics of no rows
        return theirs.flatten()
    if "max_pool" in name and theirs.dtype == torch.int64 and ours.dtype in (torch.int8, torch.int32):
        return theirs.int() if ours.dtype == torch.int32 else None
    return theirs


def compare(actual, expected, name, *, values=True):
    (actual, structure), (expected, expected_structure) = tree_flatten(actual), tree_flatten(expected)
    assert structure == expected_structure
    for ours, theirs in zip(actual, expected, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or (ours != ours and theirs != theirs), f"{ours} is not {theirs}"
            continue
        if (theirs := as_on_the_chip(name, ours, theirs)) is None:
            continue
        assert (ours.shape, ours.dtype, ours.layout) == (theirs.shape, theirs.dtype, theirs.layout), (
            f"{ours.dtype}{list(ours.shape)} is not {theirs.dtype}{list(theirs.shape)}"
        )
        assert ours.is_npu or name in ("to", "tensor_split"), "the result is not on the npu"
        if values and theirs.numel():
            extra = allowance(name, theirs.dtype)
            tolerance = {}
            if extra:
                scale = max(1.0, theirs.detach().abs().nan_to_num(posinf=0).max().item())
                tolerance = {"atol": extra * scale, "rtol": 2 * torch.finfo(theirs.dtype).eps}
            torch.testing.assert_close(ours.detach().cpu(), theirs.detach(), equal_nan=True, **tolerance)


def distance(actual, expected):
    """The error of some tensors together, relative to their size. Infinities and nans, which saturate, are left out."""
    pairs = [
        (ours.detach().cpu().double(), theirs.detach().double()) for ours, theirs in zip(actual, expected, strict=True)
    ]
    error = sum((ours - theirs)[theirs.isfinite()].square().sum() for ours, theirs in pairs)
    size = sum(theirs[theirs.isfinite()].square().sum() for _, theirs in pairs)
    return error**0.5 / max(size**0.5, 2 * TANH_GELU / NETWORK)  # gelu's error is absolute, however small its value


def against_cpu(run, *, values=True):
    """Checks a whole network, given a function from a device to a list of tensors. Returns the fallbacks.

    With the chip's numerics off, the answer must be the CPU's up to the order of summation. With them on, it must be
    as near as HF32 convolutions and tanh gelu allow.
    """
    expected = run("cpu")
    with host_numerics():
        plain = run("npu")
    with npu_emu.record() as findings:
        rounded = run("npu")
    assert not [str(finding) for finding in findings if finding.kind in ("error", "gap", "race", "memory")]
    for actual in (plain, rounded):
        assert [(each.shape, each.dtype) for each in actual] == [(each.shape, each.dtype) for each in expected]
    if values:
        for ours, theirs in zip(plain, expected, strict=True):
            scale = max(1.0, theirs.detach().abs().nan_to_num(posinf=0).max().item()) if theirs.numel() else 1
            torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-4, atol=1e-5 * scale, equal_nan=True)
        assert (off := distance(rounded, expected)) < NETWORK, f"the chip's numerics move the result by {off:.1e}"
    return {finding.op.removeprefix("aten::") for finding in findings if finding.kind == "fallback"}
