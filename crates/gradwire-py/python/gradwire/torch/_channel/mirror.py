"""A host's copy of some weights, which lets them cross the link as their changes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _arrays, _lossless
from ..._gradwire import Among, Schedule, host_memory
from .transport.link import SEND, Link

Section = Callable[[str], AbstractContextManager[object]]
Peek = Callable[[], Tensor | None]
"""Gives the bytes of this rank's shard before its gather, if all ranks can know them by then."""
SPARED = 0.1
"""The share of a host's memory that copies leave free."""


class Changes(NamedTuple):
    """Other ranks' packed shards, which the copy does not have yet."""

    by_owner: dict[int, Tensor]
    have_base: bool
    arrived: torch.cuda.Event | None


class Mirror:
    """This rank's part of its host's copy of one buffer: its own shard, and those that it relays.

    A rank sends the changes of its shard to one relay on each other host. The relays apply them,
    and hand the shards round their host. Messages go straight to and from the caller's buffer.
    """

    def __init__(
        self, link: Link, schedule: Schedule, shard: Tensor, on_gpu: bool, peek: Peek | None = None
    ) -> None:
        self.link, self.schedule, self.dtype = link, schedule, _arrays.dtype_name(shard.dtype)
        self.relays, everywhere = schedule.relays()
        """For each rank, the one on this host that keeps its shard."""
        self.own_relays = [rank for rank in everywhere if rank != link.rank]
        self.neighbours = sorted({*self.relays} - {link.rank})
        self.kept = [owner for owner, relay in enumerate(self.relays) if relay == link.rank]
        self.others = [owner for owner in self.kept if owner != link.rank]
        self.shard_bytes: int = shard.nbytes

        copy, peeked = self._room(on_gpu), peek and peek()
        is_foreseen = peeked is not None and torch.equal(peeked, shard.view(torch.uint8))
        self.fits, is_foreseen = map(
            all, zip(*link.gather_json([copy is not None, is_foreseen]), strict=True)
        )
        self.peek = peek if is_foreseen else None
        rows = copy if copy is not None and self.fits else ()
        self.copies: dict[int, Tensor] = dict(zip(self.kept, rows, strict=False))
        self.version = 0
        """How often changes were sent since the shards were sent whole. 0 if the copy is spoilt."""
        self.pending: list[Changes] = []
        self.stored: torch.cuda.Event | None = None

    def _room(self, on_gpu: bool) -> Tensor | None:
        """Memory for the copy, unless it does not fit beside those of the host's other ranks."""
        (total, available), link = host_memory(), self.link
        # PyTorch rounds pinned memory up to a power of two.
        most = 2 * len(self.kept) * self.shard_bytes * (len(self.neighbours) + 1)
        if not on_gpu and most > available - SPARED * total:
            return None
        shape, pins = (len(self.kept), self.shard_bytes), link.on_gpu and not on_gpu
        device = link.device if on_gpu else "cpu"
        try:
            with torch.inference_mode(False):
                return torch.empty(shape, dtype=torch.uint8, device=device, pin_memory=pins)
        except RuntimeError:
            return None

    def encode(self, shard: Tensor) -> _lossless.Encoding:
        """Starts to pack this rank's shard, as its changes from the copy if that is sound."""
        self._wait_for(self.stored)
        own = self.copies[self.link.rank]
        base = own.to(self.link.device, non_blocking=True) if self.version else None
        return _lossless.Encoding(self.dtype, shard, base)

    def fill(self, whole: Tensor, shard: Tensor | None, section: Section) -> int:
        """Writes every rank's shard into `whole`, in order with the current stream. This rank's own
        comes from the copy too, unless it is given. Returns the bytes sent inside the host."""
        link, slots = self.link, whole.view(torch.uint8).view(self.link.ranks, -1).unbind()
        pending, self.pending, version, self.version = self.pending, [], self.version, 0
        with section("decode"):
            self._wait_for(self.stored)
            for owner in self.kept if shard is None else self.others:
                slots[owner].copy_(self.copies[owner], non_blocking=True)
            if shard is not None:
                slots[link.rank].copy_(shard)
            for by_owner, have_base, arrived in pending:
                self._wait_for(arrived)
                pairs = [(packed, slots[owner]) for owner, packed in by_owner.items()]
                _lossless.unpack_each(self.dtype, pairs, have_base)
                if pairs and arrived:
                    pairs[0][0].record_stream(torch.cuda.current_stream(link.device))
            changed = {owner for changes in pending for owner in changes.by_owner}
            self.store([(owner, slots[owner]) for owner in changed])
        self.version = version
        if len(self.own_relays) + 1 == link.ranks:
            return 0
        sends = [(rank, slots[owner]) for owner in self.kept for rank in self.neighbours]
        receives = [each for each in zip(self.relays, slots, strict=True) if each[0] != link.rank]
        with section(SEND):
            link.trade(sends, receives, (self.schedule, Among.ThisHost))
        return len(sends) * self.shard_bytes

    def store(self, shards: Sequence[tuple[int, Tensor]]) -> None:
        """Puts shards of one buffer into the copy. A GPU does that beside the layer's work."""
        side = None
        if self.link.on_gpu and shards:
            side = _arrays.own_stream(self.link.device.index, "copies")
            side.wait_stream(torch.cuda.current_stream(self.link.device))
            shards[0][1].record_stream(side)
        with torch.cuda.stream(side):
            for owner, values in shards:
                self.copies[owner].copy_(values, non_blocking=True)
        self.stored = side.record_event() if side else self.stored

    def _wait_for(self, event: torch.cuda.Event | None) -> None:
        if event is not None:
            torch.cuda.current_stream(self.link.device).wait_event(event)
