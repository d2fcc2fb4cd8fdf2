"""A script for `accelerate launch`, whose options choose FSDP2."""

import sys

import bytes_task
import torch
from accelerate import Accelerator, DistributedType, PartialState
from torch.utils.data import DataLoader, TensorDataset

STEPS, SAVED_AT, BATCH = 60, 30, 4

if not torch.cuda.is_available():
    # Accelerate offers FSDP only on accelerators, though PyTorch runs it on CPUs too.
    PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU
accelerator, model = Accelerator(), bytes_task.model()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
rows = TensorDataset(bytes_task.rows("train", STEPS * BATCH * accelerator.num_processes))
model, optimizer, batches = accelerator.prepare(model, optimizer, DataLoader(rows, BATCH))

first = SAVED_AT if "--resume" in sys.argv else 0
if first:
    accelerator.load_state("out")
for step, (batch,) in enumerate(accelerator.skip_first_batches(batches, first), first + 1):
    accelerator.backward(model(batch))
    optimizer.step()
    optimizer.zero_grad()
    if step == SAVED_AT:
        accelerator.save_state("out")
with torch.no_grad():
    loss = model(bytes_task.rows("test", 128).to(accelerator.device))
accelerator.print(f"loss {loss.item():.4f}")
accelerator.end_training()
