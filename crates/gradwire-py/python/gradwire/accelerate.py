"""Compression and local steps for Hugging Face's Accelerate, under DDP or FSDP2.

Call `compress` or `DiLoCo` after `prepare`:

    model, optimizer = accelerator.prepare(model, optimizer)
    state = gradwire.accelerate.compress(accelerator, model, optimizer)
"""

from typing import Any
from weakref import WeakSet

import torch

from . import _frameworks
from .torch import DiLoCo as Sites
from .torch import State
from .torch._training import Optimizers, listed, unwrapped

__all__ = ["DiLoCo", "compress"]

_hooked: WeakSet[Any] = WeakSet()


def compress(
    accelerator: Any, model: torch.nn.Module, optimizer: Optimizers | None = None, **settings: Any
) -> State:
    """Calls `gradwire.torch.compress` on a prepared model, with `settings` as its other arguments.

    The state becomes a part of what `accelerator.save_state` saves and `accelerator.load_state`
    loads. Each model has a state of its own.
    """
    state = _frameworks.compressed(model, optimizer, settings)

    def for_each_model(act: Any, folder: str) -> None:
        # The load hook's own list of models lacks those that are sharded.
        states = dict.fromkeys(filter(None, map(_frameworks.state_of, accelerator._models)))
        for number, each in enumerate(states):
            act(folder, each, number)

    # `register_for_checkpointing` would save the first rank's residuals alone.
    if accelerator not in _hooked:
        _hooked.add(accelerator)
        accelerator.register_save_state_pre_hook(
            lambda _models, _weights, folder: for_each_model(_frameworks.save_into, folder)
        )
        accelerator.register_load_state_pre_hook(
            lambda _models, folder: for_each_model(_frameworks.load_from, folder)
        )
    return state


def DiLoCo(
    accelerator: Any, model: torch.nn.Module, optimizer: Optimizers, **settings: Any
) -> Sites:
    """Makes the accelerator's job a site of a `gradwire.torch.DiLoCo`, for a prepared model.

    The prepared schedulers follow the job's step. The outer state becomes a part of what
    `accelerator.save_state` saves and `accelerator.load_state` loads.
    """
    own = listed(optimizer)
    prepared = [each for each in accelerator._schedulers if each.step_with_optimizer]
    schedulers = [each for each in prepared if unwrapped(each.scheduler.optimizer) in own]
    sites = _frameworks.between_sites(model, optimizer, schedulers, settings)
    number = next((i for i, each in enumerate(accelerator._models) if each is model), 0)
    accelerator.register_save_state_pre_hook(
        lambda _models, _weights, folder: _frameworks.save_sites_into(folder, sites, number)
    )
    accelerator.register_load_state_pre_hook(
        lambda _models, folder: _frameworks.load_sites_from(folder, sites, number)
    )
    return sites
