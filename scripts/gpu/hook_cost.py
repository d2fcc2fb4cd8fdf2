"""What the hook adds to its collectives, for a 25 MiB bucket: GPU time, host time and memory.

Real NCCL ranks, which share the GPU, first check the result. Rank 0 then times the hook alone, with
its collectives replaced by calls that do nothing, and with the bucket out of the L2 cache. Each
backward pass has two buckets, of which the first also starts the pass's vote.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.multiprocessing.spawn import start_processes

BYTES, PASSES, MOST_BYTES_OF_A_VOTE = 25 * 2**20, 100, 1024
SAMPLED_STEPS = (16, 64)
"""Two of the early steps that the report samples."""


class Bucket:
    """Stands for DDP's, with 25 matrices and their biases."""

    def __init__(self, dtype: torch.dtype, number: int) -> None:
        rows, self.number = BYTES // dtype.itemsize // 25 // 512, number
        self.values = torch.empty(BYTES // dtype.itemsize, dtype=dtype, device="cuda")
        shapes = [(rows - 1, 512), (512,)] * 25
        self.tensors = [torch.empty(shape, device="meta") for shape in shapes]

    def buffer(self) -> torch.Tensor:
        return self.values

    def parameters(self) -> list[torch.Tensor]:
        return list(self.tensors)

    def index(self) -> int:
        return self.number

    def is_last(self) -> bool:
        return self.number == 1


class Done:
    """An all-reduce that took no time."""

    def __init__(self, tensor: torch.Tensor, **_: object) -> None:
        self.future: Any = torch.futures.Future(devices=[tensor.device])
        self.future.set_result([tensor])

    def get_future(self) -> Any:
        return self.future


def echo_votes(output: torch.Tensor, input: torch.Tensor, *_: object, **__: object) -> None:
    if len(input) <= MOST_BYTES_OF_A_VOTE:
        output.view(-1, len(input)).copy_(input)


class Collectives:
    """Lets PyTorch's collectives be switched off. It must be made before gradwire is imported."""

    are_on = True

    def __init__(self) -> None:
        nothing = dict.fromkeys(["all_to_all", "all_to_all_single"], lambda *_, **__: None)
        gathers = dict.fromkeys(["all_gather_into_tensor", "all_gather_single"], echo_votes)
        others: dict[str, Any] = {"batch_isend_irecv": lambda _: [], "all_reduce": Done}
        for name, stand_in in (nothing | gathers | others).items():
            if hasattr(dist, name):
                setattr(dist, name, self._either(getattr(dist, name), stand_in))

    def _either(self, real: Callable[..., Any], stand_in: Callable[..., Any]) -> Any:
        return lambda *args, **kwargs: (real if self.are_on else stand_in)(*args, **kwargs)


def microseconds(hook: Any, state: Any, bucket: Bucket, cache: torch.Tensor) -> tuple[float, float]:
    """On the GPU and on the host. The GPU is kept busy until the call has returned."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    cache.max()
    torch.cuda._sleep(5_000_000)
    start.record()
    began = time.perf_counter()
    future = hook(state, bucket)
    on_host = time.perf_counter() - began
    future.wait()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end), 1e6 * on_host


def measure(
    name: str, hook: Any, state: Any, dtype: torch.dtype, limit: float, collectives: Collectives
) -> None:
    buckets = [Bucket(dtype, number) for number in range(2)]
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    pattern = torch.randn_like(buckets[0].values)
    for bucket in buckets:
        bucket.values.copy_(pattern * (rank + 1))
    mean = pattern.float() * (ranks + 1) / 2
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = hook(state, buckets[0]).wait()
    memory = (torch.cuda.max_memory_allocated() - before) / BYTES
    for each in result, hook(state, buckets[1]).wait():
        error = float((each - mean).square().sum() / mean.square().sum())
        assert error < limit, f"{name} has error {error}"
    dist.all_reduce(torch.zeros(1))
    if rank == 0:
        cache, collectives.are_on = torch.empty(2**28, dtype=torch.uint8, device="cuda"), False
        passes = [[microseconds(hook, state, b, cache) for b in buckets] for _ in range(PASSES)]
        collectives.are_on = True
        first, later = (
            map(statistics.median, zip(*each, strict=True)) for each in zip(*passes, strict=True)
        )
        # The check above was step 1.
        sampled = min(passes[step - 2][1] for step in SAMPLED_STEPS)
        times = "".join(f"{gpu:8.0f}{host:6.0f}" for gpu, host in (later, first, sampled))
        print(f"{ranks:5} {name:10} {dtype!s:15}{times} {memory:7.2f}", flush=True)
    # A barrier on the host: a rank that waited in NCCL would take turns on the GPU.
    dist.all_reduce(torch.zeros(1))


def work(rank: int, ranks: int, scratch: str) -> None:
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    collectives = Collectives()
    from gradwire.torch import State, hook

    torch.cuda.set_device(0)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl", f"file://{scratch}/store", rank=rank, world_size=ranks
    )
    for name, codec, dtype, limit in [
        ("rot4", "rot4", torch.float32, 0.03),
        ("rot4", "rot4", torch.bfloat16, 0.03),
        ("cntk1", "cntk1", torch.float32, 0.7),
        *[("rot4, 2x2", "rot4", torch.float32, 0.03)] * (ranks == 4),
    ]:
        os.environ["GRADWIRE_HOST"] = str(rank // 2 if name.endswith("2x2") else rank)
        # A group keeps its scratch, which would not be counted again.
        group: Any = dist.new_group(backend="nccl")
        measure(name, hook, State(codec, group), dtype, limit, collectives)
    measure("bf16 hook", bf16_compress_hook, None, torch.float32, 1e-4, collectives)
    dist.destroy_process_group()


def main() -> None:
    print("Microseconds on the GPU and on the host, and memory in buckets")
    print("ranks hook       bucket              a bucket   with a vote       sampled  memory")
    for ranks in (2, 4):
        with tempfile.TemporaryDirectory() as scratch:
            start_processes(work, (ranks, scratch), ranks, start_method="fork")


if __name__ == "__main__":
    main()
