"""Gradients that every rank can work out for every other, and a model that has them."""

import functools
import io
import os

import gradwire.torch
import pytest
import torch
import torch.distributed as dist
from ranks import BACKEND, DEVICE
from torch.nn.parallel import DistributedDataParallel

SHAPES = [(96, 128), (128,), (96, 128), (5000,), (32, 16, 3, 3), (96, 128)]
FLOATS = [torch.float32, torch.bfloat16, torch.float16]

needs_nccl = pytest.mark.skipif(BACKEND != "nccl", reason="needs a GPU")


def noise(shape, rank, step=0, index=0):
    generator = torch.Generator().manual_seed(rank + 10 * step + 10_000 * index)
    return torch.randn(shape, generator=generator).to(DEVICE)


def gradients(step, rank=None, shapes=SHAPES):
    rank = dist.get_rank() if rank is None else rank
    return [noise(shape, rank, step, index) for index, shape in enumerate(shapes)]


def mean_gradients(step, ranks=(0, 1, 2), shapes=SHAPES):
    each = [gradients(step, rank, shapes) for rank in ranks]
    return [sum(tensors) / len(ranks) for tensors in zip(*each, strict=True)]


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def assert_error(actual, expected, below, above=0.0):
    """Bounds the squared error over the squared norm."""
    actual, expected = actual.double(), expected.double()
    error = float((actual - expected).square().sum() / expected.square().sum())
    assert above <= error < below, f"the error is {error:.3g}, not in [{above}, {below})"


def assert_same_on_all_ranks(tensor, group=None):
    own = tensor.contiguous().flatten().view(torch.uint8)
    everyone = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, own, group)
    assert all(torch.equal(own, other) for other in everyone)


def reloaded(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def place_on(hosts):
    """Each letter of `hosts` names the host of a rank, until the test ends."""
    os.environ["GRADWIRE_HOST"] = hosts[dist.get_rank()]


@functools.cache
def subgroup(*ranks):
    return dist.new_group(list(ranks))


class Probe(torch.nn.Module):
    """Its gradients are its inputs. A parameter whose input is None goes unused."""

    def __init__(self, shapes):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.zeros(shape) for shape in shapes)

    def forward(self, inputs):
        pairs = zip(self.weights, inputs, strict=True)
        return sum((weight * x).float().sum() for weight, x in pairs if x is not None)


def wrap(module, state, hook=gradwire.torch.hook, **options):
    options.setdefault("bucket_cap_mb", 0.04)
    model = DistributedDataParallel(module.to(DEVICE), **options)
    model.register_comm_hook(state, hook)
    return model


def backward(model, inputs):
    """The gradients after one step."""
    model.zero_grad()
    model(inputs).backward()
    return [p.grad if p.grad is None else p.grad.clone() for p in model.parameters()]
