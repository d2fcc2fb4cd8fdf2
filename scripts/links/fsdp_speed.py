"""Times a whole step of GPT-2 under FSDP2 and HSDP, on GPU 0 and NCCL, with and without gradwire.

    xtask shaped --rate 10gbit --hosts 2,2 python links/fsdp_speed.py

Weights are gathered in bf16. FSDP2 alone reduces gradients in bf16 too, and HSDP in float32.
"""

import gc
import os
import statistics
import time

import gpt2
import gradwire.torch
import torch
import torch.distributed as dist
from host_bytes import meshes, sent
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

TURNS, IN_A_ROW = 3, 2


def measure(layout: str, mesh: DeviceMesh, weights: str | None) -> tuple[float, float]:
    """Prints a row of the table, and returns the seconds of a step and the last loss.
    `weights` is their codec, or None for a run without gradwire."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = gpt2.Gpt2()
    policy = MixedPrecisionPolicy(
        torch.bfloat16, torch.bfloat16 if layout == "FSDP2" else torch.float32
    )
    for part in [*model.blocks[:-1], model]:
        fully_shard(part, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    if weights:
        gradwire.torch.compress(model, optimizer, weight_codec=weights)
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
    if dist.get_rank() == 0:
        figures = f"{1e3 * seconds:9.1f} {each:17.3f} {peak:9.0f} {loss:7.3f}"
        print(f"{layout:6} {weights or 'plain':8} {figures}")
    return seconds, float(loss)


def main() -> None:
    torch.set_num_threads(1)
    torch.cuda.set_device(0)
    dist.init_process_group("cpu:gloo,cuda:nccl")
    if dist.get_rank() == 0:
        print(f"{os.environ['SHAPED_MBIT']} Mbit/s, {dist.get_world_size()} ranks")
        print("layout weights  ms a step bytes a parameter  peak MiB    loss")
    for layout, mesh in meshes("cuda").items():
        plain, plain_loss = measure(layout, mesh, None)
        for weights in ["exact", "rot8"] if layout == "FSDP2" else ["exact"]:
            gc.collect()
            ours, our_loss = measure(layout, mesh, weights)
            assert abs(our_loss / plain_loss - 1) < 0.01, (our_loss, plain_loss)
            if dist.get_rank() == 0:
                print(f"{layout}, {weights} weights: {plain / ours:.2f} times as fast")
        gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
