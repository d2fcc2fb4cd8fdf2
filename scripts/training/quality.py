"""Trains real models under DDP on four ranks, with each way of sending gradients.

    pip install tokenizers scikit-learn
    python scripts/training/corpus.py target/training/small.npz
    python scripts/training/quality.py target/training --groups 4
    python scripts/training/quality_report.py target/training

Each run leaves a JSON file in the folder, and is skipped if that is there. The ranks talk through
gloo, so they can share one GPU. With one seed, all schemes get the same weights and batches.
"""

import argparse
import itertools
import json
import math
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gradwire.torch
import torch
import torch._dynamo  # DDP needs it; imported here, it is loaded once for all ranks.
import torch.distributed as dist
from language_model import rate_factor
from quality_tasks import TASKS, Digits, Text
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.multiprocessing.spawn import start_processes
from torch.nn.parallel import DistributedDataParallel

RANKS, EVALUATIONS = 4, 8
SCHEMES = ["powersgd-warm", "exact", "rot4", "rot2", "bf16", "cntk1", "rot1", "powersgd"]
ROT2_SHARE = 260 / 4096


def powersgd_rank(model: torch.nn.Module) -> int:
    """The least rank that sends as many bytes for the matrices as `rot2` does."""
    matrices = [p.flatten(1) for p in model.parameters() if p.dim() > 1 and p.numel() >= 4096]
    values, edges = sum(m.numel() for m in matrices), sum(sum(m.shape) for m in matrices)
    return math.ceil(ROT2_SHARE * values / edges)


def attach(
    model: DistributedDataParallel, scheme: str, seed: int, steps: int
) -> Callable[[], float]:
    """Registers the scheme's hook. The result gives the share of exact's bytes that it sent."""
    if scheme == "exact":
        return lambda: 1.0
    if scheme == "bf16":
        model.register_comm_hook(None, default_hooks.bf16_compress_hook)
        return lambda: 0.5
    if scheme.startswith("powersgd"):
        # PyTorch advises exact steps for the first tenth, and needs two at least.
        start = max(2, steps // 10) if scheme == "powersgd-warm" else 2
        low_rank = powerSGD_hook.PowerSGDState(
            None, powersgd_rank(model), start, random_seed=seed, batch_tensors_with_same_shape=True
        )
        model.register_comm_hook(low_rank, powerSGD_hook.powerSGD_hook)
        return lambda: (start + (steps - start) / low_rank.compression_stats()[0]) / steps
    state = gradwire.torch.State(scheme, seed=seed, row_scales=False)
    model.register_comm_hook(state, gradwire.torch.hook)
    return lambda: state.bytes_sent / (state.bytes_sent + state.bytes_saved)


@torch.no_grad()
def validation_loss(module: torch.nn.Module, task: Text | Digits) -> float:
    module.eval()
    loss = module(*(part[dist.get_rank() :: RANKS] for part in task.validation)).cpu()
    module.train()
    dist.all_reduce(loss)
    return float(loss) / RANKS


def train(task: Text | Digits, scheme: str, seed: int, steps: int) -> dict[str, Any]:
    began, device = time.monotonic(), task.training[0].device
    torch.manual_seed(seed)
    module = task.model().to(device)
    picks = torch.randint(len(task.training[0]), (steps, RANKS, task.batch))
    picks = picks[:, dist.get_rank()].to(device)
    if device.type == "cuda":
        # Processes take turns on a shared GPU, so each should bring a whole pass at once.
        torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
        torch.cuda.make_graphed_callables(module, tuple(part[picks[0]] for part in task.training))
    # One bucket, since PowerSGD's hook hangs on gloo with several.
    model = DistributedDataParallel(module, bucket_cap_mb=100)
    share_sent = attach(model, scheme, seed, steps)
    optimizer = task.optimizer(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_factor(step, steps))
    curve = {}
    for step, pick in enumerate(picks, 1):
        optimizer.zero_grad()
        model(*(part[pick] for part in task.training)).backward()
        if task.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), task.clip)
        optimizer.step()
        schedule.step()
        if step * EVALUATIONS % steps == 0:
            curve[step] = round(validation_loss(module, task), 5)
    return {"bytes": round(share_sent(), 4), "loss": curve, "seconds": time.monotonic() - began}


def work(process: int, options: argparse.Namespace, scratch: str, deadline: float) -> None:
    group, rank = divmod(process, RANKS)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("high" if options.device == "cuda" else "highest")
    dist.init_process_group("gloo", f"file://{scratch}/{group}", rank=rank, world_size=RANKS)
    device = torch.device(options.device)
    tasks = {name: TASKS[name](options.folder, device) for name in options.tasks}
    for name, seed, scheme in itertools.product(tasks, options.seeds, options.schemes):
        path = options.folder / f"{name}-{scheme}-{seed}.json"
        wanted = rank == 0 and time.monotonic() < deadline and not path.exists()
        ours = torch.tensor(wanted and claim(Path(scratch, path.name)), dtype=torch.uint8)
        dist.broadcast(ours, 0)
        if ours:
            result = train(tasks[name], scheme, seed, options.steps or tasks[name].steps)
            if rank == 0:
                text = json.dumps({"task": name, "scheme": scheme, "seed": seed, **result})
                path.write_text(text)
                print(text, flush=True)
    dist.destroy_process_group()


def claim(path: Path) -> bool:
    """True for the first group that asks."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--groups", type=int, default=1, help="runs at once, of four ranks each")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--schemes", nargs="+", default=SCHEMES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, help="for a trial; a multiple of 8")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no run after this")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (options, scratch, time.monotonic() + options.seconds)
        processes = RANKS * options.groups
        start_processes(work, arguments, processes, start_method="fork")


if __name__ == "__main__":
    main()
