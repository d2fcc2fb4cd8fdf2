"""The user's choice of codecs for some parameters, and whether it has had any effect."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._gradwire import codec_name
from ._optimizers import CAUTIOUS_CODEC

GivenRule = Callable[[torch.Tensor], str | None] | Mapping[Any, str]


class Rule:
    def __init__(self, given: GivenRule | None, cautious: Sequence[torch.Tensor] = ()) -> None:
        """`cautious` are the parameters that need more bits, unless the user has named a codec."""
        self.cautious = dict.fromkeys(cautious, CAUTIOUS_CODEC)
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
        return Rule, (self.function or self.codecs, list(self.cautious))

    def may_name_cntk(self) -> bool:
        return self.function is not None or any(c.startswith("cntk") for c in self.codecs.values())

    def codec_of_parameter(self, parameter: torch.Tensor) -> str | None:
        codec = self.function(parameter) if self.function else self.codecs.get(parameter)
        if codec is not None:
            self.has_matched = True
            self.unmatched.pop(id(parameter), None)
        return codec or self.cautious.get(parameter)

    def codec_of(self, tensor: torch.Tensor) -> str | None:
        """A parameter's gradient, or its `.detach()`, gets the parameter's codec."""
        if tensor not in self.codecs and (address := tensor.data_ptr()):
            for parameter in (*self.codecs, *self.cautious):
                gradient = parameter.grad if parameter.is_leaf else None
                for own in (parameter, gradient):
                    is_dense = own is not None and own.layout == torch.strided
                    if (
                        own is not None
                        and is_dense
                        and (own.data_ptr(), own.numel()) == (address, tensor.numel())
                    ):
                        return self.codec_of_parameter(parameter)
        return self.codec_of_parameter(tensor)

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
