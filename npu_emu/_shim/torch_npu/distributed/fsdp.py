"""Upstream adds only an option that saves memory to torch's function."""

from torch.distributed.fsdp import fully_shard
