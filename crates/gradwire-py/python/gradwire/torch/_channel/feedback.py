"""The residuals of error feedback, which follow each tensor from buffer to buffer."""

import bisect
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from threading import Event
from typing import Any

import torch

from ..._gradwire import Schedule
from .._private_torch import norms
from .progress import SENDER, Kept, Part, Sizes
from .transport.link import Link

SPIKE = 4
"""A residual that is this many times its usual size is dropped. It comes from a gradient that the
loop has clipped or skipped, which would otherwise come back in the next step."""
SLOWEST, FASTEST = 0.95, 1.5
"""The factors by which the usual size may change in a step."""

Shapes = Mapping[str, Sequence[int]]


class Residuals:
    """One rank's residuals for one buffer. The schedule says which values they cover."""

    def __init__(
        self, link: Link, schedule: Schedule, wide: torch.dtype, stored: torch.dtype, decay: float
    ) -> None:
        self.link, self.schedule, self.wide, self.decay = link, schedule, wide, decay
        lengths = [sum(end - start for start, end in ranges) for ranges in schedule.residuals]
        # Tensors that are made in inference mode could not be changed in later steps.
        with torch.inference_mode(False):
            self.tensors = [torch.zeros(n, dtype=stored, device=link.device) for n in lengths]
            self.sizes = Sizes(None, torch.zeros(2, dtype=wide, device=link.device))
            self.roots = self.sizes.usual.new_tensor([max(n, 1) ** 0.5 for n in lengths])
        self.idle = Event()
        """Set once the last job that uses these has ended, where jobs run side by side."""
        self.idle.set()

    def memory(self) -> list[torch.Tensor]:
        """All that `load` and `store` use."""
        scale = [] if self.sizes.scale is None else [self.sizes.scale]
        return [*self.tensors, self.roots, self.sizes.usual, *scale]

    def settle(self) -> None:
        self.idle.wait()
        self.link.wait_for_jobs()

    def load(self, gradient: torch.Tensor, scale: torch.Tensor | None) -> list[torch.Tensor]:
        """The residuals to add to this gradient, in its loss scale and in the codecs' type.

        Nothing here branches on a value, since to read one from a GPU is to wait for it.
        """
        sizes = self.sizes
        *both, norm = norms([*self.tensors, gradient.detach()], 2, dtype=self.wide)
        owed, ratio = torch.stack(both) / self.roots, None
        if scale is not None and sizes.scale is None:
            sizes.scale = scale
        elif scale is not None and sizes.scale is not None:
            ratio = (scale / sizes.scale).nan_to_num_(0, 0, 0)
            sizes.scale.copy_(scale)
            owed *= ratio
            sizes.usual *= ratio
        # The first residual has no usual size yet, and is measured against the next gradient.
        usual = torch.where(sizes.usual > 0, sizes.usual, norm / max(gradient.numel(), 1) ** 0.5)
        is_kept = (owed <= SPIKE * usual).all()
        torch.clamp(owed, SLOWEST * sizes.usual, FASTEST * usual, out=sizes.usual)
        sizes.usual.nan_to_num_(0, 0, 0)
        factor = is_kept if ratio is None else is_kept * ratio
        return [tensor.to(self.wide).mul_(factor) for tensor in self.tensors]

    def store(self, loaded: Sequence[torch.Tensor]) -> None:
        for tensor, new in zip(self.tensors, loaded, strict=True):
            if new is not tensor or self.decay != 1:
                torch.mul(new, self.decay, out=tensor)

    def views(self, shapes: Shapes) -> dict[str, Kept]:
        """The residuals of each of the buffer's tensors, which lie back to back."""
        views = [Kept(list(shape), self.sizes, [], self.settle) for shape in shapes.values()]
        firsts = [0, *itertools.accumulate(map(math.prod, shapes.values()))]
        for kind, ranges in enumerate(self.schedule.residuals):
            held = self.tensors[kind].split([end - start for start, end in ranges] or [0])
            for (start, end), values in zip(ranges, held, strict=False):
                first = bisect.bisect_right(firsts, start) - 1
                for index in range(first, bisect.bisect_left(firsts, end)):
                    inside = values[max(firsts[index] - start, 0) : firsts[index + 1] - start]
                    views[index].parts.append(Part(kind, max(start - firsts[index], 0), inside))
        return dict(zip(shapes, views, strict=True))

    def adopt(
        self, new: Mapping[str, Kept], old: Mapping[str, Kept], scale: torch.Tensor | None
    ) -> list[int]:
        """Adds what any rank kept for these tensors to the rank that now has those values.

        All ranks call this together. Only values that change ranks are sent. Returns the bytes
        sent to each rank.
        """
        link, team, like = self.link, self.schedule.team, self.tensors[0]
        olds = self._gathered(_outline(old))
        if not any(olds):
            return [0] * link.ranks
        for name, (shape, _) in (item for rank in olds for item in rank.items()):
            if shape != new[name].shape:
                raise ValueError(f"the residual of {name} has shape {shape}, not {new[name].shape}")
        news, factors = self._gathered([team, _outline(new)]), self._take_sizes(old, scale)

        outgoing, places = [], []
        for their_old, (their_team, their_new) in zip(olds, news, strict=True):
            leaving = _overlaps(olds[link.rank], their_new, their_team == team)
            sent = [old[n].parts[p].values[v].to(like) * factors[n] for n, p, v, _, _ in leaving]
            outgoing.append(torch.cat([like[:0], *sent]))
            coming = _overlaps(their_old, news[link.rank][1], their_team == team)
            places.append([new[name].parts[p].values[v] for name, _, _, p, v in coming])
        incoming = [like.new_empty(sum(map(len, each))) for each in places]
        incoming[link.rank], outgoing[link.rank] = outgoing[link.rank], like[:0]
        link.swap(_bytes(outgoing, link.rank), _bytes(incoming, link.rank))
        for values, each in zip(incoming, places, strict=True):
            for place, piece in zip(each, values.split([*map(len, each)] or [0]), strict=False):
                place.add_(piece)
        return [each.nbytes for each in outgoing]

    def _gathered(self, own: Any) -> list[Any]:
        return [json.loads(text) for text in self.link.gather_bytes(json.dumps(own).encode())]

    def _take_sizes(self, old: Mapping[str, Kept], scale: torch.Tensor | None) -> dict[str, Any]:
        """Returns the factor that brings each old residual to the one loss scale of these."""
        sizes, factors = self.sizes, {}
        sizes.scale = scale
        for name, kept in old.items():
            kept.settle()
            factors[name] = torch.ones((), device=self.link.device)
            if kept.sizes.scale is not None:
                own = kept.sizes.scale.to(self.link.device, torch.float32, copy=True)
                sizes.scale = own if sizes.scale is None else sizes.scale
                factors[name] = (sizes.scale / own).nan_to_num_(0, 0, 0)
            sizes.usual.clamp_(min=kept.sizes.usual.to(sizes.usual) * factors[name])
        return factors


def _bytes(tensors: Sequence[torch.Tensor], own: int) -> list[torch.Tensor | None]:
    return [t.view(torch.uint8) if len(t) and i != own else None for i, t in enumerate(tensors)]


def _outline(kept: Mapping[str, Kept]) -> dict[str, Any]:
    return {
        name: [each.shape, [(part.kind, part.start, len(part.values)) for part in each.parts]]
        for name, each in kept.items()
    }


def _overlaps(
    old: Any, new: Any, is_one_team: bool
) -> Iterator[tuple[str, int, slice, int, slice]]:
    """The values that go from one rank's old parts to another's new ones: the tensor's name, the
    old part's number and its values, and the new part's number and its values."""
    for name, (_, old_parts) in old.items():
        pairs = itertools.product(enumerate(old_parts), enumerate(new[name][1]))
        for (i, (kind, first, length)), (j, (new_kind, new_first, new_length)) in pairs:
            start, end = max(first, new_first), min(first + length, new_first + new_length)
            # Each team has a sender's residual of its own for every value.
            if kind == new_kind and start < end and (is_one_team or kind != SENDER):
                there = slice(start - first, end - first)
                yield name, i, there, j, slice(start - new_first, end - new_first)
