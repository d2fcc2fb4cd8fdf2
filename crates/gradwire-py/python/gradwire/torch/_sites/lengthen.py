"""Makes a site's change longer before it is sent, wherever a longer step would not overshoot."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .bands import Band, views_of
from .flatten import flattened
from .site import Site

BY_CHANCE, ALL_BACK = -0.2, -0.5
"""Cosines of a row's change with its momentum. From the first to the second, its gain fades out."""


def lengthen(
    site: Site,
    bands: Sequence[Band],
    flat: Tensor,
    momentum: Tensor,
    gain_of: Callable[[int], float | None],
) -> None:
    """Multiplies each change in `flat` by its tensor's gain. Whole bands are flattened first."""
    # A loop that masks or clamps a matrix takes back all of an outer step that goes against it.
    # If the next step were longer than what was taken back, the two would swing ever wider.
    is_free = site.weights.calm >= site.weights.habit
    pairs = zip(views_of(bands, flat), views_of(bands, momentum), strict=True)
    found = [(b, change, past, g) for (b, change), (_, past) in pairs if (g := gain_of(b.number))]

    def lengthen_as(shaped: Tensor, band: Band, change: Tensor, past: Tensor, gain: float) -> None:
        change.lerp_(shaped.to(change.dtype) * gain, _trust(change, past) * is_free[band.number])

    whole = [each for each in found if each[0].is_whole]
    layouts = [site.layouts[band.number] for band, *_ in whole]
    for place, even in flattened([change for _, change, *_ in whole], layouts):
        lengthen_as(even, *whole[place])
    for band, change, past, gain in found:
        if not band.is_whole:
            lengthen_as(change, band, change, past, gain)


def _trust(change: Tensor, momentum: Tensor) -> Tensor:
    """From 1 down to 0 for a row that turns straight back, since the last steps went too far."""
    dims = tuple(range(1, change.dim()))
    lengths = [
        torch.linalg.vector_norm(each, dim=dims, keepdim=True) for each in (change, momentum)
    ]
    cosine: Tensor = (change * momentum).sum(dims, keepdim=True) / lengths[0] / lengths[1]
    return ((cosine.nan_to_num(0, 0, 0) - ALL_BACK) / (BY_CHANCE - ALL_BACK)).clamp(0, 1)
