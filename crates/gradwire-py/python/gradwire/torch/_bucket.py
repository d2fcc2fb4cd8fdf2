"""What is planned once for one collective on a list of tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from threading import Event
from typing import NamedTuple

import torch

from .._arrays import Place, dtype_name
from .._gradwire import Recipe, Schedule
from ._feedback import Residuals
from ._link import Job, Link
from ._route import MoverOf, Route


# Pickled states name this class, so it keeps its module, and new fields have defaults.
class Policy(NamedTuple):
    codec: str
    gather_codec: str | None
    exact_below: int
    feedback: bool | None
    row_scales: bool = False


class Entry(NamedTuple):
    shape: tuple[int, ...]
    key: int
    """Picks the tensor's random signs, whichever bucket it is in."""
    codec: str | None


class Call(NamedTuple):
    """A collective, and the tensors that lie back to back in its buffer."""

    collective: str
    sums: bool
    dtype: torch.dtype
    entries: tuple[Entry, ...]


class Poll(NamedTuple):
    """The ranks' votes on a call, on their way."""

    is_ready: Callable[[], bool]
    hosts: Callable[[], list[int]]
    """Waits, and gives each rank's host. If the ranks disagree, all raise the same error."""


class Bucket:
    def __init__(self, link: Link, policy: Policy, flat: bool, call: Call) -> None:
        self.link, self.flat, self.call = link, flat, call
        self.recipe = self._recipe(policy, call.entries)
        self.length = sum(math.prod(entry.shape) for entry in call.entries)
        self.hosts: list[int] = []
        """Each rank's host, once the ranks have agreed on this bucket."""
        self.residuals: Residuals | None = None
        # What a ring sends, in the tensors' own type.
        passes = (2 if call.collective == "all_reduce" else 1) * (link.ranks - 1)
        self.plain_bytes = self.length * call.dtype.itemsize * passes // link.ranks

    @cached_property
    def coded(self) -> Route:
        return self._route(self.recipe)

    @cached_property
    def exact(self) -> Route:
        """For the warm-up. Unlike a ring's, its sums don't depend on how buckets are cut."""
        entries = [entry._replace(codec=None) for entry in self.call.entries]
        return self._route(self._recipe(Policy("exact", None, 0, None), entries))

    def _recipe(self, policy: Policy, entries: Sequence[Entry]) -> Recipe:
        collective, sums, dtype, _ = self.call
        return Recipe(policy, dtype_name(dtype), entries, collective, sums, self.flat)

    def _route(self, recipe: Recipe) -> Route:
        has_two_levels = not self.flat and 1 < len(set(self.hosts)) < len(self.hosts)
        return Route(Schedule(recipe, self.hosts, self.link.rank, self.link.pace(has_two_levels)))

    def poll(self, when: tuple[int, int], facts: Mapping[str, int]) -> Poll:
        """Starts to check that all ranks have this call, this seed and step, and these facts."""
        facts = {**facts, "whether the tensors are on a GPU": self.link.side is not None}
        vote = self.recipe.vote(when, list(facts.items()))
        gathering = self.link.gather(vote.message)
        return Poll(gathering.is_ready, lambda: vote.count(gathering.wait()))

    def job(
        self,
        route: Route,
        when: tuple[int, int],
        turn: int,
        input: torch.Tensor,
        output: torch.Tensor,
        loss_scale: Callable[[torch.device], torch.Tensor | None],
    ) -> Job:
        residuals = self.residuals
        if residuals is None or route is not self.coded:
            used = (input,) if input is output else (input, output)
            return Job(partial(route.run, when, (input, output, None, None)), used, output, turn)
        scale, tensors = loss_scale(input.device), (input, output, *residuals.tensors)

        def work(place: Place, mover_of: MoverOf) -> None:
            if scale is not None:
                residuals.rescale(scale)
            route.run(when, tensors, place, mover_of)

        job = Job(work, (*tensors, scale, residuals.scale), output, turn)
        if self.link.runs_side_by_side:
            # Jobs that share residuals must still run one after the other.
            job.before.append(residuals.idle.wait)
            job.ended = residuals.idle = Event()
        return job
