"""How an adapter describes a collective to a channel. Rust decides how each tensor travels."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.futures import Future

from ... import _gradwire
from .._private_torch import copy_each

Rule = Callable[[torch.Tensor], str | None] | Mapping[Any, str]


class Policy(NamedTuple):
    """The arguments of `grad_reduce::Policy`. What is None is left to its defaults."""

    codec: str | None = None
    gather_codec: str | None = None
    exact_below: int | None = None
    error_feedback: bool | None = None
    row_scales: bool = True


class Entry(NamedTuple):
    """The arguments of `grad_reduce::Tensor`."""

    shape: tuple[int, ...]
    key: int
    codec: str | None = None
    optimizer: str = "adam"
    shard_of: int | None = None
    is_table: bool = False
    matrix: int | None = None


class Call(NamedTuple):
    """A collective, and the tensors that lie back to back in its buffer."""

    collective: str
    dtype: torch.dtype
    entries: tuple[Entry, ...]
    sums: bool = False
    holds_gradients: bool = False
    """Whether the values are in the loss scale of the last backward pass."""
    members: tuple[int, ...] = ()
    """For a model's gradients, the keys of their parameters."""
    names: tuple[str, ...] = ()
    """For a model's tensors, each entry's name in the report."""
    policy: Policy | None = None
    """In place of the channel's."""
    flat: "Flat | None" = None
    """How separate tensors are copied into the buffer."""
    root: int = 0
    """The rank whose values a broadcast sends."""
    any_device: bool = False
    """Whether some ranks may have their tensors on a CPU and others on a GPU."""


class Flat:
    """A list of tensors in one buffer, in which many small matrices may share blocks."""

    def __init__(self, policy: Policy, entries: tuple[Entry, ...]) -> None:
        bundles = _gradwire.bundle(policy, entries)
        self.members = [[index for index, _ in members] for _, _, members in bundles]
        """For each entry of the buffer, the indices of the tensors that are in it."""
        self.entries = tuple(
            entries[members[0][0]]._replace(shape=tuple(shape), key=key)
            for shape, key, members in bundles
        )
        self.order, starts = zip(
            *(each for *_, members in bundles for each in members), strict=True
        )
        ends = [*starts[1:], sum(math.prod(entry.shape) for entry in self.entries)]
        self.lengths = [math.prod(entries[index].shape) for index in self.order]
        self.paddings = [b - a - n for a, b, n in zip(starts, ends, self.lengths, strict=True)]

    def names(self, own: Sequence[str]) -> tuple[str, ...]:
        """A name for each entry, from the name of each tensor."""
        return tuple(
            own[first] + f" and {len(others)} more small matrices" * bool(others)
            for first, *others in self.members
        )

    def through(
        self,
        vectors: Sequence[torch.Tensor],
        reduce: Callable[[torch.Tensor], Future[torch.Tensor] | None],
    ) -> Future[torch.Tensor] | None:
        """Copies the vectors into one buffer, and back once `reduce` has changed that."""
        ordered, pieces = [vectors[index] for index in self.order], []
        zeros = vectors[0].new_zeros(max(self.paddings))
        for vector, padding in zip(ordered, self.paddings, strict=True):
            pieces += [vector, zeros[:padding]] if padding else [vector]
        buffer = torch.cat(pieces)
        sizes = [size for pair in zip(self.lengths, self.paddings, strict=True) for size in pair]

        def copy_back(reduced: torch.Tensor) -> torch.Tensor:
            copy_each(ordered, reduced.split(sizes)[::2])
            # A future waits for a GPU only if its result is a tensor there.
            return reduced

        future = reduce(buffer)
        if future is not None:
            return future.then(lambda done: copy_back(done.value()))
        copy_back(buffer)
        return None


flat_of = functools.lru_cache(256)(Flat)
