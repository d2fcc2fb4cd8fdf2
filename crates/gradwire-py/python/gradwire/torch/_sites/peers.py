"""The calls that DiLoCo makes of a channel."""

import atexit
import contextlib
import sys
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.futures import Future

from .._channel import Channel
from .._channel.call import Call, Entry, Policy
from .._channel.settings import Settings
from .bands import EXACT_BELOW

_under_way: list[Future[Tensor]] = []


@atexit.register
def _finish() -> None:
    """A loop may end with changes under way. The other sites need them, and a thread that is still
    sending when Python shuts down aborts the process. A site that has crashed waits for nobody."""
    for arrival in [] if hasattr(sys, "last_value") else _under_way:
        with contextlib.suppress(RuntimeError, ValueError):
            arrival.wait()


def group_of(given: Any) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group before making a DiLoCo")
    if isinstance(given, DeviceMesh) and given.ndim != 1:
        raise ValueError(
            f"the mesh has {given.ndim} dimensions; pass the one that runs between sites, "
            'as in mesh["sites"]'
        )
    group = given.get_group() if isinstance(given, DeviceMesh) else given or dist.group.WORLD
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not in process_group")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"process_group is a {type(given).__name__}, not a group or a mesh")
    return group


class Peers:
    """The ranks of a group, which an error calls `name`. Plain bytes are sent from `device`."""

    def __init__(self, name: str, group: dist.ProcessGroup, device: torch.device) -> None:
        self.name, self.rank, self.device = name, group.rank(), device
        self.channel = Channel(Settings(Policy("exact"), group))

    def average(
        self, flat: Tensor, shapes: Sequence[tuple[int, ...]], codec: str, step: int
    ) -> Future[Tensor]:
        """Starts to average tensors that lie back to back. `step` picks the random signs."""
        entries = tuple(Entry(shape, key) for key, shape in enumerate(shapes))
        self.channel.progress.step = step
        call = Call(
            "all_reduce", flat.dtype, entries, policy=Policy(codec, exact_below=EXACT_BELOW)
        )
        arrival = self.channel.call(call, "outer step", flat, flat, in_background=True)
        assert arrival is not None
        _under_way[:] = [each for each in _under_way if not each.done()] + [arrival]
        return arrival

    def gather(self, own: Any) -> list[Any]:
        return self.channel.gather_json(own, self.device)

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

    def fetch(self, tensors: Sequence[Tensor], leader: int) -> dict[int, Tensor]:
        """The leader's values for those of this rank's tensors that differ, by their places in the
        list. It changes none of them, and sends only those whose checksums differ somewhere."""
        everyone = self.gather([checksum(each) for each in tensors])
        if any(len(each) != len(tensors) for each in everyone):
            raise ValueError(f"{self.name} differ in their number of buffers")
        sent = [i for i, sums in enumerate(zip(*everyone, strict=True)) if len(set(sums)) > 1]
        if not sent:
            return {}
        whole = torch.cat([_bytes(tensors[index]).to(self.device) for index in sent])
        self.channel.progress.step = 0
        call = Call("broadcast", torch.uint8, (Entry((len(whole),), 0),), root=leader)
        self.channel.call(call, "catching up", whole, whole, in_background=False)
        return {
            index: values.clone().view(tensors[index].dtype).view(tensors[index].shape)
            for index, values in zip(
                sent, whole.split([tensors[i].nbytes for i in sent]), strict=True
            )
            if everyone[self.rank][index] != everyone[leader][index]
        }

    def align(self, tensors: Sequence[Tensor]) -> None:
        """Gives each tensor the first rank's values."""
        for index, values in self.fetch(tensors, 0).items():
            tensors[index].copy_(values)


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(_bytes(tensor).cpu().numpy().data)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)
