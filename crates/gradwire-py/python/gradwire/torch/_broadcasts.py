"""Leaves out of DDP's broadcasts the weights and buffers that every rank has already."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._lossless import bytes_of, checksum
from ._channel import crossings
from ._channel.replays import is_capturing
from ._channel.transport import connect
from ._private_torch import plain_broadcast, untraced

LEAST_WATCHED = 2**14
"""Fewer bytes of buffers are sent sooner than the ranks agree that they need not be."""
PERIOD = 256
"""A buffer that keeps changing is sent unchecked, and gets another chance after so many steps."""


def equal_on_all_ranks(group: dist.ProcessGroup, tensors: Sequence[Tensor]) -> list[bool]:
    """For the broadcast with which a DDP begins."""
    if group.size() == 1 or not tensors:
        return [False] * len(tensors)
    equal = [each is not None for each in _agreed_checksums(group, tensors)]
    spared = sum(each.nbytes for each in itertools.compress(tensors, equal))
    crossings.count(0, 0, share_between_hosts(group, tensors[0]) * spared)
    return equal


class Buffers:
    """Does DDP's broadcast of one model's buffers in each step, with the same result.

    It keeps a copy of those that it watches. PyTorch's version counters would miss a kernel that
    writes to a buffer, as batch normalisation does.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group, self.calls = group, 0
        self.share: float | None = None
        self.changes: Counter[int] = Counter()
        """How often each buffer has changed in this period, by its index."""
        self.checksums: dict[int, int | None] = {}
        self.copy: Tensor | None = None
        """The watched buffers' bytes, when they were last equal on all ranks."""

    def __reduce__(self) -> tuple[Any, ...]:
        # DDP can be copied only with the default group.
        return Buffers, (None,)

    @untraced
    def __call__(self, buffers: Sequence[Tensor], bucket_bytes: int, root: int = 0) -> None:
        group = self.group or dist.group.WORLD
        assert group is not None
        self.calls += 1
        if self.calls % PERIOD == 0:
            self.changes.clear()
        watched = self._watched(buffers)
        if not self._pays(group, [*watched.values()]):
            self.copy = None
            return plain_broadcast(group, buffers, bucket_bytes, root)

        is_current = self._is_current(group, [*watched.values()])
        equal = {*watched} if is_current else self._compare(group, watched)
        differing = [each for index, each in enumerate(buffers) if index not in equal]
        plain_broadcast(group, differing, bucket_bytes, root)
        crossings.count(0, 0, (self.share or 0) * sum(buffers[index].nbytes for index in equal))
        if not is_current:
            kept = [*self._watched(buffers).values()]
            self.copy = _joined(kept) if kept else None

    def _watched(self, buffers: Sequence[Tensor]) -> dict[int, Tensor]:
        """One change may be a checkpoint that was loaded."""
        return {
            i: each for i, each in enumerate(buffers) if self.changes[i] < 2 and _is_plain(each)
        }

    def _pays(self, group: dist.ProcessGroup, watched: Sequence[Tensor]) -> bool:
        is_small = sum(each.nbytes for each in watched) < LEAST_WATCHED
        if is_small or group.size() == 1 or is_capturing(watched[0].device):
            return False
        if self.share is None:
            self.share = share_between_hosts(group, watched[0])
        # The GPUs of one host send buffers sooner than the host could wait for them.
        return self.share > 0 or not watched[0].is_cuda

    def _compare(self, group: dist.ProcessGroup, watched: dict[int, Tensor]) -> set[int]:
        """Notes which have changed, and returns those that are equal on all ranks."""
        before, checksums = self.checksums, _agreed_checksums(group, [*watched.values()])
        self.checksums = dict(zip(watched, checksums, strict=True))
        for index, now in self.checksums.items():
            self.changes[index] += now is None or now != before.get(index, now)
        return {index for index, now in self.checksums.items() if now is not None}

    def _is_current(self, group: dist.ProcessGroup, watched: Sequence[Tensor]) -> bool:
        """Whether no rank's buffers have changed. On a GPU, the host waits for the answer."""
        now = _joined(watched)
        if self.copy is None or (self.copy.shape, self.copy.device) != (now.shape, now.device):
            has_changed = now.new_ones(1)
        else:
            has_changed = now.ne_(self.copy).amax(0, keepdim=True)
        dist.all_reduce(has_changed, dist.ReduceOp.MAX, group)
        return not has_changed.item()


def _is_plain(tensor: Tensor) -> bool:
    """A subclass may keep its values elsewhere, unless it only adds to a parameter."""
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_meta
    return is_dense and type(tensor.data) in (Tensor, nn.Parameter)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    flat = (each.data.contiguous().as_strided((each.numel(),), (1,)) for each in tensors)
    return torch.cat([each.view(torch.uint8).to(tensors[0].device) for each in flat])


def _agreed_checksums(group: dist.ProcessGroup, tensors: Sequence[Tensor]) -> list[int | None]:
    """Each tensor's checksum, or None where the ranks' differ. Two checksums of 62 bits that are
    equal by chance are far rarer than a fault of the memory."""
    own = [
        checksum(bytes_of(each.data)) >> 2 if _is_plain(each) else -1 - group.rank()
        for each in tensors
    ]
    # The largest of the numbers and of their negatives tells whether all are the same.
    both = torch.tensor([own, [-each for each in own]], device=tensors[0].device)
    dist.all_reduce(both, dist.ReduceOp.MAX, group)
    return [most if most == -least else None for most, least in zip(*both.tolist(), strict=True)]


def share_between_hosts(group: dist.ProcessGroup, like: Tensor) -> float:
    """This rank's share of the copies that a broadcast takes between hosts."""
    vote = crossings.vote_on()
    hosts = vote.count(b"".join(connect(group, like.device).gather_bytes(vote.message)))
    return (len(set(hosts)) - 1) / len(hosts)
