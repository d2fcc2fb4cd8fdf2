"""Makes a site's change of each matrix longer before it is sent, unless that would overshoot."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._private_torch import norms
from .bands import Band, views_of
from .flatten import flattened
from .site import Site

BY_CHANCE, ALL_BACK = -0.2, -0.5
"""Cosines of a change with its momentum. From the first to the second, the trust falls to zero."""
SLIGHT = 0.01
"""A change of less than this share of its matrix leaves the gradients much as they were."""


class Past(NamedTuple):
    """A fragment's bands and the trust in each, and the outer state of this rank's share."""

    bands: Sequence[Band]
    trust: Tensor
    momentum: Tensor
    anchor: Tensor


def lengthen(
    site: Site,
    bands: Sequence[Band],
    share: Tensor,
    past: Past,
    gains: Mapping[int, float],
    shortfall: float,
) -> None:
    """Flattens the whole bands in `share`, and multiplies each band by its tensor's gain.

    All ranks of a site call this, each with the share of the fragment's change that it sends. The
    `shortfall` is the momentum's. After a resume, the same change gives the same result.
    """
    rows = {band.number: row for row, band in enumerate(past.bands)}
    changes, momenta, anchors = (
        {band: view for band, view in views_of(bands, flat) if band.number in gains}
        for flat in (share, past.momentum, past.anchor)
    )
    whole = [band for band in changes if band.is_whole]
    evens = flattened([changes[b] for b in whole], [site.layouts[b.number] for b in whole])
    shaped = changes | {whole[place]: even for place, even in evens}

    sums = share.new_zeros(len(rows), 4)
    for band, each in shaped.items():
        lengths = norms([each, momenta[band], anchors[band]], 2, dtype=share.dtype)
        torch.stack([*lengths, (each * momenta[band]).sum()], out=sums[rows[band.number]])
    sums[:, :3].square_()
    site.total(sums)
    (length, momentum, anchor), along = sums.T[:3].sqrt(), sums[:, 3]

    cosine = (along / length / momentum).nan_to_num(0, 0, 0)
    past.trust.clamp_(max=((cosine - ALL_BACK) / (BY_CHANCE - ALL_BACK)).clamp(min=0))
    # A loop that masks or clamps a matrix takes back all of an outer step that goes against it.
    # If the next step were longer than what was taken back, the two would swing ever wider.
    is_free = site.weights.calm >= site.weights.habit
    trust = past.trust * torch.stack([is_free[number] for number in rows])
    # The momentum starts low because a new model soon outgrows its first changes. Slight ones, as
    # in a fine-tune, stay right for long, so they go as far as they will later.
    longer, kept = trust * (SLIGHT * anchor / length).nan_to_num(1).clamp(1, shortfall), 1 - trust
    for band, change in changes.items():
        row, gain = rows[band.number], gains[band.number]
        if band.is_whole:
            change.mul_(kept[row]).addcmul_(shaped[band], longer[row], value=gain)
        else:
            change.mul_(kept[row] + gain * trust[row])
