"""The engine for NCCL, which queues a job's exchanges on a stream, and what all engines share."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from threading import Event
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.futures import Future

from .... import _arrays
from .route import Ends, Exchange, Mover, MoverOf

OLDEST_TORCH_ON_A_GPU = "2.7"
MOST_KEPT_SCRATCH = 32 * 2**20
NO_LIMIT = 2**62

# PyTorch 2.13 renamed this collective, and warns of the old name.
_ALL_GATHER = (
    "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
)


def plain_all_gather(
    output: torch.Tensor,
    input: torch.Tensor,
    group: dist.ProcessGroup | None,
    async_op: bool = False,
) -> dist.Work | None:
    work: dist.Work | None = getattr(dist, _ALL_GATHER)(output, input, group, async_op)
    return work


@dataclass(slots=True)
class Job:
    """One collective, ready to run."""

    work: Callable[[_arrays.Place, MoverOf], None]
    tensors: Sequence[torch.Tensor | None]
    """All that the work reads or writes."""
    result: torch.Tensor
    turn: int
    before: list[Callable[[], object]] = field(default_factory=list)
    """What an engine that runs jobs side by side must wait for first."""
    ended: Event | None = None


class Gathering(NamedTuple):
    """Every rank's message, on its way."""

    is_ready: Callable[[], bool]
    wait: Callable[[], bytes]


class Side:
    """The stream on which a GPU's collectives run beside the backward pass."""

    def __init__(self, device: torch.device) -> None:
        if torch.__version__ < OLDEST_TORCH_ON_A_GPU:
            raise RuntimeError(
                f"gradwire needs PyTorch {OLDEST_TORCH_ON_A_GPU} or later on a GPU, "
                f"not {torch.__version__}"
            )
        self.index = device.index
        with torch.cuda.device(device):
            self.stream = _arrays.own_stream(device.index, "collectives")
            self.place = _arrays.gpu(device.index), self.stream.cuda_stream

    def take_over(self) -> torch.Stream:
        """Puts this stream after all that is on the current one. The result is a `with` guard."""
        # These calls go straight to C++; those of torch.cuda would double the hook's host time.
        own = self.stream
        guard = torch.Stream(own.stream_id, own.device_index, own.device_type)
        guard.wait_stream(torch.accelerator.current_stream(self.index))
        return guard


side_of = functools.cache(Side)


def finished(tensor: torch.Tensor) -> Future[torch.Tensor]:
    """A future that is done once the current stream has reached this point."""
    future: Future[torch.Tensor] = Future(devices=[tensor.device] if tensor.is_cuda else None)
    future.set_result(tensor)
    return future


class Scratch:
    """A tensor of bytes that remembers its slices, since to make one costs as much as a launch."""

    def __init__(self, size: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.tensor = tensor = torch.empty(size, dtype=torch.uint8, device=device)
        self.size = size
        self.part: Callable[[Ends], torch.Tensor] = functools.lru_cache(4096)(
            lambda ends: tensor[ends[0] : ends[1]]
        )


# A group's jobs on one GPU follow each other on one stream, so they all share one scratch.
_shared_scratch: WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, Scratch]] = (
    WeakKeyDictionary()
)


class InOrder:
    """Moves messages with collectives and batches, which all ranks start in one order."""

    def __init__(self, group: dist.ProcessGroup, scratch: Scratch) -> None:
        self.group, self.scratch, self.part = group, scratch.tensor, scratch.part
        self.in_flight: list[list[dist.Work]] = []

    def start(self, exchange: Exchange) -> None:
        part, group, batch = self.part, self.group, []
        for sends, receives, collective in exchange.transfers:
            if collective is None:
                for operation, messages in (dist.isend, sends), (dist.irecv, receives):
                    for peer, start, end in messages:
                        batch.append(
                            dist.P2POp(operation, part((start, end)), group=group, group_peer=peer)
                        )
                continue
            name, sent, received = collective
            call = dist.all_to_all_single if name == "all_to_all" else plain_all_gather
            call(part(received), part(sent), group=group)
        # NCCL runs a batch's messages at once, so one chunk's crossing of the link overlaps the
        # other chunks' messages inside the host.
        self.in_flight.append(dist.batch_isend_irecv(batch) if batch else [])

    def finish(self) -> None:
        for work in self.in_flight.pop(0):
            work.wait()


class Link:
    """A process group, for the tensors of one device. It runs jobs in the order of their starts."""

    runs_side_by_side = False

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank, self.ranks = group.rank(), group.size()
        self.side = side_of(device) if device.type == "cuda" else None
        self.shared_scratch = _shared_scratch.setdefault(group, {})

    def pace(self, has_two_levels: bool) -> tuple[int, int, int]:
        """The exchanges in flight, and the most values in a message and in a chunk."""
        # Chunks bound the scratch: in its first step, DDP puts the whole model in one bucket.
        # Two levels overlap only across chunks, so a bucket of 25 MiB then has two.
        return 1, NO_LIMIT, 2**22 if has_two_levels else 2**24

    def next_turn(self) -> int:
        """Numbers a job alike on all ranks, for an engine that must tell jobs' messages apart."""
        return 0

    def mover(self, turn: int, size: int) -> Mover:
        return InOrder(self.group, Scratch(size, self.device))

    def _mover_on_side(self, size: int) -> Mover:
        scratch = self.shared_scratch.get(self.device)
        if scratch is None or scratch.size < size:
            scratch = Scratch(size, self.device)
            if size <= MOST_KEPT_SCRATCH:
                self.shared_scratch[self.device] = scratch
        return InOrder(self.group, scratch)

    def gather(self, message: bytes) -> Gathering:
        """Starts to gather messages of one size. Neither the host nor the current stream waits."""
        if self.side is None:
            return self._gather_on_host(message)
        own = torch.frombuffer(bytearray(message), dtype=torch.uint8).pin_memory()
        with torch.cuda.stream(self.side.stream):
            gathered = torch.empty(self.ranks * len(message), dtype=torch.uint8, device=self.device)
            plain_all_gather(gathered, own.to(self.device, non_blocking=True), self.group)
            on_host = gathered.to("cpu", non_blocking=True)
            arrived = self.side.stream.record_event()

        def wait() -> bytes:
            arrived.synchronize()
            return on_host.numpy().tobytes()

        return Gathering(arrived.query, wait)

    def _gather_on_host(self, message: bytes) -> Gathering:
        own = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        gathered = own.new_empty(self.ranks * len(message))
        work = plain_all_gather(gathered, own, self.group, async_op=True)
        assert work is not None

        def wait() -> bytes:
            work.wait()
            return gathered.numpy().tobytes()

        return Gathering(work.is_completed, wait)

    def start(self, job: Job) -> Future[torch.Tensor]:
        """Does the job after what is on the current stream, and beside what follows there."""
        if self.side is None:
            self.run(job)
            return finished(job.result)
        # The allocator must not reuse the job's tensors while the side stream works on them.
        for tensor in job.tensors:
            if tensor is not None:
                tensor.record_stream(self.side.stream)
        with self.side.take_over():
            job.work(self.side.place, self._mover_on_side)
            return finished(job.result)

    def run(self, job: Job) -> None:
        """Does the job in order with the current stream. Waiting for a future would leave that
        stream's handle with PyTorch's allocator, which would use it even once it is destroyed."""
        if self.side is None:
            job.work(_arrays.host(), functools.partial(self.mover, job.turn))
            return
        with self.side.take_over():
            job.work(self.side.place, self._mover_on_side)
        torch.cuda.current_stream(self.device).wait_stream(self.side.stream)
