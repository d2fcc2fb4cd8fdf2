"""Finds the parameter or buffer whose values or gradient a tensor holds, by their address."""

import weakref
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .._private_torch import is_shared

Address = tuple[int, int]
"""Where values start, and their number."""


class Owners:
    """It keeps none of them alive."""

    def __init__(self, known: Iterable[Tensor]) -> None:
        self.by_size: dict[int, list[weakref.ref[Tensor]]] = defaultdict(list)
        self.by_address: dict[int, dict[Address, weakref.ref[Tensor]]] = {}
        # Sharded and packed parameters have no address of their own.
        for each in dict.fromkeys(t for t in known if type(t) in (Tensor, nn.Parameter)):
            self.by_size[each.numel()].append(weakref.ref(each))

    def of(self, tensor: Tensor) -> tuple[Tensor, bool]:
        """The owner, or else the tensor itself, and whether the values are the owner's own."""
        size, address = tensor.numel(), _address(tensor)
        if isinstance(tensor, nn.Parameter) or not address or size not in self.by_size:
            return tensor, isinstance(tensor, nn.Parameter)
        owner = self._known_at(address)
        # A search takes a loop over the parameters, which a copy or a difference is spared.
        if owner is None and (size not in self.by_address or is_shared(tensor)):
            alike = self.by_size[size]
            self.by_address[size] = {at: each for each in alike for at in _addresses(each())}
            owner = self._known_at(address)
        return (tensor, False) if owner is None else (owner, address == _address(owner))

    def _known_at(self, address: Address) -> Tensor | None:
        owner = self.by_address.get(address[1], {}).get(address, lambda: None)()
        return owner if address in _addresses(owner) else None


def _addresses(owner: Tensor | None) -> list[Address]:
    gradient = owner.grad if owner is not None and owner.is_leaf else None
    return [*filter(None, [_address(owner), _address(gradient)])]


def _address(tensor: Tensor | None) -> Address | None:
    if tensor is None or tensor.layout != torch.strided or not tensor.data_ptr():
        return None
    return tensor.data_ptr(), tensor.numel()
