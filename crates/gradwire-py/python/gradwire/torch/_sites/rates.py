"""Keeps a site's learning rates at the job's, though it has not taken all of the job's steps."""

import math
import statistics
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

TOLERANCE = 0.02


class Rates:
    """Schedulers that DiLoCo was given are advanced to the job's step. Otherwise a site that has
    missed over a period more than others takes their rates, for as long as its own differ."""

    def __init__(self, groups: Callable[[], list[dict[str, Any]]], given: Any, every: int) -> None:
        """An optimizer replaces its `groups` when it loads a state."""
        self.groups, self.count, self.every = groups, len(groups()), every
        self.schedulers = list(given) if isinstance(given, list | tuple) else [given] * bool(given)
        for each in self.schedulers:
            if not callable(getattr(each, "step", None)) or hasattr(each, "patience"):
                raise TypeError(
                    f"scheduler must be one that is stepped after each step of the optimizer, "
                    f"or a list of them, not {type(each).__name__}"
                )
        self.missed = 0
        """The job's steps that this site's loop has not counted."""
        self._own = self._now()
        """The rates that the loop has asked for."""
        self._held: list[float] | None = None
        self._applied: list[float] = []

    def _now(self) -> list[float]:
        """As many on all sites, even if the loop has since removed or added a group."""
        rates = [float(each.get("lr") or 0) for each in self.groups()]
        return (rates + [0] * self.count)[: self.count]

    def before_step(self, step: int) -> None:
        for each in self.schedulers if self.missed else []:
            for _ in range(step - each.last_epoch if hasattr(each, "last_epoch") else self.missed):
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                    each.step()
        if self.schedulers:
            self.missed = 0
        elif self._held is not None:
            self._look()
            for group, rate in zip(self.groups(), self._held, strict=False):
                if isinstance(group.get("lr"), Tensor):
                    group["lr"].fill_(rate)
                elif group.get("lr") is not None:
                    group["lr"] = rate
            self._applied = self._now()

    def _look(self) -> None:
        if (now := self._now()) != self._applied:
            self._own = now

    def note(self, is_training: bool) -> list[float]:
        """For the other sites. The rates of a site that has stopped are out of date."""
        return [abs(self.missed) if is_training else math.inf, *(self._held or self._now())]

    def own(self) -> list[float]:
        self._look()
        return self._own

    def hear(self, notes: Sequence[Sequence[float]], own: list[float]) -> None:
        """`own` are this site's rates at the time of the notes."""
        least = min(missed for missed, *_ in notes) + self.every
        if self.schedulers or least == math.inf or not (self._held or abs(self.missed) > least):
            return
        leading = [rates for missed, *rates in notes if missed <= least]
        theirs = [statistics.median_low(rates) for rates in zip(*leading, strict=True)]
        pairs = zip(own, theirs, strict=True)
        is_level = all(math.isclose(a, b, rel_tol=TOLERANCE) for a, b in pairs)
        self._held = None if is_level else theirs
        if self._held and abs(self.missed) <= least:
            warnings.warn(
                "no site that remains has followed the whole schedule, so the learning rate stays "
                "where it is; pass the scheduler to DiLoCo",
                stacklevel=1,
            )
