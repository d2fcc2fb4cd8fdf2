"""Makes a site's change of each matrix longer before it is sent, unless that would overshoot."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._private_torch import norms
from .bands import Band, size_of, views_of
from .flatten import flattened
from .outer import Fragment
from .site import Site

BY_CHANCE, ALL_BACK = -0.2, -0.5
"""Cosines of a change with its momentum. From the first to the second, the trust falls to zero."""
RECOVERY = 0.1
"""The trust that returns in a period. A swing turns against the momentum only in some periods, and
would grow in the others if all trust returned at once."""
SLIGHT = 0.01
"""A change of less than this share of its matrix leaves the gradients much as they were."""


class Lengthening:
    """Only the sender uses the trust, so sites need not agree on it."""

    def __init__(self, site: Site, gain_of: Callable[[int], float]) -> None:
        self.site, self.gain_of = site, gain_of
        self.trust = torch.ones(len(site.trained), dtype=site.wide, device=site.device)
        """For each tensor, from 1 for the longer change down to 0 for the change as it is."""

    def apply(
        self, part: Fragment, bands: Sequence[Band], share: Tensor, first: int, shortfall: float
    ) -> None:
        """All ranks of a site call this, each with the `share` of the change that it sends. It
        gives the same again after a resume. The `shortfall` is that of the momentum."""
        if not any(band.is_whole for band in part.bands):
            return
        site, place = self.site, slice(first, first + size_of(bands))
        changes, momenta, anchors = (
            [view for band, view in views_of(bands, flat) if band.is_whole]
            for flat in (
                share,
                part.fetched(part.momentum[place]),
                part.fetched(part.anchor[place]),
            )
        )
        numbers = [band.number for band in bands if band.is_whole]
        evens = dict(flattened(changes, [site.layouts[number] for number in numbers]))
        sums = self.trust.new_zeros(len(self.trust), 4)
        for index, number in enumerate(numbers):
            lengths = norms([evens[index], momenta[index], anchors[index]], 2, dtype=site.wide)
            torch.stack([*lengths, (evens[index] * momenta[index]).sum()], out=sums[number])
        sums[:, :3].square_()
        (even, momentum, anchor), along = site.total(sums).T[:3].sqrt(), sums[:, 3]

        cosine = (along / even / momentum).nan_to_num(0, 0, 0)
        self.trust.clamp_(max=((cosine - ALL_BACK) / (BY_CHANCE - ALL_BACK)).clamp(min=0))
        # A loop that masks or clamps a matrix takes back all of an outer step that goes against
        # it. If the next step were longer than what was taken back, the two would swing.
        trust = self.trust * (site.weights.calm >= site.weights.habit)
        # The momentum starts low because a new model soon outgrows its first changes. Slight ones,
        # as in a fine-tune, stay right for long, so they go as far as they will later.
        longer, kept = trust * (SLIGHT * anchor / even).nan_to_num(1).clamp(1, shortfall), 1 - trust
        for index, number in enumerate(numbers):
            change = changes[index].mul_(kept[number])
            change.addcmul_(evens[index], longer[number], value=self.gain_of(number))

    def recover(self, part: Fragment) -> None:
        if part.bands:
            self.trust[part.bands[0].number : part.bands[-1].number + 1].add_(RECOVERY).clamp_(
                max=1
            )
