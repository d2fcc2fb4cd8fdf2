"""Finds the copies of the weights that an optimizer keeps, such as master weights in float32 or a
schedule-free optimizer's second sequence. They would undo an outer step, unless they take it too.

PyTorch has no way to ask for them, so they are known by their values.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._private_torch import local

NEAR = 0.5
"""A copy is closer to its parameter than this share of the parameter's norm."""


class Copies:
    def __init__(self, given: list[tuple[Any, Optimizer]], known: list[Tensor]) -> None:
        """`given` has each optimizer after its wrapper, and `known` the model's parameters."""
        self.unsearched, self.known = given, {id(each) for each in known}
        self.keys: dict[Optimizer, list[str]] = {}
        """The keys of the copies in each optimizer's state."""

    def of(self, parameter: Tensor) -> list[Tensor]:
        states = [(each.state.get(parameter, {}), keys) for each, keys in self.keys.items()]
        return [state[key] for state, keys in states for key in keys if key in state]

    def search(self) -> None:
        """Most optimizers make their state in a step, so this is called until they have one."""
        self.unsearched = [each for each in self.unsearched if not self._search(*each)]

    def _search(self, given: Any, optimizer: Optimizer) -> bool:
        own = [each for group in optimizer.param_groups for each in group["params"]]
        largest = max(own, key=lambda each: (bool(optimizer.state.get(each)), local(each).numel()))
        weights, state = local(largest), optimizer.state.get(largest, {})
        elsewhere = [each for each in optimizer.state.values() if each is not state]
        held = list(_tensors_in(given, {*self.known, *map(id, elsewhere)}))
        alike = [each for each in held if local(each).numel() == weights.numel()]
        if not alike or not 0 < (norm := float(weights.float().norm())) < math.inf:
            return False
        keys = {id(value): key for key, value in state.items()}
        for each in alike:
            values = local(each)
            if (values.reshape(weights.shape).to(weights) - weights).float().norm() < NEAR * norm:
                if id(each) not in keys or values.shape != weights.shape:
                    raise ValueError(
                        f"{type(given).__name__} keeps a copy of the weights that DiLoCo cannot "
                        "move, and would undo every outer step. Use an optimizer that keeps it in "
                        "optimizer.state[parameter], in the parameter's shape"
                    )
                self.keys.setdefault(optimizer, []).append(keys[id(each)])
        return bool(state)


def _tensors_in(held: Any, seen: set[int]) -> Iterator[Tensor]:
    if id(held) in seen:
        return
    seen.add(id(held))
    if isinstance(held, Tensor) and held.layout == torch.strided and held.is_floating_point():
        yield held
    held = vars(held) if isinstance(held, Optimizer) else held
    if isinstance(held, dict | list | tuple):
        for each in held.values() if isinstance(held, dict) else held:
            yield from _tensors_in(each, seen)
