"""Blocking comparisons among the sites, for the start of a run and for `synchronize`."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")


def group_of(given: Any) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group before making a DiLoCo")
    if isinstance(given, DeviceMesh):
        if given.ndim != 1:
            raise ValueError(
                f"the mesh has {given.ndim} dimensions; pass the one that runs between sites, "
                'as in mesh["sites"]'
            )
        return given.get_group()
    group = dist.group.WORLD if given is None else given
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not in process_group")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"process_group is a {type(given).__name__}, not a group or a mesh")
    return group


def gathered(own: T, group: dist.ProcessGroup) -> list[T]:
    everyone: list[Any] = [None] * group.size()
    dist.all_gather_object(everyone, own, group)
    return everyone


def check_alike(facts: Mapping[str, Any], group: dist.ProcessGroup, who: str) -> None:
    """Raises the same error on all ranks if they differ in one of the facts."""
    everyone = gathered(facts, group)
    for name, first in everyone[0].items():
        for rank, other in enumerate(everyone):
            if other.get(name) != first:
                raise ValueError(
                    f"{who} differ in {name}: rank 0 of their process group has {first}, "
                    f"and rank {rank} has {other.get(name)}"
                )


def align(
    tensors: Sequence[Tensor], leader: int, group: dist.ProcessGroup, device: torch.device
) -> list[bool]:
    """Gives each tensor the leader's values, and tells which of this rank's have changed.

    The link is slow, so only tensors whose checksums differ are sent.
    """
    if group.size() == 1:
        return [False] * len(tensors)
    own = [zlib.crc32(_bytes(each, device).cpu().numpy().data) for each in tensors]
    everyone = gathered(own, group)
    for tensor, checksums in zip(tensors, zip(*everyone, strict=True), strict=True):
        if len(set(checksums)) > 1:
            # A copy, so that a broadcast which fails halfway spoils nothing.
            values = _bytes(tensor, device).clone()
            dist.broadcast(values, group=group, group_src=leader)
            tensor.copy_(values.view(tensor.dtype).view(tensor.shape))
    return [mine != theirs for mine, theirs in zip(own, everyone[leader], strict=True)]


def _bytes(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device).contiguous().view(-1).view(torch.uint8)
