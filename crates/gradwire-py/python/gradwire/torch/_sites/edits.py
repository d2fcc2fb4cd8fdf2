"""Notices what the user does to tensors between two steps, such as loading or pruning them.

A write through `.data` leaves no trace but its values, so this compares each tensor's norm and some
of its values. All of it stays on the device, and the host waits for nothing.
"""

import contextlib
import math
from collections.abc import Callable, Container, Iterator, Sequence

import torch
from torch import Tensor

from .._private_torch import addresses, local, norms, versions

SAMPLES = 64
ROUNDING = 1e-6
"""A weight that is moved and moved back, as for an evaluation, may differ by this share."""


class Watch:
    """`edited` tells which tensors were changed by something other than DiLoCo or the optimizer.

    A loop that clamps, masks or normalises its weights in every step does that as part of training.
    So within `habit` steps of the last edit, only one counts that is larger than two steps.
    """

    def __init__(
        self, sources: Sequence[Callable[[], Tensor]], edited: Tensor, wide: torch.dtype, habit: int
    ) -> None:
        self.sources, self.edited, self.habit = sources, edited, habit
        self.nothing = torch.zeros(1, dtype=wide, device=edited.device)
        self.calm = torch.full_like(edited, habit, dtype=torch.int64)
        """The steps since each tensor's last edit."""
        self.stride = self.nothing
        """How far the last step moved each tensor's samples."""
        self.addresses: list[int] = []
        self.sizes: dict[int, Tensor] = {}
        self.is_stepping = False
        self.most_growth: float | None = None
        """What makes all tensors together this many times as large is no edit."""
        self.seen = self._measure()

    def look(self) -> None:
        """Takes what has changed since the last call for the user's doing."""
        edited, self.calm, self.seen = self.peek()
        self.edited.copy_(edited)

    def peek(self) -> tuple[Tensor, Tensor, Tensor]:
        """What `look` would make of `edited`, `calm` and `seen`."""
        if self.is_stepping:
            return self.edited, self.calm, self.seen
        now = self._measure()
        moved, noise = _sums(now - self.seen), _sums(now) * (ROUNDING if self.habit else 0)
        differs = ~(moved <= noise).all(1)
        if self.most_growth:
            before = self.seen[:, 0].sum()
            differs &= ~(now[:, 0].sum() > self.most_growth * before) | (before == 0)
        is_small = moved[:, 1] <= 2 * self.stride + noise[:, 1]
        edited = self.edited | differs & ((self.calm >= self.habit) | ~is_small)
        return edited & are_finite(now), self.calm * ~differs, now

    def before_step(self) -> None:
        self.look()
        self.is_stepping = True

    def after_step(self) -> None:
        before = self.seen
        self.accept()
        self.stride, self.calm = (self.seen - before)[:, 1:].norm(1, 1), self.calm + 1

    def accept(self, unchanged: Container[int] = ()) -> None:
        """Takes what has changed since the last call for no edit."""
        self.seen, self.is_stepping = self._measure(unchanged), False
        self.edited &= are_finite(self.seen)

    @contextlib.contextmanager
    def accepting(self, is_fresh: bool) -> Iterator[None]:
        """Ends with `accept`. If the last measurement `is_fresh`, that reads only the tensors that
        were written in here. An outer step writes one fragment, and a send writes nothing."""
        own = [source() for source in self.sources] if is_fresh else []
        before = versions(own)
        try:
            yield
        finally:
            self.accept({index for index, now in enumerate(versions(own)) if now == before[index]})

    def _measure(self, unchanged: Container[int] = ()) -> Tensor:
        """A row for each tensor: the sum of its magnitudes, and its samples."""
        nothing, own = self.nothing, [source() for source in self.sources]
        if not own:
            return nothing.new_empty(0, 1 + SAMPLES)
        if (now := addresses(own)) != self.addresses:
            tensors = [each if is_averaged(each) else nothing for each in map(local, own)]
            self.views = [t.as_strided([SAMPLES], [(t.numel() - 1) // SAMPLES]) for t in tensors]
            self.addresses, self.tensors, unchanged = now, tensors, ()
            self.is_scattered = any(each.device != nothing.device for each in tensors)
        if read := {i: each for i, each in enumerate(self.tensors) if i not in unchanged}:
            self.sizes.update(zip(read, norms([*read.values()], 1, nothing.dtype), strict=True))
        sizes, views = [*self.sizes.values()], self.views
        if self.is_scattered:
            sizes, views = ([each.to(nothing.device) for each in side] for side in (sizes, views))
        return torch.cat([torch.stack(sizes)[:, None], torch.cat(views).view(-1, SAMPLES)], 1)


def is_averaged(tensor: Tensor) -> bool:
    """Floats of 8 bits, like integers, are codes or counts."""
    return tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0


def are_finite(rows: Tensor) -> Tensor:
    """A sum of magnitudes is never negative, so one kernel does for the four of `isfinite`."""
    return rows[:, 0] < math.inf


def _sums(rows: Tensor) -> Tensor:
    """For each row, the magnitude of the first column and that of all others."""
    magnitudes = rows.abs()
    return torch.stack([magnitudes[:, 0], magnitudes[:, 1:].sum(1)], 1)
