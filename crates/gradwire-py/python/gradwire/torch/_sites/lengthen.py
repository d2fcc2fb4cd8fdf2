"""Makes a site's change of each tensor longer before it is sent, unless that would overshoot."""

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
    change: Tensor,
    past: Past,
    gains: Mapping[int, float],
    shortfall: float,
) -> Tensor:
    """A copy of `change` with its whole bands flattened, and each band times its tensor's gain.

    All ranks of a site call this, each with the share of the fragment's change that it sends. The
    `shortfall` is the momentum's. After a resume, the same change gives the same result.
    """
    rows = {band.number: row for row, band in enumerate(past.bands)}
    changes = {band: view for band, view in views_of(bands, change) if band.number in gains}
    whole = [band for band in changes if band.is_whole]
    shaped = dict(views_of(bands, flat := change.clone()))
    layouts = [site.layouts[band.number] for band in whole]
    for place, even in flattened([changes[band] for band in whole], layouts):
        shaped[whole[place]].copy_(even)

    # The norm of their sum gives the dot product of a change and its momentum. Norms are cheaper,
    # because those of all bands share their kernels.
    flats = flat, past.momentum, past.anchor, flat + past.momentum
    squares = site.total(_squares(flats, bands, past.bands))
    (length, momentum, anchor), along = squares[:3].sqrt(), (squares[3] - squares[:2].sum(0)) / 2

    cosine = (along / length / momentum).nan_to_num(0, 0, 0)
    past.trust.clamp_(max=((cosine - ALL_BACK) / (BY_CHANCE - ALL_BACK)).clamp(min=0))
    # A loop that masks or clamps a matrix takes back all of an outer step that goes against it.
    # If the next step were longer than what was taken back, the two would swing ever wider.
    is_free = site.weights.calm >= site.weights.habit
    trust = past.trust * torch.stack([is_free[number] for number in rows])
    # The momentum starts low because a new model soon outgrows its first changes. Slight ones, as
    # in a fine-tune, stay right for long, so they go as far as they will later.
    reach, kept = trust * (SLIGHT * anchor / length).nan_to_num(1).clamp(1, shortfall), 1 - trust
    longer = {gain: gain * reach for gain in {*gains.values()}}
    scaled = {gain: kept + gain * trust for gain in longer}
    for band, plain in changes.items():
        row, gain = rows[band.number], gains[band.number]
        if band.is_whole:
            shaped[band].mul_(longer[gain][row]).addcmul_(plain, kept[row])
        else:
            shaped[band].mul_(scaled[gain][row])
    return flat


def _squares(flats: Sequence[Tensor], own: Sequence[Band], bands: Sequence[Band]) -> Tensor:
    """The squared norms, with a row for each flat tensor of the `own` bands, and a column for each
    of all `bands`."""
    nothing = flats[0].new_zeros(1)
    rows = [{b.number: view for b, view in views_of(own, flat) if b.size} for flat in flats]
    found = norms([row.get(band.number, nothing) for row in rows for band in bands], 2)
    return torch.stack(found).view(len(flats), -1).square()
