"""Cuts tensors between their rows, into fragments and into the shares of a site's ranks."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

EXACT_BELOW = 4096
"""Smaller bands travel exactly."""


class Band(NamedTuple):
    """Consecutive rows of one of a site's tensors."""

    number: int
    first_row: int
    shape: tuple[int, ...]
    is_whole: bool = False
    """Set for a matrix that is flattened, which is never cut."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.shape[0])

    def inside(self, shape: Sequence[int]) -> "Band":
        """What a shard of this shape has of the same band of a larger one."""
        rows = min(max(shape[0] - self.first_row, 0), self.shape[0])
        return self._replace(shape=(rows, *shape[1:]))


def cut(bands: Sequence[Band], count: int) -> list[list[Band]]:
    """Cuts bands, in their order and between rows, into parts of about one size."""
    parts: list[list[Band]] = [[] for _ in range(count)]
    total, position = size_of(bands), 0
    for band in (each for each in bands if each.size):
        rows, start = band.shape[0], 0
        row_size = band.size // rows
        for index, part in enumerate(parts):
            end = min(max((total * (index + 1) // count - position) // row_size, start), rows)
            if band.is_whole:
                end = rows if 2 * end >= rows else 0
            # A sliver would travel exactly, so it stays with the rest of its tensor.
            if (rows - end) * row_size < EXACT_BELOW and end > start:
                end = rows
            elif (end - start) * row_size < EXACT_BELOW:
                continue
            if end > start:
                shape = end - start, *band.shape[1:]
                part.append(band._replace(first_row=band.first_row + start, shape=shape))
            start = end
        position += band.size
    return parts


def size_of(bands: Sequence[Band]) -> int:
    return sum(band.size for band in bands)


def views_of(bands: Sequence[Band], flat: Tensor) -> Iterator[tuple[Band, Tensor]]:
    ends = itertools.accumulate(band.size for band in bands)
    for band, end in zip(bands, ends, strict=True):
        yield band, flat[end - band.size : end].view(band.shape)
