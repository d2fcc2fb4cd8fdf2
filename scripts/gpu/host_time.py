"""One rank's host time for a step of an 8B model on many hosts of 8 GPUs, measured on one GPU.

The rank runs its real schedules and kernels through the real NCCL link, but it sends to itself.
Each collective of a host or a seat is one call of PyTorch's on a group of one rank. For an
all-to-all, NCCL is also handed a send and a receive for every other member, as it would be on a
real group. PyTorch does that in a loop of C++, so this needs a C compiler. An all-gather is a
ring or a tree, whose cost to the host does not grow with its members, so a copy stands in for it.

The GPU is idle at the start of each collective. So the host waits for it only where FSDP2's weights
travel as changes, whose size it must learn.
"""

import ctypes
import math
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from gradwire._gradwire import Among, Recipe, Schedule
from gradwire.torch._channel.call import Entry, Policy
from gradwire.torch._channel.mirror import Mirror
from gradwire.torch._channel.transport import Job, Route
from gradwire.torch._channel.transport.link import Letters
from gradwire.torch._channel.transport.nccl import Circles, NcclLink
from gradwire.torch._channel.windows import Windows
from gradwire.torch._private_torch import named_section

SEATS, GBIT, DDP_BUCKET_BYTES = 8, 100, 25 * 2**20
# Llama 3's shapes.
WIDTH, INNER, KEYS, VOCABULARY = 4096, 14_336, 1024, 128_256
ATTENTION = [(WIDTH, WIDTH), (KEYS, WIDTH), (KEYS, WIDTH), (WIDTH, WIDTH)]
LAYER: list[tuple[int, ...]] = [
    *ATTENTION,
    (INNER, WIDTH),
    (INNER, WIDTH),
    (WIDTH, INNER),
    (WIDTH,),
    (WIDTH,),
]
MODULES: list[Sequence[tuple[int, ...]]] = [
    [(VOCABULARY, WIDTH)],
    *[LAYER] * 32,
    [(WIDTH,), (VOCABULARY, WIDTH)],
]


SEND_TO_ITSELF = """
typedef int Message(char *, long, int, int, void *, void *);
Message ncclSend, ncclRecv;
int send_to_itself(char *from, long stride, char *to, long size, long count, void *all, void *on) {
    int failed = 0;
    for (long member = 0; member < count; member++) {
        failed |= ncclSend(from + member * stride, size, 0, 0, all, on);
        failed |= ncclRecv(to + member * size, size, 0, 0, all, on);
    }
    return failed;
}
"""


@cache
def native() -> ctypes.CDLL:
    """The loop above, and the NCCL that PyTorch has loaded."""
    ctypes.CDLL("libnccl.so.2", ctypes.RTLD_GLOBAL)
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/loop.so"]
        subprocess.run(command, input=SEND_TO_ITSELF.encode(), check=True)
        ctypes.CDLL(f"{folder}/loop.so", ctypes.RTLD_GLOBAL)
    library = ctypes.CDLL(None)
    library.send_to_itself.argtypes = [ctypes.c_size_t] * 7
    return library


class Echo:
    """Stands for the process group of a host or a seat, whose first member is this rank."""

    def __init__(self, members: int, stream: int) -> None:
        alone: Any = dist.group.WORLD
        self.members, self.alone = members, alone
        self.where = alone._get_backend(torch.device("cuda"))._comm_ptr(), stream

    def _launch(
        self, call: Callable[[], Any], source: int, stride: int, target: int, size: int
    ) -> Any:
        """Makes PyTorch's call, and adds a message of this size for each other member."""
        nccl = native()
        failed = nccl.ncclGroupStart()
        failed |= nccl.send_to_itself(source, stride, target, size, self.members - 1, *self.where)
        work = call()
        assert not failed | nccl.ncclGroupEnd()
        return work

    def alltoall_base(self, output: torch.Tensor, input: torch.Tensor, *rest: Any) -> Any:
        size = input.nbytes // self.members
        call = partial(self.alone.alltoall_base, output[:size], input[:size], *rest)
        return self._launch(call, input.data_ptr() + size, size, output.data_ptr() + size, size)

    def alltoall(self, outputs: list[torch.Tensor], inputs: list[torch.Tensor], how: Any) -> Any:
        """The others' parts follow each other and are about as long, or are all one part."""
        size = min(each.nbytes for each in inputs[1:] + outputs[1:])
        call = partial(self.alone.alltoall, outputs[:1], inputs[:1], how)
        source = inputs[1].data_ptr()
        stride = size * (source != inputs[-1].data_ptr())
        return self._launch(call, source, stride, outputs[1].data_ptr(), size)

    def _allgather_base(self, output: torch.Tensor, input: torch.Tensor, options: Any) -> Any:
        # Rank 0's own part comes first.
        output.view(self.members, -1)[1:].copy_(input)
        return self.alone._allgather_base(input, input, options)

    all_to_all_single, all_gather_single = alltoall_base, _allgather_base


class FirstOfMany(NcclLink):
    def __init__(self, hosts: int, has_groups: bool) -> None:
        world: Any = dist.group.WORLD
        super().__init__(world, torch.device("cuda", 0))
        self.ranks = hosts * SEATS
        self.echoes: Any = {
            Among.ThisHost: (Echo(SEATS, self.place[1]), {seat: seat for seat in range(SEATS)}),
            Among.Hosts: (
                Echo(hosts, self.place[1]),
                {host * SEATS: host for host in range(hosts)},
            ),
        }
        self.has_groups = has_groups

    def circles(self, schedule: Schedule) -> Circles:
        return self.echoes if self.has_groups else {}

    def gather_json(self, own: Any) -> list[Any]:
        return [own] * self.ranks

    def gather_tensor(self, own: torch.Tensor) -> torch.Tensor:
        self.ranks, ranks = 1, self.ranks
        gathered, self.ranks = super().gather_tensor(own), ranks
        return gathered.repeat(ranks)

    def post(self, sends: Letters, receives: Letters) -> list[dist.Work]:
        pairs = [(a, b) for (_, a), (_, b) in zip(sends, receives, strict=False)]
        pairs = [(a, b) if len(a) == len(b) else (a[: len(b)], b[: len(a)]) for a, b in pairs]
        return super().post([(0, a) for a, _ in pairs], [(0, b) for _, b in pairs])


class Call(NamedTuple):
    collective: str
    dtype: torch.dtype
    entries: list[Entry]
    times_in_a_step: int = 1


def fsdp2(ranks: int, optimizer: str) -> Iterator[Call]:
    for shapes in MODULES:
        shards = [(math.ceil(shape[0] / ranks), *shape[1:]) for shape in shapes]
        weights = Entry((2 * sum(map(math.prod, shards)),), 0, "exact")
        yield Call("all_gather", torch.uint8, [weights] * ranks, times_in_a_step=2)
        gradients = [
            Entry(shard, number * ranks + rank, None, optimizer, math.prod(whole), False, number)
            for rank in range(ranks)
            for number, (shard, whole) in enumerate(zip(shards, shapes, strict=True))
        ]
        yield Call("reduce_scatter", torch.bfloat16, gradients)


def ddp(ranks: int, optimizer: str) -> Iterator[Call]:
    """DDP closes a bucket once that has reached its size."""
    bucket: list[Entry] = []
    for key, shape in enumerate(reversed([shape for shapes in MODULES for shape in shapes])):
        bucket.append(Entry(shape, key, None, optimizer))
        if 4 * sum(math.prod(entry.shape) for entry in bucket) >= DDP_BUCKET_BYTES:
            yield Call("all_reduce", torch.float32, bucket)
            bucket = []


class Changes:
    """Gathers one shape of module as FSDP2 does by default, after a step at a rate of 3e-4. It
    has no window to share, which is the slowest case."""

    def __init__(self, link: FirstOfMany, route: Route) -> None:
        self.link, size = link, route.schedule.stripe[1]
        self.weights, self.windows = 0.02 * torch.randn(size // 2, device="cuda"), Windows()
        self.mirror = Mirror(link, route.schedule, self.weights.bfloat16(), on_gpu=False)
        self.in_backward, self.bytes_between = False, 0

    def seconds(self, memory: torch.Tensor) -> float:
        if not self.in_backward:
            self.weights.add_(torch.randn_like(self.weights), alpha=7.5e-5)
        own = self.weights.bfloat16()
        whole = memory.view(own.dtype)[: self.link.ranks * len(own)]
        torch.cuda.synchronize()
        began = time.perf_counter()
        with torch.cuda.stream(self.link.side):
            sent, _ = self.windows.gather(self.mirror, own, whole, self.in_backward, named_section)
        seconds = time.perf_counter() - began
        torch.cuda.synchronize()
        assert torch.equal(whole.view(self.link.ranks, -1), own.expand(self.link.ranks, -1))
        self.bytes_between = self.bytes_between if self.in_backward else sent
        self.in_backward = not self.in_backward
        return seconds


def measure(name: str, layout: Any, hosts: int, has_groups: bool, optimizer: str = "adam") -> None:
    link, began = FirstOfMany(hosts, has_groups), time.perf_counter()
    host_of, routes = [rank // SEATS for rank in range(link.ranks)], []
    for call in layout(link.ranks, optimizer):
        dtype = str(call.dtype).removeprefix("torch.")
        recipe = Recipe(Policy(), dtype, call.entries, call.collective, False, False)
        routes += [(call, Route(link, recipe, host_of))] * call.times_in_a_step
    planning = time.perf_counter() - began
    memory = torch.randn(2, 2 * VOCABULARY * WIDTH, device="cuda")
    gathers = {route.schedule.stripe: route for call, route in routes if call.times_in_a_step == 2}
    changes = {key: Changes(link, route) for key, route in gathers.items() if name == "FSDP2"}

    def changes_of(call: Call, route: Route) -> Changes | None:
        return changes.get(route.schedule.stripe) if call.collective == "all_gather" else None

    def bytes_of(call: Call, route: Route) -> float:
        own = changes_of(call, route)
        return own.bytes_between / call.times_in_a_step if own else route.traffic[0]

    def seconds_of(call: Call, route: Route) -> float:
        if own_changes := changes_of(call, route):
            return own_changes.seconds(memory[0])
        length = sum(math.prod(entry.shape) for entry in call.entries)
        whole, stripe = memory[0].view(call.dtype)[:length], route.schedule.stripe[1]
        own = memory[1].view(call.dtype)[:stripe]
        input = own if call.collective == "all_gather" else whole
        output = own if call.collective == "reduce_scatter" else whole
        lengths = [sum(end - start for start, end in each) for each in route.schedule.residuals]
        tensors = input, output, *memory[1, VOCABULARY * WIDTH :][: sum(lengths)].split(lengths)
        job = Job(
            partial(route.run, (0, 0), (*tensors, None), section=named_section), tensors, output, 0
        )
        torch.cuda.synchronize()
        began = time.perf_counter()
        link.run(job)
        seconds = time.perf_counter() - began
        if call.collective == "all_gather" and has_groups:
            assert torch.equal(whole.view(link.ranks, -1), own.expand(link.ranks, -1))
        return seconds

    steps = [
        sum(seconds_of(*each) for each in routes)
        for _ in range(4 if has_groups and optimizer == "adam" else 2)
    ]
    host = statistics.median(steps[1:])
    on_the_link = SEATS * sum(bytes_of(*each) for each in routes) * 8 / GBIT / 1e9
    scratch = max(route.schedule.scratch_bytes for _, route in routes) / 2**20
    print(
        f"{name:28} {hosts:5} {host:7.3f} {on_the_link:8.3f} {host / on_the_link:6.2f} "
        f"{planning:11.2f} {scratch:12.0f}",
        flush=True,
    )


def main(folder: str) -> None:
    dist.init_process_group("nccl", f"file://{folder}/store", rank=0, world_size=1)
    dist.all_reduce(torch.zeros(1, device="cuda"))
    print(f"{'step':28} hosts  host s  bytes s  share  planning s  scratch MiB")
    for hosts in 8, 128:
        measure("FSDP2", fsdp2, hosts, has_groups=True)
    for name, layout in ("FSDP2, exact", fsdp2), ("DDP", ddp):
        for hosts in 2, 8, 128:
            measure(name, layout, hosts, has_groups=True)
        measure(f"{name}, with feedback", layout, 128, has_groups=True, optimizer="muon")
        measure(f"{name}, as messages", layout, 8, has_groups=False)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
