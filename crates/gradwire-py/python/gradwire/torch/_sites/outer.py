"""The outer state, its fragments, and the arithmetic of their outer steps."""

import math
import statistics
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._private_torch import subtract_each
from .bands import Band, cut, size_of, views_of
from .site import Site

MOST_TIMES_THE_USUAL = 4
"""A site's change is cut down to this many times the median site's."""
LONGEST_CHANGE = 1e15
"""A longer one could overflow in a codec or in the outer step."""
MOST_PERIODS = 4
"""The periods' worth of one change that may enter the momentum."""
RECOVERY = 0.1
"""The trust that returns in a period. A swing turns against the momentum only in some periods, and
would grow in the others if all trust returned at once."""


class Effort(NamedTuple):
    """What is behind one site's change of a fragment."""

    steps: float
    ranks: float
    norm: float
    """NaN for a change that is not finite. It is infinite if only the sum of squares overflows."""

    @property
    def work(self) -> float:
        return self.steps * self.ranks


def factor_of(own: Effort, everyone: Sequence[Effort]) -> float:
    """What a site multiplies its change by, before the sites take the mean."""
    total = sum(each.work for each in everyone)
    factor = own.work * len(everyone) / total if total else 1
    # A site that has taken fewer steps has a smaller change, and would set too low a limit.
    usual = [
        each.norm * max(own.steps / each.steps, 1)
        for each in everyone
        if each.steps and 0 < each.norm < math.inf
    ]
    limit = MOST_TIMES_THE_USUAL * statistics.median_low(usual) if usual else math.inf
    return factor * limit / own.norm if own.norm > limit else factor


def is_broken(everyone: Sequence[Effort]) -> bool:
    """Whether the sites' mean change may not be finite."""
    return any(
        math.isnan(each.norm) or each.norm * factor_of(each, everyone) > LONGEST_CHANGE
        for each in everyone
    )


class Step(NamedTuple):
    """The settings of one outer step."""

    rate: float
    momentum: float
    share: float
    """The part of the mean change that takes the step. The rest is only averaged."""


def share_of(everyone: Sequence[Effort], every: int) -> float:
    """While sites meet, a change may grow for many periods. The momentum would repeat all of it."""
    steps = sum(each.steps * each.work for each in everyone)
    most = MOST_PERIODS * every * sum(each.work for each in everyone)
    return min(most / steps, 1) if steps else 1


class Fragment:
    """The bands that take their outer step together.

    `anchor` holds their last synchronised values, back to back. `momentum` is kept already decayed,
    so that a change can join it between two outer steps. Both may be in pinned host memory, so all
    access goes through copies that are in order with the device's stream.

    A tensor that the user has edited sits out: its change counts as zero, and its weights stay.
    """

    def __init__(
        self, site: Site, bands: list[Band], anchor: Tensor, momentum: Tensor, trust: Tensor
    ) -> None:
        self.site, self.bands, self.anchor, self.momentum = site, bands, anchor, momentum
        self.trust = trust
        """For each band, from 1 if its change is lengthened in full down to 0 if it is sent as it
        is. Only the sender uses this, so sites need not agree on it."""
        self.start = int(anchor.storage_offset())
        """Where the fragment starts in the whole model's anchor."""

    def fetched(self, kept: Tensor) -> Tensor:
        return kept.to(self.site.device, non_blocking=True)

    def _beside(self, flat: Tensor) -> Iterator[tuple[Band, Tensor, Tensor]]:
        """Each band, with its weights and its part of `flat`."""
        for band, view in views_of(self.bands, flat):
            yield band, torch.atleast_1d(self.site.tensor(band.number))[band.rows], view

    def write(self, flat: Tensor) -> None:
        for band, old, new in self._beside(flat):
            is_edited = self.site.edited[band.number]
            # With nothing to round and no copy to move along, one kernel does the work of two.
            if old.dtype == new.dtype and not self.site.copies.keys:
                torch.where(is_edited, old, new, out=old)
            else:
                self.site.write(band.number, old.where(is_edited, new), band.rows)

    def change(self) -> Tensor:
        """The anchor less the weights, or zero for a tensor that sits out."""
        change = self._less_the_weights(self.fetched(self.anchor))
        for band, view in views_of(self.bands, change):
            view.masked_fill_(self.site.edited[band.number], 0)
        return change

    def _less_the_weights(self, anchor: Tensor) -> Tensor:
        change = anchor.clone()
        beside = list(self._beside(change))
        for _, weights, view in beside:
            # Weights of 16 bits began at the rounded anchor. To count that rounding as a change
            # would undo every outer step that is too small for their type.
            if weights.dtype != view.dtype:
                view.copy_(view.to(weights.dtype))
        if beside:
            subtract_each([view for _, _, view in beside], [weights for _, weights, _ in beside])
        return change

    def merge(self, mean: Tensor, sent: Tensor, step: Step | None) -> None:
        """Moves the anchor by the sites' mean change, of which `sent` was this site's part.
        Without `step` it only averages."""
        anchor, momentum = self.fetched(self.anchor), self.fetched(self.momentum)
        if step is None:
            momentum += mean
            self.write(anchor.sub_(mean))
        else:
            # The site keeps what it has learned while the change was under way.
            learned = self._less_the_weights(anchor).sub_(sent)
            stepped = mean * step.share if step.share < 1 else mean
            momentum.add_(stepped).mul_(step.momentum)
            # With `alpha`, some devices would round once and others twice.
            anchor -= (momentum + stepped).mul_(step.rate)
            if step.share < 1:
                anchor -= mean - stepped
            self.write(torch.sub(anchor, learned, out=learned))
        # Unless the state is offloaded, each is copied onto itself, which costs nothing.
        self.anchor.copy_(anchor, non_blocking=True)
        self.momentum.copy_(momentum, non_blocking=True)
        self.trust.add_(RECOVERY).clamp_(max=1)

    def restore_the_weights(self) -> None:
        self.write(self.fetched(self.anchor))


class Outer:
    """The anchor and the momentum are two flat tensors, whose order does not depend on the number
    of fragments. So a saved state also loads with other arguments."""

    def __init__(self, site: Site, count: int, offload: bool, flattened: Container[int]) -> None:
        self.site, self.is_offloaded = site, offload and site.device.type != "cpu"
        shapes = [tuple(site.tensor(index).shape) or (1,) for index in site.trained]
        sizes, device = list(map(math.prod, shapes)), "cpu" if offload else site.device
        self.anchor, self.momentum = (
            torch.zeros(sum(sizes), dtype=site.wide, device=device, pin_memory=self.is_offloaded)
            for _ in range(2)
        )
        self.anchors, self.momenta = self.anchor.split(sizes), self.momentum.split(sizes)
        """The part of each tensor."""
        # All ranks of a site must flatten a matrix at one step, so they cut as if shards were even.
        bands = [Band(i, 0, site.layouts[i].largest, i in flattened) for i in site.trained]
        parts = [[band.inside(shapes[band.number]) for band in part] for part in cut(bands, count)]
        sizes = [size_of(part) for part in parts]
        counts = [len(part) for part in parts]
        self.trust = torch.ones(sum(counts), dtype=site.wide, device=site.device)
        states = self.anchor.split(sizes), self.momentum.split(sizes), self.trust.split(counts)
        self.fragments = [Fragment(site, *own) for own in zip(parts, *states, strict=True)]
        self.anchor_at_the_weights()

    def anchor_at_the_weights(self) -> None:
        for index, anchor in enumerate(self.anchors):
            anchor.copy_(self.site.tensor(index).flatten())

    def restore_the_weights(self) -> None:
        for fragment in self.fragments:
            fragment.restore_the_weights()

    def wait_for_copies(self) -> None:
        """The GPU copies an offloaded state in its own time, so the host waits before using it."""
        if self.is_offloaded:
            torch.cuda.current_stream(self.site.device).synchronize()
