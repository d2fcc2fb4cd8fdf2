"""Compression for Hugging Face's Accelerate, under DDP or FSDP2.

model, optimizer = accelerator.prepare(model, optimizer)
state = gradwire.accelerate.compress(accelerator, model, optimizer)
"""

from typing import Any

import torch

from .torch import State, _adapter
from .torch._optimizers import Optimizers

__all__ = ["compress"]


def compress(
    accelerator: Any, model: torch.nn.Module, optimizer: Optimizers | None = None, **settings: Any
) -> State:
    """Does `gradwire.torch.compress` on a prepared model, and makes the state a part of what
    `accelerator.save_state` saves and `accelerator.load_state` loads."""
    state = _adapter.compress_wrapped(model, optimizer, settings)
    # `register_for_checkpointing` would save the first rank's residuals alone.
    accelerator.register_save_state_pre_hook(
        lambda _models, _weights, folder: _adapter.save_into(folder, state)
    )
    accelerator.register_load_state_pre_hook(
        lambda _models, folder: _adapter.load_from(folder, state)
    )
    return state
