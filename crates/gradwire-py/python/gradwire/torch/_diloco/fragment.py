"""A part of the model that is synchronised at one time, and the arithmetic of its outer step."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .site import Source

EXACT_BELOW = 4096
"""Smaller pieces travel exactly."""


class Piece(NamedTuple):
    """Some rows of a tensor."""

    source: Source
    first_row: int
    shape: tuple[int, ...]

    @staticmethod
    def whole(source: Source) -> "Piece":
        return Piece(source, 0, tuple(source().shape) or (1,))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def rows(self, start: int, end: int) -> "Piece":
        end = min(end, self.shape[0])
        return Piece(self.source, self.first_row + start, (end - start, *self.shape[1:]))

    def values(self) -> Tensor:
        whole: Tensor = torch.atleast_1d(self.source())
        return whole.narrow(0, self.first_row, self.shape[0])


def cut(pieces: Sequence[Piece], count: int) -> list[list[Piece]]:
    """Cuts pieces, in their order and between rows, into parts of about one size."""
    parts: list[list[Piece]] = [[] for _ in range(count)]
    total, position = sum(piece.size for piece in pieces), 0
    for piece in (each for each in pieces if each.size):
        rows, start = piece.shape[0], 0
        row_size = piece.size // rows
        for index, part in enumerate(parts):
            end = min(max((total * (index + 1) // count - position) // row_size, start), rows)
            # A sliver would travel exactly, so it stays with the rest of its tensor.
            if (rows - end) * row_size < EXACT_BELOW and end > start:
                end = rows
            elif (end - start) * row_size < EXACT_BELOW:
                continue
            if end > start:
                part.append(piece.rows(start, end))
            start = end
        position += piece.size
    return parts


def buffer_pieces(sources: Sequence[Source]) -> list[Piece]:
    """Vectors are cut small enough to travel exactly, since noise could make a variance negative.
    Matrices, such as an attention mask, are coded, and a change of zero stays zero."""
    pieces, most = [], EXACT_BELOW - 1
    for piece in map(Piece.whole, sources):
        if len(piece.shape) == 1:
            pieces += [piece.rows(start, start + most) for start in range(0, piece.size, most)]
        elif piece.size:
            pieces.append(piece)
    return pieces


class Outer(NamedTuple):
    rate: float
    momentum: float


class Fragment:
    """Pieces of parameters. Unless `is_trained` they are pieces of buffers, and only averaged.

    `anchor` holds their last synchronised values, back to back. `momentum` is kept already decayed,
    so that a change can join it between two outer steps. Both may be in pinned host memory, so all
    access goes through copies that are in order with the device's stream.
    """

    def __init__(
        self,
        pieces: list[Piece],
        anchor: Tensor,
        momentum: Tensor,
        device: torch.device,
        is_trained: bool,
    ) -> None:
        self.pieces, self.anchor, self.momentum = pieces, anchor, momentum
        self.device, self.is_trained = device, is_trained
        self.start = int(anchor.storage_offset())
        """Where the fragment starts in the whole model's anchor."""

    def fetched(self, kept: Tensor) -> Tensor:
        return kept.to(self.device, non_blocking=True)

    def views(self, flat: Tensor) -> list[Tensor]:
        ends = itertools.accumulate(piece.size for piece in self.pieces)
        return [
            flat[end - piece.size : end].view(piece.shape)
            for piece, end in zip(self.pieces, ends, strict=True)
        ]

    def read(self) -> Tensor:
        flat = torch.empty_like(self.anchor, device=self.device)
        for piece, view in zip(self.pieces, self.views(flat), strict=True):
            view.copy_(piece.values())
        return flat

    def write(self, flat: Tensor) -> None:
        for piece, view in zip(self.pieces, self.views(flat), strict=True):
            piece.values().copy_(view)

    def restore(self) -> None:
        self.write(self.fetched(self.anchor))

    def change(self, anchor: Tensor | None = None) -> Tensor:
        """The anchor less the weights."""
        start = (self.fetched(self.anchor) if anchor is None else anchor).clone()
        # Weights of 16 bits began at the rounded anchor. To count that rounding as a change would
        # undo every outer step that is too small for their type.
        for piece, view in zip(self.pieces, self.views(start), strict=True):
            if (dtype := piece.source().dtype) != start.dtype:
                view.copy_(view.to(dtype))
        now = self.read()
        if not self.is_trained:
            # A constant buffer may hold infinities, whose difference would be NaN.
            return torch.where(start.isclose(now, 0, 0, equal_nan=True), 0, start - now)
        return start.sub_(now)

    def merge(self, mean: Tensor, sent: Tensor, is_skipped: Tensor, outer: Outer | None) -> None:
        """Moves the anchor by the sites' mean change, of which `sent` was this site's part.
        Without `outer`, the weights are only averaged."""
        anchor, momentum = self.fetched(self.anchor), self.fetched(self.momentum)
        gathered = momentum + mean
        if outer is None or not self.is_trained:
            weights = moved = anchor - mean
        else:
            gathered *= outer.momentum
            moved = anchor.sub(gathered + mean, alpha=outer.rate)
            # The site keeps what it has learned while the exchange was under way.
            weights = moved - self.change(anchor).sub_(sent)
        # A branch on `is_skipped` would make the host wait for the GPU, and so for the link.
        self.write(torch.where(is_skipped, anchor, weights))
        self.anchor.copy_(torch.where(is_skipped, anchor, moved), non_blocking=True)
        if self.is_trained:
            self.momentum.copy_(torch.where(is_skipped, momentum, gathered), non_blocking=True)
