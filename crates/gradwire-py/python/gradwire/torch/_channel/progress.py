"""All that a channel carries from step to step, and so all that a saved state holds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

SENDER, OWNER = 0, 1
"""The two kinds of residual, one for each encode of an all-reduce."""
ANY_LABEL = ""


class Part(NamedTuple):
    """A residual of one kind for consecutive values of a tensor."""

    kind: int
    start: int
    values: torch.Tensor


@dataclass
class Sizes:
    """What the residuals of one buffer are measured against."""

    scale: torch.Tensor | None
    """The loss scale that they are in, if one is known."""
    usual: list[float]
    """The recent root mean square of each kind without that scale, or 0 if there was none yet."""


class Kept(NamedTuple):
    """What one rank has of one tensor's residuals."""

    shape: list[int]
    sizes: Sizes
    parts: list[Part]
    settle: Callable[[], None] = lambda: None
    """Waits until no job changes the sizes or the parts any more."""


@dataclass
class Progress:
    seed: int
    step: int = 0
    bytes_sent: int = 0
    bytes_saved: int = 0
    bytes_between_hosts: int = 0
    warmed: dict[str, int] = field(default_factory=dict)
    """The exact steps that each label has had. `ANY_LABEL` has those of the labels not listed."""
    residual_ranks: int = 0
    """The number of ranks that had residuals when this was saved."""
    residuals: dict[int, dict[str, Kept]] = field(default_factory=dict)
    """For each global rank, its residuals by name. A running job has only its own."""

    def warmed_for(self, label: str) -> int:
        return self.warmed.get(label, self.warmed.get(ANY_LABEL, 0))

    def count(self, between: int, inside: int, plain: int) -> None:
        """Adds bytes sent between hosts and inside one, in place of so many plain ones."""
        self.bytes_between_hosts += between
        self.bytes_sent += between + inside
        self.bytes_saved += plain - between - inside

    def end_step(self, label: str, was_warming: bool) -> None:
        self.step += 1
        if was_warming:
            self.warmed[label] = self.warmed_for(label) + 1
