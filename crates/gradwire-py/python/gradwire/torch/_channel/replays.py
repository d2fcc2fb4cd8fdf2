"""Counts on the GPU what the replays of CUDA graphs do, since no Python runs for those."""

import dataclasses

import torch

from .progress import Progress

COUNTERS = ("step", "bytes_sent", "bytes_saved", "bytes_between_hosts")


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Replays:
    """It is made before any capture, since a graph would set it to zero again in every replay."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._counts = torch.zeros(2 + len(COUNTERS), dtype=torch.int64, device=device)
        self.device = device
        self.steps = self._counts[:1]
        """The steps since `origin`, replayed or not. Kernels add it to the step they get."""
        self.origin: int | None = None
        """The step before the first captured one, once there is one."""

    def count(self, begins: bool, added: Progress | None, plain_between_hosts: float) -> None:
        """Queues the start of a job. `added` is what a replay of it adds to the progress."""
        if begins:
            self.steps.add_(1)
        for index, name in enumerate(COUNTERS, 1):
            if amount := added and getattr(added, name):
                self._counts[index].add_(amount)
        if added and plain_between_hosts:
            self._counts[-1].add_(round(plain_between_hosts))

    def crossed(self) -> tuple[float, float, float]:
        """The replays' bytes, as `crossings.count` takes them. This waits for the replays."""
        _, _, sent, _, between, plain = self._counts.tolist()
        return between, sent - between, plain

    def added_to(self, progress: Progress) -> Progress:
        """Waits for the replays on the current stream."""
        counts = zip(COUNTERS, self._counts[1:-1].tolist(), strict=True)
        return dataclasses.replace(progress, **{n: getattr(progress, n) + c for n, c in counts})

    def resume(self, step: int) -> None:
        if self.origin is not None:
            torch.cuda.synchronize(self.device)
            self._counts.zero_()
            self.steps.fill_(step - 1 - self.origin)
