"""Reads the bytes that leave each host in a DDP step from its interface.

    cargo xtask shaped --rate 10gbit --hosts 4,4 --torch python scripts/links/host_bytes.py

It fails unless they are within 5% of 2 (H - 1) / H packed gradients for H hosts, and of the count
that the state keeps.
"""

import argparse
import os
from pathlib import Path

import gradwire.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

WIDTH, LAYERS, STEPS = 1024, 4, 3
PACKED = LAYERS * WIDTH * 516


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", action="store_true", help="use NCCL, with all ranks on GPU 0")
    device = "cuda" if parser.parse_args().gpu else "cpu"
    torch.set_num_threads(1)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")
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
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
