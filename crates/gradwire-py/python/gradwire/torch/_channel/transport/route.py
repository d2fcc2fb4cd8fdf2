"""A schedule from `grad-reduce`, and the one loop that runs its steps on any link."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch

from ...._arrays import Place, extent
from ...._gradwire import Codings, Exchange, Recipe, Schedule
from .link import SEND, WAIT, Link, MoverOf


class Route:
    def __init__(self, link: Link, recipe: Recipe, hosts: Sequence[int]) -> None:
        self.recipe, self.schedule = recipe, Schedule(recipe, link.pace, hosts, link.rank)
        self.traffic, self.steps = self.schedule.traffic, self.schedule.steps()

    def run(
        self,
        when: tuple[int, int],
        tensors: Sequence[torch.Tensor | None],
        place: Place,
        mover_of: MoverOf,
        section: Callable[[str], AbstractContextManager[object]],
    ) -> None:
        """`tensors` are the input, the output, the sender's residual, the owner's, and a count on
        the GPU that is added to the step."""
        mover = mover_of(self.schedule)
        memory = [(0, 0) if each is None else extent(each) for each in (*tensors, mover.scratch)]
        for step in self.steps:
            if isinstance(step, Codings):
                with section(step.kind):
                    step.run(place, when, memory)
            elif isinstance(step, Exchange):
                with section(SEND):
                    mover.start(step)
            else:
                with section(WAIT):
                    mover.finish()
