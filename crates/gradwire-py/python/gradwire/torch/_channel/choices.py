"""What a channel knows of each parameter: its name, the user's rule for it, and its optimizer."""

import warnings
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from ..._gradwire import codec_name
from .._training import Stepper, told
from .call import Entry, Rule
from .owners import Owners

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
        self.keys: dict[object, int] = {}
        self.next_key = 0
        self.planned: dict[int, Tensor] = {}
        self.agreed: dict[int, Stepper] = {}
        """By key, what any rank has heard of optimizers that need more than the default codec."""
        self.momentum = max((stepper.momentum for stepper in self.given.values()), default=0.0)
        self.chosen_for: dict[str, None] = {}
        """The names of the optimizers that have decided a codec."""
        self.owners, self.owners_as_of = Owners([]), -1
        self.lists: dict[str, dict[tuple[Tensor | None, ...], int]] = {}
        """For each label, a number for each list of parameters whose gradients came under it. It
        holds them, since a later model's parameters could get their ids."""

    def meet(self, model: nn.Module) -> None:
        self.names = {each: name for name, each in model.named_parameters()} | self.names
        told.of_model(model)

    def key_of(self, parameter: object, count: int = 1) -> int:
        """The first of `count` numbers that pick a parameter's random signs and name its residuals.
        They are given out in order, so a resumed run gets the same."""
        if parameter not in self.keys:
            self.keys[parameter], self.next_key = self.next_key, self.next_key + count
        return self.keys[parameter]

    def heard(self) -> list[tuple[int, Stepper]]:
        """The optimizers of a model's parameters that need more bits than the plans give them."""
        heard = [(key, told.steppers.get(each, Stepper())) for key, each in self.planned.items()]
        return [
            (k, own) for k, own in heard if own.need() > self._agreed(self.planned[k], k).need()
        ]

    def agree(self, key: int, stepper: Stepper) -> None:
        self.agreed[key] = max(self.agreed.get(key, stepper), stepper, key=Stepper.need)
        self._kind(stepper)

    def _agreed(self, parameter: Tensor, key: int) -> Stepper:
        return _neediest(self.given.get(parameter), self.agreed.get(key))

    def of_parameter(self, parameter: Tensor, shape: tuple[int, ...], key: int) -> Entry:
        """Describes the gradient of a model's parameter."""
        self.planned[key], kind = parameter, self._kind(self._agreed(parameter, key))
        return Entry(shape, key, self._ruled(parameter), kind, is_table=told.is_table(parameter))

    def of_tensor(
        self, tensor: Tensor, shape: tuple[int, ...], key: int, is_named: bool
    ) -> tuple[Entry, Tensor | None]:
        """Describes a tensor of a direct call. If that is a gradient, also gives its parameter."""
        if self.owners_as_of != told.news:
            self.owners = Owners([*self.given, *self.ruled, *told.tensors()])
            self.owners_as_of = told.news
        owner, is_weight = self.owners.of(tensor)
        stepper = _neediest(self.given.get(owner), told.steppers.get(owner))
        codec, kind = self._ruled(owner), self._kind(stepper)
        # A gradient's noise averages out over the steps, and a weight's does not.
        if is_weight and codec is None and not self.is_codec_named:
            codec = "exact"
        # Unnamed tensors of one shape would share Muon's residual.
        kind = "other" if kind == "muon" and not is_named else kind
        entry = Entry(shape, key, codec, kind, is_table=told.is_table(owner))
        return entry, None if owner is tensor or is_weight else owner

    def label_of_list(self, label: str, parameters: Sequence[Tensor | None]) -> str:
        """Tells apart the gradients of layers that have the same shapes."""
        numbers = self.lists.setdefault(label, {})
        number = numbers.setdefault(tuple(parameters), len(numbers))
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


def _neediest(*known: Stepper | None) -> Stepper:
    return max(filter(None, known), key=Stepper.need, default=Stepper())
