"""What the links for NCCL and for gloo have in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from threading import Event
from typing import Any, NamedTuple, Protocol, cast

import torch
import torch.distributed as dist
from torch.futures import Future

from ...._arrays import Place
from ...._gradwire import Among, Exchange, Pace, Recipe, Schedule, Vote

Letters = list[tuple[int, torch.Tensor]]
"""Bytes to send or to fill, each with the other rank."""
Level = tuple[Schedule, Among]
MOST_STAGED = 2**26
ON_THE_LINK = SEND, WAIT = "send", "wait"
"""The names under which a job's time on the link is measured."""

# PyTorch 2.13 renamed this collective, and warns of the old name.
plain_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def finished(tensor: torch.Tensor) -> Future[torch.Tensor]:
    """A future that is done once the current stream has reached this point."""
    future: Future[torch.Tensor] = Future(devices=[tensor.device] if tensor.is_cuda else None)
    future.set_result(tensor)
    return future


class Mover(Protocol):
    """Moves the messages of one run of a schedule, which lie in one scratch tensor."""

    scratch: torch.Tensor

    def start(self, exchange: Exchange) -> None: ...
    def finish(self) -> None:
        """Waits for the oldest exchange, or makes the current stream wait for it."""


MoverOf = Callable[[Schedule], Mover]


@dataclass(slots=True)
class Job:
    """One collective, ready to run."""

    work: Callable[[Place, MoverOf], None]
    tensors: Sequence[torch.Tensor | None]
    """All that the work reads or writes."""
    result: torch.Tensor
    turn: int
    before: list[Callable[[], object]] = field(default_factory=list)
    """What a link that runs jobs side by side must wait for first."""
    ended: Event | None = None


class Poll(NamedTuple):
    """The ranks' votes on a call, on their way."""

    is_ready: Callable[[], bool]
    hosts: Callable[[], list[int]]
    """Waits, and gives each rank's host. If the ranks disagree, all raise the same error."""


class Link(ABC):
    """A process group, for the tensors of one device. All ranks make its calls in one order."""

    runs_side_by_side: bool
    pace: Pace
    any_device = False
    side: torch.cuda.Stream | None = None
    """The stream on which all jobs are queued, if there is one."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.rank, self.ranks = group, group.rank(), group.size()
        self.device, self.sends_from, self.on_gpu = device, device, device.type == "cuda"

    @abstractmethod
    def start(self, job: Job) -> Future[torch.Tensor]:
        """Does the job after what is on the current stream, and beside what follows there."""

    @abstractmethod
    def run(self, job: Job) -> None:
        """Does the job in order with the current stream."""

    @abstractmethod
    def post(self, sends: Letters, receives: Letters) -> list[dist.Work]: ...

    def allow_any_device(self) -> None:
        """From now on, messages are cut alike whichever device a rank has."""
        self.any_device = True

    def next_turn(self) -> int:
        """Numbers a job alike on all ranks, for a link that must tell jobs' messages apart."""
        return 0

    def wait_for_jobs(self) -> None:
        if self.side is not None:
            torch.cuda.current_stream(self.device).wait_stream(self.side)

    def poll(self, recipe: Recipe, when: tuple[int, int], facts: Mapping[str, int]) -> Poll:
        """Starts to check that all ranks have this recipe, seed and step, and these facts."""
        facts = {**facts, "whether the tensors are on a GPU": self.on_gpu or self.any_device}
        vote = Vote(recipe, self.pace, when, list(facts.items()))
        is_ready, wait = self._gather(vote.message)
        return Poll(is_ready, lambda: vote.count(wait()))

    def gather_bytes(self, message: bytes, limit: int = 2**26) -> list[bytes]:
        """Every rank's message. If one has more than `limit` bytes, all ranks raise an error."""
        words = self._gather(len(message).to_bytes(8, "little"))[1]()
        sizes = [int.from_bytes(words[at : at + 8], "little") for at in range(0, len(words), 8)]
        if (most := max(sizes)) > limit:
            raise ValueError(f"rank {sizes.index(most)} has {most} bytes to send, over {limit}")
        padded = self._gather(message.ljust(most))[1]() if most else b""
        return [padded[rank * most : rank * most + size] for rank, size in enumerate(sizes)]

    def gather_json(self, own: Any) -> list[Any]:
        return [json.loads(text) for text in self.gather_bytes(json.dumps(own).encode())]

    def swap(
        self, outgoing: Sequence[torch.Tensor | None], incoming: Sequence[torch.Tensor | None]
    ) -> None:
        """Sends each rank its outgoing bytes, and fills the incoming ones. All are contiguous."""
        own = [
            [(p, t) for p, t in enumerate(side) if t is not None] for side in (outgoing, incoming)
        ]
        most = max((len(t) for side in own for _, t in side), default=0)
        # A GPU holds only a piece of each tensor at a time. Gloo sends from where they are.
        step = (
            max(most, 1) if self.sends_from.type == "cpu" else max(MOST_STAGED // self.ranks, 2**16)
        )
        for start in range(0, max(most, 1), step):
            pieces = [[(p, t[start:][:step]) for p, t in side if len(t) > start] for side in own]
            self.trade(pieces[0], pieces[1])

    def trade(self, sends: Letters, receives: Letters, level: Level | None = None) -> None:
        """Moves bytes straight between ranks, in order with the current stream. With a `level`,
        they are on this device and stay in it. Every rank makes the call, also with no letters."""
        sent, arrived = ([(p, t.to(self.sends_from)) for p, t in e] for e in (sends, receives))
        for work in self.post(sent, arrived):
            work.wait()
        for (_, place), (_, values) in zip(receives, arrived, strict=True):
            if place is not values:
                place.copy_(values)

    def gather_tensor(self, own: torch.Tensor) -> torch.Tensor:
        """Gathers small vectors after the current stream's work, and waits for them on the host."""
        own = own.to(self.sends_from)
        plain_all_gather(gathered := own.new_empty(self.ranks * len(own)), own, self.group)
        return gathered.cpu()

    def _gather(self, message: bytes) -> tuple[Callable[[], bool], Callable[[], bytes]]:
        """Starts to gather messages of one size. Gives whether they are there, and their wait."""
        own = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        if self.side is None:
            gathered = own.new_empty(self.ranks * len(message))
            work = cast(dist.Work, plain_all_gather(gathered, own, self.group, async_op=True))
            return work.is_completed, lambda: (work.wait(), gathered.numpy().tobytes())[1]
        # Neither the host nor the current stream waits.
        with torch.cuda.stream(self.side):
            own = own.pin_memory().to(self.device, non_blocking=True)
            plain_all_gather(gathered := own.new_empty(self.ranks * len(message)), own, self.group)
            on_host, arrived = gathered.to("cpu", non_blocking=True), self.side.record_event()
        return arrived.query, lambda: (arrived.synchronize(), on_host.numpy().tobytes())[1]
