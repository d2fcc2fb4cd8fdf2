"""Lays a list of tensors out in one flat buffer, in which many small matrices share blocks.

A codec packs whole blocks of 1,024 values, so small tensors usually travel exactly. Where they
make up much of the traffic, as LoRA's do, they travel as the rows of one matrix instead. Each row
has a scale of its own and holds values of one tensor only, so no tensor drowns another.
"""

import functools
import math
from collections.abc import Sequence

import torch

from ._bucket import Entry
from ._optimizers import Setting

ROW = 64
"""A scale for this many values adds 3% to the bytes of `rot4`."""
FEWEST = 8
LEAST_SHARE = 1 / 32
"""Sent exactly, this share of the values makes a fifth of the bytes beside `rot4`."""
SHARED_KEYS = 2**32
"""Sets the key of a shared matrix apart from the keys of tensors."""


def repays_sharing(lengths: Sequence[int], shared: Sequence[Setting | None]) -> bool:
    small = [length for length, setting in zip(lengths, shared, strict=False) if setting]
    return len(small) >= FEWEST and sum(small) >= LEAST_SHARE * sum(lengths)


class FlatList:
    def __init__(self, entries: tuple[Entry, ...], shared: tuple[Setting | None, ...]) -> None:
        """`shared` has the setting of each small matrix that may share blocks, and else None."""
        self.lengths = lengths = [math.prod(entry.shape) for entry in entries]
        is_sharing = repays_sharing(lengths, shared)
        small = [index for index, setting in enumerate(shared) if setting and is_sharing]
        self.members = [[index] for index in sorted({*range(len(entries))} - {*small})]
        """For each entry of the flat buffer, the tensors that are in it."""
        own = [entries[index] for (index,) in self.members]
        self.paddings = dict.fromkeys(range(len(entries)), 0) | {
            i: -lengths[i] % ROW for i in small
        }
        for setting in dict.fromkeys(filter(None, (shared[index] for index in small))):
            members = [index for index in small if shared[index] == setting]
            rows = sum(lengths[index] + self.paddings[index] for index in members) // ROW
            own.append(Entry((rows, ROW), SHARED_KEYS + entries[members[0]].key, *setting))
            self.members.append(members)
        self.entries = tuple(own)
        self.order = [index for members in self.members for index in members]

    def names(self, own: Sequence[str]) -> list[str]:
        """A name for each entry, from the name of each tensor."""
        return [
            own[first] + f" and {len(others)} more small matrices" * bool(others)
            for first, *others in self.members
        ]

    def flatten(self, vectors: Sequence[torch.Tensor]) -> torch.Tensor:
        zeros, pieces = vectors[0].new_zeros(ROW * any(self.paddings.values())), []
        for index in self.order:
            pieces.append(vectors[index])
            if padding := self.paddings[index]:
                pieces.append(zeros[:padding])
        return torch.cat(pieces)

    def unflatten(self, flat: torch.Tensor, vectors: Sequence[torch.Tensor]) -> None:
        sizes = [size for i in self.order for size in (self.lengths[i], self.paddings[i])]
        torch._foreach_copy_([vectors[index] for index in self.order], flat.split(sizes)[::2])


flat_list = functools.lru_cache(256)(FlatList)
