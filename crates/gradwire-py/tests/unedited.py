"""Jobs that know nothing of gradwire, for test_run.py. Each prints under a heading of its own.

It forks its own ranks, so that PyTorch is imported once.
"""

import functools
import os
import pickle
import sys
import tempfile

import torch
import torch._dynamo
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
        self.register_buffer("mask", torch.ones(256, 256).tril())

    def forward(self, x):
        return self.layers(x @ self.mask).square().mean()


def train(model, steps=4, kind=torch.optim.AdamW):
    optimizer = kind(model.parameters())
    torch.manual_seed(dist.get_rank())
    for _ in range(steps):
        model.zero_grad()
        model(torch.randn(4, 256)).backward()
        optimizer.step()


def assert_replicas_agree(model):
    own = torch.cat([each.detach().flatten() for each in model.parameters()]).sum(0, keepdim=True)
    everyone = [own.clone() for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, own)
    assert len({each.item() for each in everyone}) == 1


def ddp():
    train(model := DistributedDataParallel(Net()))
    assert_replicas_agree(model)
    assert b"gradwire.torch._ddp" not in pickle.dumps(model)


def unseeded_adagrad():
    train(model := DistributedDataParallel(Net(dist.get_rank())), kind=torch.optim.Adagrad)
    assert_replicas_agree(model)


def compiled():
    train(torch.compile(DistributedDataParallel(Net()), backend="eager"))


def fsdp2(shape=(2,), names=None):
    model, mesh = Net(), init_device_mesh("cpu", shape, mesh_dim_names=names)
    for part in *model.layers, model:
        fully_shard(part, mesh=mesh)
    train(model)


def hsdp():
    fsdp2((2, 1), ("replicate", "shard"))


def hooked(steps_before=0):
    def counting(calls, bucket):
        calls.append(bucket.index())
        return allreduce_hook(None, bucket)

    model, calls = DistributedDataParallel(Net()), []
    train(model, steps_before)
    model.register_comm_hook(calls, counting)
    train(model, 1)
    assert calls


def hooked_later():
    hooked(steps_before=2)


def hooked_by_pytorch():
    model = DistributedDataParallel(Net())
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    train(model)


def compressed_by_hand():
    import gradwire.torch

    state = gradwire.torch.compress(model := DistributedDataParallel(Net()), codec="rot2")
    train(model)
    assert state.step == 4


def joined_at_once():
    with (model := DistributedDataParallel(Net())).join():
        train(model, steps=2 * (1 - dist.get_rank()))
    assert_replicas_agree(model)


def zero():
    sharded = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)
    train(model := DistributedDataParallel(Net()), kind=sharded)
    assert_replicas_agree(model)


def pipeline():
    train(DistributedDataParallel(Net(), process_group=dist.new_subgroups(1)[0]))
    (dist.recv if dist.get_rank() else dist.send)(torch.ones(2**20), 1 - dist.get_rank())


def no_model():
    pass


def never_destroyed():
    ddp()


JOBS = [ddp, unseeded_adagrad, compiled, fsdp2, hsdp, hooked, hooked_later, hooked_by_pytorch]
JOBS += [compressed_by_hand, joined_at_once, zero, pipeline, no_model, never_destroyed]


def run(rank, folder):
    os.environ["GRADWIRE_HOST"] = "ab"[rank]
    for job in JOBS:
        if rank == 0:
            print(f"== {job.__name__}", file=sys.stderr, flush=True)
        dist.init_process_group("gloo", f"file://{folder}/{job.__name__}", rank=rank, world_size=2)
        # Only this makes the ranks' sockets count, which are on the loopback interface.
        sys.modules["gradwire.torch._channel.crossings"].is_between_hosts = lambda *_: True
        job()
        if job is not never_destroyed:
            dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), 2, start_method="fork")
        print("== alone", file=sys.stderr, flush=True)
        dist.init_process_group("gloo", f"file://{folder}/alone", rank=0, world_size=1)
        train(DistributedDataParallel(Net()))
        dist.destroy_process_group()
