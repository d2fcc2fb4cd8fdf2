"""Ranks that live in one process, each on a host of its own, with the product's own schedule.

Processes that share a GPU take turns on it, which makes long runs slow. These ranks give the bits
that DDP's would, as `test_study.py` checks.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, cast

import gradwire.torch
import torch
from gradwire import _arrays
from gradwire._gradwire import Exchange, Pace, Schedule
from gradwire.torch._bucket import Bucket, Call
from gradwire.torch._channel.transport import Link
from gradwire.torch._feedback import Residuals
from gradwire.torch._hook import flat_layout

Mail = dict[tuple[int, int], SimpleQueue[torch.Tensor]]
"""The messages on their way from one rank to another."""


class Neighbour:
    """What a bucket needs of a link, and the mover of its messages."""

    pace, runs_side_by_side = Pace(1), False

    def __init__(self, rank: int, ranks: int, device: torch.device, mail: Mail) -> None:
        self.rank, self.ranks, self.device, self.mail = rank, ranks, device, mail
        self.scratch = torch.empty(0)
        self.in_flight: deque[Exchange] = deque()

    def mover(self, schedule: Schedule) -> "Neighbour":
        self.scratch = torch.empty(schedule.scratch_bytes, dtype=torch.uint8, device=self.device)
        return self

    def start(self, exchange: Exchange) -> None:
        for transfer in exchange.transfers:
            for peer, (start, end) in transfer.sends:
                self.mail[self.rank, peer].put(self.scratch[start:end].clone())
        self.in_flight.append(exchange)

    def finish(self) -> None:
        for transfer in self.in_flight.popleft().transfers:
            for peer, (start, end) in transfer.receives:
                self.scratch[start:end] = self.mail[peer, self.rank].get(timeout=60)


class SimulatedRanks:
    def __init__(self, model: torch.nn.Module, state: gradwire.torch.State, ranks: int) -> None:
        self.run, self.threads = state._run, ThreadPoolExecutor(ranks)
        parameters = [each for each in model.parameters() if each.requires_grad]
        self.layout, device = flat_layout(self.run, model, parameters), parameters[0].device
        call, settings = (
            Call("all_reduce", False, torch.float32, self.layout.entries),
            self.run.settings,
        )
        mail: Mail = {(a, b): SimpleQueue() for a in range(ranks) for b in range(ranks)}
        self.buckets = []
        for rank in range(ranks):
            link = cast(Link, Neighbour(rank, ranks, device, mail))
            bucket = Bucket(link, settings.policy, settings.flat, call)
            bucket.hosts = list(range(ranks))
            if bucket.recipe.has_error_feedback:
                schedule, scale = bucket.coded.schedule, torch.ones(())
                bucket.residuals = Residuals(link, schedule, call.dtype, settings.feedback, scale)
            self.buckets.append(bucket)
        # On a GPU all threads use the default stream, which runs a copy after the one it awaited.
        self.place = (_arrays.gpu(device.index), 0) if device.type == "cuda" else _arrays.host()

    def mean(self, gradients: Iterable[Sequence[torch.Tensor]]) -> Sequence[torch.Tensor]:
        """The mean that every rank gets. A rank's gradients are copied before the next rank's are
        asked for, and the last rank's are overwritten with the result."""
        progress, flats = self.run.progress, []
        for own in gradients:
            flats.append(self.layout.flatten(vectors := [each.view(-1) for each in own]))

        def reduce(bucket: Bucket, flat: torch.Tensor) -> None:
            job = bucket.job(
                bucket.coded, (progress.seed, progress.step), 0, flat, flat, lambda _: None
            )
            job.work(self.place, cast(Any, bucket.link).mover)

        list(self.threads.map(reduce, self.buckets, flats))
        self.layout.unflatten(flats[0], vectors)
        self.run.count(self.buckets[0].coded.traffic, self.buckets[0].plain_bytes)
        progress.step += 1
        return own
