"""Which codec suits the optimizer of each parameter, and a warning where none was asked for."""

import functools
import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

Optimizers = optim.Optimizer | Sequence[optim.Optimizer]


class Setting(NamedTuple):
    """How one tensor travels. What is None is left to the state's arguments."""

    codec: str | None = None
    feedback: bool | None = None

    def __str__(self) -> str:
        return (self.codec or "the default codec") + " with error feedback" * bool(self.feedback)


DEFAULT = Setting()
"""Adam, AdamW and SGD keep their loss with the default codec."""
FOR_MUON = Setting("rot5", True)
"""Muon lifts a gradient's weak directions, and a codec's noise with them. It does that to its
momentum, in which error feedback cancels all noise but the last step's."""
CAUTIOUS = Setting("rot8")

LEAST_MOMENTUM = 0.8
"""With less, too few steps' noise is in the momentum for error feedback to gain much."""
LIKE_MUON = re.compile("muon|shampoo|soap|dion|scion|kron|psgd", re.IGNORECASE)


class Choices(NamedTuple):
    settings: dict[torch.Tensor, Setting]
    summary: str
    momentum: float
    """The largest of any group, or 0."""


def unwrapped(optimizer: Any) -> Any:
    """Accelerate and Lightning wrap the user's optimizer, and keep it under this name."""
    inner = getattr(optimizer, "optimizer", None)
    return unwrapped(inner) if isinstance(inner, optim.Optimizer) else optimizer


def listed(given: Any) -> list[optim.Optimizer]:
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    for each in optimizers:
        if not isinstance(each, optim.Optimizer):
            raise TypeError(
                f"optimizer must be an optimizer or a list of them, not {type(each).__name__}"
            )
    return list(dict.fromkeys(map(unwrapped, optimizers)))


def choose(optimizers: Optimizers, allows_feedback: bool) -> Choices:
    settings: dict[torch.Tensor, Setting] = {}
    reasons: dict[str, None] = {}
    most = 0.0
    for optimizer in listed(optimizers):
        # ZeroRedundancyOptimizer keeps the optimizer that it shards under this name.
        kind = type(getattr(optimizer, "optim", optimizer))
        for group in optimizer.param_groups:
            momentum = float(group.get("momentum") or group.get("betas", [0])[0] or 0)
            setting = _setting_for(kind, allows_feedback and momentum >= LEAST_MOMENTUM)
            settings.update(dict.fromkeys(group["params"], setting))
            reasons[f"{setting} for {kind.__name__}"], most = None, max(most, momentum)
    return Choices(settings, ", ".join(reasons), most)


def _setting_for(kind: type, gains_from_feedback: bool) -> Setting:
    if issubclass(kind, getattr(optim, "Muon", ())):
        return FOR_MUON if gains_from_feedback else CAUTIOUS
    is_tolerant = issubclass(kind, optim.Adam | optim.AdamW | optim.SGD) and not _is_like_muon(kind)
    return DEFAULT if is_tolerant else CAUTIOUS


def _is_like_muon(kind: type) -> bool:
    return any(LIKE_MUON.search(each.__name__) for each in kind.__mro__)


class Watch:
    """Warns once if an optimizer like Muon steps a parameter that travels with too few bits."""

    def __init__(self) -> None:
        self.noisy: dict[torch.Tensor, Setting] = {}
        self.has_warned = False

    def add(self, parameter: torch.Tensor, setting: Setting) -> None:
        bits = re.search(r"\d+", setting.codec or "")
        if bits and int(bits[0]) < (5 if setting.feedback else 8) and not self.has_warned:
            self.noisy[parameter] = setting
            _watches().add(self)

    def check(self, optimizer: optim.Optimizer) -> None:
        stepped = (each for group in optimizer.param_groups for each in group["params"])
        if setting := next(filter(None, map(self.noisy.get, stepped)), None):
            self.has_warned = True
            _watches().discard(self)
            warnings.warn(
                f"{type(optimizer).__name__} amplifies the noise of {setting}, which can cost "
                "several percent of the loss; pass optimizer= to gradwire.torch.compress or State, "
                "and leave codec= out, to get a setting that suits it",
                stacklevel=4,
            )


@functools.cache
def _watches() -> WeakSet[Watch]:
    """The first call registers a hook with all optimizers, since a state knows none of them."""
    watches: WeakSet[Watch] = WeakSet()

    def before_step(optimizer: optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling() and _is_like_muon(type(optimizer)):
            for watch in list(watches):
                watch.check(optimizer)

    register_optimizer_step_pre_hook(before_step)
    return watches
