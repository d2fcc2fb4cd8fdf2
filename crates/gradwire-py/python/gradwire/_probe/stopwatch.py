"""Times work on all ranks at once. Every rank gets the same figures, and so takes the same path."""

import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from .cluster import Cluster
from .traffic import Work

RUNS = 5
COLUMNS = 1024
FIRST_VALUES = 2**12
ENOUGH_SECONDS = 0.25
# Four of DDP's buckets, so that they overlap each other as in a real step.
MOST_VALUES = 4 * 25 * 2**20 // 4
# A GPU codes so fast that the start and the end of a call would weigh too much in that sample.
TIMES_MORE_ON_A_GPU = 5
# A sample and the copies that are made of it must leave most of the memory free.
BYTES_FOR_A_VALUE = 128


class Sample(NamedTuple):
    work: Work
    values: int


class Stopwatch:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        side, times = (512, 1) if cluster.device.type == "cpu" else (2048, TIMES_MORE_ON_A_GPU)
        self.most_values = min(times * MOST_VALUES, cluster.least_memory // BYTES_FOR_A_VALUE)
        self.matrix = torch.randn(side, side, device=cluster.device)
        self.thread, self.stream = ThreadPoolExecutor(1), cluster.accelerator.Stream()
        self.product_seconds = self.median(lambda: self._compute_beside(lambda: None, 10)) / 10

    def once(self, work: Work) -> float:
        """The seconds of the slowest rank."""
        self.cluster.largest(0)
        began = time.perf_counter()
        work()
        self.cluster.accelerator.synchronize()
        return self.cluster.largest(time.perf_counter() - began)

    def median(self, work: Work) -> float:
        return statistics.median(self.once(work) for _ in range(RUNS))

    def sample(self, work_on: Callable[[torch.Tensor], Work], most_values: int | None) -> Sample:
        """Finds a size that is large enough to time, and that a slow link still carries soon."""
        # Whole rows for each rank, so that the sample can be sharded.
        unit = COLUMNS * self.cluster.ranks
        most, wanted = min(most_values or math.inf, self.most_values), float(FIRST_VALUES)
        enough = None
        while True:
            values = unit * math.ceil(min(wanted, most) / unit)
            work = work_on(torch.randn(values // COLUMNS, COLUMNS, device=self.cluster.device))
            # The first run makes connections and plans.
            seconds = min(self.once(work) for _ in range(2))
            # The first sample's time is mostly latency, which must be a small part of the last's.
            enough = enough or max(ENOUGH_SECONDS, 10 * seconds)
            if seconds >= enough or values >= most:
                return Sample(work, values)
            wanted = values * min(1.3 * enough / seconds, 32)

    def overlap(self, work: Work, seconds: float) -> float:
        """The share of the work that can hide behind computing, from 0 to 1.

        It is low where both need the same cores, and high where the work only waits for a link.
        """
        products = math.ceil(seconds / self.product_seconds)
        computing = products * self.product_seconds
        both = self.median(lambda: self._compute_beside(work, products))
        return min(max((seconds + computing - both) / seconds, 0), 1)

    def _compute_beside(self, work: Work, products: int) -> None:
        def compute() -> None:
            with self.cluster.accelerator.stream(self.stream):
                for _ in range(products):
                    self.matrix @ self.matrix

        computing = self.thread.submit(compute)
        work()
        computing.result()
