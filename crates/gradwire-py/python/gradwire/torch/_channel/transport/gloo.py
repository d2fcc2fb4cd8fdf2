"""The link for gloo, which runs each job on a thread and sends its messages by tag.

A job's later exchanges can start only when its first has ended. As collectives, they would race
with those that DDP and the model start meanwhile, and ranks would disagree on their order.
Messages are matched by tag instead, and need none of gloo's two worker threads.
"""

import atexit
import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.futures import Future

from .... import _arrays
from ...._gradwire import Exchange, Pace, Schedule
from .link import Job, Letters, Link

FIRST_TAG, TAGS = 0x6777_0000, 2**16
MOST_THREADS = 8
THREAD_NAME = "gradwire"
# Small messages let one chunk be coded while others travel.
CPU_PACE, GPU_PACE = Pace(8, message_len=2**18), Pace(8, chunk_len=2**22)


class Crew:
    """The threads of one process group. They take jobs in order, so the oldest job always runs on
    every rank, and they end when there are none."""

    def __init__(self) -> None:
        self.turns, self.lock = itertools.count(), threading.Lock()
        self.waiting: deque[Callable[[], None]] = deque()
        self.threads = 0

    def submit(self, task: Callable[[], None]) -> None:
        with self.lock:
            self.waiting.append(task)
            if self.threads < MOST_THREADS:
                # A daemon, so that a rank which has failed exits without waiting for the others.
                threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True).start()
                self.threads += 1

    def _serve(self) -> None:
        while True:
            with self.lock:
                if not self.waiting:
                    self.threads -= 1
                    return
                task = self.waiting.popleft()
            task()


_crews: WeakKeyDictionary[dist.ProcessGroup, Crew] = WeakKeyDictionary()


@atexit.register
def _let_threads_end() -> None:
    """A daemon thread that returns from PyTorch's C++ while Python shuts down aborts the process.
    So threads that are about to end get a moment, and only those that wait for a rank are left."""
    deadline = time.monotonic() + 1
    for thread in threading.enumerate():
        if thread.name == THREAD_NAME:
            thread.join(max(0, deadline - time.monotonic()))


def _wait_for_stream(device: torch.device) -> None:
    """Sleeps, where a stream's own `synchronize` would keep a core busy."""
    done = torch.cuda.Event(blocking=True)
    done.record(torch.cuda.current_stream(device))
    done.synchronize()


class ByTag:
    """Moves one job's messages. Those of a GPU go through a copy of the scratch on the host."""

    def __init__(self, link: "GlooLink", turn: int, schedule: Schedule) -> None:
        self.link, self.turn, size = link, turn, schedule.scratch_bytes
        self.scratch = self.on_host = torch.empty(size, dtype=torch.uint8, device=link.device)
        if link.on_gpu:
            self.on_host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.in_flight: deque[tuple[Exchange, list[dist.Work]]] = deque()

    def start(self, exchange: Exchange) -> None:
        on_host = self.on_host
        if self.link.on_gpu:
            for start, end in exchange.sent:
                on_host[start:end].copy_(self.scratch[start:end], non_blocking=True)
            # This also ends earlier copies to the GPU, whose bytes may now be received again.
            _wait_for_stream(self.link.device)
        sends = [(peer, on_host[a:b]) for t in exchange.transfers for peer, (a, b) in t.sends]
        receives = [(peer, on_host[a:b]) for t in exchange.transfers for peer, (a, b) in t.receives]
        self.in_flight.append((exchange, self.link.post(sends, receives, self.turn)))

    def finish(self) -> None:
        exchange, works = self.in_flight.popleft()
        for work in works:
            work.wait()
        for start, end in exchange.received if self.link.on_gpu else ():
            self.scratch[start:end].copy_(self.on_host[start:end], non_blocking=True)


class GlooLink(Link):
    runs_side_by_side = True

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        self.crew, self.sends_from = _crews.setdefault(group, Crew()), torch.device("cpu")
        self.pace = GPU_PACE if self.on_gpu else CPU_PACE

    def allow_any_device(self) -> None:
        super().allow_any_device()
        self.pace = GPU_PACE

    def next_turn(self) -> int:
        return next(self.crew.turns)

    def post(self, sends: Letters, receives: Letters, turn: int | None = None) -> list[dist.Work]:
        group, tag = self.group, FIRST_TAG + (self.next_turn() if turn is None else turn) % TAGS
        own = (tensor for peer, tensor in sends if peer == self.rank)
        for place in (tensor for peer, tensor in receives if peer == self.rank):
            place.copy_(next(own))
        # Receives go first: gloo sends a message only once its receiver has asked for it, and the
        # request would otherwise queue behind this rank's own data.
        works = [group.recv([tensor], peer, tag) for peer, tensor in receives if peer != self.rank]
        return works + [group.send([each], peer, tag) for peer, each in sends if peer != self.rank]

    def run(self, job: Job) -> None:
        # A job on a GPU ends only once the GPU has finished it, so this wait needs no events.
        self._submit(job, Future()).wait()

    def start(self, job: Job) -> Future[torch.Tensor]:
        return self._submit(job, Future(devices=[self.device] if self.on_gpu else None))

    def _submit(self, job: Job, done: Future[torch.Tensor]) -> Future[torch.Tensor]:
        # The thread count and the current stream are this thread's, so they are read here.
        place, mover_of = _arrays.host(), functools.partial(ByTag, self, job.turn)
        ready = torch.cuda.current_stream(self.device).record_event() if self.on_gpu else None

        def task() -> None:
            try:
                for wait in job.before:
                    wait()
                with self._own_stream(job.turn, ready) if ready else nullcontext(place) as where:
                    job.work(where, mover_of)
                done.set_result(job.result)
            except Exception as error:
                done.set_exception(error)  # type: ignore[arg-type]
            finally:
                if job.ended is not None:
                    job.ended.set()

        # DDP would take a Python exception for the result. Raised in a callback, it is an error.
        checked = done.then(lambda future: future.value())
        self.crew.submit(task)
        return checked

    @contextmanager
    def _own_stream(self, turn: int, ready: torch.cuda.Event) -> Iterator[_arrays.Place]:
        # On one stream, an early bucket would queue behind the wait for a later one's gradients.
        stream = _arrays.own_stream(self.device.index, f"gloo {turn % MOST_THREADS}")
        torch.cuda.set_stream(stream)
        stream.wait_event(ready)
        try:
            yield _arrays.gpu(self.device.index), stream.cuda_stream
        finally:
            _wait_for_stream(self.device)
