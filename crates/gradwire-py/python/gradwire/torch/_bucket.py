"""What is planned once for a list of tensors, and how ranks check that they planned alike."""

import math
import struct
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch

from .._arrays import dtype_name
from .._gradwire import Plan, check_fingerprints
from ._feedback import Residuals
from ._link import Link


class Policy(NamedTuple):
    codec: str
    gather_codec: str | None
    exact_below: int
    feedback: bool | None


class Entry(NamedTuple):
    shape: tuple[int, ...]
    key: int
    """Picks the tensor's random signs, whichever bucket it is in."""
    codec: str | None


class Route:
    """A plan in chunks, and what it sends."""

    def __init__(self, plan: Plan, link: Link, gathers: bool) -> None:
        self.chunks = plan.chunks(link.values_per_rank)
        each = sum(chunk.scatter_bytes + gathers * chunk.gather_bytes for chunk in self.chunks)
        self.bytes_sent = each * (link.ranks - 1)


class Bucket:
    """Tensors that lie back to back in one buffer. It `gathers` unless it is reduce-scattered."""

    def __init__(
        self,
        link: Link,
        policy: Policy,
        dtype: torch.dtype,
        entries: Sequence[Entry],
        gathers: bool = True,
    ) -> None:
        self.link, self.dtype, self.entries, self.gathers = link, dtype, entries, gathers
        self.length = sum(math.prod(entry.shape) for entry in entries)
        self.plan = self._plan(policy, entries)
        self.coded = Route(self.plan, link, gathers)
        self.residuals: Residuals | None = None
        # What a ring sends, in the tensors' own type.
        passes = (1 + gathers) * (link.ranks - 1)
        self.plain_bytes = self.length * dtype.itemsize * passes // link.ranks

    @cached_property
    def exact(self) -> Route:
        """For the warm-up. Unlike a ring's, its sums don't depend on how buckets are cut."""
        entries = [entry._replace(codec=None) for entry in self.entries]
        return Route(self._plan(Policy("exact", None, 0, None), entries), self.link, self.gathers)

    def _plan(self, policy: Policy, entries: Sequence[Entry]) -> Plan:
        return Plan(policy, dtype_name(self.dtype), entries, self.link.rank, self.link.ranks)

    def agree(self, when: tuple[int, int], facts: dict[str, int]) -> None:
        """Raises the same error on every rank, unless all have this plan and these facts."""
        fingerprint = self.coded.chunks[0].fingerprint(when)
        words = struct.Struct(f"<{len(facts)}Q")
        messages = self.link.gather(fingerprint + words.pack(*facts.values()))
        check_fingerprints(b"".join(message[: len(fingerprint)] for message in messages))
        rows = [words.unpack_from(message, len(fingerprint)) for message in messages]
        for rank, row in enumerate(rows):
            for fact, first, other in zip(facts, rows[0], row, strict=True):
                if first != other:
                    raise ValueError(f"ranks 0 and {rank} disagree on {fact}")
