"""Times a whole DDP step on CPUs and gloo, with each way of sending gradients.

    cargo xtask shaped --torch python scripts/ddp_speed.py

The schemes take turns, so that a disturbance meets them all, and each gives its median.
"""

import argparse
import contextlib
import os
import statistics
import time

import gradwire.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

WIDTH, LAYERS = 1024, 12
# The most squared error that each may have, over the squared norm of the exact mean.
ERRORS = {"exact": 1e-12, "bf16": 1e-4, "rot4": 0.03, "rot2": 0.35, "rot1": 1.7}


class Trainer:
    def __init__(self, scheme: str, batch: int) -> None:
        torch.manual_seed(0)
        layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)]
        self.model = DistributedDataParallel(nn.Sequential(*layers), gradient_as_bucket_view=True)
        if scheme == "bf16":
            self.model.register_comm_hook(None, bf16_compress_hook)
        elif scheme.startswith("rot"):
            self.model.register_comm_hook(gradwire.torch.State(scheme), gradwire.torch.hook)
        self.syncing = self.model.no_sync if scheme == "alone" else contextlib.nullcontext
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        torch.manual_seed(1 + dist.get_rank())
        self.batch = torch.randn(batch, WIDTH)

    def step(self) -> float:
        dist.barrier()
        began = time.perf_counter()
        self.optimizer.zero_grad()
        with self.syncing():
            self.model(self.batch).square().mean().backward()
        self.optimizer.step()
        dist.barrier()
        return time.perf_counter() - began

    def first_gradient(self) -> torch.Tensor:
        self.step()
        return torch.cat([p.grad.flatten() for p in self.model.parameters() if p.grad is not None])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=1, help="more makes a step compute more")
    batch = parser.parse_args().batch
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    mbit = int(os.environ.get("SHAPED_MBIT", 0))
    trainers = {scheme: Trainer(scheme, batch) for scheme in ["alone", *ERRORS]}
    gradients = {scheme: trainer.first_gradient() for scheme, trainer in trainers.items()}
    for scheme, limit in ERRORS.items():
        error = (gradients[scheme] - gradients["exact"]).norm() / gradients["exact"].norm()
        assert error**2 < limit, f"{scheme} has error {error**2}"

    # DDP rebuilds its buckets in the first of these turns, which is not counted.
    turns = [[t.step() for t in trainers.values()] for _ in range(6 if 0 < mbit < 500 else 16)]
    columns = zip(*turns[1:], strict=True)
    seconds = dict(zip(trainers, map(statistics.median, columns), strict=True))
    if dist.get_rank() == 0:
        link = f"{mbit} Mbit/s" if mbit else "loopback"
        share = 1 - seconds["alone"] / seconds["exact"]
        print(
            f"{link}, {dist.get_world_size()} ranks: {share:.0%} of an exact step is communication"
        )
        print("scheme  ms a step  times exact  times bf16")
        for scheme, own in seconds.items():
            exact, bf16 = seconds["exact"] / own, seconds["bf16"] / own
            print(f"{scheme:7} {1e3 * own:9.1f} {exact:12.2f} {bf16:11.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
