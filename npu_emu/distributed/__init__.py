"""The `hccl` backend of `torch.distributed`. Only `patches` is imported until a program makes an hccl group."""
