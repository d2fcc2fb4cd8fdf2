"""Trains a transformer for 20 tokens a parameter under DDP and under DiLoCo, and compares the loss.

    python scripts/training/corpus.py target/training/long.npz --megabytes 400
    python scripts/training/sites_loss.py target/training/long.npz --jobs 4

A scheme is `ddp`, `ddp,codec=rot4`, or `diloco` with any of its arguments, as in
`diloco,codec=exact,outer_lr=0.5`. Each run leaves a JSON file in the folder `sites` beside the
corpus, and is skipped if that is there. With one seed, all get the same weights and batches.
"""

import argparse
import ast
import itertools
import json
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import gradwire.torch
import torch
import torch._dynamo  # Optimizers need it; imported here, it is loaded once for all ranks.
import torch.distributed as dist
from corpus import windows
from language_model import SIZES, Size, Transformer, evaluating, optimizers, rate_factor
from torch.multiprocessing.spawn import start_processes
from torch.nn.parallel import DistributedDataParallel

EVALUATIONS, TOKENS_A_PARAMETER = 10, 20
# Each size with its rows in a step, over all sites, and its learning rate.
RECIPES = {
    "micro": (Size(512, 32, 48, 2, 2), 32, 5e-3),  # 107,000 parameters
    "tiny": (SIZES["tiny"], 32, 4e-3),
    "small": (SIZES["small"], 256, 3e-3),
}


class Run(NamedTuple):
    size: str
    sites: int
    optimizer: str
    seed: int
    scheme: str

    def file(self, corpus: Path) -> Path:
        return corpus.parent / "sites" / f"{'-'.join(map(str, self))}.json"

    def ranks(self) -> int:
        """Exact DDP is one rank with the whole batch, which gives the same steps sooner."""
        return 1 if self.scheme == "ddp" else self.sites


def settings_of(scheme: str) -> dict[str, Any]:
    pairs = (each.split("=") for each in scheme.split(",")[1:])
    return {name: text if name == "codec" else ast.literal_eval(text) for name, text in pairs}


class Training:
    """One rank's part of a run."""

    def __init__(self, run: Run, options: argparse.Namespace) -> None:
        (size, rows, self.rate), device = RECIPES[run.size], torch.device(options.device)
        self.text, self.held_out = windows(options.corpus, size.context, device)
        torch.manual_seed(run.seed)
        self.module = Transformer(size).to(device)
        parameters = sum(each.numel() for each in self.module.parameters())
        self.steps = TOKENS_A_PARAMETER * parameters // (rows * size.context)
        self.passes = -(-self.steps * rows // len(self.text))
        order = torch.cat([torch.randperm(len(self.text)) for _ in range(self.passes)])
        picks = order[: self.steps * rows].view(self.steps, dist.get_world_size(), -1)
        self.picks = picks[:, dist.get_rank()].to(device)
        if device.type == "cuda":
            self.module.capture(self.text[self.picks[0]], compiles=True)
        self.model: torch.nn.Module = self.module
        self.optimizers, self.sites = optimizers(self.module, run.optimizer, self.rate), None
        settings = settings_of(run.scheme)
        if run.scheme.startswith("diloco"):
            self.sites = gradwire.torch.DiLoCo(self.module, self.optimizers, **settings)
        elif dist.get_world_size() > 1:
            self.model = DistributedDataParallel(self.module)
            if settings:
                gradwire.torch.compress(self.model, self.optimizers, **settings)

    def take(self, step: int) -> None:
        batch = self.text[self.picks[step]]
        self.model.zero_grad()
        self.model(batch[:, :-1], batch[:, 1:]).backward()
        torch.nn.utils.clip_grad_norm_(self.module.parameters(), 1.0, foreach=True)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self.rate * rate_factor(step, self.steps)
            optimizer.step()

    def validation_loss(self) -> float:
        own = self.held_out[dist.get_rank() :: dist.get_world_size()]
        with evaluating(self.module):
            loss = self.module(own[:, :-1], own[:, 1:]).cpu()
        dist.all_reduce(loss)
        return round(float(loss) / dist.get_world_size(), 5)


def train(run: Run, options: argparse.Namespace) -> dict[str, Any]:
    training, curve = Training(run, options), {}
    for step in range(1, training.steps + 1):
        training.take(step - 1)
        # Earlier evaluations see each site's own weights, so that they add no exchange.
        if step == training.steps and training.sites is not None:
            training.sites.synchronize()
        if step * EVALUATIONS % training.steps < EVALUATIONS:
            curve[step] = training.validation_loss()
    return {**run._asdict(), "loss": curve, "passes": training.passes}


def work(rank: int, run: Run, options: argparse.Namespace, store: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("high" if options.device == "cuda" else "highest")
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=run.ranks())
    text = json.dumps(train(run, options))
    if rank == 0:
        run.file(options.corpus).parent.mkdir(exist_ok=True)
        run.file(options.corpus).write_text(text)
        print(text, flush=True)
    dist.destroy_process_group()


def print_table(runs: list[Run], corpus: Path) -> None:
    final = {run: [*json.loads(run.file(corpus).read_text())["loss"].values()][-1] for run in runs}
    print("| optimizer | seed | scheme | final loss | against DDP |\n" + "| --- " * 5 + "|")
    for run, loss in final.items():
        ddp = final.get(run._replace(scheme="ddp"))
        gap = f"{loss / ddp - 1:+.2%}" if ddp else ""
        print(f"| {run.optimizer} | {run.seed} | `{run.scheme}` | {loss:.4f} | {gap} |")


def parser_of(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--size", choices=RECIPES, default="small")
    return parser


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--sites", type=int, choices=[2, 4, 8], default=2)
    parser.add_argument(
        "--optimizers", nargs="+", choices=["adamw", "muon"], default=["adamw", "muon"]
    )
    parser.add_argument("--schemes", nargs="+", default=["ddp", "diloco", "diloco,codec=exact"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    options = parser.parse_args()
    choices = itertools.product(options.optimizers, options.seeds, options.schemes)
    runs = [Run(options.size, options.sites, *choice) for choice in choices]
    waiting = [run for run in runs if not run.file(options.corpus).exists()]
    running: list[Any] = []
    with tempfile.TemporaryDirectory() as scratch:
        while waiting or running:
            if waiting and len(running) < options.jobs:
                run = waiting.pop(0)
                arguments = (run, options, f"{scratch}/{len(waiting)}")
                running.append(start_processes(work, arguments, run.ranks(), False, True, "fork"))
            else:
                running = [each for each in running if not each.join(timeout=0.2)]
    print_table(runs, options.corpus)


if __name__ == "__main__":
    main()
