"""Finds the row or column that loses most, which the error of a whole matrix would hide."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import pad

FEWEST_VALUES = 16
"""The error of a shorter row or column is mostly chance."""


class Matrix(NamedTuple):
    """Where the sums of a matrix's columns start, which are followed by those of its rows."""

    first: int
    rows: int
    columns: int


class Lines:
    """The sums of squares of each row and column in a buffer, and those of their errors."""

    def __init__(self, tensors: Sequence[tuple[str, tuple[int, ...]]]) -> None:
        """Tensors of one name are the shards of one matrix, in order."""
        rows: dict[str, int] = {}
        self._starts: dict[int, tuple[str, int]] = {}
        """For each tensor that is a matrix or a shard of one, its name and its first row."""
        for index, (name, shape) in enumerate(tensors):
            if len(shape) > 1 and 0 not in shape:
                self._starts[index] = name, rows.get(name, 0)
                rows[name] = rows.get(name, 0) + shape[0]
        shapes, self._size = dict(tensors), 0
        self._matrices: dict[str, Matrix] = {}
        for name, count in rows.items():
            self._matrices[name] = matrix = Matrix(self._size, count, math.prod(shapes[name][1:]))
            self._size += matrix.rows + matrix.columns
        self._sums: torch.Tensor | None = None
        self._worst: list[torch.Tensor] = []

    def add(self, tensor: int, start: int, squares: torch.Tensor) -> None:
        """Takes the squares of a tensor's values from `start` on, and below them their errors'."""
        if tensor not in self._starts:
            return
        if self._sums is None:
            self._sums = squares.new_zeros(2, self._size)
        name, first_row = self._starts[tensor]
        first, rows, columns = self._matrices[name]
        row, before = divmod(start, columns)
        if (after := -(before + squares.size(1)) % columns) or before:
            squares = pad(squares, (before, after))
        squares = squares.unflatten(1, (-1, columns))
        if rows >= FEWEST_VALUES:
            self._sums.narrow(1, first, columns).add_(squares.sum(1))
        if columns >= FEWEST_VALUES:
            at = first + columns + first_row + row
            self._sums.narrow(1, at, squares.size(1)).add_(squares.sum(2))

    def find_worst(self) -> None:
        """Starts to bring it to the host. A line of zeros, or one that overflowed, has no error."""
        if self._sums is not None:
            errors = (self._sums[1] / self._sums[0]).nan_to_num_(0, 0)
            self._worst = [each.to("cpu", non_blocking=True) for each in errors.max(0)]
            self._sums = None

    def worst(self) -> tuple[float, str]:
        """Its squared error over its squared norm, and its name."""
        error, at = (each.item() for each in self._worst) if self._worst else (0.0, 0)
        for name, (first, rows, columns) in self._matrices.items():
            if error and (index := at - first) < columns + rows:
                line = f"column {index}" if index < columns else f"row {index - columns}"
                return error, f"{line} of {name}"
        return 0.0, ""
