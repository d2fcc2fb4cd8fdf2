"""Bits a parameter for one step of bf16 weights: gradwire's update beside three usual formats.

Two layers of SmolLM2-135M are fine-tuned on Python source with AdamW, on a CPU. The first row is
the last real step. The others scale that step to each rate, for weights with an RMS of 0.02.
It needs transformers and zstandard.
"""

import importlib
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gradwire
import numpy as np
import torch
from gradwire.torch import WeightReceiver, WeightSender
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME, RATE, STEPS = "HuggingFaceTB/SmolLM2-135M", 1e-6, 40
zstd = importlib.import_module("zstandard")


def spread(weights: torch.Tensor) -> torch.Tensor:
    """After long training, float32 weights lie anywhere between two bf16 values."""
    unit = 2 ** (weights.abs().clamp(min=1e-30).log2().floor() - 7)
    return weights + (torch.rand_like(weights) - 0.5) * unit


def last_step() -> tuple[torch.Tensor, torch.Tensor]:
    """The weights before it, and its change at a rate of 1."""
    model: Any = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    text = "".join(path.read_text() for path in sorted(Path(os.__file__).parent.glob("*.py"))[:25])
    tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids[0]
    model.requires_grad_(False)
    trained = [p for i in (22, 28) for p in model.model.layers[i].parameters() if p.dim() == 2]
    for each in trained:
        each.copy_(spread(each)).requires_grad_()
    optimizer = torch.optim.AdamW(trained, RATE, weight_decay=0)
    for start in torch.randint(len(tokens) - 128, (STEPS,)):
        batch, before = tokens[None, start : start + 128], torch.cat([p.flatten() for p in trained])
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    return before.detach(), (torch.cat([p.flatten() for p in trained]) - before).detach() / RATE


def patterns(weights: torch.Tensor) -> Any:
    return weights.bfloat16().view(torch.uint16).numpy()


def update_bytes(old: torch.Tensor, new: torch.Tensor) -> tuple[int, int]:
    """Of the whole model, and of its change."""
    model, receiver, sizes = torch.nn.ParameterList([old.clone()]), WeightReceiver(), []
    sender = WeightSender(model, torch.bfloat16)
    for weights in old, new:
        model[0].data.copy_(weights)
        ((_, arrived),) = receiver.apply(update := sender.update())
        assert np.array_equal(patterns(arrived), patterns(weights))
        sizes.append(len(update))
    return sizes[0], sizes[1]


def entropy(old: Any, new: Any) -> float:
    """Of each step's number of bits, given the old exponent, and then of those bits."""

    def sum_of(symbols: Any) -> float:
        counts = np.unique(symbols, return_counts=True)[1]
        return float((counts * np.log2(counts)).sum())

    sizes = np.frexp(np.abs((new - old).view(np.int16).astype(np.float32)))[1]
    exponents = (old >> 7 & 255).astype(np.int32)
    return sum_of(exponents) - sum_of(exponents * 32 + sizes) + float(sizes.sum())


def zstd_by_bytes(*arrays: Any) -> int:
    planes = (plane for each in arrays for plane in each.view(np.uint8).reshape(len(each), -1).T)
    return sum(len(zstd.compress(plane.tobytes(), 3)) for plane in planes)


def compare(name: str, old: torch.Tensor, new: torch.Tensor) -> None:
    before, after = patterns(old), patterns(new)
    places = np.flatnonzero(before != after)
    gaps, (whole, ours) = np.diff(places, prepend=0).astype(np.uint32), update_bytes(old, new)
    usual = 6 * len(places), zstd_by_bytes(before ^ after), zstd_by_bytes(gaps, after[places])
    sizes = [*usual, entropy(before, after) / 8, ours, whole]
    cells = "".join(f"{8 * size / len(old):13.3f}" for size in sizes)
    print(f"{name:10}{len(places) / len(old):8.1%}{cells}")


def speeds(old: torch.Tensor, new: torch.Tensor) -> None:
    """On one thread. Both ways apply an update in place."""
    torch.set_num_threads(1)
    old, new, own = old.bfloat16(), new.bfloat16(), old.bfloat16()
    before, after, updated = patterns(old), patterns(new), patterns(own)
    packed = gradwire.encode(new, "lossless", base=old)
    squeezed = zstd.compress((before ^ after).data, 1)
    ways: dict[str, Callable[[], object]] = {
        "gradwire, encode": lambda: gradwire.encode(new, "lossless", base=old),
        "zstd -1, encode": lambda: zstd.compress(np.bitwise_xor(before, after, updated).data, 1),
        "gradwire, apply": lambda: gradwire.decode(packed, base=own, out=own),
        "zstd -1, apply": lambda: np.bitwise_xor(
            updated, np.frombuffer(zstd.decompress(squeezed), np.uint16), updated
        ),
    }
    best = dict.fromkeys(ways, math.inf)
    for name, work in [*ways.items()] * 30:
        own.copy_(old)
        start = time.thread_time()
        work()
        best[name] = min(best[name], time.thread_time() - start)
        assert "encode" in name or np.array_equal(updated, after)
    for name, seconds in best.items():
        print(f"{name:18}{old.nbytes / seconds / 1e9:6.2f} GB of weights a second")


def main() -> None:
    torch.manual_seed(0)
    weights, change = last_step()
    columns = "index+value", "XOR+zstd", "gaps+zstd", "entropy", "gradwire", "no base"
    print(f"{'rate':10} changed" + "".join(f"{each:>13}" for each in columns))
    compare("1e-06 real", weights, weights + RATE * change)
    weights = spread(weights * 0.02 / weights.square().mean().sqrt())
    for rate in 1e-6, 3e-6, 2e-5, 3e-4:
        compare(f"{rate:g}", weights, weights + rate * change)
    speeds(weights, weights + 1e-6 * change)


if __name__ == "__main__":
    main()
