"""The codecs that the user or the optimizer gives some parameters, and whether the user's have had
any effect."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._gradwire import codec_name
from ._optimizers import CAUTIOUS, DEFAULT, Setting

GivenRule = Callable[[torch.Tensor], str | None] | Mapping[Any, str]


class Rule:
    def __init__(
        self,
        given: GivenRule | None,
        chosen: Mapping[torch.Tensor, Setting] | None = None,
        exact_below: int = 0,
    ) -> None:
        """`chosen` is what suits each parameter's optimizer. It yields to the user's rule, and
        holds only from `exact_below` values up."""
        self.chosen = {
            each: setting for each, setting in (chosen or {}).items() if setting != DEFAULT
        }
        self.exact_below = exact_below
        self.function = given if callable(given) else None
        self.codecs: dict[torch.Tensor, str] = {}
        if not callable(given):
            if not isinstance(given, Mapping | None):
                raise TypeError(
                    f"the rule must be a mapping or a function, not {type(given).__name__}"
                )
            for part, codec in (given or {}).items():
                if not isinstance(part, torch.nn.Module | torch.Tensor):
                    raise TypeError(f"the rule's keys must be modules or parameters, not {part!r}")
                parameters = part.parameters() if isinstance(part, torch.nn.Module) else [part]
                self.codecs.update(dict.fromkeys(parameters, codec_name(codec)))
        self.unmatched = {
            id(tensor): tuple(tensor.shape) for tensor in self.codecs if tensor.requires_grad
        }
        self.has_matched = False
        self.calls: dict[str, int] = {}
        self.is_reported = not (self.function or self.codecs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rule, (self.function or self.codecs, self.chosen, self.exact_below)

    def may_name_cntk(self) -> bool:
        return self.function is not None or any(c.startswith("cntk") for c in self.codecs.values())

    def _named_codec(self, parameter: torch.Tensor) -> str | None:
        codec = self.function(parameter) if self.function else self.codecs.get(parameter)
        if codec is None:
            return None
        self.has_matched = True
        self.unmatched.pop(id(parameter), None)
        return codec_name(codec)

    def setting_of(self, parameter: torch.Tensor, has_own_residual: bool = True) -> Setting:
        if codec := self._named_codec(parameter):
            return Setting(codec)
        chosen = (
            self.chosen.get(parameter, DEFAULT)
            if parameter.numel() >= self.exact_below
            else DEFAULT
        )
        return CAUTIOUS if chosen.feedback and not has_own_residual else chosen

    def shared_setting_of(self, parameter: torch.Tensor) -> Setting | None:
        """The setting of a small matrix if it shares blocks with others. None if it may not."""
        # With fewer values, a matrix would leave most of its row of the shared one empty.
        is_small_matrix = parameter.dim() >= 2 and 32 <= parameter.numel() < self.exact_below
        if not is_small_matrix or self._named_codec(parameter):
            return None
        return self.chosen.get(parameter, DEFAULT)

    def parameters_of(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Replaces the gradient or the `.detach()` of a known parameter with that parameter."""
        known = {}
        for parameter in (*self.chosen, *self.codecs):
            for own in parameter, parameter.grad if parameter.is_leaf else None:
                if own is not None and own.layout == torch.strided and own.data_ptr():
                    known[own.data_ptr(), own.numel()] = parameter
        return [
            each if each in self.codecs else known.get((each.data_ptr(), each.numel()), each)
            for each in tensors
        ]

    def note_call(self, label: str, shape: tuple[int, ...] | None) -> None:
        """Warns once, when a loop has come round and some of the rule has still not matched.

        An unnamed tensor gives its `shape`. Many layers may share that, so it shows that the loop
        has come round only if the rule waits for such a shape, or after very many calls.
        """
        if self.is_reported:
            return
        self.calls[label] = calls = self.calls.get(label, 0) + 1
        if calls < (2 if shape is None or shape in self.unmatched.values() else 1000):
            return
        self.is_reported = True
        if self.unmatched or not self.has_matched:
            shapes = [list(shape) for shape in self.unmatched.values()]
            what = f"its parameters of shapes {shapes}" if shapes else "any tensor"
            warnings.warn(
                f"the rule has not matched {what}. A mapping knows a parameter, its .detach() and "
                "its .grad, and a function gets the tensor that is sent. For a copy or a "
                "difference, use a State with the codec that you want",
                stacklevel=4,
            )
