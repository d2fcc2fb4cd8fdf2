"""Gathers weights as their changes, from a copy that each host keeps of all of them."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ... import _arrays, _lossless
from ..._gradwire import Among, Schedule, host_memory
from .transport import Link
from .transport.route import SEND

Stage = Callable[[str], AbstractContextManager[object]]
SPARED = 0.1
"""The share of a host's memory that copies leave free."""


def room_for(shape: tuple[int, int], link: Link, on_gpu: bool, neighbours: int) -> Tensor | None:
    """Bytes for a copy, unless they do not fit beside those of the host's other ranks."""
    total, available = host_memory()
    # PyTorch rounds pinned memory up to a power of two.
    if not on_gpu and 2 * shape[0] * shape[1] * neighbours > available - SPARED * total:
        return None
    device, pins = link.device if on_gpu else "cpu", link.on_gpu and not on_gpu
    try:
        with torch.inference_mode(False):
            return torch.empty(shape, dtype=torch.uint8, device=device, pin_memory=pins)
    except RuntimeError:
        return None


class Mirror:
    """This rank's part of its host's copy of one buffer: its own shard, and those that it relays.

    A rank sends the changes of its shard to one relay on each other host. The relays apply them,
    and hand the shards round their host. Messages go straight to and from the caller's buffer.
    """

    def __init__(self, link: Link, schedule: Schedule, shard_bytes: int, on_gpu: bool) -> None:
        self.link, self.schedule = link, schedule
        self.relays, everywhere = schedule.relays()
        """For each rank, the one on this host that keeps its shard."""
        self.own_relays = [rank for rank in everywhere if rank != link.rank]
        self.neighbours = sorted({*self.relays} - {link.rank})
        self.kept = [owner for owner, relay in enumerate(self.relays) if relay == link.rank]
        copy = room_for((len(self.kept), shard_bytes), link, on_gpu, len(self.neighbours) + 1)
        self.fits = all(link.gather_json(copy is not None))
        self.copies = (
            dict(zip(self.kept, copy, strict=True)) if copy is not None and self.fits else {}
        )
        self.version = 0
        """The refreshes since the copy was made. It is 0 while the copy is not whole."""
        self.serves_backward = False
        """Set by a forward pass's gather, for the one gather of its backward pass."""
        self.stored: torch.cuda.Event | None = None

    def gather(self, shard: Tensor, whole: Tensor, in_backward: bool, stage: Stage) -> list[int]:
        """Runs in order with the current stream. Returns the bytes between and inside hosts."""
        link, slots = self.link, whole.view(torch.uint8).view(self.link.ranks, -1).unbind()
        if self.stored is not None:
            torch.cuda.current_stream(link.device).wait_event(self.stored)
        # The backward pass needs the weights that the forward pass had.
        is_current, self.serves_backward = in_backward and self.serves_backward, False
        if is_current:
            with stage("copy"):
                between = 0
                self._load(slots, self.kept)
        else:
            slots[link.rank].copy_(shard.view(torch.uint8))
            between = self._refresh(slots, _arrays.dtype_name(whole.dtype), stage)
            self.serves_backward = not in_backward
        sends = [(rank, slots[owner]) for owner in self.kept for rank in self.neighbours]
        receives = [each for each in zip(self.relays, slots, strict=True) if each[0] != link.rank]
        with stage(SEND):
            link.trade(sends, receives, Among.ThisHost, self.schedule)
        return [between, len(sends) * len(slots[0])]

    def _refresh(self, slots: tuple[Tensor, ...], dtype: str, stage: Stage) -> int:
        """Brings the kept shards up to date, in their slots and in the copy."""
        link, own = self.link, self.link.rank
        others, version = [owner for owner in self.kept if owner != own], self.version
        with stage("encode"):
            base = self.copies[own].to(link.device, non_blocking=True) if version else None
            encoding = _lossless.Encoding(dtype, slots[own], base)
        with stage(SEND):
            message = torch.cat([encoding.size, encoding.size.new_full([1], version)])
            wait = link.gather_tensor(message)
            self._load(slots, others if version else [])
            sizes, versions = wait().view(-1, 2).T.tolist()
        self.version = 0
        if len({*versions}) > 1:
            # An error has cut a refresh short on some ranks, so all send their whole shards.
            return self._refresh(slots, dtype, stage)

        same = encoding.size_if_unchanged if version else -1
        senders = [owner for owner in others if sizes[owner] != same]
        with stage("encode"):
            packed = encoding.packed(sizes[own]) if sizes[own] != same else None
        del base, encoding
        sends = [] if packed is None else [(relay, packed) for relay in self.own_relays]
        lengths = [sizes[owner] for owner in senders]
        receives = list(
            zip(senders, slots[own].new_empty(sum(lengths)).split(lengths), strict=True)
        )
        with stage(SEND):
            link.trade(sends, receives, Among.Hosts, self.schedule)
        with stage("decode"):
            _lossless.unpack_each(dtype, [(data, slots[o]) for o, data in receives], version > 0)
        self._store(slots, senders + [own] * (packed is not None))
        self.version = version + 1
        return len(sends) * sizes[own]

    def _load(self, slots: tuple[Tensor, ...], owners: list[int]) -> None:
        for owner in owners:
            slots[owner].copy_(self.copies[owner], non_blocking=True)

    def _store(self, slots: tuple[Tensor, ...], owners: list[int]) -> None:
        """On a GPU that has a stream of its own, so the layer need not wait for it."""
        side = None
        if self.link.on_gpu and owners:
            side = _arrays.own_stream(self.link.device.index, "copies")
            side.wait_stream(torch.cuda.current_stream(self.link.device))
            slots[0].record_stream(side)
        with torch.cuda.stream(side):
            for owner in owners:
                self.copies[owner].copy_(slots[owner], non_blocking=True)
        self.stored = side.record_event() if side else self.stored
