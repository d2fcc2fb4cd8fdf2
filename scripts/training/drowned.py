"""How many weights of a pretrained model get more noise from the default codec than gradient.

    torchrun --nproc-per-node 3 scripts/training/drowned.py HuggingFaceTB/SmolLM2-135M

Adam divides by the root of both together, so it nearly stops such a weight. Each rank takes the
gradients of a few batches of text. They then go through DDP and FSDP2, some matrices at a time.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

import gradwire.torch
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

STEPS, TOKENS, MATRICES_AT_A_TIME, LONGEST_AXIS = 4, 256, 24, 10_000


class Given(nn.Module):
    """Its gradients are its inputs."""

    def __init__(self, like: list[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(each.shape) for each in like)

    def forward(self, inputs: list[Tensor]) -> Tensor:
        pairs = zip(self.weights, inputs, strict=True)
        return torch.stack([(weight * input).sum() for weight, input in pairs]).sum()


def gradients(name: str) -> dict[str, list[Tensor]]:
    """Each matrix's gradient in each step, but for the vocabulary's, on Python's own source."""
    text = "".join(path.read_text() for path in sorted(Path(os.__file__).parent.glob("*.py"))[:6])
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    parameters = model.named_parameters()
    matrices = {key: p for key, p in parameters if p.dim() == 2 and max(p.shape) < LONGEST_AXIS}
    found: dict[str, list[Tensor]] = {key: [] for key in matrices}
    torch.manual_seed(dist.get_rank())
    for start in torch.randint(tokens.size(1) - TOKENS, (STEPS,)):
        batch = tokens[:, start : start + TOKENS]
        each = torch.autograd.grad(model(batch, labels=batch).loss, list(matrices.values()))
        for key, gradient in zip(matrices, each, strict=True):
            found[key].append(gradient.bfloat16())
    return found


def drowned(steps: list[list[Tensor]], sharded: bool, scales: bool) -> Iterator[float]:
    """The share of each matrix's weights whose noise exceeds their gradient, over the steps."""
    given = Given(steps[0])
    model: nn.Module = given
    if sharded:
        fully_shard(given, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = DistributedDataParallel(given)
    gradwire.torch.compress(model, row_scales=scales)
    excess = [torch.zeros(each.shape) for each in steps[0]]
    for step in steps:
        model.zero_grad()
        model(inputs := [each.float() for each in step]).backward()
        for total, weight, own in zip(excess, given.weights, inputs, strict=True):
            dist.all_reduce(mean := own / dist.get_world_size())
            got = weight.grad.full_tensor() if isinstance(weight.grad, DTensor) else weight.grad
            total += (got - mean).square() - mean.square()
    return (float((total > 0).float().mean()) for total in excess)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--no-scales", action="store_true")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    for name in arguments.models:
        found = gradients(name)
        keys = list(found)
        for sharded in False, True:
            shares: list[float] = []
            for first in range(0, len(keys), MATRICES_AT_A_TIME):
                some = keys[first : first + MATRICES_AT_A_TIME]
                steps = [[found[key][step] for key in some] for step in range(STEPS)]
                shares += drowned(steps, sharded, not arguments.no_scales)
            worst = sorted(zip(shares, keys, strict=True), reverse=True)[:3]
            if dist.get_rank() == 0:
                cells = ", ".join(f"{key} {share:.1%}" for share, key in worst)
                print(f"{name} under {'FSDP2' if sharded else 'DDP'}: {cells}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
