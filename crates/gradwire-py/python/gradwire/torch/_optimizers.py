"""Which codec suits the optimizer of each parameter."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import optim

Optimizers = optim.Optimizer | Sequence[optim.Optimizer]

TOLERANT = (optim.Adam, optim.AdamW, optim.SGD)
"""These keep their loss with the default codec."""
CAUTIOUS_CODEC = "rot8"
"""Muon and its kin lift a gradient's weak directions, and a codec's noise with them."""


def cautious_parameters(optimizers: Optimizers | None) -> list[torch.Tensor]:
    """The parameters whose optimizer is not known to tolerate the default codec."""
    given: Any = [] if optimizers is None else optimizers
    parameters: list[torch.Tensor] = []
    for optimizer in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(optimizer, optim.Optimizer):
            raise TypeError(
                f"optimizer must be an optimizer or a list of them, not {type(optimizer).__name__}"
            )
        # Accelerate and Lightning wrap the user's optimizer, and keep it under this name.
        inner = getattr(optimizer, "optimizer", optimizer)
        if not isinstance(inner, TOLERANT):
            parameters += [each for group in optimizer.param_groups for each in group["params"]]
    return parameters
