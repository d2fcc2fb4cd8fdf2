"""Measures what `DiLoCo.report` tells."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor

from .reading import Reading


class Waiting:
    """Times how long training stands still for other sites. A GPU may work off its queue while its
    host waits, so there it is the time in which the GPU's stream was idle."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._seconds = device, 0.0
        self._marks: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        if self.device.type == "cuda":
            first = self._mark()
            yield
            self._marks.append((first, self._mark()))
            self.seconds()
        else:
            began = time.monotonic()
            yield
            self._seconds += time.monotonic() - began

    def _mark(self) -> torch.cuda.Event:
        mark = torch.cuda.Event(enable_timing=True)
        mark.record(torch.cuda.current_stream(self.device))
        return mark

    def seconds(self) -> float:
        """Of the waits that the GPU has passed."""
        while self._marks and self._marks[0][1].query():
            first, last = self._marks.popleft()
            self._seconds += first.elapsed_time(last) / 1e3
        return self._seconds


class Disagreement:
    """The share of the sites' squared changes that cancels in their mean, over the last period."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, tuple[Reading, float]] = {}

    def note(self, fragment: Hashable, mean: Tensor, norms: list[float]) -> None:
        if len(mean):
            squared = sum(each * each for each in norms) / len(norms)
            self._latest[fragment] = Reading(mean.norm()), squared

    def value(self) -> float:
        kept = sum(float(mean.value().double().square()) for mean, _ in self._latest.values())
        sent = sum(squared for _, squared in self._latest.values())
        # The codec's noise makes the mean of equal changes a little longer than they are.
        return max(1 - kept / sent, 0) if sent else math.nan
