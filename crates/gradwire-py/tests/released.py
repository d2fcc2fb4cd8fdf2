"""The job whose states `data/states-0.1.0.pt` holds. Version 0.1.0 made that file; keep it."""

import torch
import torch.distributed as dist
from gradwire.torch import all_reduce
from ranks import DEVICE
from support import backward, flat

SHAPES = [(32, 130), (64,), (4200,)]
SETTINGS = [{}, {"codec": "rot2", "error_feedback": True}]


def pattern(shape, step, index):
    """Whole numbers, which are the same under every version of PyTorch."""
    places = torch.arange(torch.Size(shape).numel()) + 7 * dist.get_rank() + 31 * step + 101 * index
    return (places**2 % 97 - 48).float().reshape(shape).to(DEVICE)


def take_step(model, state, step):
    gradients = backward(model, [pattern(shape, step, i) for i, shape in enumerate(SHAPES)])
    loose = pattern((4100,), step, 9)
    all_reduce(loose, state, name="outer")
    return flat([*gradients, loose]).cpu()
