"""What the tests of DiLoCo share: a small model, and batches that every rank can work out."""

import io

import torch
import torch.distributed as dist
from gradwire.torch import DiLoCo
from ranks import DEVICE
from support import flat, noise
from torch import nn


class Net(nn.Module):
    def __init__(self, seed=0, normed=False):
        super().__init__()
        torch.manual_seed(seed)
        middle = nn.BatchNorm1d(161) if normed else nn.Identity()
        self.layers = nn.Sequential(nn.Linear(128, 161), middle, nn.Tanh(), nn.Linear(161, 64))
        self.to(DEVICE)

    def forward(self, x):
        x = x.to(self.layers[0].weight.dtype)
        return (self.layers(x) - x[:, :64]).float().square().mean()


def batch(step, rank=None):
    return noise((8, 128), dist.get_rank() if rank is None else rank, step)


def train(model, optimizer, steps, rank=None):
    for step in steps:
        model.zero_grad()
        model(batch(step, rank)).backward()
        for each in optimizer if isinstance(optimizer, list) else [optimizer]:
            each.step()


def job(model=None, **settings):
    model = Net(normed=True) if model is None else model
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    return model, optimizer, DiLoCo(model, optimizer, **{"every": 4, **settings})


def weights(model):
    tensors = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return flat(tensors).detach().clone()


def everything(model):
    return flat([weights(model), *model.buffers()])


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
