"""`torch.compile` on the npu, and the ExecuTorch partitioner. Importing this package does not import torch."""

from npu_emu.compiler.explanation import explain

__all__ = ["explain"]
