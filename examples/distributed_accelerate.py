"""accelerate on two NPUs, checked against one process that sees the whole batch.

NPU_SOC=950 accelerate launch --num_processes 2 examples/distributed_accelerate.py
"""

import copy
import tempfile

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from torch import nn
from torch.utils.data import DataLoader

accelerator = Accelerator()
torch.manual_seed(0)
inputs = torch.randn(32, 8)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))

alone = copy.deepcopy(model)
optimizer = torch.optim.AdamW(alone.parameters())
for batch in inputs.split(4 * accelerator.num_processes):
    alone(batch).square().mean().backward()
    nn.utils.clip_grad_norm_(alone.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()

model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), DataLoader(inputs, 4))
for batch in loader:
    accelerator.backward(model(batch).square().mean())
    accelerator.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()

with tempfile.TemporaryDirectory() as own_folder:
    (folder,) = broadcast_object_list([own_folder])
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    accelerator.load_state(folder)
    accelerator.wait_for_everyone()

with torch.no_grad():
    outputs = torch.cat([accelerator.gather_for_metrics(model(batch)) for batch in loader])
    torch.testing.assert_close(outputs.cpu(), alone(inputs))
accelerator.print(f"{accelerator.distributed_type.value} over {torch.distributed.get_backend()} matches one process")
accelerator.end_training()
