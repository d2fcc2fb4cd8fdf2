"""A trial: matrices travel whitened by the running covariance of their mean, which all ranks have.

The weak directions of a gradient then get less of the codec's noise, as in Shampoo (Gupta, Koren
and Singer, 2018) they get more of the step.
"""

import torch
from torch import Tensor

POWER, MEMORY, STEPS_BETWEEN_UPDATES, FLOOR = 0.25, 0.95, 20, 1e-4


class Whitening:
    def __init__(self, like: Tensor) -> None:
        self.covariances = [like.new_zeros(size, size) for size in like.shape]
        self.there = self.back = [torch.eye(size, device=like.device) for size in like.shape]
        self.steps = 0

    def apply(self, gradient: Tensor) -> None:
        gradient.copy_(self.there[0] @ gradient @ self.there[1])

    def undo(self, mean: Tensor) -> None:
        mean.copy_(self.back[0] @ mean @ self.back[1])
        for covariance, side in zip(self.covariances, (mean, mean.T), strict=True):
            covariance.lerp_(side @ side.T, 1 - MEMORY)
        self.steps += 1
        if self.steps % STEPS_BETWEEN_UPDATES == 0:
            self.there, self.back = [], []
            for covariance in self.covariances:
                values, vectors = torch.linalg.eigh(covariance)
                scales = (values / values.mean()).clamp(min=FLOOR) ** POWER
                self.there.append(vectors / scales @ vectors.T)
                self.back.append(vectors * scales @ vectors.T)
