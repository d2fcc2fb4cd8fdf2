"""Hands a job's bytes to `torch.distributed` as two collectives, which NCCL queues on a stream."""

import functools
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.futures import Future

from .. import _arrays
from ._job import Job


class Side:
    """The stream on which a GPU's reductions run beside the backward pass."""

    def __init__(self, device: torch.device) -> None:
        self.index = device.index
        # The priority lets the short kernels between collectives go first.
        self.stream = torch.cuda.Stream(device, priority=-1)
        with torch.cuda.device(device):
            self.place = _arrays.gpu(device.index), self.stream.cuda_stream

    def take(self, job: Job) -> torch.Stream:
        """Puts the job after all that is on the current stream. The result is a `with` guard."""
        # These calls go straight to C++; those of torch.cuda would double the hook's host time.
        own = self.stream
        guard = torch.Stream(own.stream_id, own.device_index, own.device_type)
        guard.wait_stream(torch.accelerator.current_stream(self.index))
        job.keep_for(own)
        return guard


side_of = functools.cache(Side)


def finished(tensor: torch.Tensor) -> Future[torch.Tensor]:
    """A future that is done once the current stream has reached this point."""
    future: Future[torch.Tensor] = Future(devices=[tensor.device] if tensor.is_cuda else None)
    future.set_result(tensor)
    return future


class Link:
    """A process group, for the tensors of one device."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank, self.ranks = group.rank(), group.size()
        self.side = side_of(device) if device.type == "cuda" else None
        # Bounds the buffers: in its first step, DDP puts the whole model in one bucket.
        self.values_per_rank = 2**24 // self.ranks
        self.wire_device = device

    def gather(self, message: bytes) -> list[bytes]:
        """Every rank's message. It waits for the other ranks, but not for the current stream."""
        with torch.cuda.stream(self.side.stream) if self.side else nullcontext():
            own = torch.frombuffer(bytearray(message), dtype=torch.uint8).to(self.wire_device)
            gathered = own.new_empty(self.ranks * len(message))
            dist.all_gather_into_tensor(gathered, own, self.group)
            return [bytes(row) for row in gathered.view(self.ranks, -1).tolist()]

    def run(self, job: Job) -> None:
        """Does the job on the current stream."""
        with _arrays.running_on(str(self.device)) as place:
            self._exchange(job, place)

    def start(self, job: Job) -> Future[torch.Tensor]:
        """Does the job after what is on the current stream, and beside what follows there."""
        if self.side is None:
            self.run(job)
            return finished(job.result)
        with self.side.take(job):
            self._exchange(job, self.side.place)
            return finished(job.result)

    def _exchange(self, job: Job, place: _arrays.Place) -> None:
        # Each buffer is dropped as soon as its last use is queued, so the next takes its memory.
        for chunk in job.chunks:
            sent = job.encode(place, chunk)
            received = torch.empty_like(sent)
            dist.all_to_all_single(received, sent, group=self.group)
            del sent
            if job.shard is None:
                mean = job.recode(place, chunk, received)
                del received
                received = job.buffer(self.ranks * chunk.gather_bytes)
                dist.all_gather_into_tensor(received, mean, self.group)
                del mean
            job.finish(place, chunk, received)
            del received
