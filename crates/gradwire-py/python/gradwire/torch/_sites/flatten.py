"""Sets all singular values of a matrix's change to their mean, as IsoLoCo does.

A few directions hold most of a change, and a site has already gone as far along them as it should.
Without their lead, the outer step can be several times as long. Each site flattens its own change
before it is coded, so no rounding of this arithmetic can make the sites' weights differ.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .bands import EXACT_BELOW

POLYNOMIAL, ITERATIONS = (3.4445, -4.775, 2.0315), 5
"""Muon's (Jordan and others, 2024). It takes singular values from 0.002 to 1 to near 1."""
BATCH_VALUES = 2**25
"""Matrices of one shape share their kernels, up to about this many values on a rank."""
WIDEST_KERNEL = 32


class Layout(NamedTuple):
    """How the ranks of a site share a parameter."""

    largest: tuple[int, ...]
    """The shape of the largest shard."""
    splits: tuple[tuple[dist.ProcessGroup, int], ...]
    """Each group that shards it, and the dimension."""

    @staticmethod
    def of(parameter: Tensor) -> "Layout":
        shape, splits = list(parameter.shape), []
        if (mesh := getattr(parameter, "device_mesh", None)) is not None:
            for group, placement in zip(mesh.get_all_groups(), parameter.placements, strict=True):  # type: ignore[attr-defined]
                if group.size() > 1 and not placement.is_replicate():
                    splits.append((group, placement.dim))
                    shape[placement.dim] = -(-shape[placement.dim] // group.size())
        return Layout(tuple(shape) or (1,), tuple(splits))


def sides_of(shape: Sequence[int]) -> tuple[int, int]:
    """A convolution has a row for each output. Three wide dimensions are a stack of experts."""
    is_stack = len(shape) == 3 and min(shape[1:]) > WIDEST_KERNEL
    return shape[is_stack], math.prod(shape[1 + is_stack :])


def is_matrix(parameter: Tensor) -> bool:
    return parameter.numel() >= EXACT_BELOW and min(sides_of(parameter.shape)) > 1


def flattened(changes: Sequence[Tensor], layouts: Sequence[Layout]) -> Iterator[tuple[int, Tensor]]:
    """Each flattened change, after its place in the list. Ranks that share a matrix call this
    together, each with its shard."""
    alike: dict[Layout, list[int]] = defaultdict(list)
    for place, layout in enumerate(layouts):
        alike[layout].append(place)
    for (largest, splits), places in alike.items():
        ranks = math.prod(group.size() for group, _ in splits)
        count = max(BATCH_VALUES // math.prod(largest) // ranks, 1) * ranks
        for batch in (places[at : at + count] for at in range(0, len(places), count)):
            stack = changes[0].new_zeros(len(batch), *largest, dtype=_working_type(changes[0]))
            corners = [tuple(map(slice, changes[place].shape)) for place in batch]
            for padded, corner, place in zip(stack, corners, batch, strict=True):
                padded[corner] = changes[place]
            stack = _between_shards(stack, splits)
            for padded, corner, place in zip(stack, corners, batch, strict=True):
                yield place, padded[corner]


def _working_type(change: Tensor) -> torch.dtype:
    has_bfloat16 = change.is_cuda and torch.cuda.get_device_capability(change.device)[0] >= 8
    return torch.bfloat16 if has_bfloat16 and change.dtype == torch.float32 else change.dtype


def _between_shards(stack: Tensor, splits: Sequence[tuple[dist.ProcessGroup, int]]) -> Tensor:
    """Ranks trade shards, so that each flattens some matrices whole. Neither the order of the rows
    and columns nor the zeros that pad them change the result."""
    if not splits:
        return _whole(stack.reshape(-1, *sides_of(stack.shape[1:]))).reshape(stack.shape)
    (group, dim), count = splits[0], len(stack)

    def traded(parts: Tensor) -> Tensor:
        dist.all_to_all_single(arrived := parts.new_empty(parts.shape), parts, group=group)
        return arrived

    padded = torch.cat([stack, stack.new_zeros(-count % group.size(), *stack.shape[1:])])
    joined = torch.cat(traded(padded).chunk(group.size()), 1 + dim)
    shards = _between_shards(joined, splits[1:]).chunk(group.size(), 1 + dim)
    return traded(torch.cat(shards).contiguous())[:count]


def _whole(matrices: Tensor) -> Tensor:
    """Newton-Schulz steps find the nearest matrix whose singular values are all 1."""
    tiny, (a, b, c) = torch.finfo(torch.float32).tiny, POLYNOMIAL
    is_wide, norms = matrices.shape[1] <= matrices.shape[2], _norms(matrices)
    unit = matrices / norms.where(norms > math.sqrt(tiny), 1)
    with torch.autocast(matrices.device.type, enabled=False):
        for _ in range(ITERATIONS):
            # The polynomial is of the smaller square. To transpose a tall matrix instead would
            # double the time of `baddbmm`, which first copies it.
            gram = unit @ unit.mT if is_wide else unit.mT @ unit
            factor = gram.baddbmm(gram, gram, beta=b, alpha=c)
            left, right = (factor, unit) if is_wide else (unit, factor)
            unit = unit.baddbmm(left, right, beta=a)
    along = (unit * matrices).sum((1, 2), keepdim=True)
    return unit.mul_(along / _norms(unit).square().clamp(min=tiny))


def _norms(matrices: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    return norms
