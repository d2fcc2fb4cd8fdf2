"""Trains a language model with each way of sending gradients, and compares the losses.

    python scripts/training/corpus.py target/training/small.npz
    python scripts/training/study.py target/training/small.npz --optimizers muon \\
        --schemes exact auto rot4+feedback --seeds 0 1 2

A scheme is `exact`, `auto` for what the product chooses for the optimizer, or a codec. A codec may
be followed by `/CODEC` for the mean, and by these:

    +feedback  error feedback, with the decay and the bfloat16 that the product chooses
    +whole     residuals in float32 and without decay
    +plain     no row scales
    +whiten    the trial in whitening.py

Given several `--rates`, the exact run tries each with the first seed, and all others take the best.
Ranks are simulated in one process. Under torchrun they are real, and `--fsdp` shards the model.
With one seed, all schemes get the same weights and batches. Each run prints a line of JSON.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple

import gradwire.torch
import torch
import torch.distributed as dist
from corpus import windows
from language_model import SIZES, Transformer, evaluating, optimizers, rate_factor
from pretrained import Pretrained
from simulated import SimulatedRanks
from torch import Tensor, nn
from whitening import Whitening

Backward = Callable[[Tensor], None]
"""Takes every rank's rows of tokens, and leaves the mean of their gradients in the model."""


class Trial(NamedTuple):
    optimizer: str
    rate: float
    scheme: str
    seed: int


def settings_of(trial: Trial, steppers: list[torch.optim.Optimizer]) -> dict[str, Any]:
    codecs, *extras = trial.scheme.split("+")
    if unknown := set(extras) - {"feedback", "whole", "plain", "whiten"}:
        raise ValueError(f"{trial.scheme} has unknown parts: {unknown}")
    settings = {"optimizer": steppers, "seed": trial.seed, "row_scales": "plain" not in extras}
    if codecs != "auto":
        settings |= dict(zip(("codec", "gather_codec"), codecs.split("/"), strict=False))
    if "feedback" in extras:
        settings["error_feedback"] = True
    if "whole" in extras:
        settings |= {"feedback_decay": 1, "residual_dtype": torch.float32}
    return settings


def loss_of(model: nn.Module, rows: Tensor) -> Tensor:
    """In mixed precision, where the processor has instructions for bfloat16."""
    is_fast = rows.is_cuda or torch.cpu._is_avx512_bf16_supported()
    with torch.autocast(rows.device.type, torch.bfloat16, enabled=is_fast):
        loss: Tensor = model(rows[:, :-1], rows[:, 1:])
    return loss


def simulated(model: Any, state: gradwire.torch.State, ranks: int, whitens: bool) -> Backward:
    parameters = [each for each in model.parameters() if each.requires_grad]
    network, inner = SimulatedRanks(model, state, ranks), set(model.blocks.parameters())
    whitened = {
        index: Whitening(each.detach())
        for index, each in enumerate(parameters)
        if whitens and each.dim() == 2 and each in inner
    }

    def gradients(rows: Tensor) -> Sequence[Tensor]:
        own = torch.autograd.grad(loss_of(model, rows), parameters)
        for index, whitening in whitened.items():
            whitening.apply(own[index])
        return own

    def backward(batches: Tensor) -> None:
        means = network.mean(map(gradients, batches))
        for index, whitening in whitened.items():
            whitening.undo(means[index])
        for parameter, gradient in zip(parameters, means, strict=True):
            parameter.grad = gradient

    return backward


def real(model: nn.Module) -> Backward:
    return lambda batches: loss_of(model, batches[dist.get_rank()]).backward()


def wrapped(model: Any, shards: bool) -> nn.Module:
    if not shards:
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    for module in (*model.blocks, model):
        fully_shard(module)
    sharded: nn.Module = model
    return sharded


def train(options: argparse.Namespace, trial: Trial) -> dict[str, Any]:
    began, device = time.monotonic(), torch.device(options.device)
    torch.manual_seed(trial.seed)
    size = SIZES.get(options.model)
    bare: Any = (Transformer(size) if size else Pretrained(options.model, options.lora)).to(device)
    training, held_out = windows(options.corpus, size.context if size else options.context, device)
    # Every row is seen once before any is seen again.
    count = options.steps * options.ranks * options.batch
    order = torch.cat([torch.randperm(len(training)) for _ in range(-(-count // len(training)))])
    picks = order[:count].view(options.steps, options.ranks, -1).to(device)

    if size and device.type == "cuda" and not options.fsdp:
        bare.capture(training[picks[0, 0]], options.compile)
    model = wrapped(bare, options.fsdp) if dist.is_initialized() else bare
    steppers = optimizers(bare, trial.optimizer, trial.rate)
    settings = settings_of(trial, steppers)
    if dist.is_initialized():
        if trial.scheme == "exact":
            settings["weight_codec"] = "exact"
        state = gradwire.torch.compress(model, **settings)
        backward = real(model)
    else:
        state = gradwire.torch.State(**settings)
        backward = simulated(model, state, options.ranks, "+whiten" in trial.scheme)

    for step, pick in enumerate(picks):
        model.zero_grad()
        backward(training[pick])
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for stepper in steppers:
            for group in stepper.param_groups:
                group["lr"] = trial.rate * rate_factor(step, options.steps)
            stepper.step()
    bits = 32 * state.bytes_sent / (state.bytes_sent + state.bytes_saved)
    with evaluating(model):
        loss = mean(float(loss_of(model, rows)) for rows in held_out[: options.held_out].split(16))
    result = {
        **trial._asdict(),
        "bits": bits,
        "loss": loss,
        "seconds": round(time.monotonic() - began),
    }
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(json.dumps(result), flush=True)
    return result


def print_table(results: list[dict[str, Any]]) -> None:
    """A gap is to the exact run with the same seed, and its spread is a standard deviation."""
    print("| optimizer | rate | scheme | bits a value | loss | over exact | spread |")
    losses = {tuple(each[key] for key in Trial._fields): each["loss"] for each in results}
    for (optimizer, rate, scheme), group in itertools.groupby(
        results, lambda each: (each["optimizer"], each["rate"], each["scheme"])
    ):
        runs = list(group)
        gaps = [
            each["loss"] / losses.get((optimizer, rate, "exact", each["seed"]), float("nan")) - 1
            for each in runs
        ]
        spread = f"{stdev(gaps):.2%}" if len(gaps) > 1 and gaps[0] == gaps[0] else ""
        print(
            f"| {optimizer} | {rate} | `{scheme}` | {runs[0]['bits']:.2f} | "
            f"{mean(each['loss'] for each in runs):.4f} | {mean(gaps):+.2%} | {spread} |"
        )


def tuned_runs(options: argparse.Namespace, run_all: Any) -> list[dict[str, Any]]:
    """`run_all` is like `map`."""
    run, rates = partial(train, options), dict.fromkeys(options.optimizers, options.rates[0])
    done: dict[Trial, dict[str, Any]] = {}
    if len(options.rates) > 1:
        choices = itertools.product(options.optimizers, options.rates)
        trials = [Trial(*choice, "exact", options.seeds[0]) for choice in choices]
        done = dict(zip(trials, run_all(run, trials), strict=True))
        for optimizer in rates:
            own = [each for each in trials if each.optimizer == optimizer]
            rates[optimizer] = min((done[each]["loss"], each.rate) for each in own)[1]
    trials = [
        Trial(optimizer, rates[optimizer], scheme, seed)
        for optimizer, scheme, seed in itertools.product(rates, options.schemes, options.seeds)
    ]
    missing = [each for each in trials if each not in done]
    done |= zip(missing, run_all(run, missing), strict=True)
    return [done[each] for each in trials]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("corpus", type=Path, help="made by corpus.py, for this model's vocabulary")
    parser.add_argument("--model", default="small", help=f"{', '.join(SIZES)}, or a pretrained one")
    parser.add_argument("--lora", type=int, default=0, help="the rank, for a pretrained model")
    parser.add_argument("--context", type=int, default=128, help="for a pretrained model")
    parser.add_argument("--optimizers", nargs="+", choices=["adamw", "muon"], default=["adamw"])
    parser.add_argument("--rates", nargs="+", type=float, default=[2e-3])
    parser.add_argument("--schemes", nargs="+", default=["exact", "auto"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--ranks", type=int, default=int(os.environ.get("WORLD_SIZE", 4)))
    parser.add_argument("--batch", type=int, default=16, help="rows for each rank")
    parser.add_argument("--held-out", type=int, default=512, help="rows for the validation loss")
    parser.add_argument("--fsdp", action="store_true", help="under torchrun, shard the model")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--jobs", type=int, default=1, help="simulated runs at once")
    parser.add_argument("--compile", action="store_true", help="on a GPU, use torch.compile")
    options = parser.parse_args()
    is_real = "RANK" in os.environ
    if is_real and (options.jobs > 1 or any("+whiten" in each for each in options.schemes)):
        parser.error("--jobs and +whiten are for simulated ranks")
    if options.fsdp and not is_real:
        parser.error("--fsdp needs real ranks; start this with torchrun")
    if is_real:
        dist.init_process_group("gloo" if options.device == "cpu" else "nccl")
    if options.jobs > 1:
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            results = tuned_runs(options, pool.map)
    else:
        results = tuned_runs(options, map)
    if not is_real or dist.get_rank() == 0:
        print_table(results)
    if is_real:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
