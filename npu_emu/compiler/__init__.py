"""`torch.compile` on the npu, and the ExecuTorch partitioner."""
