"""The `hccl` backend of `torch.distributed`."""
