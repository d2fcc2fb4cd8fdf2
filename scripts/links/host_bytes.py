"""Reads the bytes that leave each host in a DDP step from its interface.

    cargo xtask shaped --rate 10gbit --hosts 4,4 --torch python scripts/links/host_bytes.py

It fails unless they are within 5% of 2 (H - 1) / H packed gradients for H hosts, and of the count
that the state keeps. With --sharded it reads them under FSDP2 and HSDP instead, on two like hosts.
"""

import argparse
import os
from pathlib import Path

import gradwire.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

WIDTH, LAYERS, STEPS = 1024, 4, 3
PACKED = LAYERS * WIDTH * 516
MOST_BYTES_A_PARAMETER = {
    ("FSDP2", "lossless"): 0.55,
    ("FSDP2", "exact"): 2.35,
    ("FSDP2", "rot8"): 1.4,
    ("HSDP", "lossless"): 0.55,
}
"""By the layout and the codec of the weights, which are gathered in bf16. AdamW's rate is 3e-4."""


def sent() -> int:
    """The bytes that this host's interface has sent, once every rank has come here."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    dist.all_reduce(torch.zeros(1))
    table = Path("/proc/self/net/dev").read_text()
    dist.all_reduce(torch.zeros(1))
    return int(table.partition("wire:")[2].split()[8])


def measure(levels: str, device: str) -> tuple[float, float]:
    """The packed gradients that leave this host in a step: on the interface, and by the state."""
    layers = [nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)]
    model = DistributedDataParallel(nn.Sequential(*layers).to(device), init_sync=False)
    state = gradwire.torch.State(levels=levels)
    model.register_comm_hook(state, gradwire.torch.hook)

    def train(steps: int) -> None:
        for _ in range(steps):
            model(torch.randn(1, WIDTH, device=device)).sum().backward()

    # DDP rebuilds its buckets in the second step.
    train(2)
    before, counted_before = sent(), state.bytes_between_hosts
    train(STEPS)
    measured = sent() - before
    counted = torch.zeros(dist.get_world_size())
    host = int(os.environ["GROUP_RANK"])
    counted[host] = state.bytes_between_hosts - counted_before
    dist.all_reduce(counted)
    return measured / STEPS / PACKED, float(counted[host]) / STEPS / PACKED


def meshes(device: str) -> dict[str, DeviceMesh]:
    """For FSDP2 over all ranks, and for HSDP with one replica on each host."""
    ranks, on_host = dist.get_world_size(), int(os.environ["LOCAL_WORLD_SIZE"])
    replicas = init_device_mesh(
        device, (ranks // on_host, on_host), mesh_dim_names=("replicate", "shard")
    )
    return {"FSDP2": init_device_mesh(device, (ranks,)), "HSDP": replicas}


def check_sharded(device: str) -> None:
    mesh_of, policy = meshes(device), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for (layout, weight_codec), most in MOST_BYTES_A_PARAMETER.items():
        model = nn.Sequential(*[nn.Linear(WIDTH, WIDTH, device=device) for _ in range(LAYERS)])
        for part in [*model, model]:
            fully_shard(part, mesh=mesh_of[layout], mp_policy=policy)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
        gradwire.torch.compress(model, optimizer, weight_codec=weight_codec)
        counts = []
        for steps in 2, STEPS:
            for _ in range(steps):
                model(torch.randn(1, WIDTH, device=device)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            counts.append(sent())
        each = (counts[1] - counts[0]) / STEPS / sum(p.numel() for p in model.parameters())
        if os.environ["LOCAL_RANK"] == "0":
            print(
                f"{device}, {layout}, {weight_codec} weights: {each:.3f} bytes for each parameter"
            )
        assert each <= most


def check_replicated(device: str) -> None:
    host = torch.tensor(int(os.environ["GROUP_RANK"]))
    last = host.clone()
    dist.all_reduce(last, dist.ReduceOp.MAX)
    least = 2 * int(last) / (int(last) + 1)
    (measured, counted), (flat, _) = measure("auto", device), measure("flat", device)
    if os.environ["LOCAL_RANK"] == "0":
        print(
            f"{device}, host {host} with {os.environ['LOCAL_WORLD_SIZE']} ranks: "
            f"{measured:.3f} packed gradients, where {least:.3f} would do; {flat:.3f} if flat"
        )
    assert abs(measured / least - 1) < 0.05 and abs(measured / counted - 1) < 0.05, (
        measured,
        counted,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", action="store_true", help="use NCCL, with all ranks on GPU 0")
    parser.add_argument("--sharded", action="store_true", help="check FSDP2 and HSDP, and not DDP")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.gpu:
        torch.zeros(1, device="cuda:0")
    dist.init_process_group("cpu:gloo,cuda:nccl" if options.gpu else "gloo")
    (check_sharded if options.sharded else check_replicated)("cuda" if options.gpu else "cpu")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
