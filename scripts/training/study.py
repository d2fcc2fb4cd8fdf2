"""Trains a language model with each way of sending gradients, and compares the losses.

    python scripts/training/corpus.py target/training/small.npz
    torchrun --standalone --nproc-per-node 4 scripts/training/study.py target/training/small.npz \\
        --optimizers muon --schemes exact auto rot4,error_feedback=True diloco --seeds 0 1 2

A scheme is one of these, and may be followed by arguments, as in `diloco,codec=exact,delay=0`:

    exact      plain DDP or FSDP2. One rank with the whole batch gives the same, and sooner
    auto       `compress`, which chooses for the optimizer
    a codec    `compress` with that codec
    diloco     `DiLoCo`, with each rank as a site
    bf16       PyTorch's hook
    powersgd   PyTorch's hook, sending as much as `rot2`; `start=N` makes its first steps exact

Given several `--rates`, the exact run tries each with the first seed, and all others take the best.
An optimizer may bring its own, and arguments, as in `timm.optim.Lamb@0.02` or `adamw,beta2=0.99`.
With one seed, all schemes get the same weights and batches. Each run prints a line of JSON.
"""

import argparse
import ast
import contextlib
import functools
import itertools
import json
import math
import os
import pkgutil
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple

import gradwire.torch
import torch
import torch.distributed as dist
from corpus import windows
from language_model import SIZES, Transformer
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim import Optimizer

ROT2_SHARE = 260 / 4096


class Trial(NamedTuple):
    optimizer: str
    rate: float
    scheme: str
    seed: int


class Pretrained(nn.Module):
    """A model like Llama or Pythia. With a rank, only LoRA (Hu and others, 2021) trains."""

    def __init__(self, name: str, lora_rank: int) -> None:
        from peft import LoraConfig, inject_adapter_in_model
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.blocks = self.model.base_model.layers
        if lora_rank:
            lora = LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear")
            inject_adapter_in_model(lora, self.model)

    def forward(self, rows: Tensor) -> Tensor:
        logits = self.model(rows[:, :-1], use_cache=False).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def optimizers_of(model: Any, trial: Trial) -> list[Optimizer]:
    """`adamw`; `muon` for the blocks' matrices beside AdamW for the rest, at one rate; or a class,
    such as `timm.optim.Lamb`, for all parameters."""
    trained = [each for each in model.parameters() if each.requires_grad]
    inner = {each for each in model.blocks.parameters() if each.dim() == 2}
    matrices, others = [p for p in trained if p in inner], [p for p in trained if p not in inner]
    name, arguments = parsed(trial.optimizer)
    betas = 0.9, arguments.get("beta2", 0.95)
    adamw = functools.partial(torch.optim.AdamW, lr=trial.rate, betas=betas, fused=True)
    if name == "adamw":
        return [adamw(trained)]
    if name == "muon":
        muon = torch.optim.Muon(matrices, trial.rate, adjust_lr_fn="match_rms_adamw")
        return [muon, adamw(others)] if others else [muon]
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": others}]
    if "Muon" in name:
        groups = [g | {"use_muon": g["params"] is matrices, "lr": trial.rate} for g in groups]
    else:
        arguments["lr"] = trial.rate
    return [pkgutil.resolve_name(name)(groups, **arguments)]


def set_mode(optimizers: list[Optimizer], mode: str) -> None:
    """A schedule-free optimizer has other weights for `eval` than for `train`."""
    for optimizer in optimizers:
        getattr(optimizer, mode, lambda: None)()


def rate_factor(step: int, steps: int) -> float:
    """A warm-up over the first sixteenth of the steps, and a cosine down to a tenth."""
    return min(16 * (step + 1) / steps, 0.55 + 0.45 * math.cos(math.pi * step / steps))


def parsed(scheme: str) -> tuple[str, dict[str, Any]]:
    name, *pairs = scheme.split(",")
    arguments: dict[str, Any] = dict(pair.split("=") for pair in pairs)
    for key, text in arguments.items():
        with contextlib.suppress(ValueError):
            arguments[key] = getattr(torch, text, None) or ast.literal_eval(text)
    return name, arguments


def wrapped(bare: Any, name: str, options: argparse.Namespace) -> nn.Module:
    if options.fsdp:
        mesh = init_device_mesh(torch.device(options.device).type, (dist.get_world_size(),))
        for module in (*bare.blocks, bare):
            fully_shard(module, mesh=mesh)
    elif name != "diloco" and dist.get_world_size() > 1:
        # PowerSGD's hook hangs on gloo with several buckets.
        bucket = 2**20 if name == "powersgd" else None
        bare = nn.parallel.DistributedDataParallel(bare, bucket_cap_mb=bucket)
    model: nn.Module = bare
    return model


def attach(
    model: Any, optimizers: list[Optimizer], trial: Trial, steps: int
) -> Callable[[], float]:
    """Applies the scheme. The result ends the run, and gives its share of exact's bytes."""
    (name, arguments), ranks = parsed(trial.scheme), dist.get_world_size()
    trained = [each for each in model.parameters() if each.requires_grad]
    if name == "exact":
        return lambda: 1.0
    if name == "bf16":
        model.register_comm_hook(None, default_hooks.bf16_compress_hook)
        return lambda: 0.5
    if name == "powersgd":
        matrices = [each.flatten(1) for each in trained if each.dim() > 1 and each.numel() >= 4096]
        values, edges = sum(m.numel() for m in matrices), sum(sum(m.shape) for m in matrices)
        rank, start = math.ceil(ROT2_SHARE * values / edges), arguments.get("start", 2)
        low_rank = powerSGD_hook.PowerSGDState(
            None, rank, start, random_seed=trial.seed, batch_tensors_with_same_shape=True
        )
        model.register_comm_hook(low_rank, powerSGD_hook.powerSGD_hook)
        return lambda: (start + (steps - start) / low_rank.compression_stats()[0]) / steps
    if name == "diloco":
        sites = gradwire.torch.DiLoCo(model, optimizers, **arguments)

        def end() -> float:
            sites.synchronize()
            exact = steps * 2 * (ranks - 1) / ranks * sum(each.nbytes for each in trained)
            return float(sites.bytes_sent / exact)

        return end
    codec = None if name == "auto" else name
    state = gradwire.torch.compress(model, optimizers, codec=codec, seed=trial.seed, **arguments)
    return lambda: state.bytes_sent / (state.bytes_sent + state.bytes_saved)


def batches(rows: int, options: argparse.Namespace) -> Tensor:
    """The numbers of this rank's rows, step by step. Every row is seen before any is seen again."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    count = options.steps * ranks * options.batch
    order = torch.cat([torch.randperm(rows) for _ in range(-(-count // rows))])[:count]
    if options.by_kind:
        return order[order.argsort().view(ranks, -1)[rank].sort().values].view(options.steps, -1)
    return order.view(options.steps, ranks, -1)[:, rank]


def replayed(backward: Callable[[Tensor], None], first: Tensor) -> Callable[[Tensor], None]:
    """The same as a CUDA graph, without which a small batch's launches outlast its kernels."""
    given, graph, stream = first.clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        backward(given)
    with torch.cuda.graph(graph, stream=stream):
        backward(given)

    def replay(picks: Tensor) -> None:
        given.copy_(picks)
        graph.replay()

    return replay


def train(options: argparse.Namespace, trial: Trial) -> dict[str, Any]:
    began, device, size = time.monotonic(), torch.device(options.device), SIZES.get(options.model)
    torch.manual_seed(trial.seed)
    bare: Any = (Transformer(size) if size else Pretrained(options.model, options.lora)).to(device)
    context = size.context if size else options.context
    training, held_out = windows(options.corpus, context, device, options.held_out)
    picks = batches(len(training), options).to(device)

    if options.compile:
        for block in bare.blocks:
            block.compile()
        for name in ("embedded", "loss") if size and not options.fsdp else ():
            setattr(bare, name, torch.compile(getattr(bare, name)))
    model = wrapped(bare, parsed(trial.scheme)[0], options)
    precision = torch.autocast(device.type, torch.bfloat16, enabled=not options.float32)

    def backward(pick: Tensor) -> None:
        model.zero_grad()
        with precision:
            loss = model(training[pick])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    find_gradients = replayed(backward, picks[0]) if options.graph else backward
    optimizers = optimizers_of(bare, trial)
    end = attach(model, optimizers, trial, options.steps)
    set_mode(optimizers, "train")
    for step, pick in enumerate(picks):
        find_gradients(pick)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = trial.rate * rate_factor(step, options.steps)
            optimizer.step()
    result = {**trial._asdict(), "bits": 32 * end()}
    model.eval()
    ranks = dist.get_world_size()
    set_mode(optimizers, "eval")
    with torch.no_grad(), precision, torch.compiler.set_stance("force_eager"):
        # All ranks now hold the same weights, so each takes a share of the rows.
        own = held_out[: len(held_out) // ranks * ranks].chunk(ranks)[dist.get_rank()]
        total = sum(model(rows) * len(rows) for rows in own.split(32))
    dist.all_reduce(loss := torch.as_tensor(total / len(own) / ranks))
    result["loss"] = float(loss)
    if dist.get_rank() == 0:
        print(json.dumps({**result, "seconds": round(time.monotonic() - began)}), flush=True)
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


def tuned_runs(options: argparse.Namespace) -> list[dict[str, Any]]:
    run, results = functools.cache(functools.partial(train, options)), []
    for optimizer in options.optimizers:
        optimizer, _, own_rate = optimizer.partition("@")
        rates = [float(own_rate)] if own_rate else options.rates
        trials = [Trial(optimizer, rate, "exact", options.seeds[0]) for rate in rates]
        best = min(trials, key=lambda each: run(each)["loss"]) if len(trials) > 1 else trials[0]
        for scheme, seed in itertools.product(options.schemes, options.seeds):
            results.append(run(best._replace(scheme=scheme, seed=seed)))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("corpus", type=Path, help="made by corpus.py, for this model's vocabulary")
    parser.add_argument("--model", default="small", help=f"{', '.join(SIZES)}, or a pretrained one")
    parser.add_argument("--lora", type=int, default=0, help="the rank, for a pretrained model")
    parser.add_argument("--context", type=int, default=128, help="for a pretrained model")
    parser.add_argument("--optimizers", nargs="+", default=["adamw"], help="or muon, or a class")
    parser.add_argument("--rates", nargs="+", type=float, default=[2e-3])
    parser.add_argument("--schemes", nargs="+", default=["exact", "auto"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=16, help="rows for each rank")
    parser.add_argument("--held-out", type=int, default=512, help="rows for the validation loss")
    parser.add_argument("--fsdp", action="store_true", help="shard the model")
    parser.add_argument("--float32", action="store_true", help="in place of autocast to bfloat16")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    parser.add_argument("--graph", action="store_true", help="use a CUDA graph; not with DDP")
    parser.add_argument("--by-kind", action="store_true", help="each rank has one part of the text")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backend", default="gloo", help="on gloo, ranks can share a GPU")
    options = parser.parse_args()
    if int(os.environ.get("WORLD_SIZE", 0)) < (1 if options.schemes == ["exact"] else 2):
        parser.error("start this with torchrun, on at least two ranks unless all runs are exact")
    if options.fsdp and {parsed(s)[0] for s in options.schemes} & {"diloco", "bf16", "powersgd"}:
        parser.error("--fsdp goes only with exact, auto and the codecs")
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        # A mesh keeps to a GPU that is in use.
        torch.cuda.init()
    dist.init_process_group(options.backend)
    results = tuned_runs(options)
    if dist.get_rank() == 0:
        print_table(results)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
