"""Hands a job's bytes to gloo, from a thread of its own.

The second exchange can start only when the first has ended. As a collective, it would then race
with those that DDP and the model start meanwhile, and ranks would disagree on their order.
Messages are matched by tag instead, and need none of gloo's two worker threads.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.futures import Future

from .. import _arrays
from .._gradwire import Plan
from ._job import Job
from ._link import Link

FIRST_TAG = 0x6777_0000
CHUNKS_IN_FLIGHT = 32

# One for each group, so that all its ranks take their jobs in one order.
_threads: WeakKeyDictionary[dist.ProcessGroup, ThreadPoolExecutor] = WeakKeyDictionary()


class Swap:
    """One message to and from each other rank. The receives are posted at once."""

    def __init__(self, link: Link, size: int, tag: int) -> None:
        self.link, self.tag = link, tag
        self.rows = torch.empty(link.ranks, size, dtype=torch.uint8, device="cpu")
        # Each rank starts at its neighbour, so that they don't all send to the same one.
        self.peers = [(link.rank + i) % link.ranks for i in range(1, link.ranks) if size]
        self.pending = [link.group.recv([self.rows[peer]], peer, tag) for peer in self.peers]

    def send(self, packed: torch.Tensor) -> None:
        """`packed` holds one row for each rank, or one for them all."""
        rows, link = packed.cpu(), self.link
        alike = rows.numel() == self.rows.shape[1]
        rows = rows.expand_as(self.rows) if alike else rows.view_as(self.rows)
        self.pending += [link.group.send([rows[peer]], peer, self.tag) for peer in self.peers]
        self.rows[link.rank].copy_(rows[link.rank])

    def wait(self) -> torch.Tensor:
        while self.pending:
            self.pending.pop().wait()
        return self.rows.to(self.link.device)


class GlooLink(Link):
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        # On a CPU, small chunks let one be coded while another travels.
        if self.side is None:
            self.values_per_rank = 2**18
        self.wire_device = torch.device("cpu")
        self.thread = _threads.setdefault(group, ThreadPoolExecutor(1, "gradwire"))

    def run(self, job: Job) -> None:
        self.start(job).wait()

    def start(self, job: Job) -> Future[torch.Tensor]:
        done: Future[torch.Tensor] = Future(devices=[self.device] if self.side else None)
        # The thread count and the current stream are this thread's, so they are read here.
        if self.side is None:
            place = _arrays.host()
        else:
            self.side.take(job)
            place = self.side.place
        # DDP would take a Python exception for the result. Raised in a callback, it is an error.
        checked = done.then(lambda future: future.value())
        self.thread.submit(self._work, job, place, done)
        return checked

    def _work(self, job: Job, place: _arrays.Place, done: Future[torch.Tensor]) -> None:
        try:
            if self.side is not None:
                torch.cuda.set_stream(self.side.stream)
            for first in range(0, len(job.chunks), CHUNKS_IN_FLIGHT):
                self._pipeline(job, place, job.chunks[first : first + CHUNKS_IN_FLIGHT])
            done.set_result(job.result)
        except Exception as error:
            done.set_exception(error)  # type: ignore[arg-type]

    def _pipeline(self, job: Job, place: _arrays.Place, chunks: Sequence[Plan]) -> None:
        tags = iter(range(FIRST_TAG, FIRST_TAG + 2 * CHUNKS_IN_FLIGHT))
        scatters = [Swap(self, chunk.scatter_bytes, next(tags)) for chunk in chunks]
        gathers = [Swap(self, c.gather_bytes, next(tags)) for c in chunks if job.shard is None]
        for chunk, scatter in zip(chunks, scatters, strict=True):
            scatter.send(job.encode(place, chunk))
        for chunk, scatter, gather in zip(chunks, scatters, gathers, strict=False):
            gather.send(job.recode(place, chunk, scatter.wait()))
        for chunk, last in zip(chunks, gathers or scatters, strict=True):
            job.finish(place, chunk, last.wait())


def connect(group: dist.ProcessGroup | None, device: torch.device) -> Link:
    """The link that suits the group's backend for this device."""
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group before reducing")
    if dist.get_rank(group) < 0:
        raise ValueError("this rank is not in the state's process group")
    group = group or dist.group.WORLD
    assert group is not None
    config = dist.get_backend_config(group)
    backend = dict(pair.split(":") for pair in config.split(",")).get(device.type)
    if backend is None:
        raise ValueError(f"the process group ({config}) cannot send tensors on {device}")
    return (GlooLink if backend == "gloo" else Link)(group, device)
