"""What a channel knows of each parameter: its name, the user's rule for it, and its optimizer."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from ..._gradwire import codec_name
from .._training import TABLES, Stepper, told
from .call import Entry, Rule

CALLS_IN_A_ROUND = 1000
"""Unnamed tensors do not tell when their loop comes round, so this many count as one round."""


class Choices:
    def __init__(
        self, rule: Rule | None, given: Mapping[Tensor, Stepper] | None, is_codec_named: bool
    ) -> None:
        """`given` has the optimizers that the user passed. Others are heard of when they step."""
        self.rule, self.given, self.is_codec_named = rule, given or {}, is_codec_named
        self.ruled: Mapping[Tensor, str] = rule if isinstance(rule, Mapping) else {}
        self.unmatched = {each: None for each in self.ruled if each.requires_grad}
        self.has_matched, self.is_rule_checked = False, not rule
        self.rounds: dict[str, int] = {}
        self.names: dict[Tensor, str] = {}
        self.tables: set[Tensor] = set()
        self.keys: dict[object, int] = {}
        self.next_key = 0
        self.planned: dict[int, tuple[Tensor, str]] = {}
        """By its key, each parameter of a model and the kind of optimizer that its plan suits."""
        self.news, self.changes = -1, 0
        self.saved: dict[int, Stepper] = {}
        """What a loaded run had heard, which holds until the optimizer steps again."""
        self.momentum = max((stepper.momentum for stepper in self.given.values()), default=0.0)
        self.chosen_for: dict[str, None] = {}
        """The names of the optimizers that have decided a codec."""
        self.owners: Owners | None = None
        self.lists: dict[str, dict[tuple[int, ...], int]] = {}
        """For each label, a number for each list of parameters whose gradients came under it."""

    def meet(self, model: nn.Module) -> None:
        self.names = {each: name for name, each in model.named_parameters()} | self.names
        tables = [each for each in model.modules() if isinstance(each, TABLES)]
        self.tables.update(each for table in tables for each in table.parameters())

    def key_of(self, parameter: object, count: int = 1) -> int:
        """The first of `count` numbers that pick a parameter's random signs and name its residuals.
        They are given out in order, so a resumed run gets the same."""
        if parameter not in self.keys:
            self.keys[parameter], self.next_key = self.next_key, self.next_key + count
        return self.keys[parameter]

    def resume(self, saved: dict[int, Stepper]) -> None:
        self.saved, self.news = saved, -1
        for stepper in saved.values():
            self._kind(stepper)

    def have_changed(self) -> bool:
        """Whether an optimizer was heard of that a model's plans do not suit."""
        if self.news == told.news:
            return False
        self.news, before = told.news, self.planned
        self.planned = {k: (p, self._kind(self._stepper_of(p, k))) for k, (p, _) in before.items()}
        have_changed = any(kind != before[key][1] for key, (_, kind) in self.planned.items())
        self.changes += have_changed
        return have_changed

    def _stepper_of(self, parameter: Tensor, key: int | None = None) -> Stepper:
        known = [*filter(None, [self.given.get(parameter), told.steppers.get(parameter)])]
        if not known and key in self.saved:
            return self.saved[key]
        return max(known, key=Stepper.need, default=Stepper())

    def demanding(self) -> dict[int, Stepper]:
        """The optimizers that need more than the default codec, by their parameters' keys."""
        found = self.saved | {k: self._stepper_of(p, k) for k, (p, _) in self.planned.items()}
        return {k: each for k, each in found.items() if each.need() and not self.is_codec_named}

    def of_parameter(self, parameter: Tensor, shape: tuple[int, ...], key: int) -> Entry:
        """Describes the gradient of a model's parameter."""
        kind = self._kind(self._stepper_of(parameter, key))
        self.planned[key] = parameter, kind
        return Entry(shape, key, self._ruled(parameter), kind, is_table=parameter in self.tables)

    def of_tensor(
        self, tensor: Tensor, shape: tuple[int, ...], key: int, is_named: bool
    ) -> tuple[Entry, Tensor | None]:
        """Describes a tensor of a direct call. If that is a gradient, also gives its parameter."""
        if self.owners is None or self.owners.news != told.news:
            self.owners = Owners([*self.given, *self.ruled])
        owner, is_weight = self.owners.of(tensor)
        codec, kind = self._ruled(owner), self._kind(self._stepper_of(owner))
        # A gradient's noise averages out over the steps, and a weight's does not.
        if is_weight and codec is None and not self.is_codec_named:
            codec = "exact"
        # Unnamed tensors of one shape would share Muon's residual.
        kind = "other" if kind == "muon" and not is_named else kind
        entry = Entry(shape, key, codec, kind, is_table=owner in self.owners.tables)
        return entry, None if owner is tensor or is_weight else owner

    def label_of_list(self, label: str, parameters: Sequence[Tensor | None]) -> str:
        """Tells apart the gradients of layers that have the same shapes."""
        numbers = self.lists.setdefault(label, {})
        number = numbers.setdefault(tuple(map(id, parameters)), len(numbers))
        return f"{label} #{number}" if number else label

    def _kind(self, stepper: Stepper) -> str:
        if self.is_codec_named or not stepper.name:
            return "adam"
        self.chosen_for[stepper.name] = None
        if stepper.kind == "muon":
            self.momentum = max(self.momentum, stepper.momentum)
        return stepper.kind

    def _ruled(self, parameter: Tensor) -> str | None:
        codec = self.rule(parameter) if callable(self.rule) else self.ruled.get(parameter)
        if codec is None:
            return None
        self.has_matched = True
        self.unmatched.pop(parameter, None)
        return codec_name(codec)

    def note_round(self, label: str, is_named: bool = True) -> None:
        """Warns once, if a loop has come round and some of the rule has still not matched."""
        if self.is_rule_checked:
            return
        label = label if is_named else ""
        self.rounds[label] = calls = self.rounds.get(label, 0) + 1
        self.is_rule_checked = calls > (1 if is_named else CALLS_IN_A_ROUND)
        if self.is_rule_checked and (self.unmatched or not self.has_matched):
            shapes = [list(each.shape) for each in self.unmatched]
            what = f"its parameters of shapes {shapes}" if shapes else "any tensor"
            warnings.warn(
                f"the rule has not matched {what}. A mapping knows a parameter, its .detach() and "
                "its .grad, and a function gets the tensor that is sent. For a copy or a "
                "difference, use a State with the codec that you want",
                stacklevel=4,
            )


Place = tuple[int, int]
"""An address, and the number of values there."""
_ticking: Any = WeakTensorKeyDictionary()


class Owners:
    """Finds the parameter whose values or gradient a tensor holds, by their address."""

    def __init__(self, own: list[Tensor]) -> None:
        self.news = told.news
        self.tables = {each for table in told.tables for each in table.parameters()}
        known = dict.fromkeys([*own, *told.steppers.keys(), *self.tables])
        # Sharded and packed parameters have no address of their own.
        self.parameters = [each for each in known if type(each) in (Tensor, nn.Parameter)]
        self.sizes = {each.numel() for each in self.parameters}
        self.by_place: dict[Place, Tensor] = {}
        self.complete_at = -1
        """The tick at which `by_place` lacked nothing."""
        for each in self.parameters:
            if each.is_leaf and each.requires_grad and each not in _ticking:
                _ticking[each] = each.register_post_accumulate_grad_hook(told.tick)

    def of(self, tensor: Tensor) -> tuple[Tensor, bool]:
        """The parameter, or else the tensor itself, and whether the values are weights."""
        place = _place(tensor)
        if isinstance(tensor, nn.Parameter) or not place or place[1] not in self.sizes:
            return tensor, isinstance(tensor, nn.Parameter)
        owner = self._known_at(place)
        # To list the places takes a loop over all parameters. So after one search in vain, as for
        # a copy, there is no other until there may be new gradients.
        if owner is None and self.complete_at != told.ticks:
            self.by_place = {at: each for each in self.parameters for at in _places(each)}
            owner = self._known_at(place)
            self.complete_at = told.ticks if owner is None else -1
        return (tensor, False) if owner is None else (owner, place == _place(owner))

    def _known_at(self, place: Place) -> Tensor | None:
        owner = self.by_place.get(place)
        return owner if owner is not None and place in _places(owner) else None


def _places(parameter: Tensor) -> list[Place]:
    gradient = parameter.grad if parameter.is_leaf else None
    return [*filter(None, [_place(parameter), _place(gradient)])]


def _place(tensor: Tensor | None) -> Place | None:
    if tensor is None or tensor.layout != torch.strided or not tensor.data_ptr():
        return None
    return tensor.data_ptr(), tensor.numel()
