"""Times DiLoCo's steps on a slow and long link, and fails unless the link costs less than 10%.

    cargo xtask shaped --rate 200mbit --torch \
        python scripts/links/delay.py 50 python scripts/links/sites_speed.py --gpu

The packed change takes half a period to send. With --gpu, both sites train GPT-2 on GPU 0, with a
batch that makes it so, and the yardstick is the same loop without DiLoCo. A GPU's speed drifts,
so that loop runs first and last, and their mean counts. The row for one site shows what the outer
step's arithmetic costs, apart from the link. It is measured again with the GPU to itself, and then
in a loop that waits for the GPU before each optimizer step, which exposes the host's work.

No CPU trains that fast, so there a sleep stands in for each step, and the model is as large as
gives GPT-2's period at this rate. The link and the outer steps are real. Those cost a CPU far more
than a GPU, so the yardstick is then DiLoCo on one site.
"""

import argparse
import copy
import os
import statistics
import time
from typing import Any, NamedTuple

import gpt2
import gradwire.torch
import torch
import torch.distributed as dist

EVERY, WARM_PERIODS, TIMED_PERIODS, MOST_SLOWDOWN = 20, 2, 4, 0.1
ROT3_BYTES_A_VALUE = 388 / 1024
Schemes = dict[str, dict[str, Any] | None]


class Timing(NamedTuple):
    """In seconds a step."""

    step: float
    waiting: float


def stand_in(mbit: int) -> torch.nn.Module:
    """It has 123 million parameters at 200 Mbit/s, about as many as GPT-2. They are a table, since
    a CPU would take longer to flatten matrices than a GPU takes for the period."""
    torch.nn.init.zeros_((table := torch.nn.Embedding(600 * mbit, 1024)).weight)
    return table


class Trainer:
    def __init__(self, is_gpu: bool, mbit: int) -> None:
        torch.manual_seed(0)
        self.model: torch.nn.Module = gpt2.Gpt2().cuda() if is_gpu else stand_in(mbit)
        torch.manual_seed(1 + dist.get_rank())
        self.first_weights = copy.deepcopy(self.model.state_dict()) if is_gpu else {}
        values = sum(each.numel() for each in self.model.parameters())
        self.seconds_to_send = values * ROT3_BYTES_A_VALUE * 8 / (mbit * 1e6)
        self.wanted_step = 2 * self.seconds_to_send / EVERY
        self.is_gpu, self.rows, self.reads_loss = is_gpu, 8, False
        self.timed_ranks = dist.group.WORLD
        # A step's time is not quite in proportion to its rows, so the estimate is repeated.
        for _ in range(3 if is_gpu else 0):
            step = self.timed(self.new_optimizer(), warm=3, steps=10, sites=None).step
            self.rows = max(1, round(self.rows * self.wanted_step / step))

    def slowest(self, seconds: float) -> float:
        dist.all_reduce(most := torch.tensor(seconds), dist.ReduceOp.MAX, self.timed_ranks)
        return float(most)

    def new_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)

    def train(self, optimizer: torch.optim.Optimizer, steps: int) -> float:
        """Gives the time at which the steps have ended. An exchange may still be under way."""
        for _ in range(steps):
            optimizer.zero_grad()
            if self.is_gpu:
                tokens = torch.randint(
                    gpt2.GPT2.vocabulary, (self.rows, gpt2.GPT2.context), device="cuda"
                )
                (loss := self.model(tokens)).backward()
                if self.reads_loss:
                    loss.item()
            else:
                time.sleep(self.wanted_step)
            optimizer.step()
        if self.is_gpu:
            torch.cuda.current_stream().synchronize()
        return time.perf_counter()

    def timed(self, optimizer: torch.optim.Optimizer, warm: int, steps: int, sites: Any) -> Timing:
        def waited() -> float:
            return float(sites.report()["waiting_seconds"]) if sites else 0

        # Sites that share a GPU must start together, or each would have it alone for a while.
        self.slowest(0.0)
        began, before = self.train(optimizer, warm), waited()
        seconds = self.train(optimizer, steps) - began
        return Timing(self.slowest(seconds / steps), self.slowest((waited() - before) / steps))

    def measure(self, settings: dict[str, Any] | None) -> Timing:
        """A step under DiLoCo with these settings, or with None without it."""
        # Equal weights need not cross the link at the start.
        if self.is_gpu:
            self.model.load_state_dict(self.first_weights)
        optimizer, sites = self.new_optimizer(), None
        if settings is not None:
            sites = gradwire.torch.DiLoCo(self.model, optimizer, EVERY, **settings)
        warm = 3 if sites is None else WARM_PERIODS * EVERY
        timing = self.timed(optimizer, warm, TIMED_PERIODS * EVERY, sites)
        if sites is not None:
            sites.synchronize()
            assert sites.skipped == 0
        return timing

    def compare(self, title: str, schemes: Schemes) -> dict[str, float]:
        """Prints and gives each scheme's slowdown."""
        timings = {name: self.measure(settings) for name, settings in schemes.items()}
        plain = statistics.mean(own.step for name, own in timings.items() if "no network" in name)
        slowdowns = {name: own.step / plain - 1 for name, own in timings.items()}
        if dist.get_rank() == 0:
            share = self.seconds_to_send / (EVERY * (plain if self.is_gpu else self.wanted_step))
            print(title.format(share=share))
            for name, own in timings.items():
                line = f"{name:18} {1e3 * own.step:7.1f} ms a step {slowdowns[name]:+7.2%}"
                print(f"{line}, {1e3 * own.waiting:.1f} ms of it waiting", flush=True)
        return slowdowns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", action="store_true", help="train on GPU 0")
    parser.add_argument("--offload", action="store_true", help="also with the state on the host")
    options = parser.parse_args()
    is_gpu, mbit = options.gpu, int(os.environ.get("SHAPED_MBIT", 0))
    if not mbit or os.environ["WORLD_SIZE"] != "2":
        parser.error("run this under `cargo xtask shaped`, with a rate and two hosts")
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    trainer = Trainer(is_gpu, mbit)
    alone = {"process_group": dist.new_subgroups(1)[0]}
    schemes: Schemes = {"no network": None if is_gpu else alone}
    schemes |= {"one site": alone, "gloo": {}} if is_gpu else {"gloo": {}}
    schemes |= {"gloo, offloaded": {"offload": True}} if options.offload else {}
    schemes |= {"no network, again": None} if is_gpu else {"no overlap": {"delay": 0}}
    title = f"{mbit} Mbit/s: the packed change takes {{share:.0%}} of a period's computing to send"
    slowdowns = trainer.compare(title, schemes)
    if is_gpu and dist.get_rank() == 0:
        trainer.timed_ranks = alone["process_group"]
        by_itself: Schemes = {"no network": None, "one site": alone, "no network, again": None}
        trainer.compare(f"With the GPU to itself, and {trainer.rows} rows a step", by_itself)
        trainer.reads_loss = True
        trainer.compare("The same, with loss.item() before optimizer.step()", by_itself)
    dist.barrier()
    dist.destroy_process_group()
    assert all(slowdowns[name] < MOST_SLOWDOWN for name in schemes if name != "no overlap")


if __name__ == "__main__":
    main()
