"""Kernels for aten operators that the chip runs but that torch cannot run on the CPU, or not on a loan."""

from npu_emu.ops.aten import storage

__all__ = ["storage"]
