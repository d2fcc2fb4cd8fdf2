"""What is planned once for one collective on a list of tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from threading import Event
from typing import NamedTuple

import torch

from .._arrays import Place, dtype_name
from .._gradwire import Recipe
from ._channel.transport import Job, Link, MoverOf, Poll, Route, named_stage
from ._feedback import Residuals
from ._optimizers import Setting
from ._sample import Sample, Sent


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
    feedback: bool | None = None


class Call(NamedTuple):
    """A collective, and the tensors that lie back to back in its buffer."""

    collective: str
    sums: bool
    dtype: torch.dtype
    entries: tuple[Entry, ...]


class Bucket:
    def __init__(self, link: Link, policy: Policy, flat: bool, call: Call) -> None:
        self.link, self.policy, self.flat, self.call = link, policy, flat, call
        self.names: Sequence[str] = ()
        """Each entry's name in the report, unless each call names them."""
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
        entries = [entry._replace(codec=None, feedback=None) for entry in self.call.entries]
        return self._route(self._recipe(Policy("exact", None, 0, None), entries))

    def _recipe(self, policy: Policy, entries: Sequence[Entry]) -> Recipe:
        collective, sums, dtype, _ = self.call
        return Recipe(policy, dtype_name(dtype), entries, collective, sums, self.flat)

    def _route(self, recipe: Recipe) -> Route:
        return Route(self.link, recipe, self.hosts)

    def setting_of(self, entry: Entry) -> Setting:
        """What the policy makes of an entry."""
        policy, only_gathers = self.policy, self.call.collective == "all_gather"
        usual = (only_gathers and policy.gather_codec) or policy.codec
        codec = entry.codec or ("exact" if math.prod(entry.shape) < policy.exact_below else usual)
        wishes = (entry.feedback, policy.feedback, codec.startswith("cntk"))
        feedback = next(wish for wish in wishes if wish is not None)
        return Setting(codec, feedback and codec != "exact" and not only_gathers)

    def sample(self, route: Route, label: str) -> Sample:
        entries, link = self.call.entries, self.link
        is_list = self.call.collective == "all_reduce" and len(entries) > 1
        names = self.names or [label + f" [{entry.key}]" * is_list for entry in entries]
        tensors = [
            Sent(
                name,
                self.setting_of(entry) if route is self.coded else Setting("exact"),
                math.prod(entry.shape),
            )
            for name, entry in zip(names, entries, strict=True)
        ]
        # A ring crosses the link once for each host, and all of a host's ranks share that here.
        neighbours, (between, inside) = self.hosts.count(self.hosts[link.rank]), route.traffic
        if neighbours == link.ranks:
            return Sample(tensors, (self.plain_bytes, inside), link.device)
        return Sample(tensors, (self.plain_bytes / neighbours, between), link.device)

    def poll(self, when: tuple[int, int], facts: Mapping[str, int]) -> Poll:
        """Starts to check that all ranks have this call, this seed and step, and these facts."""
        return self.link.poll(self.recipe, when, facts)

    def job(
        self,
        route: Route,
        when: tuple[int, int],
        turn: int,
        input: torch.Tensor,
        output: torch.Tensor,
        loss_scale: Callable[[torch.device], torch.Tensor | None],
        sample: Sample | None = None,
    ) -> Job:
        residuals = self.residuals if route is self.coded else None
        scale = None if residuals is None else loss_scale(input.device)
        stage = sample.stage if sample else named_stage

        def work(place: Place, mover_of: MoverOf) -> None:
            if sample:
                first = self.link.rank * input.numel() * (self.call.collective == "all_gather")
                with named_stage("sample"):
                    sample.measure_error(route, input, first, place, when[1])
            if residuals is None:
                route.run(when, (input, output, None, None), place, mover_of, stage)
            else:
                with stage("feedback"):
                    loaded = residuals.load(scale)
                route.run(when, (input, output, *loaded), place, mover_of, stage)
                with stage("feedback"):
                    residuals.store(loaded)
            if sample:
                sample.finish()

        if residuals is None:
            return Job(work, (input,) if input is output else (input, output), output, turn)
        job = Job(work, (input, output, *residuals.tensors, scale, residuals.scale), output, turn)
        if self.link.runs_side_by_side:
            # Jobs that share residuals must still run one after the other.
            job.before.append(residuals.idle.wait)
            job.ended = residuals.idle = Event()
        return job
