"""The adapter for ZeroRedundancyOptimizer, each of whose ranks steps some parameters and then
hands them round. Between hosts they go as FSDP2's weights do: as their lossless changes."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import _private_torch as private
from ._broadcasts import share_between_hosts
from ._channel import Channel
from ._channel.call import Call, Entry, Policy
from ._channel.replays import is_capturing

MOST_GATHERED = 2**25
"""The values of all ranks in one gather, which bounds its buffer."""

_copy_on: weakref.WeakKeyDictionary[Channel, str] = weakref.WeakKeyDictionary()


def serve(channel: Channel, copy_on: str) -> None:
    """From now on, such an optimizer of the channel's parameters sends its weights through it."""
    _copy_on[channel] = copy_on
    _listen()


@functools.cache
def _listen() -> None:
    register_optimizer_step_pre_hook(private.untraced(lambda optimizer, *_: _adopt(optimizer)))


def _adopt(optimizer: Any) -> None:
    if not private.is_plain_zero(optimizer):
        return
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    # An older channel of the same model may be garbage that only some ranks have collected.
    for channel, copy_on in reversed([*_copy_on.items()]):
        if any(each in channel.choices.names for each in parameters):
            spans_hosts = share_between_hosts(optimizer.process_group, parameters[0]) > 0
            weights = Weights(channel, optimizer.process_group, copy_on, spans_hosts)
            return private.hand_round_zeros_weights_with(optimizer, weights.hand_round)


class Weights:
    def __init__(self, channel: Channel, group: Any, copy_on: str, gains: bool) -> None:
        self.channel, self.group, self.copy_on, self.gains = channel, group, copy_on, gains

    @torch.no_grad()
    def hand_round(self, by_rank: Sequence[Sequence[Tensor]]) -> bool:
        """Gives every rank's parameters to all. False leaves that to the optimizer."""
        parameters = [each for owned in by_rank for each in owned]
        is_uniform = len({(each.device, each.dtype) for each in parameters}) == 1
        if not (self.gains and is_uniform and all(map(_is_dense, parameters))):
            return False
        if is_capturing(parameters[0].device):
            return False
        vectors = [[p.data.as_strided((p.numel(),), (1,)) for p in owned] for owned in by_rank]
        longest = max(sum(map(len, owned)) for owned in vectors)
        step = max(MOST_GATHERED // len(by_rank), 2**16)
        for start in range(0, longest, step):
            length = min(step, longest - start)
            pieces = [_stretch(owned, start, length) for owned in vectors]
            self._gather(pieces, start, parameters[0].new_zeros(len(by_rank), length))
        return True

    def _gather(self, pieces: list[list[Tensor]], start: int, whole: Tensor) -> None:
        """A rank that has fewer values pads them with zeros, which never change."""
        ranks, rank, sizes = len(pieces), self.group.rank(), [[*map(len, own)] for own in pieces]
        shard = torch.cat([*pieces[rank], whole[rank, sum(sizes[rank]) :]])
        entries = tuple(Entry((shard.nbytes,), key, "exact") for key in range(ranks))
        call = Call("all_gather", torch.uint8, entries, policy=Policy("exact"))
        plan = self.channel.plan((self, start, shard.nbytes), lambda: call, self.group, shard)
        plan.plain_bytes = sum(map(sum, sizes)) * shard.itemsize * (ranks - 1) // ranks
        self.channel.gather(plan, shard, whole.view(-1), False, self.copy_on)
        self.gains &= plan.mirror is not None and plan.mirror.fits
        for owner in (each for each in range(ranks) if each != rank and pieces[each]):
            private.copy_each(pieces[owner], whole[owner, : sum(sizes[owner])].split(sizes[owner]))


def _is_dense(tensor: Tensor) -> bool:
    """Whether its values fill one stretch of memory, in whatever order."""
    if type(tensor.data) is not Tensor or tensor.layout != torch.strided:
        return False
    return tensor.permute(tensor.dim_order()).is_contiguous()


def _stretch(vectors: Sequence[Tensor], start: int, length: int) -> list[Tensor]:
    """Views of these values, if the vectors lay back to back."""
    pieces = []
    for vector in vectors:
        if start < len(vector) and start + length > 0:
            pieces.append(vector[max(start, 0) : start + length])
        start -= len(vector)
    return pieces
