"""Brings a value from a GPU to the host without waiting for it."""

import torch
from torch import Tensor


class Reading:
    """A value that a GPU works out by itself. The host reads it some steps later, so that the GPU
    never runs out of queued work."""

    def __init__(self, tensor: Tensor) -> None:
        self.on_host, self.arrival = tensor.to("cpu", non_blocking=True, copy=True), None
        if tensor.is_cuda:
            self.arrival = torch.cuda.current_stream(tensor.device).record_event()

    def value(self) -> Tensor:
        if self.arrival is not None:
            self.arrival.synchronize()
        return self.on_host
