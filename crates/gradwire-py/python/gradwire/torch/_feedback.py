"""The residuals of error feedback, which follow each tensor from bucket to bucket."""

import math
from collections.abc import Mapping, Sequence
from typing import TypedDict

import torch
import torch.distributed as dist

from .._arrays import whole_number
from ._link import Link


class Kept(TypedDict):
    """One tensor's residuals on one rank. Saved states hold these."""

    shape: list[int]
    sender: torch.Tensor
    owner: torch.Tensor
    """Covers the values that this rank owns, of which the first is `start`."""
    start: int
    scale: torch.Tensor
    """The loss scale that both are in."""


class Residuals:
    """The two residuals of one bucket."""

    def __init__(
        self,
        link: Link,
        shapes: Mapping[str, Sequence[int]],
        stripe: tuple[int, int],
        dtype: torch.dtype,
        scale: torch.Tensor,
    ) -> None:
        self.link, self.stripe, self.scale = link, stripe, scale.clone()
        length = sum(math.prod(shape) for shape in shapes.values())
        self.sender = torch.zeros(length, dtype=dtype, device=link.device)
        self.owner = self.sender.new_zeros(stripe[1] - stripe[0])
        self.views: dict[str, Kept] = {}
        at = 0
        for name, shape in shapes.items():
            end = at + math.prod(shape)
            first, last = (min(max(edge, stripe[0]), stripe[1]) for edge in (at, end))
            self.views[name] = Kept(
                shape=list(shape),
                sender=self.sender[at:end],
                owner=self.owner[first - stripe[0] : last - stripe[0]],
                start=first - at if first < last else 0,
                scale=self.scale,
            )
            at = end

    def adopt(self, kept: Mapping[str, Kept]) -> int:
        """Takes over what other buckets kept, on all ranks at once. Returns the bytes sent."""
        # Owners have changed, so each rank puts in what it had, and takes its stripe of the sum.
        owners = torch.zeros_like(self.sender)
        places = owners.split([len(view["sender"]) for view in self.views.values()])
        for (name, view), place in zip(self.views.items(), places, strict=True):
            if old := kept.get(name):
                ratio = self.scale / old["scale"].to(self.scale)
                view["sender"].copy_(old["sender"]).mul_(ratio)
                place.narrow(0, old["start"], len(old["owner"])).copy_(old["owner"]).mul_(ratio)
        dist.all_reduce(owners, group=self.link.group)
        self.owner.copy_(owners[slice(*self.stripe)])
        return 2 * owners.nbytes * (self.link.ranks - 1) // self.link.ranks

    def rescale(self, scale: torch.Tensor) -> None:
        """Always multiplies, since to ask whether a GPU's scale has changed is to wait for it."""
        ratio = scale / self.scale
        self.sender.mul_(ratio)
        self.owner.mul_(ratio)
        self.scale.copy_(scale)


def copied(kept: Kept) -> Kept:
    """A checked copy in host memory, which later steps leave alone."""
    sender, owner = (_host_copy(tensor, 1) for tensor in (kept["sender"], kept["owner"]))
    shape = [whole_number(size, "a size") for size in kept["shape"]]
    start = whole_number(kept["start"], "start")
    if len(sender) != math.prod(shape) or start + len(owner) > len(sender):
        raise ValueError(f"a saved residual does not fit its shape {shape}")
    scale = _host_copy(kept["scale"], 0)
    return Kept(shape=shape, sender=sender, owner=owner, start=start, scale=scale)


def _host_copy(tensor: torch.Tensor, axes: int) -> torch.Tensor:
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    if not is_dense or tensor.is_meta or not tensor.is_floating_point() or tensor.dim() != axes:
        role = "residual must be a vector" if axes else "loss scale must be a scalar"
        raise ValueError(f"a saved {role}, as a dense floating-point tensor")
    return tensor.detach().to("cpu", copy=True)
