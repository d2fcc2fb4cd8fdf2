"""Draws loss against wall time on a slow link, for exact DDP, `rot4` DDP and DiLoCo.

    pip install matplotlib
    python scripts/training/sites_loss.py CORPUS --optimizers adamw \
        --schemes ddp ddp,codec=rot4 diloco
    cargo xtask shaped --rate 100mbit --torch \
        python scripts/links/delay.py 50 python scripts/training/sites_time.py CORPUS

A link changes when a step ends, and not what it computes. So this times some steps of each scheme
on the link, and stretches the curves that `sites_loss.py` has left to that pace.
"""

import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from sites_loss import Run, Training, parser_of

PLOT = Path(__file__).resolve().parents[2] / "docs/diloco-loss.png"
NAMES = {"ddp": "exact DDP", "ddp,codec=rot4": "rot4 DDP", "diloco": "DiLoCo"}


def seconds_a_step(training: Training) -> float:
    # DiLoCo's steps differ, so whole periods are timed. The first ones set up the exchanges.
    warm, timed = (5, 30) if training.sites is None else (60, 120)
    ends = []
    for steps in range(warm), range(warm, warm + timed):
        for step in steps:
            training.take(step)
        if training.text.is_cuda:
            torch.cuda.current_stream().synchronize()
        ends.append(time.perf_counter())
    if training.sites is not None:
        training.sites.synchronize()
    return (ends[1] - ends[0]) / timed


def draw(paces: dict[Run, float], corpus: Path, title: str) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="minutes", ylabel="validation loss")
    for run, seconds in paces.items():
        curve = json.loads(run.file(corpus).read_text())["loss"]
        minutes, losses = [int(step) * seconds / 60 for step in curve], list(curve.values())
        axes.plot(
            minutes, losses, ".-", label=f"{NAMES[run.scheme]}, {1e3 * seconds:.0f} ms a step"
        )
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(PLOT, dpi=90)


def main() -> None:
    options = parser_of(__doc__).parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank, sites = dist.get_rank(), dist.get_world_size()
    runs = [Run(options.size, sites, "adamw", 0, scheme) for scheme in NAMES]
    paces = {run: seconds_a_step(Training(run, options)) for run in runs}
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        draw(paces, options.corpus, f"{sites} sites at {os.environ['SHAPED_MBIT']} Mbit/s")


if __name__ == "__main__":
    main()
