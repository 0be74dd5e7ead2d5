"""Data-parallel training over hccl, checked against one process that sees the whole batch.

NPU_SOC=910b torchrun --standalone --nproc-per-node 2 examples/distributed_training.py
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn


def train(model: nn.Module, inputs: torch.Tensor) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(20):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
        optimizer.step()


torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
rank, size = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
inputs = torch.randn(16 * size, 8).npu()
shared = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).npu()
alone = copy.deepcopy(shared)

train(nn.parallel.DistributedDataParallel(shared), inputs[rank::size])
train(alone, inputs)
torch.testing.assert_close(shared.state_dict(), alone.state_dict())
print(f"rank {rank} of {size} on {inputs.device} matches one process")
dist.destroy_process_group()
