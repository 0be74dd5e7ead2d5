"""The ExecuTorch partitioner."""

from npu_emu.compiler.partitioner.tagging import NpuPartitioner

__all__ = ["NpuPartitioner"]
