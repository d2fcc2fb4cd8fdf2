"""A schedule from `grad-reduce`, and the one loop that runs its steps on any link."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import torch
from torch.autograd import profiler

from ...._arrays import Place, extent
from ...._gradwire import Recipe, Schedule

Ends = tuple[int, int]
Message = tuple[int, int, int]
"""The other rank, and where the message starts and ends in the scratch."""


class Transfer(NamedTuple):
    sends: Sequence[Message]
    receives: Sequence[Message]
    collective: tuple[str, Ends, Ends] | None = None
    """A collective of all ranks that may run in place of the messages, its input and its output."""


class Exchange(NamedTuple):
    """Transfers that start together, the bytes that they send, and those that they receive."""

    transfers: Sequence[Transfer]
    sent: Sequence[Ends]
    received: Sequence[Ends]


class Mover(Protocol):
    """Moves the messages that lie in one scratch tensor."""

    scratch: torch.Tensor

    def start(self, exchange: Exchange) -> None: ...
    def finish(self) -> None:
        """Waits for the oldest exchange, or makes the current stream wait for it."""


MoverOf = Callable[[int], Mover]
"""Gives a mover with scratch of at least so many bytes."""


Stage = Callable[[str], AbstractContextManager[object]]
"""Gives a `with` guard for the stage of this name."""
ON_THE_LINK = SEND, WAIT = "send", "wait"
_UNNAMED = nullcontext()


def named_stage(name: str) -> AbstractContextManager[object]:
    """Names a stage in PyTorch's profiler. That costs microseconds, so only while one runs."""
    return (
        profiler.record_function(f"gradwire::{name}") if profiler._is_profiler_enabled else _UNNAMED
    )


class Route:
    def __init__(self, recipe: Recipe, schedule: Schedule) -> None:
        self.recipe, self.schedule = recipe, schedule
        self.scratch_bytes, self.traffic = schedule.scratch_bytes, schedule.traffic
        self.steps: list[tuple[str, Ends | Exchange | None]] = []
        """A stage's name, with a range of codings, an exchange to start, or None to finish the
        oldest exchange."""
        for step in schedule.steps():
            if len(step) == 3:
                transfers = [Transfer(*transfer) for transfer in step[0]]
                self.steps.append((SEND, Exchange(transfers, step[1], step[2])))
            else:
                self.steps.append(step or (WAIT, None))

    def run(
        self,
        when: tuple[int, int],
        tensors: Sequence[torch.Tensor | None],
        place: Place,
        mover_of: MoverOf,
        stage: Stage,
    ) -> None:
        """`tensors` are the input, the output, the sender's residual and the owner's."""
        mover = mover_of(self.scratch_bytes)
        memory = [(0, 0) if each is None else extent(each) for each in (*tensors, mover.scratch)]
        for name, step in self.steps:
            with stage(name):
                if step is None:
                    mover.finish()
                elif isinstance(step, Exchange):
                    mover.start(step)
                else:
                    self.schedule.code(step, place, when, memory)
