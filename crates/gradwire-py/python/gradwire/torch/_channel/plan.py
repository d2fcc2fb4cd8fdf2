"""What is worked out once for a call on one group."""

import math
from collections.abc import Hashable
from functools import cached_property

import torch.distributed as dist

from ..._arrays import dtype_name
from ..._gradwire import Recipe, travel
from .call import Call, Entry, Policy
from .mirror import Mirror
from .sample import Sample, Sent
from .transport.link import Link
from .transport.route import Route


class Plan:
    def __init__(self, key: Hashable, link: Link, call: Call, policy: Policy, flat: bool) -> None:
        self.key, self.link, self.call = key, link, call
        if call.any_device:
            link.allow_any_device()
        self.policy, self.flat = call.policy or policy, flat
        self.recipe = self._recipe(self.policy, call.entries)
        self.hosts: list[int] = []
        """Each rank's host, once the ranks have agreed on this plan."""
        self.mirror: Mirror | None = None
        """For weights that are gathered as their changes."""
        length = sum(math.prod(entry.shape) for entry in call.entries)
        passes = (2 if call.collective == "all_reduce" else 1) * (link.ranks - 1)
        self.plain_bytes = length * call.dtype.itemsize * passes // link.ranks
        """What a ring sends, in the tensors' own type."""

    def _recipe(self, policy: Policy, entries: tuple[Entry, ...]) -> Recipe:
        call = self.call
        return Recipe(
            policy,
            dtype_name(call.dtype),
            entries,
            call.collective,
            call.sums,
            self.flat,
            call.root,
        )

    @cached_property
    def misses_the_link(self) -> bool:
        """Whether these are some of a job's ranks on one host, where noise would gain nothing."""
        is_one_host = self.policy.codec is None and len(set(self.hosts)) == 1
        return is_one_host and self.link.ranks < dist.get_world_size()

    def _ring_between_hosts(self) -> float:
        """A ring leaves each host once, and all of a host's ranks share those bytes here."""
        neighbours = self.hosts.count(self.hosts[self.link.rank])
        return self.plain_bytes / neighbours if neighbours < self.link.ranks else 0

    @cached_property
    def plain_between_hosts(self) -> float:
        """This rank's share of PyTorch's own bytes. Gloo's reduce-scatter is an all-reduce."""
        is_doubled = self.call.collective == "reduce_scatter" and self.link.runs_side_by_side
        return self._ring_between_hosts() * (1 + is_doubled)

    @cached_property
    def coded(self) -> Route:
        return Route(self.link, self.recipe, self.hosts)

    @cached_property
    def exact(self) -> Route:
        """Unlike a ring's, its sums don't depend on how buckets are cut."""
        entries = tuple(entry._replace(codec=None) for entry in self.call.entries)
        return Route(self.link, self._recipe(Policy("exact"), entries), self.hosts)

    def sample(self, route: Route, label: str, is_exact: bool) -> Sample:
        call, link = self.call, self.link
        is_list = call.collective == "all_reduce" and len(call.entries) > 1
        names = call.names or [label + f" [{entry.key}]" * is_list for entry in call.entries]
        tensors = [
            Sent(name, "exact" if is_exact else self._setting(entry), entry.shape)
            for name, entry in zip(names, call.entries, strict=True)
        ]
        between, inside = route.traffic
        if ring := self._ring_between_hosts():
            return Sample(tensors, (ring, between), link.device)
        sent = self.plain_bytes if self.misses_the_link else inside
        return Sample(tensors, (self.plain_bytes, sent), link.device)

    def _setting(self, entry: Entry) -> str:
        codec, gather_codec, has_feedback = travel(self.policy, entry)
        if self.call.collective == "all_gather":
            return gather_codec
        return codec + " with error feedback" * has_feedback
