"""Measures a few of the jobs, for the report: the time of each section, and the codec's error.

On a GPU, times are events and errors are copied to pinned memory, so nothing waits for the GPU.
"""

import bisect
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ..._arrays import Place, extent
from ..._gradwire import Recipe
from .._private_torch import named_section, norms
from .lines import Lines

PERIOD = 256
"""Measuring a job's error costs about twice its coding, which is thus under 1% on average."""
EARLY_STEPS = (1, 4, 16, 64)
"""The first step loads kernels and opens connections, so its times are soon replaced."""
STRETCH = 2**20
"""The values that are coded at a time to measure the error, which bounds the memory."""


class Sent(NamedTuple):
    """One tensor of a buffer."""

    name: str
    setting: str
    shape: tuple[int, ...]

    @property
    def length(self) -> int:
        return math.prod(self.shape)


class Sample:
    def __init__(
        self, tensors: Sequence[Sent], link_bytes: tuple[float, int], device: torch.device
    ) -> None:
        """`link_bytes` are this rank's share of the slowest link's, uncompressed and as sent."""
        self.tensors, self.link_bytes, self.device = tensors, link_bytes, device
        self.sections: list[tuple[str, Any, Any]] = []
        """Each section's name, start and end: seconds on a CPU, and events on a GPU."""
        self.owners: list[int] = []
        self.norms = torch.empty(0, device="cpu")
        """For each of the `owners`, the norms of a piece of that tensor and of its error."""
        self.lines = Lines([(tensor.name, tensor.shape) for tensor in tensors])
        self.end: Any = None

    def _now(self) -> Any:
        if self.device.type == "cpu":
            return time.perf_counter()
        return torch.cuda.current_stream(self.device).record_event(torch.cuda.Event(True))

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        start = self._now()
        with named_section(name):
            yield
        self.sections.append((name, start, self._now()))

    def measure_error(
        self, recipe: Recipe, values: torch.Tensor, first: int, place: Place, seed: int
    ) -> None:
        """Packs and unpacks a copy of this rank's values, which start at `first` in the buffer."""
        values = values.detach().as_strided((values.numel(),), (1,))
        ends = list(itertools.accumulate(tensor.length for tensor in self.tensors))
        wide, start, last = (
            torch.promote_types(values.dtype, torch.float32),
            first,
            first + len(values),
        )
        found: list[torch.Tensor] = []
        levels, table = (values.new_empty(size, dtype=torch.uint8) for size in recipe.column_bytes)
        recipe.scale_columns(place, extent(values), extent(levels), extent(table))
        while start < last:
            layout, end = recipe.stretch(
                start, min(start + STRETCH, last), extent(table) if len(table) else None
            )
            own = values[start - first : end - first]
            packed, lost = (
                own.new_empty(layout.packed_bytes, dtype=torch.uint8),
                torch.empty_like(own),
            )
            layout.encode(place, seed, extent(own), None, extent(packed))
            layout.decode(place, seed, extent(packed), extent(lost))
            owners = range(bisect.bisect_right(ends, start), bisect.bisect_left(ends, end) + 1)
            cuts = [ends[owner] - start for owner in owners[:-1]]
            pairs = zip(own.tensor_split(cuts), lost.sub_(own).tensor_split(cuts), strict=True)
            found += norms([*itertools.chain(*pairs)], 2, dtype=wide)
            self.owners += owners
            squares = torch.stack([own, lost]).to(wide).square_().tensor_split(cuts, dim=1)
            for owner, piece in zip(owners, squares, strict=True):
                if (tensor := self.tensors[owner]).setting != "exact":
                    self.lines.add(owner, max(start - ends[owner] + tensor.length, 0), piece)
            start = end
        if found:
            self.norms = torch.stack(found).to("cpu", non_blocking=True)
            self.lines.find_worst()

    def finish(self) -> None:
        self.end = self._now()

    def is_ready(self) -> bool:
        return self.end is not None and (self.device.type == "cpu" or self.end.query())

    def squares(self) -> Iterator[tuple[Sent, float, float]]:
        """Pieces of the tensors, each with its sum of squares and that of its error. A step that
        overflowed, as under a `GradScaler`, gives none."""
        for owner, (norm, error) in zip(self.owners, self.norms.view(-1, 2).tolist(), strict=True):
            if math.isfinite(norm * norm + error * error):
                yield self.tensors[owner], norm * norm, error * error

    def seconds(self, since: "Sample") -> Iterator[tuple[str, float, float]]:
        """Each section's name, start and end, from the end of a sample on the same device."""
        for name, *moments in self.sections:
            start, end = (
                each - since.end if isinstance(each, float) else since.end.elapsed_time(each) / 1e3
                for each in moments
            )
            yield name, start, end


class Gauge:
    """Decides in which steps an account is sampled, and keeps the last two steps' samples, since
    the newer may still be running. FSDP gathers a module's weights twice in a step."""

    def __init__(self, is_exact: bool, holds_weights: bool) -> None:
        self.is_exact, self.holds_weights = is_exact, holds_weights
        self.step, self.steps, self.is_sampling = -1, 0, False
        self.sampled: deque[list[Sample]] = deque(maxlen=2)

    def sample(self, step: int, new: Callable[[], Sample]) -> Sample | None:
        """A sample for the job to fill in, if one is due."""
        if step != self.step:
            self.step, self.steps = step, self.steps + 1
            self.is_sampling = self.steps in EARLY_STEPS or self.steps % PERIOD == 0
            if self.is_sampling:
                self.sampled.append([])
        # The step stands still while a sharded model is evaluated.
        if not self.is_sampling or len(self.sampled[-1]) == 2:
            return None
        self.sampled[-1].append(new())
        return self.sampled[-1][-1]

    def latest(self) -> list[Sample]:
        ready = (each for each in reversed(self.sampled) if all(map(Sample.is_ready, each)))
        return next(ready, [])
