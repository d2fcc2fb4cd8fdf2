"""Cuts tensors between their rows, into fragments and into the shares of a site's ranks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

EXACT_BELOW = 4096
"""Smaller bands travel exactly."""


class Band(NamedTuple):
    """Consecutive rows of one of a site's tensors."""

    number: int
    first_row: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.shape[0])


def cut(bands: Sequence[Band], count: int) -> list[list[Band]]:
    """Cuts bands, in their order and between rows, into parts of about one size."""
    parts: list[list[Band]] = [[] for _ in range(count)]
    total, position = size_of(bands), 0
    for band in (each for each in bands if each.size):
        rows, start = band.shape[0], 0
        row_size = band.size // rows
        for index, part in enumerate(parts):
            end = min(max((total * (index + 1) // count - position) // row_size, start), rows)
            # A sliver would travel exactly, so it stays with the rest of its tensor.
            if (rows - end) * row_size < EXACT_BELOW and end > start:
                end = rows
            elif (end - start) * row_size < EXACT_BELOW:
                continue
            if end > start:
                part.append(
                    Band(band.number, band.first_row + start, (end - start, *band.shape[1:]))
                )
            start = end
        position += band.size
    return parts


def size_of(bands: Sequence[Band]) -> int:
    return sum(band.size for band in bands)
