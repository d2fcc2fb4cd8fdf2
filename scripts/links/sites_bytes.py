"""Reads the bytes that leave a site from its interface, under exact DDP and under DiLoCo.

    cargo xtask shaped --rate 10gbit --hosts 2,2 --torch python scripts/links/sites_bytes.py

Each host is a site, with DDP or FSDP2 inside if it has several ranks. It fails unless DiLoCo, with
its defaults, sends at least 200 times fewer bytes in a step.
"""

import os

import gradwire.torch
import torch
import torch.distributed as dist
from host_bytes import sent
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

WIDTH, LAYERS, EVERY, LEAST_RATIO = 384, 2, 20, 200


def transformer() -> nn.Module:
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 6, 4 * WIDTH) for _ in range(LAYERS)]
    torch.manual_seed(1 + dist.get_rank())
    return nn.Sequential(*layers)


def train(model: nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> None:
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(2, WIDTH)).sin().mean().backward()
        optimizer.step()


def under_ddp() -> float:
    model = DistributedDataParallel(transformer(), init_sync=False)
    optimizer = torch.optim.SGD(model.parameters())
    # DDP rebuilds its buckets in the second step.
    train(model, optimizer, 2)
    before = sent()
    train(model, optimizer, 3)
    return (sent() - before) / 3


def under_diloco(mesh: DeviceMesh, inside: str) -> float:
    model = transformer()
    if inside == "DDP":
        model = DistributedDataParallel(model, process_group=mesh.get_group("inside"))
    elif inside == "FSDP2":
        fully_shard(model, mesh=mesh["inside"])
    optimizer = torch.optim.SGD(model.parameters())
    sites = gradwire.torch.DiLoCo(model, optimizer, EVERY, process_group=mesh["sites"])
    # Readings are taken after `synchronize`, when nothing is under way. It sends a change of its
    # own, so the bytes of a second call, with no steps before it, are taken off.
    readings = []
    for steps in 0, EVERY, 0:
        train(model, optimizer, steps)
        sites.synchronize()
        readings.append(sent())
    return ((readings[1] - readings[0]) - (readings[2] - readings[1])) / EVERY


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    on_host = int(os.environ["LOCAL_WORLD_SIZE"])
    shape = (dist.get_world_size() // on_host, on_host)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("sites", "inside"))
    exact, values = under_ddp(), sum(each.numel() for each in transformer().parameters())
    for inside in ["DDP", "FSDP2"] if on_host > 1 else ["nothing"]:
        own = under_diloco(mesh, inside)
        if dist.get_rank() == 0:
            print(
                f"{shape[0]} sites x {on_host} ranks, {inside} inside, {values:,} parameters: "
                f"{exact:,.0f} bytes a step under DDP and {own:,.0f} under DiLoCo, "
                f"{exact / own:.0f} times fewer"
            )
        assert exact / own >= LEAST_RATIO
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
