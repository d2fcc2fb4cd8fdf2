"""One reduction's arithmetic, between the tensors that a link sends and receives."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .._arrays import Place, span
from .._gradwire import Plan


@dataclass(slots=True)
class Job:
    chunks: Sequence[Plan]
    ranks: int
    when: tuple[int, int]
    """The seed and the step."""
    values: torch.Tensor
    shard: torch.Tensor | None
    """Where a reduce-scatter ends. An all-reduce ends in `values`."""
    residuals: tuple[torch.Tensor, torch.Tensor] | None
    """The sender's and the owner's."""

    @property
    def result(self) -> torch.Tensor:
        return self.values if self.shard is None else self.shard

    def buffer(self, size: int) -> torch.Tensor:
        return self.values.new_empty(size, dtype=torch.uint8)

    def encode(self, place: Place, chunk: Plan) -> torch.Tensor:
        sent = self.buffer(self.ranks * chunk.scatter_bytes)
        residual = span(self.residuals[0]) if self.residuals else None
        chunk.encode(place, self.when, span(self.values), residual, span(sent))
        return sent

    def recode(self, place: Place, chunk: Plan, received: torch.Tensor) -> torch.Tensor:
        mean = self.buffer(chunk.gather_bytes)
        residual = span(self.residuals[1]) if self.residuals else None
        chunk.recode(place, self.when, span(received), residual, span(mean))
        return mean

    def finish(self, place: Place, chunk: Plan, packed: torch.Tensor) -> None:
        """Unpacks what the last exchange delivered."""
        unpack = chunk.decode if self.shard is None else chunk.reduce
        unpack(place, self.when, span(packed), span(self.result))

    def keep_for(self, stream: torch.cuda.Stream) -> None:
        """Keeps the allocator from reusing this job's tensors while `stream` works on them."""
        for tensor in (self.values, self.shard, *(self.residuals or ())):
            if tensor is not None:
                tensor.record_stream(stream)
