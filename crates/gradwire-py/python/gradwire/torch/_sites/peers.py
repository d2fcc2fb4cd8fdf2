"""The calls that DiLoCo makes of a channel."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ... import _lossless
from ..._arrays import dtype_name
from .._channel import Channel
from .._channel.call import Call, Entry, Policy
from .._channel.settings import Settings
from .._channel.transport.gloo import GlooLink
from .bands import EXACT_BELOW

CPU = torch.device("cpu")
PIECE_BYTES = 2**22
"""A state travels in messages of about this size, each of which must arrive within the timeout."""


class Peers:
    """The ranks of a gloo group, which an error calls `name`."""

    def __init__(self, name: str, group: dist.ProcessGroup) -> None:
        self.name, self.rank, self.link = name, group.rank(), GlooLink(group, CPU)
        self.channel = Channel(Settings(Policy("exact"), group))

    def average(
        self, flat: Tensor, shapes: Sequence[tuple[int, ...]], codec: str, step: int
    ) -> Future[Tensor]:
        """Starts to average tensors that lie back to back. `step` picks the random signs. The
        caller has checked that all ranks pass the same shapes, codec and step."""
        entries = tuple(Entry(shape, key) for key, shape in enumerate(shapes))
        self.channel.progress.step = step
        policy = Policy(codec, exact_below=EXACT_BELOW)
        call = Call("all_reduce", flat.dtype, entries, policy=policy, any_device=True)
        arrival = self.channel.call(call, "outer step", flat, flat, True, is_agreed=True)
        assert arrival is not None
        return arrival

    def gather(self, own: Any) -> list[Any]:
        return self.channel.gather_json(own, CPU)

    def check_alike(self, facts: Mapping[str, Any]) -> None:
        """Raises the same error on all ranks if they differ in one of the facts."""
        everyone = self.gather(facts)
        for name, first in everyone[0].items():
            for rank, other in enumerate(everyone):
                if other.get(name) != first:
                    raise ValueError(
                        f"{self.name} differ in {name}: rank 0 of their process group has {first}, "
                        f"and rank {rank} has {other.get(name)}"
                    )

    def fetch(self, tensors: Sequence[Tensor], leader: int, asks: bool = True) -> dict[int, Tensor]:
        """The leader's values for those of this rank's tensors that differ, by their places in the
        list. It changes none of them. A rank that does not ask is not kept waiting."""
        if self.link.ranks == 1:
            return {}
        sums = [checksum(each) for each in tensors] if asks or self.rank == leader else None
        everyone, turn = self.gather(sums), self.link.next_turn()
        if any(each is not None and len(each) != len(tensors) for each in everyone):
            raise ValueError(f"{self.name} differ in their number of buffers")
        theirs = everyone[leader]
        takers = [rank for rank, each in enumerate(everyone) if each not in (None, theirs)]
        sent = [i for i, each in enumerate(theirs) if any(everyone[r][i] != each for r in takers)]
        if self.rank == leader:
            self._send([tensors[index] for index in sent], takers, turn)
        if self.rank not in takers:
            return {}
        arrived = [torch.empty(tensors[i].shape, dtype=tensors[i].dtype, device=CPU) for i in sent]
        self._receive(arrived, leader, turn)
        pairs = zip(sent, arrived, strict=True)
        return {i: values for i, values in pairs if everyone[self.rank][i] != theirs[i]}

    def _send(self, tensors: Sequence[Tensor], takers: list[int], turn: int) -> None:
        for pieces in _messages(tensors):
            packed = [
                _lossless.encode(dtype_name(each.dtype), _lossless.bytes_of(each), None)
                for each in pieces
            ]
            sizes = torch.tensor([len(each) for each in packed], device=CPU)
            for message in sizes, torch.frombuffer(bytearray().join(packed), dtype=torch.uint8):
                for work in self.link.post([(rank, message) for rank in takers], [], turn):
                    work.wait()
                self.channel.progress.count(len(takers) * message.nbytes, 0, 0)

    def _receive(self, tensors: Sequence[Tensor], leader: int, turn: int) -> None:
        def received(length: int, dtype: torch.dtype) -> Tensor:
            message = torch.empty(length, dtype=dtype, device=CPU)
            self.link.post([], [(leader, message)], turn)[0].wait()
            return message

        for pieces in _messages(tensors):
            sizes = received(len(pieces), torch.int64).tolist()
            if not all(0 < n <= 2 * t.nbytes + 4096 for n, t in zip(sizes, pieces, strict=True)):
                raise ValueError("a site has announced more bytes than its tensors can take")
            packed = received(sum(sizes), torch.uint8).split(sizes)
            for each, own in zip(pieces, packed, strict=True):
                _lossless.decode(
                    dtype_name(each.dtype), own.numpy(), _lossless.bytes_of(each), False
                )

    def align(self, tensors: Sequence[Tensor]) -> None:
        """Gives each tensor the first rank's values."""
        for index, values in self.fetch(tensors, 0).items():
            tensors[index].copy_(values)


def _messages(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Cuts large tensors, and joins small ones, which would each cost round trips."""
    pieces = [piece for t in tensors for piece in t.flatten().split(PIECE_BYTES // t.itemsize)]
    starts = itertools.accumulate((each.nbytes for each in pieces), initial=0)
    messages = itertools.groupby(zip(starts, pieces, strict=False), lambda p: p[0] // PIECE_BYTES)
    return [[piece for _, piece in message] for _, message in messages]


def checksum(tensor: Tensor) -> int:
    return _lossless.checksum(_lossless.bytes_of(tensor))
