"""Trains a small network with compressed gradients, on GPUs if there are any.

torchrun --standalone --nproc-per-node 2 train.py
"""

import os

import gradwire.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    gpus = torch.cuda.device_count()
    device = torch.device(f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu")
    if gpus:
        torch.cuda.set_device(device)
    # NCCL wants a GPU for each rank.
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")

    torch.manual_seed(0)
    teacher = nn.Linear(64, 16).requires_grad_(False).to(device)
    layers = [nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 16)]
    model = DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    state = gradwire.torch.compress(model, optimizer)

    torch.manual_seed(1 + dist.get_rank())
    for step in range(101):
        batch = torch.randn(32, 64, device=device)
        loss = nn.functional.mse_loss(model(batch), teacher(batch))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and step % 20 == 0:
            print(f"step {step:3} on {device}: loss {loss.item():.4f}")

    if dist.get_rank() == 0:
        print(state.report())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
