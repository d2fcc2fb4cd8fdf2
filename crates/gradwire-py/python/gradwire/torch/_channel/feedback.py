"""The residuals of error feedback, which follow each tensor from buffer to buffer."""

import bisect
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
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
        self.sizes, self.roots = Sizes(None, [0.0, 0.0]), [max(n, 1) ** 0.5 for n in lengths]
        self.owed: Callable[[], list[float]] | None = None
        """Waits for the norms of what the last job left, without the loss scale."""
        self.first_sizes: Callable[[], list[float]] | None = None
        """Waits for the usual sizes, in the one step in which the device has worked them out."""
        self.idle = Event()
        """Set once the last job that uses these has ended, where jobs run side by side."""
        self.idle.set()

    def memory(self) -> list[torch.Tensor]:
        """All that `load` and `store` use."""
        return self.tensors if self.sizes.scale is None else [*self.tensors, self.sizes.scale]

    def settle(self) -> None:
        self.idle.wait()
        self.link.wait_for_jobs()
        self._take_first_sizes()

    def load(self, gradient: torch.Tensor, scale: torch.Tensor | None) -> list[torch.Tensor]:
        """The residuals to add to this gradient, in its loss scale and in the codecs' type."""
        old = scale if self.sizes.scale is None else self.sizes.scale
        self.sizes.scale = old if scale is None else scale
        self._take_first_sizes()
        if self._is_spike((self.owed or self._read(self._norms(self.tensors, old)))(), gradient):
            for tensor in self.tensors:
                tensor.zero_()
        elif scale is not None and old is not None and old is not scale:
            # This always multiplies, since to ask whether a GPU's scale has changed is to wait.
            ratio = (scale / old).nan_to_num_(0, 0, 0)
            for tensor in self.tensors:
                tensor.mul_(ratio)
        return [tensor.to(self.wide) for tensor in self.tensors]

    def store(self, loaded: Sequence[torch.Tensor]) -> None:
        for tensor, new in zip(self.tensors, loaded, strict=True):
            if new is not tensor or self.decay != 1:
                torch.mul(new, self.decay, out=tensor)
        self.owed = self._read(self._norms(self.tensors, self.sizes.scale))

    def _norms(self, tensors: list[torch.Tensor], scale: torch.Tensor | None) -> torch.Tensor:
        found = torch.stack(norms(tensors, 2, dtype=self.wide))
        return found if scale is None else found / scale

    def _read(self, numbers: torch.Tensor) -> Callable[[], list[float]]:
        """Starts to fetch numbers. They are read a step later, so the host waits for no rank."""
        found = numbers.to("cpu", non_blocking=True)
        if not numbers.is_cuda:
            return found.tolist
        arrival = torch.cuda.current_stream(self.link.device).record_event()
        return lambda: arrival.synchronize() or found.tolist()  # type: ignore[func-returns-value]

    def _is_spike(self, owed: list[float], gradient: torch.Tensor) -> bool:
        """Also follows the usual sizes."""
        is_spike, usual, first = False, self.sizes.usual, {}
        for kind, size in enumerate(map(operator.truediv, owed, self.roots)):
            # The very first call takes this path too, since to load a kernel later would wait.
            if (size or self.owed is None) and not usual[kind]:
                first[kind] = size if math.isfinite(size) else math.inf
            else:
                is_spike |= not size <= SPIKE * usual[kind]
                usual[kind] = max(SLOWEST * usual[kind], min(FASTEST * usual[kind], size))
        if first:
            self._judge_first(first, gradient)
        return is_spike

    def _judge_first(self, sizes: dict[int, float], gradient: torch.Tensor) -> None:
        """The first residual has no usual size yet, so the device holds it against the gradient."""
        norm = self._norms([gradient.detach()], self.sizes.scale).nan_to_num_(0, 0, 0)
        yardstick = norm / gradient.numel() ** 0.5
        for tensor in self.tensors:
            tensor.masked_fill_(SPIKE * yardstick < max(sizes.values()), 0)
        kinds = range(len(self.tensors))
        usual = [(FASTEST * yardstick).clamp_(max=sizes.get(kind, 0)) for kind in kinds]
        self.first_sizes = self._read(torch.cat(usual))

    def _take_first_sizes(self) -> None:
        if self.first_sizes:
            self.sizes.usual[:] = map(max, self.sizes.usual, self.first_sizes())
            self.first_sizes = None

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
        olds = link.gather_json(_outline(old))
        if not any(olds):
            return [0] * link.ranks
        for name, (shape, _) in (item for rank in olds for item in rank.items()):
            if shape != new[name].shape:
                raise ValueError(f"the residual of {name} has shape {shape}, not {new[name].shape}")
        news, factors = link.gather_json([team, _outline(new)]), self._take_sizes(old, scale)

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
            sizes.usual = list(map(max, sizes.usual, kept.sizes.usual))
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
