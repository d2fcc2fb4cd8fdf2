"""Times a whole DDP step with each way of sending gradients.

    cargo xtask shaped --torch python scripts/links/ddp_speed.py

The model is an MLP on CPUs and gloo, or with --gpt2 a transformer on GPU 0 and NCCL. The schemes
take turns, so that a disturbance meets them all, and each gives its median.
"""

import argparse
import contextlib
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import gpt2
import gradwire.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

WIDTH, LAYERS = 1024, 12
# The most squared error that each may have, over the squared norm of the exact mean.
ERRORS = {"exact": 1e-12, "bf16": 1e-4, "rot4": 0.03, "rot4 flat": 0.03, "rot2": 0.35}


class Trainer:
    def __init__(self, scheme: str, batch: int | None, is_gpt2: bool, on_gpu: bool) -> None:
        torch.manual_seed(0)
        device = torch.device("cuda" if on_gpu else "cpu")
        if is_gpt2:
            with device:
                module: nn.Module = gpt2.Gpt2()
            self.optimizer: torch.optim.Optimizer = torch.optim.AdamW(
                module.parameters(), lr=1e-4, fused=True
            )
        else:
            module = nn.Sequential(
                *[nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)]
            ).to(device)
            self.optimizer = torch.optim.SGD(module.parameters(), lr=1e-3)
        self.syncing: Callable[[], Any] = contextlib.nullcontext
        self.model = self.wrapped(module, scheme)
        torch.manual_seed(1 + dist.get_rank())
        if is_gpt2:
            self.batch = torch.randint(
                gpt2.GPT2.vocabulary, (batch or 8, gpt2.GPT2.context), device=device
            )
        else:
            self.batch = torch.randn(batch or (8192 if on_gpu else 1), WIDTH, device=device)

    def wrapped(self, module: nn.Module, scheme: str) -> nn.Module:
        # The seed has made the weights alike, so they need not cross the slow link.
        model = DistributedDataParallel(module, gradient_as_bucket_view=True, init_sync=False)
        if scheme == "bf16":
            model.register_comm_hook(None, bf16_compress_hook)
        elif scheme.startswith("rot"):
            codec, _, levels = scheme.partition(" ")
            model.register_comm_hook(
                gradwire.torch.State(codec, levels=levels or "auto"), gradwire.torch.hook
            )
        elif scheme == "alone":
            self.syncing = model.no_sync
        return model

    def steps(self, count: int) -> float:
        """The seconds for each of some steps in a row."""
        self.meet()
        began = time.perf_counter()
        for _ in range(count):
            self.optimizer.zero_grad()
            with self.syncing():
                output = self.model(self.batch)
                (output.square().mean() if output.dim() else output).backward()
            self.optimizer.step()
        self.meet()
        return (time.perf_counter() - began) / count

    def meet(self) -> None:
        if self.batch.is_cuda:
            torch.cuda.synchronize()
        dist.all_reduce(torch.zeros(1))

    def first_gradient(self) -> torch.Tensor:
        self.steps(1)
        return torch.cat([p.grad.flatten() for p in self.model.parameters() if p.grad is not None])


def seconds_on_the_link(trainer: Trainer) -> float:
    """What two ranks take to swap the bytes of a `rot4` gradient, with nothing else to do."""
    size = sum(p.numel() for p in trainer.model.parameters()) * 516 // 1024
    own, times = trainer.batch.new_empty(size, dtype=torch.uint8), []
    both = [own.clone(), own.clone()]
    for _ in range(3):
        trainer.meet()
        began = time.perf_counter()
        dist.all_gather(both, own)
        trainer.meet()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpt2", action="store_true", help="train 124M parameters on a GPU")
    parser.add_argument(
        "--batch", type=int, help="samples for each rank: by default 1, or 8 with --gpt2"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("cpu:gloo,cuda:nccl" if options.gpt2 else "gloo")
    mbit = int(os.environ.get("SHAPED_MBIT", 0))
    trainers = {
        scheme: Trainer(scheme, options.batch, options.gpt2, options.gpt2)
        for scheme in ["alone", *ERRORS]
    }
    gradients = {scheme: trainer.first_gradient() for scheme, trainer in trainers.items()}
    for scheme, limit in ERRORS.items():
        error = (gradients[scheme] - gradients["exact"]).norm() / gradients["exact"].norm()
        assert error**2 < limit, f"{scheme} has error {error**2}"

    is_slow = 0 < mbit < (2000 if options.gpt2 else 500)
    turns, in_a_row = (3, 1) if is_slow else (5, 3)
    # DDP rebuilds its buckets in this step.
    for trainer in trainers.values():
        trainer.steps(1)
    columns = zip(
        *[[t.steps(in_a_row) for t in trainers.values()] for _ in range(turns)], strict=True
    )
    seconds = dict(zip(trainers, map(statistics.median, columns), strict=True))
    if options.gpt2 and dist.get_world_size() == 2:
        seconds["rot4 bytes"] = seconds_on_the_link(trainers["rot4"])
    if dist.get_rank() == 0:
        link = f"{mbit} Mbit/s" if mbit else "loopback"
        share = 1 - seconds["alone"] / seconds["exact"]
        print(
            f"{link}, {dist.get_world_size()} ranks: {share:.0%} of an exact step is communication"
        )
        print("scheme     ms a step  times exact  times bf16")
        for scheme, own in seconds.items():
            exact, bf16 = seconds["exact"] / own, seconds["bf16"] / own
            print(f"{scheme:10} {1e3 * own:9.1f} {exact:12.2f} {bf16:11.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
