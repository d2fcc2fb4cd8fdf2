"""What the hook adds to its collectives, for a 25 MiB bucket: GPU time, host time and memory.

Real NCCL ranks, which share the GPU, first check the result. Rank 0 then times the hook alone, with
its collectives replaced by calls that do nothing, and with the bucket out of the L2 cache.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import gradwire.torch
import torch
import torch.distributed as dist
from gradwire.torch import _sample
from gradwire.torch._channel.transport import link as _link
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.multiprocessing.spawn import start_processes

BYTES, REPEATS = 25 * 2**20, 100


class Bucket:
    """Stands for DDP's, with 25 matrices and their biases."""

    def __init__(self, dtype: torch.dtype) -> None:
        rows = BYTES // dtype.itemsize // 25 // 512
        self.values = torch.empty(BYTES // dtype.itemsize, dtype=dtype, device="cuda")
        shapes = [(rows - 1, 512), (512,)] * 25
        self.tensors = [torch.empty(shape, device="meta") for shape in shapes]

    def buffer(self) -> torch.Tensor:
        return self.values

    def parameters(self) -> list[torch.Tensor]:
        return list(self.tensors)

    def index(self) -> int:
        return 0

    def is_last(self) -> bool:
        return True


def microseconds(call: Callable[[], Any]) -> tuple[float, float]:
    """The medians on the GPU and on the host. The GPU is kept busy until the call has returned."""
    cache = torch.empty(2**28, dtype=torch.uint8, device="cuda")
    on_gpu, on_host = [], []
    for _ in range(REPEATS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        cache.max()
        torch.cuda._sleep(10_000_000)
        start.record()
        began = time.perf_counter()
        future = call()
        on_host.append(1e6 * (time.perf_counter() - began))
        future.wait()
        end.record()
        end.synchronize()
        on_gpu.append(1e3 * start.elapsed_time(end))
    return statistics.median(on_gpu), statistics.median(on_host)


def measure(name: str, hook: Any, state: Any, dtype: torch.dtype, limit: float) -> None:
    bucket, rank, ranks = Bucket(dtype), dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    pattern = torch.randn_like(bucket.values)
    bucket.values.copy_(pattern * (rank + 1))
    mean = pattern.float() * (ranks + 1) / 2
    # The scratch is kept from call to call, and would not be counted again.
    for kept in _link._shared_scratch.values():
        kept.clear()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = hook(state, bucket).wait()
    memory = (torch.cuda.max_memory_allocated() - before) / BYTES
    error = float((result - mean).square().sum() / mean.square().sum())
    assert error < limit, f"{name} has error {error}"
    dist.all_reduce(torch.zeros(1))
    if rank == 0:
        with mock.patch.multiple(
            dist,
            all_to_all_single=lambda *_, **__: None,
            all_gather_into_tensor=lambda *_, **__: None,
            batch_isend_irecv=lambda _: [],
            all_reduce=lambda tensor, **_: Done(tensor),
        ):
            gpu, host = microseconds(lambda: hook(state, bucket))
        print(f"{ranks:5} {name:10} {dtype!s:15} {gpu:7.1f} {host:8.1f} {memory:7.2f}", flush=True)
    # A barrier on the host: a rank that waited in NCCL would take turns on the GPU.
    dist.all_reduce(torch.zeros(1))


class Done:
    """An all-reduce that took no time."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.future: Any = torch.futures.Future(devices=[tensor.device])
        self.future.set_result([tensor])

    def get_future(self) -> Any:
        return self.future


def work(rank: int, ranks: int, scratch: str) -> None:
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    torch.cuda.set_device(0)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl", f"file://{scratch}/store", rank=rank, world_size=ranks
    )
    for codec, dtype, limit in [
        ("rot4", torch.float32, 0.03),
        ("rot4", torch.bfloat16, 0.03),
        ("rot2", torch.float32, 0.3),
        ("cntk1", torch.float32, 0.7),
    ]:
        measure(codec, gradwire.torch.hook, gradwire.torch.State(codec), dtype, limit)
    plain = gradwire.torch.State(row_scales=False)
    measure("no rows", gradwire.torch.hook, plain, torch.float32, 0.03)
    with mock.patch.object(_sample, "PERIOD", 1):
        measure("sampled", gradwire.torch.hook, gradwire.torch.State(), torch.float32, 0.03)
    if ranks == 4:
        os.environ["GRADWIRE_HOST"] = str(rank // 2)
        measure("rot4, 2x2", gradwire.torch.hook, gradwire.torch.State(), torch.float32, 0.03)
    measure("bf16 hook", bf16_compress_hook, None, torch.float32, 1e-4)
    dist.destroy_process_group()


def main() -> None:
    print("ranks hook       bucket           GPU us  host us  memory (buckets)", flush=True)
    for ranks in (2, 4):
        with tempfile.TemporaryDirectory() as scratch:
            start_processes(work, (ranks, scratch), ranks, start_method="fork")


if __name__ == "__main__":
    main()
