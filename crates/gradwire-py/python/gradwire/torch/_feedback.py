"""The residuals of error feedback, which follow each tensor from bucket to bucket."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from threading import Event
from typing import Any, NamedTuple

import torch

from .._gradwire import Schedule
from ._channel.transport import Link

SENDER, OWNER = 0, 1


class Feedback(NamedTuple):
    """How residuals are kept from one step to the next."""

    decay: float = 1.0
    in_bfloat16: bool = False


class Part(NamedTuple):
    """The sender's or the owner's residual for consecutive values of a tensor."""

    kind: int
    start: int
    values: torch.Tensor


class Kept(NamedTuple):
    """What one rank has of one tensor's residuals."""

    shape: list[int]
    scale: torch.Tensor
    """The loss scale that they are in."""
    parts: list[Part]
    holder: "Residuals | None" = None
    """The bucket's residuals that the parts are views of, unless they were loaded."""

    def settled(self) -> "Kept":
        """Waits until no job changes the parts any more."""
        if self.holder is not None:
            self.holder.wait()
        return self


class Residuals:
    """One rank's residuals for one bucket. The schedule says which values they cover."""

    def __init__(
        self,
        link: Link,
        schedule: Schedule,
        values: torch.dtype,
        feedback: Feedback,
        scale: torch.Tensor,
    ) -> None:
        self.link, self.scale, self.decay = link, scale.clone(), feedback.decay
        self.wide = torch.promote_types(values, torch.float32)
        dtype = torch.bfloat16 if feedback.in_bfloat16 else self.wide
        self.ranges, self.team = schedule.residuals, schedule.team
        lengths = [sum(end - start for start, end in ranges) for ranges in self.ranges]
        self.tensors = [torch.zeros(length, dtype=dtype, device=link.device) for length in lengths]
        self.idle = Event()
        self.idle.set()

    def wait(self) -> None:
        self.idle.wait()
        self.link.wait_for_jobs()

    def load(self, scale: torch.Tensor | None) -> list[torch.Tensor]:
        """The residuals at this loss scale, in the type that the codecs work in."""
        if scale is not None:
            # This always multiplies, since to ask whether a GPU's scale has changed is to wait.
            ratio = scale / self.scale
            for tensor in self.tensors:
                tensor.mul_(ratio).nan_to_num_(0, 0, 0)
            self.scale.copy_(scale)
        return [tensor.to(self.wide) for tensor in self.tensors]

    def store(self, loaded: Sequence[torch.Tensor]) -> None:
        for tensor, new in zip(self.tensors, loaded, strict=True):
            if new is not tensor or self.decay != 1:
                torch.mul(new, self.decay, out=tensor)

    def views(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Kept]:
        """The residuals of each of the bucket's tensors, which lie back to back."""
        views, first = {}, 0
        for name, shape in shapes.items():
            last, parts = first + math.prod(shape), []
            for kind, (ranges, tensor) in enumerate(zip(self.ranges, self.tensors, strict=True)):
                held = tensor.split([end - start for start, end in ranges]) if ranges else ()
                for (start, _), values in zip(ranges, held, strict=True):
                    inside = values[max(first - start, 0) : max(last - start, 0)]
                    if len(inside):
                        parts.append(Part(kind, max(start - first, 0), inside))
            views[name], first = Kept(list(shape), self.scale, parts, self), last
        return views

    def adopt(self, new: Mapping[str, Kept], kept: Mapping[str, Kept]) -> list[int]:
        """Adds what any rank kept for these tensors to the rank that now has those values.

        All ranks call this together. Only values that change ranks are sent. Returns the bytes
        sent to each rank.
        """
        link, old = self.link, {name: kept[name].settled() for name in new if name in kept}
        everyone = _gather_json(
            link, {"team": self.team, "old": _outline(old), "new": _outline(new)}
        )
        for name, (shape, _) in (item for rank in everyone for item in rank["old"].items()):
            if shape != new[name].shape:
                raise ValueError(f"the residual of {name} has shape {shape}, not {new[name].shape}")

        own, like = everyone[link.rank], self.tensors[0]
        outgoing, incoming = [], []
        for peer, other in enumerate(everyone):
            sent = [
                old[name].parts[part].values[values].to(like)
                * (self.scale / old[name].scale.to(self.scale))
                for name, part, values, _, _ in _overlaps(own, other)
            ]
            places = [
                new[name].parts[part].values[values]
                for name, _, _, part, values in _overlaps(other, own)
            ]
            if peer == link.rank:
                for place, values in zip(places, sent, strict=True):
                    place.add_(values)
            outgoing.append([] if peer == link.rank else sent)
            incoming.append([] if peer == link.rank else places)
        return _send_and_add(link, like, outgoing, incoming)


def _outline(kept: Mapping[str, Kept]) -> dict[str, Any]:
    return {
        name: [each.shape, [(part.kind, part.start, len(part.values)) for part in each.parts]]
        for name, each in kept.items()
    }


def _overlaps(source: Any, target: Any) -> Iterator[tuple[str, int, slice, int, slice]]:
    """The values that go from one rank to another: the tensor's name, the old part's number and
    its values, and the new part's number and its values."""
    for name, (_, old_parts) in source["old"].items():
        for old, (kind, old_start, old_len) in enumerate(old_parts):
            # Each team has a sender's residual of its own for every value.
            if kind == SENDER and source["team"] != target["team"]:
                continue
            for new, (new_kind, new_start, new_len) in enumerate(target["new"][name][1]):
                start, end = (
                    max(old_start, new_start),
                    min(old_start + old_len, new_start + new_len),
                )
                if kind == new_kind and start < end:
                    there, here = (
                        slice(start - old_start, end - old_start),
                        slice(start - new_start, end - new_start),
                    )
                    yield name, old, there, new, here


def _send_and_add(
    link: Link,
    like: torch.Tensor,
    outgoing: list[list[torch.Tensor]],
    incoming: list[list[torch.Tensor]],
) -> list[int]:
    """Sends each rank its outgoing values, and adds what each rank sends to its incoming places."""
    sent = [torch.cat([like[:0], *tensors]) for tensors in outgoing]
    arrived = [like.new_empty(sum(map(len, places))) for places in incoming]
    link.swap(*([each.view(torch.uint8) for each in side] for side in (sent, arrived)))
    for places, values in zip(incoming, arrived, strict=True):
        for place, part in zip(places, values.split(list(map(len, places))), strict=False):
            place.add_(part)
    return [each.nbytes for each in sent]


def _gather_json(link: Link, own: Any) -> list[Any]:
    return [json.loads(text) for text in link.gather_bytes(json.dumps(own).encode())]
