"""The sites' exchanges of one round, which run behind the training loop in one order."""

import atexit
import contextlib
import math
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from ..._arrays import own_stream

Work = Callable[[Callable[[], None]], Any]
"""It may call its argument once it has posted all its messages, so that the next can begin."""
UNUSED_TAG = 0x6776_0000


class Parted(Exception):
    """The round has ended, and the sites must meet again."""


@dataclass
class Errand:
    line: "Line"
    number: int
    result: Any = None

    def has_ended(self) -> bool:
        """On this rank."""
        return self.number < self.line.ended

    def is_through(self) -> bool:
        """On all sites, if the line has a pulse."""
        return self.number < min(self.line.ended, self.line.ended_everywhere)


class Line:
    """Numbers the errands, alike on all sites. The first failure ends them all, on all sites."""

    def __init__(self, device: torch.device) -> None:
        self.groups: list[dist.ProcessGroup] = []
        """The errands use the first."""
        self.begun = self._posted = self.ended = 0
        self.begun_everywhere = self.ended_everywhere = math.inf
        """A pulse keeps these. An errand then starts only once all sites have come to it."""
        self.failure: Exception | None = None
        self.changed = threading.Condition()
        self._stream = own_stream(device.index, "sites") if device.type == "cuda" else None
        _lines.add(self)

    def begin(self, work: Work) -> Errand:
        """On a GPU, the work comes after what is now on the current stream."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        errand = Errand(self, self.begun)
        self.set(begun=self.begun + 1)
        self.beside(lambda: self._run(errand, work))
        return errand

    def _run(self, errand: Errand, work: Work) -> None:
        def let_the_next_begin() -> None:
            with self.changed:
                self.set(_posted=max(self._posted, errand.number + 1))

        self.wait(lambda: self._posted == errand.number < self.begun_everywhere)
        if self._stream is not None:
            torch.cuda.set_stream(self._stream)
        errand.result = work(let_the_next_begin)
        let_the_next_begin()
        self.wait(lambda: self.ended == errand.number)
        self.set(ended=errand.number + 1)

    def beside(self, task: Callable[[], object]) -> None:
        """Runs a task on a thread of its own, and hangs up if it fails."""

        def run() -> None:
            try:
                task()
            except Exception as error:
                self.hang_up(error)

        # A daemon, so that a site which has failed exits without waiting for the others.
        threading.Thread(target=run, name="gradwire", daemon=True).start()

    def set(self, **values: Any) -> None:
        with self.changed:
            vars(self).update(values)
            self.changed.notify_all()

    def wait(self, is_met: Callable[[], object], seconds: float | None = None) -> None:
        """Raises the line's failure, unless the condition is met."""
        with self.changed:
            self.changed.wait_for(lambda: is_met() or self.failure, seconds)
            if self.failure and not is_met():
                raise self.failure

    def pause(self, seconds: float) -> None:
        self.wait(bool, seconds)

    def add(self, group: dist.ProcessGroup) -> None:
        self.groups.append(group)
        if self.failure:
            self.hang_up(self.failure)
            raise self.failure

    def hang_up(self, cause: Exception) -> None:
        with self.changed:
            self.set(failure=self.failure or cause)
        for group in (each for each in self.groups if each.size() > 1):
            # Gloo closes all of a group's connections when a wait times out, and before PyTorch
            # 2.16 has no other way to do so.
            with contextlib.suppress(RuntimeError):
                nothing = torch.empty(1, device="cpu")
                group.recv_anysource([nothing], UNUSED_TAG).wait(timedelta(milliseconds=1))


_lines: WeakSet[Line] = WeakSet()


@atexit.register
def _finish() -> None:
    """A loop may end with changes under way. The other sites need them, and a thread that is still
    sending when Python shuts down aborts the process. A site that has crashed waits for nobody."""
    for line in [] if hasattr(sys, "last_value") else list(_lines):
        with line.changed:
            line.changed.wait_for(lambda line=line: line.failure or line.ended == line.begun)  # type: ignore[misc]


def gather_directly(group: dist.ProcessGroup, own: Tensor) -> Tensor:
    """Each rank's vector as a row. A ring would pass them on, at one link's delay for each rank."""
    rows = own.new_empty(group.size(), len(own))
    group.alltoall_base(rows, own.repeat(group.size(), 1), [], []).wait()
    return rows


def gather_numbers(group: dist.ProcessGroup, own: Sequence[float]) -> list[list[float]]:
    return gather_directly(group, torch.tensor(own, dtype=torch.float64, device="cpu")).tolist()
