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
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.futures import Future

from .... import _arrays
from ...._gradwire import Exchange, Pace, Schedule
from .link import Job, Letters, Link, MoverOf

FIRST_TAG, TAGS = 0x6777_0000, 2**16
MOST_THREADS = 8
THREAD_NAME = "gradwire"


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
        if self.scratch.is_cuda:
            self.on_host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.in_flight: deque[tuple[Exchange, list[dist.Work]]] = deque()

    def start(self, exchange: Exchange) -> None:
        rank, on_host = self.link.rank, self.on_host
        if on_host is not self.scratch:
            for start, end in exchange.sent:
                on_host[start:end].copy_(self.scratch[start:end], non_blocking=True)
            # This also ends earlier copies to the GPU, whose bytes may now be received again.
            _wait_for_stream(self.link.device)
        sends, receives = [], []
        for transfer in exchange.transfers:
            to_itself = (on_host[a:b] for peer, (a, b) in transfer.receives if peer == rank)
            receives += [(peer, on_host[a:b]) for peer, (a, b) in transfer.receives if peer != rank]
            for peer, (start, end) in transfer.sends:
                if peer == rank:
                    next(to_itself).copy_(on_host[start:end])
                else:
                    sends.append((peer, on_host[start:end]))
        self.in_flight.append((exchange, self.link._post(sends, receives, self.turn)))

    def finish(self) -> None:
        exchange, works = self.in_flight.popleft()
        for work in works:
            work.wait()
        if self.on_host is not self.scratch:
            for start, end in exchange.received:
                self.scratch[start:end].copy_(self.on_host[start:end], non_blocking=True)


class GlooLink(Link):
    runs_side_by_side = True

    def __init__(self, group: dist.ProcessGroup, device: torch.device, backend: str) -> None:
        super().__init__(group, device, backend)
        self.crew, self.on_gpu = _crews.setdefault(group, Crew()), device.type == "cuda"
        # Small messages let one chunk be coded while others travel.
        self.pace = Pace(8, chunk_len=2**22) if self.on_gpu else Pace(8, message_len=2**18)

    def next_turn(self) -> int:
        return next(self.crew.turns)

    def _post(self, sends: Letters, receives: Letters, turn: int | None = None) -> list[dist.Work]:
        tag = FIRST_TAG + (self.next_turn() if turn is None else turn) % TAGS
        # Receives go first: gloo sends a message only once its receiver has asked for it, and the
        # request would otherwise queue behind this rank's own data.
        works = [self.group.recv([tensor], peer, tag) for peer, tensor in receives]
        return works + [self.group.send([tensor], peer, tag) for peer, tensor in sends]

    def run(self, job: Job) -> None:
        # A job on a GPU ends only once the GPU has finished it, so this wait needs no events.
        self._submit(job, Future()).wait()

    def start(self, job: Job) -> Future[torch.Tensor]:
        return self._submit(job, Future(devices=[self.device] if self.on_gpu else None))

    def _submit(self, job: Job, done: Future[torch.Tensor]) -> Future[torch.Tensor]:
        # The thread count and the current stream are this thread's, so they are read here.
        if not self.on_gpu:
            work = functools.partial(job.work, _arrays.host())
        else:
            ready = torch.cuda.current_stream(self.device).record_event()
            work = functools.partial(self._work_on_gpu, job, ready)
        # DDP would take a Python exception for the result. Raised in a callback, it is an error.
        checked = done.then(lambda future: future.value())
        self.crew.submit(functools.partial(self._finish, job, work, done))
        return checked

    def _work_on_gpu(self, job: Job, ready: torch.cuda.Event, mover_of: MoverOf) -> None:
        # On one stream, an early bucket would queue behind the wait for a later one's gradients.
        stream = _arrays.own_stream(self.device.index, f"gloo {job.turn % MOST_THREADS}")
        torch.cuda.set_stream(stream)
        stream.wait_event(ready)
        try:
            job.work((_arrays.gpu(self.device.index), stream.cuda_stream), mover_of)
        finally:
            _wait_for_stream(self.device)

    def _finish(
        self, job: Job, work: Callable[[MoverOf], None], done: Future[torch.Tensor]
    ) -> None:
        try:
            for wait in job.before:
                wait()
            work(functools.partial(ByTag, self, job.turn))
            done.set_result(job.result)
        except Exception as error:
            done.set_exception(error)  # type: ignore[arg-type]
        finally:
            if job.ended is not None:
                job.ended.set()
