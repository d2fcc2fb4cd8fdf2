"""Times a whole step of GPT-2 under FSDP2 and HSDP, on GPU 0 and NCCL, with and without gradwire.

    xtask shaped --rate 10gbit --hosts 2,2 python links/fsdp_speed.py

Weights are gathered in bf16. FSDP2 alone reduces gradients in bf16 too, and HSDP in float32.
A trace of one more step gives the share of the forward pass's kernels that run while the next
layer's weights are being fetched.
"""

import gc
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import gpt2
import gradwire.torch
import torch
import torch.distributed as dist
from host_bytes import meshes, sent
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.profiler import ProfilerActivity, profile

TURNS, IN_A_ROW = 3, 2
WAYS: dict[str, dict[str, Any]] = {
    "default": {},
    "copy on GPU": {"weight_copy": "gpu"},
    "exact": {"weight_codec": "exact"},
}


def overlap(forward: Callable[[], object]) -> float:
    """The share of the computing stream's time in which another stream works too."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        forward()
        torch.cuda.synchronize()
    work = [each for each in trace.events() or [] if each.device_type.name == "CUDA"]
    stream = next(each.device_resource_id for each in work if "layer_norm" in each.name)
    own, others = (
        [e.time_range for e in work if (e.device_resource_id == stream) == is_own]
        for is_own in (True, False)
    )
    shared = [a for a in own if any(b.start < a.end and a.start < b.end for b in others)]
    return float(sum(a.elapsed_us() for a in shared) / sum(a.elapsed_us() for a in own))


def measure(layout: str, mesh: DeviceMesh, way: str) -> tuple[float, float]:
    """Prints a row of the table, and returns the seconds of a step and the last loss."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = gpt2.Gpt2()
    policy = MixedPrecisionPolicy(
        torch.bfloat16, torch.bfloat16 if layout == "FSDP2" else torch.float32
    )
    for part in [*model.blocks[:-1], model]:
        fully_shard(part, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    if way != "plain":
        gradwire.torch.compress(model, optimizer, **WAYS[way])
    torch.manual_seed(1 + dist.get_rank())
    batch = torch.randint(gpt2.GPT2.vocabulary, (8, gpt2.GPT2.context), device="cuda")

    def train(steps: int) -> torch.Tensor:
        for _ in range(steps):
            optimizer.zero_grad()
            loss: torch.Tensor = model(batch)
            loss.backward()
            optimizer.step()
        return loss.detach()

    train(2)
    torch.cuda.reset_peak_memory_stats()
    before, times = sent(), []
    for _ in range(TURNS):
        began = time.perf_counter()
        loss = train(IN_A_ROW)
        after = sent()
        times.append((time.perf_counter() - began) / IN_A_ROW)
    each = (after - before) / TURNS / IN_A_ROW / sum(p.numel() for p in model.parameters())
    seconds, peak = statistics.median(times), torch.cuda.max_memory_allocated() / 2**20
    share = overlap(lambda: model(batch))
    if dist.get_rank() == 0:
        figures = f"{1e3 * seconds:9.1f} {each:17.3f} {peak:9.0f} {share:8.0%} {loss:7.3f}"
        print(f"{layout:6} {way:12} {figures}", flush=True)
    return seconds, float(loss)


def main() -> None:
    torch.set_num_threads(1)
    torch.cuda.set_device(0)
    dist.init_process_group("cpu:gloo,cuda:nccl")
    if dist.get_rank() == 0:
        print(f"{os.environ['SHAPED_MBIT']} Mbit/s, {dist.get_world_size()} ranks")
        print("layout weights      ms a step bytes a parameter  peak MiB  overlap    loss")
    for layout, mesh in meshes("cuda").items():
        plain, plain_loss = measure(layout, mesh, "plain")
        for way in WAYS if layout == "FSDP2" else ["default"]:
            gc.collect()
            ours, our_loss = measure(layout, mesh, way)
            assert abs(our_loss / plain_loss - 1) < 0.01, (our_loss, plain_loss)
            if dist.get_rank() == 0:
                print(f"{layout}, {way}: {plain / ours:.2f} times as fast")
        gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
